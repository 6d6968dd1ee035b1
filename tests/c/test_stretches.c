#include <sched.h>
#include <stdatomic.h>

#include "base/checked.h"
#include "state/progress.h"
#include "state/stretches.h"
#include "support/testing.h"

enum {
    TASKS = 1000
};

typedef struct record {
    uint64_t bytes[TASKS];
    atomic_int runs[TASKS];
    int workers[TASKS];
    size_t first_failure;
    atomic_int waiting;
} record;

static uint64_t bytes_of(const void *context, size_t task) {
    return ((const record *)context)->bytes[task];
}

static optstate_status note_run(void *context, size_t task, int worker, optstate_error *error) {
    record *seen = context;
    seen->runs[task]++;
    seen->workers[task] = worker;
    sched_yield();
    return task < seen->first_failure ? OPTSTATE_OK : OST_FAIL(error, OPTSTATE_IO, "task %zu", task);
}

static void every_task_runs_once_whatever_the_sizes(UNUSED void **state) {
    static const uint64_t SIZES[][2] = {{0, 0}, {1, 1}, {OST_GIB, 4}, {0, OST_GIB}};
    for (size_t variant = 0; variant < OST_COUNT_OF(SIZES); variant++) {
        for (size_t count = 0; count <= TASKS; count = count * 10 + 1) {
            record seen = {.first_failure = TASKS};
            for (size_t i = 0; i < count; i++) {
                seen.bytes[i] = SIZES[variant][i % 7 != 0];
            }
            assert_ok(ost_run_in_stretches(3, count, bytes_of, note_run, &seen, &test_error));
            for (size_t i = 0; i < TASKS; i++) {
                assert_int_equal(seen.runs[i], i < count);
            }
        }
    }
}

static void neighbours_share_a_thread_and_the_first_failure_is_reported(UNUSED void **state) {
    record seen = {.first_failure = 700};
    for (size_t i = 0; i < TASKS; i++) {
        seen.bytes[i] = OST_MIB;
    }
    assert_fails(ost_run_in_stretches(4, TASKS, bytes_of, note_run, &seen, &test_error), OPTSTATE_IO, "task 700");
    int changes = 0;
    for (size_t i = 1; i < seen.first_failure; i++) {
        changes += seen.workers[i] != seen.workers[i - 1];
    }
    assert_in_range(changes, 0, 10);
}

/* Ends only if the two large tasks run at once. */
static optstate_status meet(void *context, size_t task, UNUSED int worker, UNUSED optstate_error *error) {
    record *seen = context;
    for (seen->waiting += task < 2; task < 2 && seen->waiting < 2;) {
        sched_yield();
    }
    return OPTSTATE_OK;
}

static void large_tasks_among_small_ones_go_to_different_threads(UNUSED void **state) {
    record seen = {.bytes = {8 * OST_MIB, 8 * OST_MIB, 4, 4, 4}};
    assert_ok(ost_run_in_stretches(2, TASKS, bytes_of, meet, &seen, &test_error));
    assert_int_equal(seen.waiting, 2);
}

static bool refuse_once(void *calls, UNUSED uint64_t done_bytes, UNUSED uint64_t total_bytes) {
    return ++*(int *)calls != 2;
}

static void one_refusal_cancels_all_later_work(UNUSED void **state) {
    int calls = 0;
    const optstate_work_options options = {.progress = refuse_once, .progress_context = &calls};
    ost_progress progress = ost_progress_start(&options, 3);
    assert_ok(ost_progress_add(&progress, 1, &test_error));
    assert_fails(ost_progress_add(&progress, 1, &test_error), OPTSTATE_CANCELLED, "cancelled");
    assert_fails(ost_progress_add(&progress, 1, &test_error), OPTSTATE_CANCELLED, "cancelled");
    assert_int_equal(calls, 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_once_whatever_the_sizes),
        cmocka_unit_test(neighbours_share_a_thread_and_the_first_failure_is_reported),
        cmocka_unit_test(large_tasks_among_small_ones_go_to_different_threads),
        cmocka_unit_test(one_refusal_cancels_all_later_work),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
