/* What a caller that meets its ranks by itself needs: a saver that stops at its part, and hashes of replicas. */
#include "support/testing.h"

#include <sched.h>
#include <stdatomic.h>

#include "optstate/save.h"

#define ELEMS (1 << 21)

static int32_t data[ELEMS];
static atomic_bool may_write;

static bool wait_for_leave(UNUSED void *context, UNUSED uint64_t done_bytes, UNUSED uint64_t total_bytes) {
    while (!may_write) {
        sched_yield();
    }
    return true;
}

static optstate_tensor *put_matrix(optstate_state *state, const char *name, int64_t rows, const int64_t *strides) {
    optstate_tensor *tensor;
    assert_ok(optstate_tensor_create(state, OPTSTATE_I32, 2, (int64_t[]){rows, ELEMS / rows}, &tensor, &test_error));
    assert_ok(
        optstate_tensor_add_piece(state, tensor, &(optstate_piece){.data = data, .strides = strides}, &test_error));
    assert_ok(optstate_state_put(state, name, optstate_value_new_tensor(state, tensor), &test_error));
    return tensor;
}

static void a_saver_can_be_cancelled_and_can_leave_the_commit_to_its_caller(UNUSED void **unused) {
    optstate_state *state, *opened;
    optstate_saver *saver;
    const char *path = test_path("parts");
    optstate_save_options options = {.part_only = true, .work = {.threads = 1, .progress = wait_for_leave}};
    assert_ok(optstate_save_id_create(&options.id, &test_error));
    assert_ok(optstate_state_create(&state, &test_error));
    assert_ok(optstate_saver_create(&saver, &test_error));
    put_matrix(state, "t", 2, NULL);

    assert_ok(optstate_saver_start(saver, state, path, &options, &test_error));
    optstate_saver_cancel(saver);
    may_write = true;
    assert_fails(optstate_saver_wait(saver, &test_error), OPTSTATE_CANCELLED, "cancelled");
    assert_fails(optstate_save_commit(path, &options, &test_error), OPTSTATE_IO, "has not written its part");

    assert_ok(optstate_saver_start(saver, state, path, &options, &test_error));
    assert_ok(optstate_saver_wait(saver, &test_error));
    assert_fails(optstate_state_open(path, NULL, &opened, &test_error), OPTSTATE_CORRUPT, "optstate.manifest");
    assert_ok(optstate_save_commit(path, &options, &test_error));
    assert_ok(optstate_state_open(path, NULL, &opened, &test_error));
    optstate_state_close(opened);
    optstate_saver_destroy(saver);
    optstate_state_close(state);
}

static void a_hash_follows_the_elements_and_not_the_threads(UNUSED void **unused) {
    optstate_state *state;
    assert_ok(optstate_state_create(&state, &test_error));
    const optstate_tensor *tensors[] = {put_matrix(state, "rows", 1024, NULL),
                                        put_matrix(state, "columns", 1024, (int64_t[]){1, 1024})};
    uint64_t before[2], after[2], threaded[2];
    assert_ok(optstate_tensors_hash(tensors, 2, before, NULL, &test_error));
    assert_int_equal(before[0], before[1]);
    data[ELEMS - 2] = 1;
    assert_ok(optstate_tensors_hash(tensors, 2, after, &(optstate_work_options){.threads = 1}, &test_error));
    assert_ok(optstate_tensors_hash(tensors, 2, threaded, &(optstate_work_options){.threads = 3}, &test_error));
    assert_true(after[0] != before[0] && after[1] != before[1] && after[0] != after[1]);
    assert_memory_equal(after, threaded, sizeof after);
    assert_fails(optstate_tensors_hash(NULL, 1, after, NULL, &test_error), OPTSTATE_BAD_ARGUMENT, "tensors");
    optstate_state_close(state);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_saver_can_be_cancelled_and_can_leave_the_commit_to_its_caller),
        cmocka_unit_test(a_hash_follows_the_elements_and_not_the_threads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
