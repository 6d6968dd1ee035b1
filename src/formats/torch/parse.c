/* The bytes of torch.save, where they are a value inside another checkpoint and no file. */
#include "optstate/formats.h"

#include "codecs/torch_file.h"

static optstate_status seal_tensors(ost_arena *arena, const ost_value *value, optstate_error *error) {
    ost_tensor *tensor = ost_value_as_tensor(value);
    if (tensor) {
        return ost_tensor_seal(arena, tensor, error);
    }
    for (size_t i = 0; i < ost_value_count(value); i++) {
        OST_TRY(seal_tensors(arena, value->items[i], error));
    }
    return OPTSTATE_OK;
}

static optstate_status fill(ost_state *state, const void *data, size_t size, optstate_error *error) {
    ost_arena *arena = &state->arena;
    const void *copy = ost_arena_copy(arena, data, size);
    const ost_torch_range range = {copy ? ost_source_memory(arena, "the value", copy, size) : NULL, 0, size};
    OST_NEED(range.source, error);
    ost_torch_file file;
    OST_TRY(ost_torch_load_ranges(state, arena, &range, 1, &file, error));
    OST_TRY(seal_tensors(arena, file.root, error));
    OST_NEED(ost_map_set(arena, state->root, "value", file.root), error);
    return OPTSTATE_OK;
}

optstate_status optstate_torch_parse(const void *data, size_t size, optstate_state **state, optstate_error *error) {
    OST_REQUIRE(data && state, "the bytes and a place for the state", error);
    OST_TRY(optstate_state_create(state, error));
    const optstate_status status = fill(*state, data, size, error);
    if (status != OPTSTATE_OK) {
        optstate_state_close(*state);
        *state = NULL;
    }
    return status;
}
