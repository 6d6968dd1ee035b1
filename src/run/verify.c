#include "run/verify.h"
#include "training/training.h"

#include <string.h>

#include "base/alloc.h"
#include "base/checked.h"
#include "base/pool.h"
#include "formats/registry.h"
#include "optstate/check.h"
#include "run/cut.h"
#include "run/left_out.h"
#include "run/masters.h"
#include "run/replicas.h"
#include "training/placeholders.h"

#define BYTES_A_CHECK (2 * OST_MIB)
#define SAMPLED_MASTER_ELEMS (512 * OST_KIB)
#define SAMPLED_REPLICAS_A_RANK 32
#define REPLICA_SAMPLE_ELEMS 1024

typedef struct slow_check {
    const ost_check *check;
    char *failure;
} slow_check;

/* A weight and its master are read by the scan that compares them, and all other tensors by the first. */
enum {
    TENSORS,
    MASTERS,
    REPLICAS,
    SCAN_COUNT
};

typedef struct verification {
    ost_state *state;
    ost_scan scans[SCAN_COUNT];
    slow_check *checks;
    size_t check_count;
    ost_progress progress;
    ost_value *causes; /* the messages so far, without the tensors' names */
    ost_value *damage;
    bool is_unreadable; /* the first damage is a tensor that cannot be read, which no option gets past */
} verification;

optstate_status ost_verify_not_hollow(const ost_state *state, optstate_error *error) {
    const ost_format *format = ost_format_named(state->format);
    return format ? ost_state_check_not_hollow(state, format->commit_file != NULL, error) : OPTSTATE_OK;
}

static optstate_status list_tensors(const ost_value *leaves, const ost_value *covered, ost_scan *scan,
                                    optstate_error *error) {
    for (size_t i = 0; i < leaves->count; i++) {
        if (ost_value_as_tensor(leaves->items[i]) && !ost_map_find(covered, leaves->keys[i])) {
            const ost_subject *about =
                ost_arena_copy(&scan->arena, &(ost_subject){leaves->keys[i]->text}, sizeof *about);
            OST_NEED(about, error);
            OST_TRY(ost_scan_add(scan, leaves->items[i]->tensor, NULL, about, error));
        }
    }
    return OPTSTATE_OK;
}

static optstate_status list_checks(verification *run, bool (*is_wanted)(const ost_check *check),
                                   optstate_error *error) {
    size_t capacity = 0;
    for (const ost_check *check = run->state->checks; check; check = check->next) {
        if (!is_wanted || is_wanted(check)) {
            OST_NEED(OST_RESERVE(run->checks, capacity, run->check_count + 1), error);
            run->checks[run->check_count++] = (slow_check){check};
        }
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

static optstate_status note_verdict(verification *run, optstate_status verdict, const optstate_error *cause,
                                    optstate_error *error) {
    if (verdict == OPTSTATE_CORRUPT) {
        return note_damage(run, NULL, cause->message, error);
    }
    return verdict == OPTSTATE_OK ? OPTSTATE_OK : OST_FAIL(error, verdict, "%s", cause->message);
}

/* Runs the scans and the checks that are listed. It leaves the masters to be judged. */
static optstate_status find_damage(verification *run, const optstate_work_options *options, optstate_error *error) {
    OST_NEED(run->causes = ost_value_new(&run->state->arena, OPTSTATE_MAP), error);
    OST_NEED(run->damage = ost_value_new(&run->state->arena, OPTSTATE_LIST), error);
    uint64_t total_bytes = 0;
    for (size_t i = 0; i < SCAN_COUNT; i++) {
        total_bytes += run->scans[i].total_bytes;
    }
    for (size_t i = 0; i < run->check_count; i++) {
        total_bytes += run->checks[i].check->bytes;
    }
    run->progress = ost_progress_start(options, total_bytes);
    for (ost_scan *scan = run->scans; scan < run->scans + SCAN_COUNT; scan++) {
        scan->keep_going = true;
        OST_TRY(scan->count ? ost_scan_run(scan, options, &run->progress, error) : OPTSTATE_OK);
        for (size_t i = 0; i < scan->count; i++) {
            const ost_subject *about = scan->spans[i].subject;
            OST_TRY(note_damage(run, about->name, scan->spans[i].failure, error));
        }
        run->is_unreadable = run->damage->count > 0;
    }
    ost_crc_watch_close_logs(run->state->crc_watch);
    const int threads =
        optstate_path_is_url(run->state->path) ? OST_REQUESTS_AT_ONCE / 2 : ost_work_threads(options, BYTES_A_CHECK);
    OST_TRY(ost_pool_run(threads, run->check_count, run_check, run, error));
    for (size_t i = run->check_count; i-- > 0;) { /* the state lists them last first */
        OST_TRY(note_damage(run, NULL, run->checks[i].failure, error));
    }
    optstate_error cause;
    OST_TRY(note_verdict(run, ost_verify_not_hollow(run->state, &cause), &cause, error));
    const ost_format *format = ost_format_named(run->state->format);
    return note_verdict(run,
                        ost_replicas_judge(run->state, &run->scans[REPLICAS], format && format->dates_ranks, &cause),
                        &cause, error);
}

static void release(verification *run) {
    for (size_t i = 0; i < run->check_count; i++) {
        ost_free(run->checks[i].failure);
    }
    ost_free(run->checks);
    for (size_t i = 0; i < SCAN_COUNT; i++) {
        ost_scan_release(&run->scans[i]);
    }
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
    const ost_value *covered = NULL;
    OST_TRY(ost_warn_of_left_out_files(run->state, NULL, "not part of the state, and not checked", error));
    OST_TRY(ost_masters_list(run->state, 0, &run->scans[MASTERS], &covered, error));
    OST_TRY(list_tensors(run->state->leaves, covered, &run->scans[TENSORS], error));
    OST_TRY(ost_replicas_list(run->state, 0, &run->scans[REPLICAS], error));
    OST_TRY(list_checks(run, NULL, error));
    OST_TRY(find_damage(run, options, error));
    OST_TRY(note_damage(run, NULL, optstate_state_partial(run->state), error));
    optstate_error cause;
    return note_verdict(run, ost_masters_judge(&run->scans[MASTERS], &cause), &cause, error);
}

static optstate_status note_cut(verification *run, optstate_error *error) {
    ost_state *state = run->state;
    ost_cut cut;
    OST_TRY(ost_cut_of_state(&state->arena, state, &cut, error));
    if (!cut.is_proved) {
        return cut.cause ? ost_state_warn(state, error, "the save may not have finished: %s", cut.cause) : OPTSTATE_OK;
    }
    const char *text =
        ost_arena_printf(&state->arena, "the save did not finish, and cannot be resumed exactly: %s", cut.cause);
    OST_NEED(text, error);
    return note_damage(run, NULL, text, error);
}

static optstate_status report_on(ost_state *state, const optstate_work_options *options, bool looks_for_cut,
                                 optstate_verify_report *report, optstate_error *error) {
    verification run = {state};
    /* From a URL, the bytes of a zip are not fetched a second time for their CRC. */
    const bool watches = optstate_path_is_url(state->path) && !state->crc_watch;
    OST_TRY(watches ? optstate_state_watch_crcs(state, error) : OPTSTATE_OK);
    optstate_status status = verify(&run, options, error);
    if (watches) {
        ost_state_unwatch_crcs(state);
    }
    status = status == OPTSTATE_OK && looks_for_cut ? note_cut(&run, error) : status;
    *report = (optstate_verify_report){status == OPTSTATE_OK ? run.damage : NULL, has_checksums(state)};
    release(&run);
    return status;
}

optstate_status ost_verify_contents(ost_state *state, const optstate_work_options *options,
                                    optstate_verify_report *report, optstate_error *error) {
    return report_on(state, options, false, report, error);
}

optstate_status optstate_verify(optstate_state *state, const optstate_work_options *options,
                                optstate_verify_report *report, optstate_error *error) {
    if (!state || !state->leaves || !report) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "optstate_verify takes an opened state and a report to fill");
    }
    return report_on(state, options, true, report, error);
}

