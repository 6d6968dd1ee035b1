/* Averages, merges and rankings through the C interface, when memory runs out. Python's tests judge the numbers. */
#include <string.h>

#include "io/file.h"
#include "io/folder.h"
#include "optstate/check.h"
#include "optstate/convert.h"
#include "support/allocations.h"
#include "support/sample_run.h"
#include "support/testing.h"

#define ZERO OST_SOURCE_DIR "/tests/corpus/deepspeed-zero2-bf16-dp3/checkpoint"
#define LAYER "base_model.model.layer."

typedef struct job {
    const char *paths[2];
    optstate_status (*work)(optstate_state *first, optstate_state *second);
} job;

static const optstate_work_options ONE_THREAD = {.threads = 1};
static const char *result;

static optstate_status attempt(const void *given) {
    const job *task = given;
    optstate_state *first = NULL, *second = NULL;
    optstate_status status = optstate_state_open(task->paths[0], NULL, &first, &test_error);
    status = status == OPTSTATE_OK ? optstate_state_open(task->paths[1], NULL, &second, &test_error) : status;
    status = status == OPTSTATE_OK ? task->work(first, second) : status;
    optstate_state_close(first);
    optstate_state_close(second);
    return status;
}

static optstate_status average(optstate_state *first, optstate_state *second) {
    const optstate_convert_options options = {
        .force = true, .averaged = &second, .averaged_count = 1, .coefficients = (double[]){3, 1}, .work = ONE_THREAD};
    return optstate_convert(first, result, &options, NULL, &test_error);
}

static optstate_status merge(optstate_state *adapter, optstate_state *base) {
    const optstate_convert_options options = {.force = true, .lora_base = base, .work = ONE_THREAD};
    return optstate_convert(adapter, result, &options, NULL, &test_error);
}

static optstate_status rank_and_measure(optstate_state *first, optstate_state *second) {
    const optstate_value *found, *ranking;
    const optstate_diff_options options = {.work = ONE_THREAD, .ranking = &ranking, .top = 1};
    OST_TRY(optstate_diff(first, second, &options, &found, &test_error));
    assert_int_equal(optstate_value_count(ranking), 1);
    return optstate_measure_weights(first, second, NULL, &ONE_THREAD, &found, &test_error);
}

/* Each is a 2 x 2 matrix. */
static const char *store(const char *path, const char *const *names, size_t count, const float *numbers) {
    optstate_state *state;
    assert_ok(optstate_state_create(&state, &test_error));
    for (size_t i = 0; i < count; i++) {
        optstate_tensor *tensor;
        assert_ok(optstate_tensor_create(state, OPTSTATE_F32, 2, (int64_t[]){2, 2}, &tensor, &test_error));
        const optstate_piece piece = {.data = (void *)(numbers + 4 * i)};
        assert_ok(optstate_tensor_add_piece(state, tensor, &piece, &test_error));
        assert_ok(optstate_state_put(state, names[i], optstate_value_new_tensor(state, tensor), &test_error));
    }
    assert_ok(optstate_save(state, path, NULL, &test_error));
    optstate_state_close(state);
    return path;
}

static const char *store_weight(const char *name, const float *numbers) {
    return store(test_path("%s", name), (const char *[]){"model/layer.weight"}, 1, numbers);
}

static void assert_result(const float *expected) {
    optstate_state *state;
    float found[4];
    assert_ok(optstate_state_open(result, NULL, &state, &test_error));
    const optstate_read read = {optstate_value_tensor(optstate_state_find(state, "model/layer.weight")),
                                {.data = found}};
    assert_ok(optstate_tensors_read(&read, 1, NULL, &test_error));
    assert_memory_equal(found, expected, sizeof found);
    optstate_state_close(state);
}

static void an_average_works_or_says_that_memory_ran_out(UNUSED void **state) {
    const char *last = store_weight("last", (float[]){4, 0, 8, 1}),
               *other = store_weight("other", (float[]){0, 4, 8, 2});
    fail_each_allocation(attempt, &(job){{last, other}, average});
    assert_result((float[]){1, 3, 8, 1.75f});
    fail_each_allocation(attempt, &(job){{last, other}, rank_and_measure});
    fail_each_allocation(attempt, &(job){{ZERO, ZERO}, average});
}

static void a_merge_works_or_says_that_memory_ran_out(UNUSED void **state) {
    static const char config[] = "{\"peft_type\": \"LORA\", \"r\": 2, \"alpha_pattern\": {\"l.*\": 4}}";
    const char *names[] = {"model/" LAYER "lora_A.weight", "model/" LAYER "lora_B.weight"};
    const char *adapter = store(test_path("adapter"), names, 2, (float[]){1, 2, 3, 4, 0, 1, 1, 0});
    assert_ok(ost_file_store(test_path("adapter/adapter_config.json"), config, strlen(config), &test_error));
    fail_each_allocation(attempt, &(job){{adapter, store_weight("base", (float[]){10, 20, 30, 40})}, merge});
    assert_result((float[]){16, 28, 32, 44});
}

int main(void) {
    test_prefer_ram();
    result = test_path("result");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_average_works_or_says_that_memory_ran_out),
        cmocka_unit_test(a_merge_works_or_says_that_memory_ran_out),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
