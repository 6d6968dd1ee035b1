/* Sources: where the bytes of pieces are. */
#ifndef OST_STATE_SOURCE_H
#define OST_STATE_SOURCE_H

#include "base/value.h"
#include "io/file.h"
#include "optstate/tensor.h"
#include "state/window.h"

typedef enum ost_source_kind {
    OST_SOURCE_FILE, /* opened when read, so any number of them can exist */
    OST_SOURCE_MEMORY,
    OST_SOURCE_STREAM,
    OST_SOURCE_TENSOR, /* another tensor's elements in row-major order */
    OST_SOURCE_ZEROS,
    OST_SOURCE_COMPUTED, /* state/computed.h */
} ost_source_kind;

struct ost_source_reader;

typedef struct ost_read_guard {
    /* From any thread, before `reader` reads the bytes [begin, end). */
    optstate_status (*admit)(const struct ost_read_guard *guard, struct ost_source_reader *reader, uint64_t begin,
                             uint64_t end, optstate_error *error);
} ost_read_guard;

struct ost_gatherer;

/* What one thread keeps for a computation from one call to the next. */
typedef struct ost_workspace {
    const struct ost_computation *owner;
    char *memory;
    size_t capacity;
    int64_t begin; /* the owner's note of what the memory holds; both are 0 for a new owner */
    int64_t end;
} ost_workspace;

typedef struct ost_computation {
    /* Gives the row-major elements [begin, end). */
    optstate_status (*run)(const struct ost_computation *computation, struct ost_gatherer *gatherer,
                           ost_workspace *space, int64_t begin, int64_t end, void *out, optstate_error *error);
    optstate_dtype dtype;
    const ost_tensor *const *inputs; /* sealed. It reads the same elements of each */
    size_t input_count;
} ost_computation;

typedef struct ost_source {
    ost_source_kind kind;
    const char *path; /* the file; for the other kinds, what messages call them */
    uint64_t size;
    const char *location; /* a file's absolute path, since the working folder may change */
    const void *memory;
    optstate_stream stream;
    union {
        const ost_tensor *tensor;
        const ost_computation *computation;
    };
    ost_file_info seen;     /* if it `exists`: a file that no longer matches this is refused */
    uint64_t block_bytes;   /* if not 0, pieces are checksummed in blocks of this size */
    uint64_t checksum_seed; /* ties the checksums to this file */
    uint64_t decoded_size;  /* if not 0, the blocks are compressed, and pieces lie where they would if they were not */
    /* If set, judges each opening of the file; `file` is NULL when it is missing. */
    optstate_status (*check_opened)(const struct ost_source *source, const ost_file *file, optstate_error *error);
    void *context;
    struct ost_read_log *log; /* if set, is told of every read of the file */
    const ost_read_guard *guard;
    const optstate_store *store; /* of a file at a URL, which is always `seen` */
    struct ost_copy *copy;       /* of a file with checksums; state/copies.h */
} ost_source;

static inline ost_file ost_source_url(const ost_source *source) {
    return (ost_file){true, -1, source->location, source->store, source->size, source->seen.stamp};
}

/* The tensors whose elements a read of the source reads at the same positions. NULL past the last. */
static inline const ost_tensor *ost_source_input(const ost_source *source, size_t index) {
    if (source->kind == OST_SOURCE_COMPUTED) {
        return index < source->computation->input_count ? source->computation->inputs[index] : NULL;
    }
    return source->kind == OST_SOURCE_TENSOR && index == 0 ? source->tensor : NULL;
}

/* What a piece's offsets count in. */
static inline uint64_t ost_source_piece_bytes(const ost_source *source) {
    return source->decoded_size ? source->decoded_size : source->size;
}

/* A file as it is now. A missing one is OPTSTATE_CORRUPT. `path` is copied. */
OST_FALLIBLE ost_source_file(ost_arena *arena, const char *path, ost_source **source, optstate_error *error);
/* These borrow their arguments, and return NULL when memory runs out. */
ost_source *ost_source_memory(ost_arena *arena, const char *label, const void *memory, uint64_t size);
ost_source *ost_source_stream(ost_arena *arena, const char *label, const optstate_stream *stream, uint64_t size);

/* Reads a file, memory or a stream, keeping the last few files open. Start from {0}. One for each thread. */
#define OST_OPEN_FILES 16
typedef struct ost_source_reader {
    const ost_source *sources[OST_OPEN_FILES];
    ost_file files[OST_OPEN_FILES];
    unsigned borrowed_slots;
    unsigned next;
    const struct ost_read_ahead *ahead;
    ost_window *window;
} ost_source_reader;

/* The reader's window, which the first call makes. NULL when memory runs out. */
ost_window *ost_source_window(ost_source_reader *reader);

/* The start of a small file's worth of bytes, such as a zip's headers, which are then read a few at a time. */
typedef struct ost_read_ahead {
    const ost_source *source;
    uint64_t offset;
    size_t size;
    uint8_t bytes[2048];
} ost_read_ahead;

/* Fills `ahead` from the start of a range. The reader answers from it until it is closed, or `reader->ahead` is reset.
 */
OST_FALLIBLE ost_source_read_ahead(ost_source_reader *reader, const ost_source *source, uint64_t offset, uint64_t size,
                                   ost_read_ahead *ahead, optstate_error *error);

/* A range that is not inside the source is OPTSTATE_CORRUPT. */
OST_FALLIBLE ost_source_read(ost_source_reader *reader, const ost_source *source, uint64_t offset, void *data,
                             size_t size, optstate_error *error);
void ost_source_reader_close(ost_source_reader *reader);

#endif
