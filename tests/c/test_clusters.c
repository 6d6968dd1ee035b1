/* The local tier and shared conversions, while any call or allocation may fail. */
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "io/folder.h"
#include "io/hook.h"
#include "optstate/check.h"
#include "optstate/convert.h"
#include "optstate/run.h"
#include "support/allocations.h"
#include "support/sample_run.h"
#include "support/testing.h"

#define STEP 7
#define SOURCE OST_SOURCE_DIR "/tests/corpus/deepspeed-zero2-bf16-dp3/checkpoint"

static atomic_int calls_left;
static const char *failing_folder;

static int fail_io(ost_io_call *call) {
    return call->path && strstr(call->path, failing_folder) && --calls_left == 0 ? ENOSPC : 0;
}

/* Returns whether the local part was written. */
static bool save_to_both(const char *folder, const char *local) {
    static sample data;
    optstate_state *state = NULL;
    optstate_saver *saver = NULL;
    optstate_save_options options = {.id = {{1}}, .part_only = true, .local_path = local};
    bool goes_on = false;
    sample_fill(&data, STEP);
    assert_ok(sample_state(&data, STEP, 0, 1, &state, &test_error));
    assert_ok(optstate_saver_create(&saver, &test_error));
    assert_ok(optstate_saver_start(saver, state, folder, &options, &test_error));
    const optstate_status status = optstate_saver_wait_local(saver, &goes_on, &test_error);
    assert_true(goes_on);
    assert_ok(optstate_saver_wait(saver, &test_error));
    assert_ok(optstate_save_commit(folder, &options, &test_error));
    optstate_saver_destroy(saver);
    optstate_state_close(state);
    return status == OPTSTATE_OK;
}

static void no_failure_of_the_local_disk_costs_the_durable_save(UNUSED void **state) {
    int failures = 0, step = 0;
    failing_folder = "/local-";
    for (int nth = 1; nth == 1 || calls_left <= 0; nth++) {
        calls_left = nth;
        ost_io_set_hook(fail_io);
        const bool has_local = save_to_both(test_path("run-%d", nth), test_path("local-%d", nth));
        ost_io_set_hook(NULL);
        failures += !has_local;
        assert_ok(sample_load(test_path("run-%d", nth), &step, &test_error));
        assert_int_equal(step, STEP);
        const optstate_save_options options = {.id = {{1}}};
        assert_int_equal(optstate_save_commit(test_path("local-%d", nth), &options, NULL) == OPTSTATE_OK, has_local);
    }
    assert_true(failures > 5);
}

/* The first copy is missing, and the second cut short. */
static optstate_status read_from_the_last_copy(UNUSED const void *job) {
    static const char shard[] = "01000000000000000000000000000000-rank00000-0.safetensors";
    static sample found, expected;
    const optstate_copy copies[] = {
        {test_path("nowhere/%s", shard), "a"}, {test_path("cut/%s", shard), "b"}, {test_path("whole/%s", shard), "c"}};
    optstate_status status = OPTSTATE_OK;
    optstate_state *state = NULL;
    const optstate_value *bytes = NULL;
    OST_TRY(optstate_state_open(test_path("cut"), &(optstate_open_options){.copies = copies, .copy_count = 3}, &state,
                                &test_error));
    const optstate_read read = {optstate_value_tensor(optstate_state_find(state, "moment")), {.data = found.moment}};
    OST_TRY_CLEANUP(optstate_tensors_read(&read, 1, NULL, &test_error));
    OST_TRY_CLEANUP(optstate_state_report_reads(state, &bytes, &test_error));
    sample_fill(&expected, STEP);
    assert_memory_equal(found.moment, expected.moment, sizeof found.moment);
    assert_int_equal(bytes->count, 1);
    assert_int_equal(ost_map_get(bytes, "c")->integer, sizeof found.moment);
    assert_int_equal(optstate_value_count(optstate_state_warnings(state)), 2);
cleanup:
    optstate_state_close(state);
    return status;
}

