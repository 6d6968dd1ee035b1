/* optstate_reads_identify: which stored bytes a read would give, without reading them. */
#include <string.h>

#include "base/hash.h"
#include "state/held.h"
#include "state/planner.h"
#include "state/transfer.h"

typedef struct origin {
    uint64_t hash;
    bool is_in_files;
    int depth;
} origin;

static void add_numbers(origin *found, const int64_t *numbers, size_t count) {
    found->hash = ost_hash(numbers, count * sizeof *numbers, found->hash);
}

static void add_box(origin *found, const ost_box *box) {
    add_numbers(found, box->offset, (size_t)box->ndim);
    add_numbers(found, box->extent, (size_t)box->ndim);
}

static void add_file(origin *found, const ost_source *file) {
    /* A seed names one file of one save, wherever a host keeps its copy. */
    const int64_t facts[] = {(int64_t)file->size,
                             (int64_t)(file->block_bytes ? file->checksum_seed : file->seen.stamp)};
    add_numbers(found, facts, OST_COUNT_OF(facts));
    if (!file->block_bytes) {
        const char *path = file->location ? file->location : file->path;
        found->hash = ost_hash(path, strlen(path), found->hash);
    }
}

static optstate_status add_piece(void *context, const ost_piece *piece, optstate_error *error);

static optstate_status add_tensor(origin *found, const ost_tensor *tensor, const ost_box *box, optstate_error *error) {
    const int64_t dtype = tensor->dtype;
    add_numbers(found, &dtype, 1);
    add_box(found, box);
    return ost_plan_overlaps(tensor, box, add_piece, found, error);
}

static optstate_status add_piece(void *context, const ost_piece *piece, optstate_error *error) {
    origin *found = context;
    const ost_source *source = piece->source;
    const int64_t facts[] = {source->kind, piece->dtype, (int64_t)piece->byte_offset};
    add_numbers(found, facts, OST_COUNT_OF(facts));
    add_box(found, &piece->box);
    add_numbers(found, piece->strides, (size_t)piece->box.ndim);
    if (source->kind == OST_SOURCE_FILE) {
        add_file(found, source);
    } else if (source->kind == OST_SOURCE_TENSOR && found->depth < OST_GATHER_DEPTH) {
        const ost_box whole = ost_tensor_box(source->tensor);
        found->depth++;
        OST_TRY(add_tensor(found, source->tensor, &whole, error));
        found->depth--;
    } else if (source->kind != OST_SOURCE_ZEROS) {
        found->is_in_files = false;
    }
    return OPTSTATE_OK;
}

optstate_status optstate_reads_identify(const optstate_read *reads, size_t count, uint64_t *ids,
                                        optstate_error *error) {
    OST_REQUIRE((reads && ids) || count == 0, "its reads and room for their ids", error);
    for (size_t i = 0; i < count; i++) {
        ost_region region;
        OST_TRY(ost_region_of(reads[i].tensor, &reads[i].into, true, &region, error));
        origin found = {.is_in_files = true};
        const int64_t wanted[] = {region.dtype, region.begin, region.end};
        add_numbers(&found, wanted, OST_COUNT_OF(wanted));
        OST_TRY(add_tensor(&found, reads[i].tensor, &region.box, error));
        ids[i] = found.is_in_files ? found.hash | 1 : 0;
    }
    return OPTSTATE_OK;
}
