/* Retention, and the commands' jobs under failed allocations and failed I/O. */
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"
#include "io/folder.h"
#include "io/hook.h"
#include "optstate/check.h"
#include "optstate/convert.h"
#include "optstate/run.h"
#include "optstate/save.h"
#include "support/sample_run.h"
#include "support/testing.h"

static optstate_status put_tensor(optstate_state *state, const char *name, float *data) {
    optstate_tensor *tensor = NULL;
    OST_TRY(optstate_tensor_create(state, OPTSTATE_F32, 1, (int64_t[]){4}, &tensor, &test_error));
    OST_TRY(optstate_tensor_add_piece(state, tensor, &(optstate_piece){.data = data}, &test_error));
    return optstate_state_put(state, name, optstate_value_new_tensor(state, tensor), &test_error);
}

/* Without `commit`, it leaves what a killed save does. */
static void save(const char *path, int64_t mark, bool commit) {
    float data[4] = {1, 2, 3, (float)mark};
    optstate_state *state = NULL;
    optstate_save_options options = {0};
    assert_ok(optstate_save_id_create(&options.id, &test_error));
    assert_ok(optstate_state_create(&state, &test_error));
    assert_ok(put_tensor(state, "model/w", data));
    assert_ok(put_tensor(state, "optimizer/state/w/master", data));
    assert_ok(put_tensor(state, "optimizer/state/w/exp_avg", data));
    assert_ok(optstate_state_put(state, "mark", optstate_value_new_int(state, mark), &test_error));
    assert_ok((commit ? optstate_save : optstate_save_part)(state, path, &options, &test_error));
    optstate_state_close(state);
}

static const char *step_path(const char *run, int64_t step) {
    return test_path("%s/%s", run, optstate_run_step_of(step).name);
}

static void save_step(const char *run, int64_t step, bool commit) {
    assert_ok(optstate_run_begin(test_path("%s", run), step, &test_error));
    save(step_path(run, step), step, commit);
}

static void prune(const char *run, int64_t saved_step, optstate_prune_options options) {
    assert_ok(optstate_run_prune(test_path("%s", run), saved_step, &options, &test_error));
}

static void assert_entries(const char *folder, const char *expected) {
    ost_arena arena = {0};
    ost_buffer found = {0};
    ost_value *names = NULL;
    assert_ok(ost_folder_list(&arena, folder, &names, &test_error));
    for (size_t i = 0; i < names->count; i++) {
        const char *name = names->keys[i]->text;
        ost_buffer_printf(&found, "%s%s", i ? " " : "", strncmp(name, "step-", 5) == 0 ? name + 11 : name);
    }
    assert_string_equal(ost_buffer_string(&found), expected);
    ost_buffer_release(&found);
    ost_arena_release(&arena);
}

static int64_t mark_of(const char *path) {
    optstate_state *state = NULL;
    optstate_verify_report report;
    assert_ok(optstate_state_open(path, NULL, &state, &test_error));
    assert_ok(optstate_verify(state, NULL, &report, &test_error));
    assert_int_equal(optstate_value_count(report.damage), 0);
    const int64_t mark = optstate_value_int(optstate_state_find(state, "mark"));
    optstate_state_close(state);
    return mark;
}

static void damage(const char *run, int64_t step) {
    const char *manifest = test_path("%s/%s/optstate.manifest", run, optstate_run_step_of(step).name);
    assert_ok(ost_file_store(manifest, "x", 1, &test_error));
}

static void keeps_the_newest_and_the_milestones(UNUSED void **unused) {
    for (int64_t step = 1; step <= 11; step++) {
        save_step("keep", step, true);
        prune("keep", step, (optstate_prune_options){.keep = 2, .keep_every = 4});
    }
    assert_entries(test_path("keep"), "04 08 10 11");
    prune("keep", 11, (optstate_prune_options){0});
    assert_entries(test_path("keep"), "04 08 10 11");
    assert_int_equal(mark_of(step_path("keep", 4)), 4);
}

