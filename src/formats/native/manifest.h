/* What a manifest says. A rank's part record is a manifest too, of that rank's pieces alone. */
#ifndef OST_NATIVE_MANIFEST_H
#define OST_NATIVE_MANIFEST_H

#include <stdatomic.h>

#include "formats/native/sections.h"
#include "optstate/state.h"
#include "state/tensor.h"

typedef struct ost_shard {
    const char *name;
    int rank;
    uint64_t header_bytes;
    uint64_t header_digest;
    ost_source source; /* has its size, its block size and its seed */
    atomic_bool checked;
    /* While it is being saved. */
    struct ost_output_file *plan;
    bool may_stay; /* so a later save may reuse it */
} ost_shard;

/* One stored piece: a box, whole and in row-major order. */
typedef struct ost_record {
    ost_box box;
    uint64_t shard;
    uint64_t data_offset;
    uint64_t digests_offset;
    bool is_rounded; /* it is stored as fp32, and its tensor has 16 bits */
} ost_record;

static inline bool ost_may_be_rounding(optstate_dtype dtype) {
    return dtype == OPTSTATE_BF16 || dtype == OPTSTATE_F16;
}

/* A tensor's records, on the heap. Start from {0}, and free `numbers`. */
typedef struct ost_records {
    int64_t *numbers; /* for each record: offsets, extents, shard, data offset, digests offset, is_rounded */
    size_t capacity;
    size_t count;
    bool overlapping;
} ost_records;

OPTSTATE_MUST_USE bool ost_records_add(ost_records *records, const ost_record *record);
void ost_records_get(const ost_records *records, int ndim, size_t index, ost_record *record);
/* The piece that a record of `tensor` describes, in `source`. */
ost_piece ost_record_piece(const ost_record *record, const ost_tensor *tensor, const ost_source *source, int rank);

typedef struct ost_page {
    const int64_t *bounds; /* offsets, then extents; NULL for the whole tensor */
    uint64_t offset;       /* in the section of pieces */
    uint64_t size;
    uint64_t digest;
} ost_page;

typedef struct ost_page_list {
    const struct ost_manifest *manifest;
    ost_page *pages;
    size_t count;
    bool overlapping;
} ost_page_list;

typedef struct ost_manifest {
    optstate_save_id id;
    optstate_layout layout; /* `ranks` saved it */
    const char *optimizer;
    ost_shard *shards;
    size_t shard_count;
    ost_value *root;
    ost_value *tensors;  /* a list, in tree order */
    ost_value *warnings; /* of the checkpoint that this one was converted from; a list, or NULL */
    ost_value *metadata; /* the state's, or NULL */
    ost_value *record;   /* the state's, or NULL */
    optstate_health health;
    const char *not_finite; /* the tensor that `health` blames, or NULL */
    uint64_t replaces;      /* at a URL: the stamp of the manifest that was there when the save began, or 0 */
    /* Of a manifest that was read. */
    const char *path;
    ost_sections sections;
    ost_page_list *page_lists; /* one for each tensor */
    const uint8_t *pieces;     /* that section, unless it is large and stays in the file */
} ost_manifest;

/* Gives the records of one tensor after another, or NULL when memory runs out. */
typedef ost_records *(*ost_records_fn)(void *context, uint32_t tensor_number);
/* `tree` is the encoded root. The records are sorted here. */
OST_FALLIBLE ost_manifest_encode(ost_arena *arena, const ost_manifest *manifest, const ost_buffer *tree,
                                 ost_records_fn records_of, void *context, ost_buffer *out, optstate_error *error);

/* Reads all but the pages. The manifest, and its file where that stays open, last as long as the arena. */
OST_FALLIBLE ost_manifest_read(ost_arena *arena, const char *path, ost_manifest **manifest, optstate_error *error);
/* The same, but only as far as the shards. */
OST_FALLIBLE ost_manifest_read_shards(ost_arena *arena, const char *path, ost_manifest **manifest,
                                      optstate_error *error);

typedef optstate_status (*ost_record_fn)(void *context, const ost_record *record, optstate_error *error);
/* Visits the records of every page of the tensor that touches `box`. Each lies inside its tensor and its shard. */
OST_FALLIBLE ost_manifest_find(const ost_page_list *list, const ost_tensor *tensor, const ost_box *box,
                               ost_record_fn visit, void *context, optstate_error *error);

/* The id of the save that is committed in `folder`; zeros if there is no manifest. */
OST_FALLIBLE ost_committed_id(ost_arena *arena, const char *folder, optstate_save_id *id, optstate_error *error);

static inline bool ost_same_id(const optstate_save_id *a, const optstate_save_id *b) {
    return memcmp(a->bytes, b->bytes, sizeof a->bytes) == 0;
}

/* The keys of the layout's fields, in the struct's order. */
#define OST_LAYOUT_KEYS \
    { "ranks", "dp", "tp", "pp", "ep", "zero_stage" }
#define OST_PAGE_RECORDS 64
/* Goes before each of the manifest's warnings, when it is opened. */
#define OST_INHERITED "from the checkpoint that this one was converted from: "

#endif
