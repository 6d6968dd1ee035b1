/* The names of the files in a native checkpoint's folder. docs/native-format.md is the specification. */
#ifndef OST_NATIVE_FILES_H
#define OST_NATIVE_FILES_H

#include "io/folder.h"
#include "optstate/save.h"

#define OST_MANIFEST_NAME "optstate.manifest"
#define OST_LOCK_NAME "optstate.lock"
#define OST_PLAIN_ENDING ".safetensors"
#define OST_COMPRESSED_ENDING ".compressed"

typedef struct ost_id_text {
    char text[2 * sizeof(optstate_save_id) + 1];
} ost_id_text;

ost_id_text ost_save_id_text(const optstate_save_id *id);

/* These return NULL when memory runs out. */
char *ost_shard_name(ost_arena *arena, const optstate_save_id *id, int rank, int number, bool is_compressed);
char *ost_part_name(ost_arena *arena, const optstate_save_id *id, int rank);
char *ost_failure_name(ost_arena *arena, const optstate_save_id *id);
/* The new manifest, before its rename. While it exists, no rank removes a shard of that save. */
char *ost_pending_name(ost_arena *arena, const optstate_save_id *id);

/* Whether a save writes files of this name. If so, `id` is its id and `rank` the writer, or -1 if it has no rank. */
bool ost_parse_save_name(const char *name, ost_id_text *id, int *rank);

/* Stores a small file so that it appears whole. The folder is not synced. */
OST_FALLIBLE ost_publish_file(ost_arena *arena, const char *folder, const optstate_save_options *options,
                              const char *name, const ost_buffer *contents, optstate_error *error);

#endif