static void never_removes_the_last_good_checkpoint(UNUSED void **unused) {
    for (int64_t step = 1; step <= 4; step++) {
        save_step("good", step, true);
    }
    damage("good", 3);
    damage("good", 4);
    prune("good", 4, (optstate_prune_options){.keep = 1});
    assert_entries(test_path("good"), "02 03 04");

    optstate_run_step latest;
    assert_ok(optstate_run_latest(test_path("good"), NULL, &latest, &test_error));
    assert_int_equal(latest.step, 2);
    assert_fails(
        optstate_run_latest(test_path("good"), &(optstate_latest_options){.before = &latest}, &latest, &test_error),
        OPTSTATE_CORRUPT, "every checkpoint");
}

static void a_later_step_does_not_push_out_the_one_just_saved(UNUSED void **unused) {
    save_step("back", 10, true);
    save_step("back", 20, true);
    save_step("back", 15, true);
    prune("back", 15, (optstate_prune_options){.keep = 1});
    assert_entries(test_path("back"), "15 20");
}

static void removes_only_what_it_wrote(UNUSED void **unused) {
    save(step_path("own", 1), 1, true);
    save_step("other", 2, true);
    assert_int_equal(symlink(step_path("other", 2), step_path("own", 2)), 0);
    save_step("own", 7, true);
    assert_ok(ost_path_rename(step_path("own", 7), step_path("own", 3), &test_error));
    save_step("own", 4, true);
    assert_ok(ost_file_store(test_path("own/step-00000004/notes"), "mine", 4, &test_error));
    save_step("own", 5, true);
    save_step("own", 6, true);
    prune("own", 6, (optstate_prune_options){.keep = 1});
    assert_entries(test_path("own"), "01 02 03 04 06");
    assert_entries(step_path("own", 4), "notes");
    assert_int_equal(mark_of(step_path("own", 1)) + mark_of(step_path("own", 2)) + mark_of(step_path("own", 3)), 10);
}

static void sweeps_abandoned_saves(UNUSED void **unused) {
    optstate_run_step latest;
    save_step("sweep", 1, false);
    assert_ok(optstate_run_latest(test_path("sweep"), NULL, &latest, &test_error));
    assert_int_equal(latest.step, -1);
    save_step("sweep", 2, true);
    save_step("sweep", 3, false);
    prune("sweep", 2, (optstate_prune_options){0});
    assert_entries(test_path("sweep"), "02 03");
    prune("sweep", 2, (optstate_prune_options){.idle_seconds = 1e-9});
    assert_entries(test_path("sweep"), "02");
}

/* One count runs over allocations and I/O calls alike; the call at which it reaches zero fails. */
static atomic_long countdown;
static bool can_exchange;

static bool refuse_allocation(void) {
    return countdown-- == 0;
}

static int refuse_call(ost_io_call *call) {
    return call->op == OST_IO_EXCHANGE && !can_exchange ? EINVAL : countdown-- == 0 ? EIO : 0;
}

/* Returns whether the job got far enough to meet the fault. */
static bool run_with_fault(long nth, optstate_status (*job)(const char *), const char *argument,
                           optstate_status *status) {
    countdown = nth;
    ost_alloc_set_hook(refuse_allocation);
    ost_io_set_hook(refuse_call);
    *status = job(argument);
    ost_alloc_set_hook(NULL);
    ost_io_set_hook(NULL);
    return countdown < 0;
}

static const char *source_path;
static const char *destination_path;

static optstate_status convert_to(const char *format) {
    const optstate_open_options open = {.exclude = (const char *[]){"*/exp_avg", NULL},
                                        .set = (const char *[]){"trainer/epoch=1", NULL}};
    const optstate_convert_options options = {
        .format = format, .dtype = OPTSTATE_BF16, .weights_from_master = true, .force = true, .work.threads = 1};
    optstate_state *state = NULL;
    OST_TRY(optstate_state_open(source_path, &open, &state, &test_error));
    const optstate_status status = optstate_convert(state, destination_path, &options, NULL, &test_error);
    optstate_state_close(state);
    return status;
}

