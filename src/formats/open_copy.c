#include "formats/open_copy.h"

#include "formats/registry.h"
#include "io/open_log.h"

optstate_status ost_copy_compare(ost_state *state, const ost_format *format, const ost_input *input,
                                 ost_likeness *likeness, optstate_error *error) {
    ost_state *copy = NULL;
    optstate_error cause;
    *likeness = (ost_likeness){0};
    OST_TRY(optstate_state_create(&copy, error));
    ost_open_log *log = ost_open_log_swap(NULL); /* nothing of the copy goes into the state */
    optstate_status status = format->read(copy, input, &cause);
    if (status == OPTSTATE_OK) {
        status = ost_weights_compare(&state->arena, state->root, ost_value_item(copy->root, 0), likeness, &cause);
    }
    ost_open_log_swap(log);
    if (status == OPTSTATE_CORRUPT || status == OPTSTATE_UNSUPPORTED) {
        status = OPTSTATE_OK;
        *likeness = (ost_likeness){0};
    }
    const bool is_kept =
        !likeness->different || (likeness->different = ost_arena_strdup(&state->arena, likeness->different));
    optstate_state_close(copy);
    OST_NEED(is_kept, error);
    return status == OPTSTATE_OK ? OPTSTATE_OK : OST_FAIL(error, status, "%s", cause.message);
}

optstate_status ost_copy_check_exports(ost_state *state, const ost_format *format, const ost_input *input,
                                       optstate_error *error) {
    for (size_t i = 0; input->entries && ost_format_at(i); i++) {
        const ost_format *other = ost_format_at(i);
        ost_bid bid = OST_BID_NO;
        ost_likeness likeness = {0};
        if (other->holds == OST_HOLDS_MODEL && other != format && !ost_format_wraps(format, other)) {
            OST_TRY(other->probe(&state->arena, input, &bid, error));
        }
        OST_TRY(bid == OST_BID_NO ? OPTSTATE_OK : ost_copy_compare(state, other, input, &likeness, error));
        if (!ost_likeness_is_proved(&likeness)) {
            ost_format_set_rivalry(error, input->path, format, other);
            ost_error_append(error, ". Their weights are not the same: %s %s",
                             likeness.different ? likeness.different : "no name",
                             likeness.different ? "differs" : "is in both");
            return OPTSTATE_BAD_ARGUMENT;
        }
    }
    return OPTSTATE_OK;
}
