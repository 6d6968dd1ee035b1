/* optstate_tensor_grow. */
#include <inttypes.h>

#include "state/state.h"
#include "state/view.h"

optstate_status optstate_tensor_grow(optstate_state *state, const optstate_tensor *tensor, int64_t rows,
                                     optstate_dtype dtype, const optstate_piece *pieces, size_t count,
                                     optstate_tensor **grown, optstate_error *error) {
    OST_REQUIRE(state && tensor && grown && (pieces || !count), "a state, its tensor, and a place for the result",
                error);
    if (tensor->ndim == 0 || rows <= tensor->shape[0]) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "a tensor of shape %s cannot grow to %" PRId64 " rows",
                        ost_shape_format(tensor->ndim, tensor->shape).text, rows);
    }
    ost_arena *arena = &state->arena;
    ost_box added = ost_tensor_box(tensor);
    added.extent[0] = rows;
    OST_TRY(ost_tensor_create(arena, dtype ? dtype : tensor->dtype, tensor->ndim, added.extent, grown, error));
    added.offset[0] = tensor->shape[0];
    added.extent[0] = rows - tensor->shape[0];
    ost_value *leaves = state->leaves; /* the tree does not change */
    optstate_status status = OPTSTATE_OK;
    for (size_t i = 0; i < count && status == OPTSTATE_OK; i++) {
        status = pieces[i].offset && pieces[i].offset[0] >= added.offset[0]
                     ? optstate_tensor_add_piece(state, *grown, &pieces[i], error)
                     : OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "a piece of a grown tensor must lie in its new rows");
    }
    state->leaves = leaves;
    OST_TRY(status);
    /* Of pieces that overlap, the first to arrive wins. */
    OST_TRY(tensor->elems ? ost_view_paste(arena, *grown, NULL, tensor, NULL, error) : OPTSTATE_OK);
    OST_TRY((*grown)->elems ? ost_view_paste_zeros(arena, *grown, &added, error) : OPTSTATE_OK);
    (*grown)->attributes = tensor->attributes;
    return ost_tensor_seal(arena, *grown, error);
}