static void a_failed_conversion_leaves_the_old_or_the_new(UNUSED void **unused) {
    source_path = test_path("source");
    destination_path = test_path("into/out");
    const char *folder = test_path("into");
    const char *notes = test_path("into/out/notes.txt");
    save(source_path, 2, true);
    for (int round = 0; round < 2; round++) {
        can_exchange = round;
        bool fired = true;
        int64_t mark = 0;
        for (long nth = 0; fired; nth++) {
            optstate_status status = OPTSTATE_OK;
            if (mark != 1) {
                assert_ok(ost_path_remove_tree(folder, &test_error));
                save(destination_path, 1, true);
                assert_ok(round ? ost_file_store(notes, "mine", 4, &test_error) : OPTSTATE_OK);
            }
            fired = run_with_fault(nth, convert_to, round ? "dcp" : "safetensors", &status);
            mark = mark_of(destination_path);
            assert_true(mark == 2 || (mark == 1 && status != OPTSTATE_OK));
            assert_true(fired || status == OPTSTATE_OK);
            ost_file_info kept;
            assert_ok(ost_path_info(notes, &kept, &test_error));
            assert_int_equal(kept.size, round ? 4 : 0);
            if (mark == 1) {
                assert_entries(folder, "out");
            }
        }
    }
}

static optstate_status check_everything(const char *path) {
    const optstate_diff_options options = {.work.threads = 2};
    optstate_state *state = NULL;
    optstate_verify_report report;
    const optstate_value *found = NULL;
    optstate_status status = OPTSTATE_OK;
    OST_TRY(optstate_state_open(path, NULL, &state, &test_error));
    OST_TRY_CLEANUP(optstate_verify(state, &options.work, &report, &test_error));
    assert_int_equal(optstate_value_count(report.damage), 0);
    OST_TRY_CLEANUP(optstate_diff(state, state, &options, &found, &test_error));
    assert_int_equal(optstate_value_count(found), 0);
    OST_TRY_CLEANUP(optstate_stats(state, &options.work, &found, &test_error));
    assert_true(optstate_value_float(optstate_value_get(optstate_value_get(found, "model/w"), "max")) == 9);
cleanup:
    optstate_state_close(state);
    return status;
}

static optstate_status find_step_9(const char *folder) {
    optstate_run_step latest;
    OST_TRY(optstate_run_latest(folder, NULL, &latest, &test_error));
    assert_int_equal(latest.step, 9);
    return OPTSTATE_OK;
}

static optstate_status list_both_steps(const char *folder) {
    optstate_state *owner = NULL;
    optstate_value *steps = NULL;
    OST_TRY(optstate_state_create(&owner, &test_error));
    const optstate_status status = optstate_run_list(folder, NULL, owner, &steps, &test_error);
    for (size_t i = 0; i < 2 && status == OPTSTATE_OK; i++) {
        assert_true(ost_value_is_string(optstate_value_get(optstate_value_item(steps, i), "status"), "whole"));
    }
    optstate_state_close(owner);
    return status;
}

static void a_fault_is_never_taken_for_an_answer(UNUSED void **unused) {
    save_step("faults", 8, true);
    save_step("faults", 9, true);
    optstate_status (*const jobs[])(const char *) = {check_everything, find_step_9, list_both_steps};
    const char *const paths[] = {step_path("faults", 9), test_path("faults"), test_path("faults")};
    for (size_t job = 0; job < OST_COUNT_OF(jobs); job++) {
        optstate_status status = OPTSTATE_OK;
        for (long nth = 0; run_with_fault(nth, jobs[job], paths[job], &status); nth++) {
            assert_true(status == OPTSTATE_OK || status == OPTSTATE_IO || status == OPTSTATE_NO_MEMORY);
        }
        assert_ok(status);
    }
}

static optstate_job *job_at(const char *folder, int64_t step) {
    optstate_job *job = NULL;
    assert_ok(optstate_job_open(folder, &job, &test_error));
    assert_ok(step < 0 ? OPTSTATE_OK : optstate_job_continue(job, optstate_run_step_of(step).name, &test_error));
    return job;
}

static const optstate_prune_options newest_and_best = {.keep = 1, .keep_best = 1, .best_metric = "loss"};

static void save_in_job(optstate_job *job, const char *run, int64_t step, const optstate_prune_options *options) {
    assert_ok(optstate_job_begin_save(job, step, &(optstate_metric){"loss", (double)step}, 1, &test_error));
    save(step_path(run, step), step, true);
    assert_ok(optstate_job_end_save(job, options, &test_error));
}

