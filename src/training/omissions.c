#include "training/omissions.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/text.h"
#include "training/training.h"

/* Warns, and keeps the text in `*notes` under `key`, or under itself. */
__attribute__((format(printf, 4, 0))) static optstate_status note(ost_state *state, ost_value **notes, const char *key,
                                                                  const char *format, va_list arguments,
                                                                  optstate_error *error) {
    char text[sizeof error->message];
    vsnprintf(text, sizeof text, format, arguments);
    *notes = *notes ? *notes : ost_value_new(&state->arena, OPTSTATE_MAP);
    OST_NEED(*notes && ost_map_set(&state->arena, *notes, key ? key : text, ost_value_string(&state->arena, text)),
             error);
    return ost_state_warn(state, error, "%s", text);
}

optstate_status ost_state_note_unread(ost_state *state, const char *name, optstate_error *error, const char *format,
                                      ...) {
    OST_NEED(name, error);
    va_list arguments;
    va_start(arguments, format);
    const optstate_status status = note(state, &state->unread, name, format, arguments, error);
    va_end(arguments);
    return status;
}

optstate_status ost_state_refuse_unread(const ost_state *state, bool weights_only, optstate_error *error) {
    for (size_t i = 0; i < ost_value_count(state->unread); i++) {
        const char *name = state->unread->keys[i]->text;
        if (!weights_only || !(ost_starts_with(name, OST_OPTIMIZER "/") || ost_starts_with(name, OST_TRAINER "/"))) {
            return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                            "a conversion of %s would not be whole: %s\nTo convert what was read, pass --exclude '%s'",
                            state->path, state->unread->items[i]->text, name);
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_state_note_rank_file(ost_state *state, optstate_error *error) {
    return state->rank_file ? ost_state_note_unread(state, OST_OTHER_PARTS, error,
                                                    "%s holds only one rank's part of a sharded checkpoint; for the "
                                                    "whole, pass the checkpoint's folder, with all ranks' files in it",
                                                    state->rank_file)
                            : OPTSTATE_OK;
}

const char *optstate_state_partial(const optstate_state *state) {
    return state && state->rank_file ? ost_value_as_string(ost_map_get(state->unread, OST_OTHER_PARTS)) : NULL;
}

static optstate_status report_damage(const void *message, ost_progress *progress, optstate_error *error) {
    (void)progress;
    return OST_FAIL(error, OPTSTATE_CORRUPT, "%s", (const char *)message);
}

optstate_status ost_state_note_damage(ost_state *state, bool spares_weights, optstate_error *error, const char *format,
                                      ...) {
    ost_value *kept = NULL;
    va_list arguments;
    va_start(arguments, format);
    const optstate_status status = note(state, &kept, NULL, format, arguments, error);
    va_end(arguments);
    OST_TRY(status);
    return ost_state_add_check(
        state, &(ost_check){report_damage, kept->items[0]->text, .spares_weights = spares_weights}, error);
}

optstate_status ost_state_note_unmatched(ost_state *state, optstate_error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const optstate_status status = note(state, &state->unmatched, NULL, format, arguments, error);
    va_end(arguments);
    return status;
}

optstate_status ost_state_refuse_unmatched(const ost_state *a, const ost_state *b, optstate_error *error) {
    for (size_t i = 0; i < ost_value_count(a->unmatched); i++) {
        if (ost_map_find(b->unmatched, a->unmatched->keys[i])) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "%s: %s. Correct it or take it out; `optstate inspect` lists the names", a->path,
                            a->unmatched->items[i]->text);
        }
    }
    return OPTSTATE_OK;
}
