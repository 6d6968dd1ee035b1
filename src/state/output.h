/* The files that a writer wants, described as runs of bytes and tensors. A writer only describes: sizes are known
 * before anything is written, and the transfer engine then writes all files at once, on threads. */
#ifndef OST_STATE_OUTPUT_H
#define OST_STATE_OUTPUT_H

#include <stdatomic.h>

#include "state/tensor.h"

typedef struct ost_extent ost_extent;

typedef struct ost_output_file {
    ost_arena *arena;
    const char *name; /* relative to the destination; "" when the destination is this one file */
    uint64_t size;    /* so far, which is where the next append goes */
    bool is_marker;   /* it says "whole" (`latest`, `.metadata`, `done`), so it is written once the rest is synced */
    bool is_left_out; /* another process writes it */
    /* If set, its bytes are replaced by the digests of the other extents' blocks; see ost_block_digest. */
    const ost_extent *digests;
    uint64_t block_bytes;
    uint64_t checksum_seed;
    /* If set, the file is written as state/compressor.h says, and this gets its size. `size` is that of its plan. */
    uint64_t *compressed_size;
    ost_extent *first;
    ost_extent *last;
    const struct ost_output_group *group; /* if set, it has no extents until that describes it again */
    struct ost_output_file *next;
} ost_output_file;

/* Start from {.arena = ...}. */
typedef struct ost_output {
    ost_arena *arena;
    ost_output_file *first;
    ost_output_file *last;
    size_t kept_bytes;         /* of memory, in the groups that were kept */
    uint64_t liked_file_bytes; /* if not 0: for a writer that may cut its data into files as it likes */
    /* At a URL a file counts once its last byte is sent. If set, this is asked just before that. */
    optstate_status (*confirm)(void *context, optstate_error *error);
    void *confirm_context;
} ost_output;

/* How much memory the descriptions of groups may take: those that are kept, and those that are being written. */
#define OST_OUTPUT_GROUP_BYTES (8 * OST_MIB)

typedef optstate_status (*ost_describe_fn)(void *context, size_t index, ost_output *output, optstate_error *error);

typedef struct ost_output_group {
    ost_describe_fn describe;
    void *context;
    size_t index;
} ost_output_group;

typedef struct ost_crc_slot {
    uint64_t offset;
    struct ost_crc_slot *next;
} ost_crc_slot;

struct ost_extent {
    uint64_t offset;
    uint64_t size;
    const void *bytes; /* or else */
    const ost_tensor *tensor;
    ost_crc_slot *crc_slots;
    uint32_t crc32;
    uint64_t first_digest; /* the place of its first block among the file's digests, if `is_digested` */
    bool is_digested;
    uint8_t refused;         /* an ost_refused_numbers: what to look for in the tensor on its way through */
    atomic_bool has_refused; /* the answer */
    ost_extent *next;
};

/* `name` may hold folders; they are made. */
OST_FALLIBLE ost_output_add_file(ost_output *output, const char *name, ost_output_file **file, optstate_error *error);
/* Adds the files that `group.describe` adds, with memory from the arena of the output that it is given. Once the groups
 * take much memory, only names and sizes are kept, and it is called again just before its files are written. So it
 * must give the same files each time, and its context must last as long as `output`. */
OST_FALLIBLE ost_output_add_group(ost_output *output, ost_output_group group, optstate_error *error);
/* The bytes are copied. */
OST_FALLIBLE ost_output_bytes(ost_output_file *file, const void *data, size_t size, optstate_error *error);
/* The bytes are borrowed. */
OST_FALLIBLE ost_output_borrowed(ost_output_file *file, const void *data, size_t size, ost_extent **extent,
                                 optstate_error *error);
/* A copy of a buffer, which is checked first. */
OST_FALLIBLE ost_output_buffer(ost_output_file *file, const ost_buffer *buffer, optstate_error *error);
/* The same, but a large buffer's memory is taken over. The buffer is left empty. */
OST_FALLIBLE ost_output_take(ost_output_file *file, ost_buffer *buffer, optstate_error *error);
/* The tensor's elements in row-major order. It must have no gap. `extent` may be NULL. */
OST_FALLIBLE ost_output_tensor(ost_output_file *file, const ost_tensor *tensor, ost_extent **extent,
                               optstate_error *error);
/* All of the file at `path`. */
OST_FALLIBLE ost_output_copy(ost_output_file *file, const char *path, optstate_error *error);
/* Has the extent's CRC-32, computed on its way through, stored over the four bytes at `offset` of the same file.
 * They come after the extent, since a file at a URL is written in order. */
OST_FALLIBLE ost_output_crc32_at(ost_output_file *file, ost_extent *extent, uint64_t offset, optstate_error *error);

/* Without the files that are left out. */
uint64_t ost_output_size(const ost_output *output);
/* Creates, writes and syncs every file under `path`, and the folders. After a failure the caller removes them. */
OST_FALLIBLE ost_output_write(const ost_output *output, const char *path, const optstate_work_options *options,
                              optstate_error *error);

#endif
