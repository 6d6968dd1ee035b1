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

static void a_paused_saver_writes_stable_memory_as_it_is_when_resumed(UNUSED void **unused) {
    optstate_state *state, *opened;
    optstate_saver *saver;
    optstate_tensor *tensor;
    const char *path = test_path("paused");
    int32_t arriving[2] = {0}, loaded[2];
    assert_ok(optstate_state_create(&state, &test_error));
    assert_ok(optstate_saver_create(&saver, &test_error));
    assert_ok(optstate_tensor_create(state, OPTSTATE_I32, 1, (int64_t[]){2}, &tensor, &test_error));
    for (int i = 0; i < 2; i++) {
        const optstate_piece piece = {.flat = true, .begin = i, .end = i + 1, .data = &arriving[i], .stable = i == 1};
        assert_ok(optstate_tensor_add_piece(state, tensor, &piece, &test_error));
    }
    assert_ok(optstate_state_put(state, "t", optstate_value_new_tensor(state, tensor), &test_error));

    assert_ok(optstate_saver_start(saver, state, path, &(optstate_save_options){.paused = true}, &test_error));
    arriving[0] = arriving[1] = 7;
    assert_false(optstate_saver_is_done(saver));
    optstate_saver_resume(saver);
    assert_ok(optstate_saver_wait(saver, &test_error));
    assert_ok(optstate_state_open(path, NULL, &opened, &test_error));
    const optstate_read read = {optstate_value_tensor(optstate_state_find(opened, "t")), {.data = loaded}};
    assert_ok(optstate_tensors_read(&read, 1, NULL, &test_error));
    assert_true(loaded[0] == 0 && loaded[1] == 7);
    optstate_state_close(opened);
    optstate_saver_destroy(saver);
    optstate_state_close(state);
}

static void the_holders_shares_make_up_the_box(UNUSED void **unused) {
    const int64_t extents[][3] = {{1, 1001, 2048}, {2, 3, 1 << 20}, {5, 5, 5}, {1, 1, 1}, {4, 0, 4}};
    int64_t begin, end;
    for (size_t i = 0; i < sizeof extents / sizeof *extents; i++) {
        const int64_t *extent = extents[i], elems = extent[0] * extent[1] * extent[2];
        int64_t sum = 0, squares = 0;
        for (int holder = 0; holder < 3; holder++) {
            assert_ok(optstate_save_share("t", OPTSTATE_F32, 3, extent, holder, 3, &begin, &end, &test_error));
            assert_true(i > 0 || end - begin <= INT64_C(334) * 2048);
            sum += end - begin;
            squares += end * end - begin * begin;
        }
        assert_true(sum == elems && squares == elems * elems);
    }
    assert_fails(optstate_save_share("t", OPTSTATE_F32, 0, NULL, 3, 3, &begin, &end, &test_error),
                 OPTSTATE_BAD_ARGUMENT, "holder 3 of 3");
    assert_fails(optstate_save_share("t", OPTSTATE_F32, 1, (int64_t[]){INT64_MAX}, 0, 1, &begin, &end, &test_error),
                 OPTSTATE_BAD_ARGUMENT, "extent");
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
        cmocka_unit_test(a_paused_saver_writes_stable_memory_as_it_is_when_resumed),
        cmocka_unit_test(the_holders_shares_make_up_the_box),
        cmocka_unit_test(a_hash_follows_the_elements_and_not_the_threads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
