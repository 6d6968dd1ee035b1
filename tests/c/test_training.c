/* The tables of a training state through the public calls, and every edit with each allocation failing in turn. */
#include <stdio.h>
#include <string.h>

#include "base/alloc.h"
#include "base/error.h"
#include "optstate/convert.h"
#include "optstate/save.h"
#include "optstate/training.h"
#include "support/testing.h"

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

static void put(optstate_state *state, const char *name, optstate_value *value) {
    assert_ok(optstate_state_put(state, name, value, &test_error));
}

static void put_tensor(optstate_state *state, const char *name) {
    static float numbers[4] = {1, 2, 3, 4};
    optstate_tensor *tensor = NULL;
    assert_ok(optstate_tensor_create(state, OPTSTATE_F32, 2, (int64_t[]){2, 2}, &tensor, &test_error));
    assert_ok(optstate_tensor_add_piece(state, tensor, &(optstate_piece){.data = numbers}, &test_error));
    put(state, name, optstate_value_new_tensor(state, tensor));
}

/* Two models that nothing but the record tells apart, and a flattened optimizer of the second with its scheduler. */
static const char *save_run(void) {
    optstate_state *state = NULL;
    assert_ok(optstate_state_create(&state, &test_error));
    for (const char *const *key = WORDS("a.weight", "b.weight"); *key; key++) {
        char name[64];
        for (const char *const *pattern = WORDS("model/", "online/"); *pattern; pattern++) {
            snprintf(name, sizeof name, "%s%s", *pattern, *key);
            put_tensor(state, name);
        }
        for (const char *const *kept = WORDS("master", "exp_avg", "exp_avg_sq"); *kept; kept++) {
            snprintf(name, sizeof name, "opt/state.%s.%s", *key, *kept);
            put_tensor(state, name);
        }
        for (const char *const *field = WORDS("lr", "initial_lr", "eps", "weight_decay"); *field; field++) {
            snprintf(name, sizeof name, "opt/param_groups.%s.%s", *key, *field);
            put(state, name, optstate_value_new_float(state, 0.5));
        }
    }
    optstate_value *rates = optstate_value_new(state, OPTSTATE_LIST);
    assert_ok(optstate_value_append(state, rates, optstate_value_new_float(state, 0.5), &test_error));
    put(state, "scheduler/base_lrs", rates);
    assert_fails(optstate_state_record_optimizer(state, "opt", &(optstate_optimizer_class){"adamx"}, NULL, &test_error),
                 OPTSTATE_BAD_ARGUMENT, "no kind");
    assert_ok(
        optstate_state_record_optimizer(state, "opt", &(optstate_optimizer_class){"adam"}, "online", &test_error));
    const char *path = test_path("run");
    assert_ok(optstate_save(state, path, NULL, &test_error));
    optstate_state_close(state);
    return path;
}

static void the_record_says_whose_state_is_whose(UNUSED void **fixture) {
    optstate_state *state = NULL;
    optstate_training training;
    const optstate_value *masters = NULL;
    assert_ok(optstate_state_open(save_run(), NULL, &state, &test_error));
    assert_ok(optstate_state_training(state, &training, &test_error));
    assert_int_equal(training.model_count, 2);
    assert_int_equal(training.optimizer_count, 1);
    assert_true(training.optimizers[0].is_flattened && training.optimizers[0].is_certain);
    assert_string_equal(optstate_state_optimizer(state), "adam");

    assert_ok(optstate_state_masters(state, &masters, &test_error));
    assert_int_equal(optstate_value_count(masters), 2);
    assert_string_equal(optstate_value_bytes(optstate_value_get(masters, "online/b.weight"), NULL),
                        "opt/state.b.weight.master");
    assert_ok(optstate_optimizer_check(state, "opt", &(optstate_optimizer_class){"adam"}, &test_error));
    assert_fails(optstate_optimizer_check(state, "opt", &(optstate_optimizer_class){"adamw"}, &test_error),
                 OPTSTATE_BAD_ARGUMENT, "the state of adam,");

    assert_ok(optstate_state_take_model(state, "online", &test_error));
    assert_ok(optstate_state_take_optimizer(state, NULL, NULL, &test_error));
    assert_ok(optstate_state_masters(state, &masters, &test_error));
    assert_string_equal(optstate_value_bytes(optstate_value_get(masters, "model/b.weight"), NULL),
                        "optimizer/state/b.weight/master");
    optstate_state_close(state);
}

static int calls_left;

static bool strikes(void) {
    return --calls_left == 0;
}

static optstate_status edit_and_plan(const char *path, const char *plan, const char *format) {
    const optstate_open_options edits = {.model = "online",
                                         .plan_file = plan,
                                         .set = WORDS("opt/param_groups.*.lr=0.25"),
                                         .exclude = WORDS("model/b.*")};
    const optstate_convert_options options = {
        .format = format, .dtype = OPTSTATE_BF16, .weights_from_master = true, .dry_run = true, .work.threads = 1};
    optstate_state *state = NULL;
    OST_TRY(optstate_state_open(path, &edits, &state, &test_error));
    const optstate_status status = optstate_convert(state, test_path("out"), &options, NULL, &test_error);
    if (status == OPTSTATE_OK) {
        assert_int_equal(optstate_tensor_dtype(optstate_value_tensor(optstate_state_find(state, "model/c.weight"))),
                         strcmp(format, "hf") == 0 ? OPTSTATE_F32 : OPTSTATE_BF16);
        assert_null(optstate_state_find(state, "model/b.weight"));
        assert_true(optstate_value_float(optstate_value_item(optstate_state_find(state, "scheduler/base_lrs"), 0)) ==
                    0.25);
    }
    optstate_state_close(state);
    return status;
}

static void edits_are_right_or_run_out_of_memory(UNUSED void **fixture) {
    const char *path = save_run(), *plan = test_path("plan.json");
    FILE *file = fopen(plan, "w");
    assert_true(file && fputs("{\"rename\": {\"a.*\": \"c.*\"}, \"transpose\": [\"a.*\"]}", file) >= 0);
    assert_int_equal(fclose(file), 0);
    for (const char *const *format = WORDS("hf", "torch"); *format; format++) {
        int failures = 0;
        calls_left = 0;
        for (int nth = 1; calls_left <= 0; nth++) {
            calls_left = nth;
            ost_alloc_set_hook(strikes);
            const optstate_status status = edit_and_plan(path, plan, *format);
            ost_alloc_set_hook(NULL);
            if (status != OPTSTATE_OK) {
                assert_fails(status, OPTSTATE_NO_MEMORY, "memory");
                failures++;
            }
        }
        assert_true(failures > 20);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_record_says_whose_state_is_whose),
        cmocka_unit_test(edits_are_right_or_run_out_of_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