static void a_job_that_was_overtaken_in_mid_save_removes_nothing(UNUSED void **unused) {
    optstate_job *first = job_at(test_path("race"), -1);
    save_in_job(first, "race", 1, NULL);
    assert_ok(optstate_job_begin_save(first, 2, NULL, 0, &test_error));
    assert_fails(optstate_job_end_save(first, NULL, &test_error), OPTSTATE_BAD_ARGUMENT, "no save has been committed");
    optstate_job *second = job_at(test_path("race"), 1);
    assert_ok(optstate_job_begin_save(second, 3, NULL, 0, &test_error));
    save(step_path("race", 2), 2, true);
    assert_fails(optstate_job_end_save(first, &(optstate_prune_options){.keep = 1}, &test_error), OPTSTATE_BAD_ARGUMENT,
                 "another job began");
    assert_entries(test_path("race"), "01 02 03");
    assert_fails(optstate_job_begin_save(first, 4, NULL, 0, &test_error), OPTSTATE_BAD_ARGUMENT, "another job");
    save(step_path("race", 3), 3, true);
    assert_ok(optstate_job_end_save(second, &(optstate_prune_options){.keep = 1}, &test_error));
    assert_entries(test_path("race"), "02 03");
    optstate_job_close(first);
    optstate_job_close(second);
}

static optstate_job *faulty_job;
static bool has_saved;

static optstate_status roll_back_and_save(const char *folder) {
    OST_TRY(optstate_job_open(folder, &faulty_job, &test_error));
    if (optstate_job_continue(faulty_job, optstate_run_step_of(2).name, &test_error) != OPTSTATE_OK) {
        optstate_job_close(faulty_job);
        faulty_job = NULL;
        return test_error.status;
    }
    OST_TRY(optstate_job_begin_save(faulty_job, 3, &(optstate_metric){"loss", 3}, 1, &test_error));
    const long left = countdown;
    countdown = -1; /* the save has its own tests */
    save(step_path("job", 3), 33, true);
    has_saved = true;
    countdown = left;
    return optstate_job_end_save(faulty_job, &newest_and_best, &test_error);
}

static void a_fault_in_a_job_loses_no_step_and_blocks_no_save(UNUSED void **unused) {
    const char *folder = test_path("job");
    bool fired = true;
    for (long nth = 0; fired; nth++) {
        assert_ok(ost_path_remove_tree(folder, &test_error));
        optstate_job *job = job_at(folder, -1);
        for (int64_t step = 1; step <= 4; step++) {
            save_in_job(job, "job", step, NULL);
        }
        optstate_job_close(job);
        faulty_job = NULL;
        has_saved = false;
        optstate_status status = OPTSTATE_OK;
        fired = run_with_fault(nth, roll_back_and_save, folder, &status);
        assert_true(status == OPTSTATE_OK || (fired && (status == OPTSTATE_IO || status == OPTSTATE_NO_MEMORY)));
        optstate_run_step latest;
        assert_ok(optstate_run_latest(folder, NULL, &latest, &test_error));
        assert_int_equal(mark_of(step_path("job", latest.step)), has_saved ? 33 : 4);
        if (faulty_job) {
            save_in_job(faulty_job, "job", 5, &newest_and_best);
            for (int64_t step = 1; step <= 5; step++) {
                const bool stays = step != 2 && (step != 3 || !has_saved);
                assert_int_equal(access(test_path("job/step-%08d/optstate.manifest", (int)step), F_OK) == 0, stays);
            }
        }
        optstate_job_close(faulty_job);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(keeps_the_newest_and_the_milestones),
        cmocka_unit_test(never_removes_the_last_good_checkpoint),
        cmocka_unit_test(a_later_step_does_not_push_out_the_one_just_saved),
        cmocka_unit_test(removes_only_what_it_wrote),
        cmocka_unit_test(sweeps_abandoned_saves),
        cmocka_unit_test(a_job_that_was_overtaken_in_mid_save_removes_nothing),
        cmocka_unit_test(a_fault_in_a_job_loses_no_step_and_blocks_no_save),
        cmocka_unit_test(a_failed_conversion_leaves_the_old_or_the_new),
        cmocka_unit_test(a_fault_is_never_taken_for_an_answer),
    };
    test_prefer_ram();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