static bool is_quick(const ost_check *check) {
    return !check->bytes && !check->crcs;
}

static bool is_quick_and_of_weights(const ost_check *check) {
    return is_quick(check) && !check->spares_weights;
}

static optstate_status verify_source(verification *run, const optstate_convert_options *options,
                                     optstate_error *error) {
    ost_state *state = run->state;
    const ost_value *covered = NULL;
    ost_training *training = NULL;
    OST_TRY(ost_training_of(state, &training, error));
    bool takes_optimizer = options->weights_from_master;
    for (size_t i = 0; i < training->optimizer_count; i++) {
        takes_optimizer |= ost_value_count(training->optimizers[i].states) > 0;
    }
    if (!options->weights_from_master && !options->ignore_crcs) {
        OST_TRY(ost_masters_list(state, SAMPLED_MASTER_ELEMS, &run->scans[MASTERS], &covered, error));
    }
    run->scans[REPLICAS].sample_elems = REPLICA_SAMPLE_ELEMS;
    OST_TRY(ost_replicas_list(state, SAMPLED_REPLICAS_A_RANK, &run->scans[REPLICAS], error));
    OST_TRY(list_checks(run, takes_optimizer ? is_quick : is_quick_and_of_weights, error));
    const optstate_work_options quietly = {.threads = options->work.threads,
                                           .memory_bytes = options->work.memory_bytes};
    OST_TRY(find_damage(run, &quietly, error));
    if (run->is_unreadable) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s\nNothing was written", run->damage->items[0]->text);
    }
    if (run->damage->count) {
        return OST_FAIL(
            error, OPTSTATE_CORRUPT,
            "%s\nNothing was written. Use another checkpoint, or to convert this one as it is, pass --ignore-checks",
            run->damage->items[0]->text);
    }
    const optstate_status status = ost_masters_judge(&run->scans[MASTERS], error);
    if (status == OPTSTATE_CORRUPT) {
        ost_error_append(error,
                         "\nNothing was written. Pass --weights master to take the masters, --exclude '*/master' to "
                         "take the weights, or --ignore-checks to keep both");
    }
    return status;
}

optstate_status ost_verify_source(ost_state *state, const optstate_convert_options *options, optstate_error *error) {
    verification run = {state};
    const optstate_status status = verify_source(&run, options, error);
    release(&run);
    return status;
}
