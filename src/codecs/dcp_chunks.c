/* Reading the chunks that a distributed checkpoint's metadata lists. */
#include <inttypes.h>

#include "base/checked.h"
#include "codecs/dcp.h"
#include "state/view.h"

/* How many chunks' pickles are in memory at once. */
#define BATCH_CHUNKS 2048

static optstate_status paste_chunk(ost_dcp_index *index, size_t position, const ost_torch_file *file,
                                   optstate_error *error) {
    const ost_dcp_chunk *chunk = &index->chunks[position];
    const ost_dcp_item *item = &index->items[chunk->item];
    ost_tensor *stored = ost_value_as_tensor(file->root);
    if (!stored || stored->dtype != item->tensor->dtype ||
        !ost_tensor_has_shape(stored, item->tensor->ndim, chunk->extent)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s: byte %" PRIu64
                        " should start a chunk of %s with dtype %s and shape %s, and does not. The "
                        "file is damaged, or from another save",
                        file->path, index->ranges[position].offset, item->key,
                        optstate_dtype_torch_name(item->tensor->dtype),
                        ost_shape_format(item->tensor->ndim, chunk->extent).text);
    }
    ost_tensor_set_rank(stored, chunk->rank);
    return ost_view_paste(&index->state->arena, item->tensor, chunk->offset, stored, NULL, error);
}

/* Moves the tensors inside a copied value from the scratch arena to `arena`. */
static optstate_status keep_tensors(ost_arena *arena, ost_value *value, optstate_error *error) {
    if (value->kind == OPTSTATE_TENSOR) {
        return ost_view_cast(arena, value->tensor, value->tensor->dtype, &value->tensor, error);
    }
    for (size_t i = 0; i < ost_value_count(value); i++) {
        OST_TRY(keep_tensors(arena, value->items[i], error));
        OST_TRY(ost_value_has_keys(value) ? keep_tensors(arena, value->keys[i], error) : OPTSTATE_OK);
    }
    return OPTSTATE_OK;
}

static optstate_status take_chunk(ost_dcp_index *index, size_t position, const ost_torch_file *file,
                                  optstate_error *error) {
    const ost_dcp_chunk *chunk = &index->chunks[position];
    ost_value *by_rank = index->items[chunk->item].by_rank;
    if (!by_rank) {
        return paste_chunk(index, position, file, error);
    }
    ost_arena *arena = &index->state->arena;
    ost_value *value = ost_value_copy(arena, file->root);
    OST_NEED(ost_map_put(arena, by_rank, ost_value_int(arena, chunk->rank), value), error);
    return keep_tensors(arena, value, error);
}

static optstate_status read_batch(ost_dcp_index *index, size_t first, size_t count, optstate_error *error) {
    ost_arena scratch = {0};
    optstate_status status = OPTSTATE_OK;
    ost_torch_file *files = OST_NEW(&scratch, ost_torch_file, count);
    OST_NEED_CLEANUP(files, error);
    OST_TRY_CLEANUP(ost_torch_load_ranges(index->state, &scratch, index->ranges + first, count, files, error));
    for (size_t i = 0; i < count; i++) {
        OST_TRY_CLEANUP(take_chunk(index, first + i, &files[i], error));
    }
cleanup:
    ost_arena_release(&scratch);
    return status;
}

optstate_status ost_dcp_read_chunks(ost_dcp_index *index, optstate_error *error) {
    for (size_t first = 0; first < index->chunk_count; first += BATCH_CHUNKS) {
        OST_TRY(read_batch(index, first, OST_MIN(BATCH_CHUNKS, index->chunk_count - first), error));
    }
    return OPTSTATE_OK;
}
