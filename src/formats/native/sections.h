/* The container of manifests and part records: a header with a table of checksummed sections. */
#ifndef OST_NATIVE_SECTIONS_H
#define OST_NATIVE_SECTIONS_H

#include "base/buffer.h"
#include "base/cursor.h"
#include "io/file.h"
#include "optstate/save.h"

#define OST_NATIVE_MAGIC "OPTSTATE"
/* A checkpoint has the later version only if it has compressed shards. */
#define OST_PLAIN_VERSION 1
#define OST_COMPRESSED_VERSION 2
#define OST_MOST_SECTIONS 64

/* The sections that this version knows, in the order that it writes them. */
enum {
    OST_SECTION_INFO,
    OST_SECTION_FILES,
    OST_SECTION_TREE,
    OST_SECTION_INDEX,
    OST_SECTION_PIECES,
    OST_SECTION_COUNT
};

typedef struct ost_section {
    char tag[4];
    uint32_t flags;
    uint64_t offset;
    uint64_t size;
    uint64_t digest;
} ost_section;

typedef struct ost_sections {
    ost_file file;
    optstate_save_id id;
    uint32_t version;
    uint32_t count;
    ost_section table[OST_MOST_SECTIONS];
    const ost_section *known[OST_SECTION_COUNT];
} ost_sections;

void ost_sections_write(ost_buffer *out, const optstate_save_id *id, uint32_t version, const ost_buffer *contents);

/* Reads and checks the header. The caller closes `sections->file`, after a failure too. */
OST_FALLIBLE ost_sections_open(const char *path, ost_sections *sections, optstate_error *error);
OST_FALLIBLE ost_section_read(ost_arena *arena, const ost_sections *sections, const ost_section *section,
                              ost_cursor *contents, optstate_error *error);
/* OPTSTATE_CORRUPT, naming `path`, unless the bytes have this digest. */
OST_FALLIBLE ost_check_digest(const char *path, const void *data, size_t size, uint64_t digest, optstate_error *error);
/* The same for the first bytes of a file. */
OST_FALLIBLE ost_check_head(const char *path, const ost_file *file, uint64_t size, uint64_t digest,
                            optstate_error *error);

#endif
