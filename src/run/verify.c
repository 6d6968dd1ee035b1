#include <string.h>

#include "base/alloc.h"
#include "base/checked.h"
#include "base/pool.h"
#include "formats/registry.h"
#include "optstate/check.h"
#include "run/left_out.h"
#include "run/scan.h"
#include "state/planner.h"
#include "state/state.h"
#include "state/view.h"

#define BYTES_A_CHECK (2 * OST_MIB)

/* What a job reads: a tensor, or one replica of a part of it beside that part. */
typedef struct subject {
    const char *name;
    const ost_piece *replica;
} subject;

typedef struct slow_check {
    const ost_check *check;
    char *failure;
} slow_check;

typedef struct verification {
    ost_state *state;
    ost_scan scan;
    slow_check *checks;
    size_t check_count;
    ost_progress progress;
    ost_value *causes; /* the messages so far, without the tensors' names */
    ost_value *damage;
    const char *name; /* of the tensor whose replicas are being listed */
    const ost_tensor *tensor;
} verification;

static void compare_replica(const void *context, const ost_span *span, const void *const data[2], int64_t first,
                            size_t elems) {
    (void)context;
    (void)first;
    bool *differs = span->result;
    *differs |=
        span->tensors[1] && memcmp(data[0], data[1], elems * optstate_dtype_bytes(span->tensors[0]->dtype)) != 0;
}

static optstate_status add_job(verification *run, const ost_tensor *first, const ost_tensor *second,
                               const ost_piece *replica, optstate_error *error) {
    subject *about = OST_NEW(&run->scan.arena, subject, 1);
    OST_NEED(about, error);
    about->name = run->name;
    OST_NEED(!replica || (about->replica = ost_arena_copy(&run->scan.arena, replica, sizeof *replica)), error);
    return ost_scan_add(&run->scan, first, second, about, error);
}

static optstate_status add_replica(void *context, const ost_piece *piece, optstate_error *error) {
    verification *run = context;
    ost_arena *arena = &run->scan.arena;
    ost_piece alone = *piece;
    memset(alone.box.offset, 0, sizeof alone.box.offset);
    ost_tensor *used = NULL;
    ost_tensor *replica = NULL;
    OST_TRY(ost_view_slice(arena, run->tensor, &piece->box, &used, error));
    OST_TRY(ost_tensor_create(arena, used->dtype, used->ndim, used->shape, &replica, error));
    OST_TRY(ost_tensor_add(arena, replica, &alone, error));
    OST_TRY(ost_tensor_seal(arena, used, error));
    OST_TRY(ost_tensor_seal(arena, replica, error));
    return add_job(run, used, replica, piece, error);
}

static optstate_status list_work(verification *run, optstate_error *error) {
    const ost_value *leaves = run->state->leaves;
    for (size_t i = 0; i < leaves->count; i++) {
        run->name = leaves->keys[i]->text;
        run->tensor = ost_value_as_tensor(leaves->items[i]);
        if (run->tensor) {
            const ost_box whole = ost_tensor_box(run->tensor);
            OST_TRY(add_job(run, run->tensor, NULL, NULL, error));
            OST_TRY(ost_plan_replicas(run->tensor, &whole, add_replica, run, error));
        }
    }
    size_t capacity = 0;
    for (const ost_check *check = run->state->checks; check; check = check->next) {
        OST_NEED(OST_RESERVE(run->checks, capacity, run->check_count + 1), error);
        run->checks[run->check_count++] = (slow_check){check};
    }
    return OPTSTATE_OK;
}

static optstate_status run_check(void *context, size_t task, int worker, optstate_error *error) {
    (void)worker;
    verification *run = context;
    slow_check *slow = &run->checks[task];
    optstate_error failure;
    const optstate_status status = slow->check->run(slow->check->context, &run->progress, &failure);
    if (status == OPTSTATE_CORRUPT) {
        OST_NEED(slow->failure = ost_strdup(failure.message), error);
        return OPTSTATE_OK;
    }
    return status == OPTSTATE_OK ? OPTSTATE_OK : OST_FAIL(error, status, "%s", failure.message);
}

/* A file that is gone fails every tensor in it with the same words, and is reported once. */
static optstate_status note_damage(verification *run, const char *name, const char *cause, optstate_error *error) {
    ost_arena *arena = &run->state->arena;
    if (!cause || ost_map_get(run->causes, cause)) {
        return OPTSTATE_OK;
    }
    const char *text = name && !strstr(cause, name) ? ost_arena_printf(arena, "%s: %s", name, cause) : cause;
    ost_value *message = text ? ost_value_string(arena, text) : NULL;
    OST_NEED(ost_map_set(arena, run->causes, cause, message) && ost_list_append(arena, run->damage, message), error);
    return OPTSTATE_OK;
}

static optstate_status collect_findings(verification *run, optstate_error *error) {
    const char *warned_of = NULL;
    for (size_t i = 0; i < run->scan.count; i++) {
        const ost_span *span = &run->scan.spans[i];
        const subject *about = span->subject;
        OST_TRY(note_damage(run, about->name, span->failure, error));
        if (*(const bool *)span->result && about->name != warned_of) {
            OST_TRY(ost_state_warn(run->state, error,
                                   "the ranks' copies of %s differ: that in %s is not the one of the lowest rank, "
                                   "which is used",
                                   about->name, about->replica->source->path));
            warned_of = about->name;
        }
    }
    for (size_t i = run->check_count; i-- > 0;) { /* the state lists them last first */
        OST_TRY(note_damage(run, NULL, run->checks[i].failure, error));
    }
    return OPTSTATE_OK;
}

/* A check that reads no bytes compares something else, such as the ranks' counts. */
static bool has_checksums(const ost_state *state) {
    const ost_check *check = state->checks;
    while (check && !check->bytes) {
        check = check->next;
    }
    const ost_format *format = ost_format_named(state->format);
    return check || (format && format->has_checksums);
}

static optstate_status verify(verification *run, const optstate_work_options *options, optstate_error *error) {
    OST_NEED(run->causes && run->damage, error);
    OST_TRY(ost_warn_of_left_out_files(run->state, NULL, "not part of the state, and not checked", error));
    OST_TRY(list_work(run, error));
    uint64_t total_bytes = run->scan.total_bytes;
    for (size_t i = 0; i < run->check_count; i++) {
        total_bytes += run->checks[i].check->bytes;
    }
    run->progress = ost_progress_start(options, total_bytes);
    OST_TRY(ost_scan_run(&run->scan, options, &run->progress, error));
    OST_TRY(ost_pool_run(ost_work_threads(options, BYTES_A_CHECK), run->check_count, run_check, run, error));
    return collect_findings(run, error);
}

optstate_status optstate_verify(optstate_state *state, const optstate_work_options *options,
                                optstate_verify_report *report, optstate_error *error) {
    if (!state || !state->leaves || !report) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "optstate_verify takes an opened state and a report to fill");
    }
    verification run = {
        .state = state,
        .scan = {.visit = compare_replica, .result_bytes = sizeof(bool), .keep_going = true},
        .causes = ost_value_new(&state->arena, OPTSTATE_MAP),
        .damage = ost_value_new(&state->arena, OPTSTATE_LIST),
    };
    const optstate_status status = verify(&run, options, error);
    *report = (optstate_verify_report){status == OPTSTATE_OK ? run.damage : NULL, has_checksums(state)};
    for (size_t i = 0; i < run.check_count; i++) {
        ost_free(run.checks[i].failure);
    }
    ost_free(run.checks);
    ost_scan_release(&run.scan);
    return status;
}
