/* Reads that check a zip's CRCs as they come, bytes of torch.save as a value, and paths that outlive a chdir. */
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"
#include "io/folder.h"
#include "optstate/convert.h"
#include "optstate/formats.h"
#include "support/sample_run.h"
#include "support/testing.h"

#define ELEMS 1000
#define MARK 0x7f7f7f7f

static const char *write_zip(void) {
    static int32_t numbers[ELEMS] = {[ELEMS / 2] = MARK, [ELEMS - 1] = 7};
    const char *path = test_path("numbers.pt");
    optstate_state *state;
    optstate_tensor *tensor;
    assert_ok(optstate_state_create(&state, &test_error));
    assert_ok(optstate_tensor_create(state, OPTSTATE_I32, 1, (int64_t[]){ELEMS}, &tensor, &test_error));
    assert_ok(optstate_tensor_add_piece(state, tensor, &(optstate_piece){.data = numbers}, &test_error));
    assert_ok(optstate_state_put(state, "numbers", optstate_value_new_tensor(state, tensor), &test_error));
    assert_ok(optstate_convert(state, path, &(optstate_convert_options){.force = true}, NULL, &test_error));
    optstate_state_close(state);
    return path;
}

static optstate_status read_last(const optstate_state *state, const char *name, optstate_error *error) {
    int32_t last = 0;
    const optstate_read read = {optstate_value_tensor(optstate_state_find(state, name)),
                                {.offset = (int64_t[]){ELEMS - 1}, .extent = (int64_t[]){1}, .data = &last}};
    OST_TRY(optstate_tensors_read(&read, 1, NULL, error));
    return last == 7 ? OPTSTATE_OK : OPTSTATE_CANCELLED;
}

typedef struct reader {
    pthread_t thread;
    const optstate_state *state;
    optstate_status status;
} reader;

static void *read_on_thread(void *context) {
    reader *self = context;
    self->status = read_last(self->state, "numbers", NULL);
    return NULL;
}

static void expect_on_threads(const char *path, optstate_status expected) {
    optstate_state *state;
    reader readers[4];
    assert_ok(optstate_state_open(path, NULL, &state, &test_error));
    assert_ok(read_last(state, "numbers", &test_error));
    assert_ok(optstate_state_guard_reads(state, &test_error));
    for (size_t i = 0; i < OST_COUNT_OF(readers); i++) {
        readers[i].state = state;
        assert_int_equal(pthread_create(&readers[i].thread, NULL, read_on_thread, &readers[i]), 0);
    }
    for (size_t i = 0; i < OST_COUNT_OF(readers); i++) {
        pthread_join(readers[i].thread, NULL);
        assert_int_equal(readers[i].status, expected);
    }
    optstate_state_close(state);
}

static void every_thread_hears_of_damage_beside_what_it_reads(UNUSED void **unused) {
    const char *path = write_zip(), *data;
    expect_on_threads(path, OPTSTATE_OK);
    ost_arena scratch = {0};
    size_t size;
    assert_ok(ost_file_slurp(&scratch, path, SIZE_MAX / 2, &data, &size, &test_error));
    char *mark = memmem(data, size, &(int32_t){MARK}, sizeof(int32_t));
    assert_non_null(mark);
    memset(mark, 0, 1);
    assert_ok(ost_file_store(path, data, size, &test_error));
    ost_arena_release(&scratch);
    expect_on_threads(path, OPTSTATE_CORRUPT);
}

static atomic_int allocations_left;

static bool refuse_nth(void) {
    return --allocations_left == 0;
}

static optstate_status read_guarded_and_close(optstate_state *state, const char *name) {
    optstate_status status = optstate_state_guard_reads(state, &test_error);
    status = status == OPTSTATE_OK ? read_last(state, name, &test_error) : status;
    optstate_state_close(state);
    return status;
}

static optstate_status parse_and_read(const char *data, size_t size) {
    optstate_state *state;
    OST_TRY(optstate_torch_parse(data, size, &state, &test_error));
    return read_guarded_and_close(state, "value/numbers");
}

static optstate_status open_and_read(const char *path) {
    optstate_state *state;
    OST_TRY(optstate_state_open(path, NULL, &state, &test_error));
    return read_guarded_and_close(state, "numbers");
}

static void each_allocation_may_fail(UNUSED void **unused) {
    const char *path = write_zip(), *data;
    ost_arena scratch = {0};
    size_t size;
    assert_ok(ost_file_slurp(&scratch, path, SIZE_MAX / 2, &data, &size, &test_error));
    int failures = 0;
    optstate_status status = OPTSTATE_OK;
    for (int nth = 1; nth == 1 || allocations_left <= 0; nth++) {
        allocations_left = nth;
        ost_alloc_set_hook(refuse_nth);
        status = parse_and_read(data, size);
        status = status == OPTSTATE_OK ? open_and_read(path) : status;
        ost_alloc_set_hook(NULL);
        assert_true(status == OPTSTATE_OK || status == OPTSTATE_NO_MEMORY);
        failures += status != OPTSTATE_OK;
    }
    assert_ok(status);
    assert_true(failures > 5);
    assert_fails(parse_and_read(data, size / 2), OPTSTATE_CORRUPT, "the value");
    ost_arena_release(&scratch);
}

static void a_background_save_stays_in_the_folder_that_it_began_in(UNUSED void **unused) {
    static sample data;
    optstate_state *state;
    optstate_saver *saver;
    sample_fill(&data, 3);
    assert_ok(ost_folder_create(test_path("first/second"), &test_error));
    assert_int_equal(chdir(test_path("first")), 0);
    assert_ok(sample_state(&data, 3, 0, 1, &state, &test_error));
    assert_ok(optstate_saver_create(&saver, &test_error));
    assert_ok(optstate_saver_start(saver, state, "saved", &(optstate_save_options){.hold = true}, &test_error));
    assert_int_equal(chdir("second"), 0);
    optstate_saver_release(saver, NULL);
    assert_ok(optstate_saver_wait(saver, &test_error));
    optstate_saver_destroy(saver);
    optstate_state_close(state);
    int step;
    assert_ok(sample_load(test_path("first/saved"), &step, &test_error));
    assert_int_equal(step, 3);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_thread_hears_of_damage_beside_what_it_reads),
        cmocka_unit_test(each_allocation_may_fail),
        cmocka_unit_test(a_background_save_stays_in_the_folder_that_it_began_in),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
