/* What optstate/tensor.h says about a tensor. held.c and load.c have its pieces. */
#include "state/planner.h"
#include "state/state.h"

optstate_dtype optstate_tensor_dtype(const optstate_tensor *tensor) {
    return tensor ? tensor->dtype : OPTSTATE_DTYPE_NONE;
}

int optstate_tensor_ndim(const optstate_tensor *tensor) {
    return tensor ? tensor->ndim : 0;
}

const int64_t *optstate_tensor_shape(const optstate_tensor *tensor) {
    return tensor ? tensor->shape : NULL;
}

int64_t optstate_tensor_elems(const optstate_tensor *tensor) {
    return tensor ? tensor->elems : 0;
}

const optstate_value *optstate_tensor_attributes(const optstate_tensor *tensor) {
    return tensor ? tensor->attributes : NULL;
}

typedef struct place_visitor {
    optstate_place_fn visit;
    void *context;
} place_visitor;

static optstate_status visit_place(void *context, const ost_piece *piece, optstate_error *error) {
    (void)error;
    const place_visitor *visitor = context;
    const bool stored = piece->source->kind != OST_SOURCE_MEMORY && piece->source->kind != OST_SOURCE_ZEROS;
    const optstate_place place = {piece->box.offset, piece->box.extent, stored ? piece->source->path : NULL,
                                  piece->rank};
    visitor->visit(visitor->context, &place);
    return OPTSTATE_OK;
}

optstate_status optstate_tensor_places(const optstate_tensor *tensor, optstate_place_fn visit, void *context,
                                       optstate_error *error) {
    OST_REQUIRE(tensor && visit, "a tensor and a function", error);
    const ost_box whole = ost_tensor_box(tensor);
    return ost_plan_overlaps(tensor, &whole, visit_place, &(place_visitor){visit, context}, error);
}

optstate_status optstate_tensor_create(optstate_state *state, optstate_dtype dtype, int ndim, const int64_t *shape,
                                       optstate_tensor **tensor, optstate_error *error) {
    OST_REQUIRE(state && tensor && (shape || ndim == 0), "a state, a shape and a place for the tensor", error);
    const optstate_status status = ost_tensor_create(&state->arena, dtype, ndim, shape, tensor, error);
    if (status != OPTSTATE_CORRUPT) {
        return status;
    }
    return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "no tensor has the shape %s", ost_shape_format(ndim, shape).text);
}

optstate_status optstate_tensor_set_attribute(optstate_state *state, optstate_tensor *tensor, const char *key,
                                              optstate_value *value, optstate_error *error) {
    OST_REQUIRE(state && tensor && key, "a state, a tensor and a key", error);
    OST_NEED(ost_attribute_set(&state->arena, tensor, key, value), error);
    return OPTSTATE_OK;
}