static void a_copy_that_fails_gives_way_to_the_next(UNUSED void **state) {
    assert_true(save_to_both(test_path("cut"), test_path("whole")));
    assert_int_equal(truncate(test_path("cut/01000000000000000000000000000000-rank00000-0.safetensors"), 5000), 0);
    fail_each_allocation(read_from_the_last_copy, NULL);
}

static void only_a_local_steps_own_name_is_taken_or_removed(UNUSED void **state) {
    optstate_job *job = NULL;
    optstate_run_step name;
    optstate_local_step found;
    assert_ok(optstate_job_open(test_path("named"), &job, &test_error));
    assert_ok(optstate_job_begin_local_save(job, STEP, false, &name, &test_error));
    assert_false(optstate_job_takes_local(job, name.name, &found));
    assert_ok(optstate_job_commit_local_save(job, &test_error));
    assert_true(optstate_job_takes_local(job, name.name, &found) && found.step == STEP);
    const char *const others[] = {"",
                                  "step",
                                  "step-00000007",
                                  "step-7-1-1-1",
                                  "step--0000007-1-1-1",
                                  "step-00000007-99999999999999999999-1-1",
                                  "step-00000007-1-1-1.bak"};
    for (size_t i = 0; i < sizeof others / sizeof *others; i++) {
        bool is_surplus = true;
        optstate_job_choose_surplus(job, &others[i], 1, 0, &is_surplus);
        assert_false(is_surplus || optstate_job_takes_local(job, others[i], &found));
    }
    optstate_job_close(job);
}

static optstate_status convert_part(const char *out, const char *format, int part) {
    optstate_state *state = NULL;
    OST_TRY(optstate_state_open(SOURCE, NULL, &state, &test_error));
    const optstate_convert_options options = {.format = format, .job = "job", .part = part, .parts = 2};
    const optstate_status status = optstate_convert(state, out, &options, NULL, &test_error);
    optstate_state_close(state);
    return status;
}

static void assert_equals_source(const char *out) {
    optstate_state *a = NULL, *b = NULL;
    const optstate_value *differences = NULL;
    assert_ok(optstate_state_open(SOURCE, NULL, &a, &test_error));
    assert_ok(optstate_state_open(out, NULL, &b, &test_error));
    assert_ok(optstate_diff(a, b, NULL, &differences, &test_error));
    assert_int_equal(differences->count, 0);
    optstate_state_close(a);
    optstate_state_close(b);
}

static void a_part_that_failed_at_any_call_is_run_again_alone(UNUSED void **state) {
    static const char *const formats[] = {"native", "deepspeed"};
    failing_folder = "/shared-";
    for (int i = 0; i < 2; i++) {
        for (int nth = 1; nth == 1 || calls_left <= 0; nth++) {
            const char *out = test_path("shared-%d-%d/out", i, nth);
            assert_ok(convert_part(out, formats[i], 0));
            calls_left = nth;
            ost_io_set_hook(fail_io);
            const optstate_status status = convert_part(out, formats[i], 1);
            ost_io_set_hook(NULL);
            assert_ok(status == OPTSTATE_OK || access(out, F_OK) == 0 ? OPTSTATE_OK : convert_part(out, formats[i], 1));
            assert_equals_source(out);
        }
    }
}

static optstate_status convert_in_two_parts(const void *format) {
    static int attempts;
    const char *out = test_path("parts-%d", attempts++);
    OST_TRY(convert_part(out, format, 1));
    return convert_part(out, format, 0);
}

static void a_part_may_run_out_of_memory(UNUSED void **state) {
    fail_each_allocation(convert_in_two_parts, "native");
    fail_each_allocation(convert_in_two_parts, "deepspeed");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_failure_of_the_local_disk_costs_the_durable_save),
        cmocka_unit_test(a_copy_that_fails_gives_way_to_the_next),
        cmocka_unit_test(only_a_local_steps_own_name_is_taken_or_removed),
        cmocka_unit_test(a_part_that_failed_at_any_call_is_run_again_alone),
        cmocka_unit_test(a_part_may_run_out_of_memory),
    };
    test_prefer_ram();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
