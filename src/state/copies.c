#include "state/copies.h"

#include "state/state.h"

bool ost_copy_has_failed(ost_copy *copy, optstate_status status) {
    const bool is_its_fault = status == OPTSTATE_CORRUPT || (status == OPTSTATE_IO && !copy->source->store);
    if (is_its_fault) {
        copy->has_failed = true;
    }
    return is_its_fault;
}

optstate_status optstate_state_report_reads(optstate_state *state, const optstate_value **bytes,
                                            optstate_error *error) {
    OST_REQUIRE(state && bytes, "a state, and a place for the map", error);
    ost_arena *arena = &state->arena;
    ost_value *places = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(*bytes = places, error);
    for (size_t i = 0; i < state->copy_count; i++) {
        const ost_copy *copy = &state->copies[i];
        const int64_t sum = ost_value_int_or(ost_map_get(places, copy->place), 0) + (int64_t)copy->read_bytes;
        OST_NEED(!copy->read_bytes || ost_map_set(arena, places, copy->place, ost_value_int(arena, sum)), error);
        if (copy->has_failed) {
            OST_TRY(ost_state_warn(state, error, "%s is damaged, so another host's copy was read; check that disk",
                                   copy->source->path));
        }
    }
    return OPTSTATE_OK;
}
