/* A state that a caller builds or changes through the public API, and calls that are given NULL. */
#include "optstate/convert.h"
#include "optstate/save.h"
#include "state/state.h"
#include "support/testing.h"

/* Enough that quadratic work would take minutes. */
#define MANY 200000

static optstate_state *built;

static int create(UNUSED void **state) {
    return optstate_state_create(&built, NULL);
}

static int destroy(UNUSED void **state) {
    optstate_state_close(built);
    return 0;
}

static optstate_tensor *put_vector(const char *name, int64_t length) {
    optstate_tensor *tensor;
    assert_ok(optstate_tensor_create(built, OPTSTATE_I32, 1, &length, &tensor, &test_error));
    assert_ok(optstate_state_put(built, name, optstate_value_new_tensor(built, tensor), &test_error));
    return tensor;
}

static void add_range(optstate_tensor *tensor, int64_t begin, int64_t length, int32_t *data) {
    assert_ok(optstate_tensor_add_piece(built, tensor, &(optstate_piece){&begin, &length, .data = data}, &test_error));
}

static void overlaps_are_settled_and_hide_no_gap(UNUSED void **state) {
    int32_t ones[] = {1, 1};
    int32_t twos[] = {2, 2};
    int32_t found[4];
    optstate_tensor *tensor = put_vector("x", 4);
    const optstate_read read = {tensor, {.data = found}};
    add_range(tensor, 0, 2, ones);
    add_range(tensor, 1, 2, twos);
    assert_fails(optstate_tensors_read(&read, 1, NULL, &test_error), OPTSTATE_CORRUPT, "hold 3 elements");
    for (int attempt = 0; attempt < 2; attempt++) {
        assert_fails(optstate_convert(built, test_path("gap"), NULL, NULL, &test_error), OPTSTATE_CORRUPT, "x: a gap");
    }
    add_range(tensor, 2, 2, ones);
    assert_ok(optstate_tensors_read(&read, 1, NULL, &test_error));
    assert_memory_equal(found, ((int32_t[]){1, 1, 2, 1}), sizeof found);
}

static void a_change_after_a_conversion_is_in_the_next(UNUSED void **state) {
    int32_t data[] = {7};
    add_range(put_vector("x", 1), 0, 1, data);
    assert_ok(optstate_convert(built, test_path("first.safetensors"), NULL, NULL, &test_error));
    const optstate_value *replaced = optstate_state_find(built, "x");
    assert_ok(optstate_value_put(built, optstate_state_root(built), optstate_value_new_string(built, "y"),
                                 (optstate_value *)replaced, &test_error));
    assert_ok(optstate_value_put(built, optstate_state_root(built), optstate_value_new_string(built, "x"),
                                 optstate_value_new_int(built, 5), &test_error));
    assert_int_equal(optstate_value_int(optstate_state_find(built, "x")), 5);
    assert_ok(optstate_convert(built, test_path("second.safetensors"), NULL, NULL, &test_error));
    optstate_state *opened;
    assert_ok(optstate_state_open(test_path("second.safetensors"), NULL, &opened, &test_error));
    assert_int_equal(optstate_value_int(optstate_state_find(opened, "x")), 5);
    assert_int_equal(optstate_tensor_elems(optstate_value_tensor(optstate_state_find(opened, "y"))), 1);
    optstate_state_close(opened);
}

static void a_list_that_contains_itself_is_refused(UNUSED void **state) {
    optstate_value *list = optstate_value_new(built, OPTSTATE_LIST);
    assert_ok(optstate_value_append(built, list, list, &test_error));
    assert_ok(optstate_state_put(built, "x", list, &test_error));
    assert_fails(optstate_save(built, test_path("cycle"), NULL, &test_error), OPTSTATE_BAD_ARGUMENT, "nested deeper");
    assert_fails(optstate_convert(built, test_path("cycle"), NULL, NULL, &test_error), OPTSTATE_BAD_ARGUMENT,
                 "nested deeper");
}

static void many_pieces_warnings_and_set_members_are_no_burden(UNUSED void **state) {
    int32_t element = 0;
    optstate_tensor *tensor = put_vector("x", MANY);
    optstate_value *sets[] = {optstate_value_new(built, OPTSTATE_SET), optstate_value_new(built, OPTSTATE_SET)};
    for (int i = 0; i < MANY; i++) {
        add_range(tensor, i, 1, &element);
        assert_ok(ost_state_warn(built, &test_error, "number %d", i / 2));
        assert_ok(optstate_value_append(built, sets[0], optstate_value_new_int(built, i), &test_error));
        assert_ok(optstate_value_append(built, sets[1], optstate_value_new_int(built, MANY - 1 - i), &test_error));
    }
    assert_int_equal(optstate_value_count(optstate_state_warnings(built)), MANY / 2);
    assert_true(ost_value_equal(sets[0], sets[1]));
    sets[1]->items[MANY / 2]->integer = -1;
    assert_false(ost_value_equal(sets[0], sets[1]));
}

#define assert_refused(call) assert_fails(call, OPTSTATE_BAD_ARGUMENT, "this call needs")

static void null_is_refused_or_read_as_absent(UNUSED void **state) {
    optstate_tensor *tensor = put_vector("x", 1);
    optstate_value *list = optstate_value_new(built, OPTSTATE_LIST);
    assert_refused(optstate_state_create(NULL, &test_error));
    assert_refused(optstate_state_put(NULL, "x", list, &test_error));
    assert_refused(optstate_state_put(built, NULL, list, &test_error));
    assert_refused(optstate_state_set_optimizer(NULL, "adam", &test_error));
    assert_refused(optstate_value_append(NULL, list, list, &test_error));
    assert_refused(optstate_value_put(NULL, optstate_state_root(built), list, list, &test_error));
    assert_refused(optstate_tensor_create(built, OPTSTATE_F32, 1, NULL, &tensor, &test_error));
    assert_refused(optstate_tensor_add_piece(NULL, tensor, &(optstate_piece){.data = list}, &test_error));
    assert_refused(optstate_tensor_set_attribute(built, NULL, "role", list, &test_error));
    assert_refused(optstate_tensor_places(tensor, NULL, NULL, &test_error));
    assert_refused(optstate_tensors_read(NULL, 1, NULL, &test_error));
    assert_refused(optstate_save_id_create(NULL, &test_error));
    assert_refused(optstate_save(NULL, test_path("null"), NULL, &test_error));
    assert_refused(optstate_save_sweep(NULL, 0, &test_error));
    assert_refused(optstate_save_remove(NULL, &test_error));
    assert_refused(optstate_save_remove("", &test_error));
    assert_refused(optstate_saver_create(NULL, &test_error));
    assert_refused(optstate_saver_start(NULL, built, test_path("null"), NULL, &test_error));
    assert_refused(optstate_saver_wait(NULL, &test_error));
    assert_null(optstate_value_new_per_rank(NULL, 0, optstate_value_new_int(NULL, 1)));
    assert_null(optstate_value_new_bytes(built, OPTSTATE_BYTES, NULL, 1));
    assert_null(optstate_tensor_shape(optstate_value_tensor(optstate_state_find(built, "absent"))));
    assert_true(optstate_saver_is_done(NULL));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(overlaps_are_settled_and_hide_no_gap, create, destroy),
        cmocka_unit_test_setup_teardown(a_change_after_a_conversion_is_in_the_next, create, destroy),
        cmocka_unit_test_setup_teardown(a_list_that_contains_itself_is_refused, create, destroy),
        cmocka_unit_test_setup_teardown(many_pieces_warnings_and_set_members_are_no_burden, create, destroy),
        cmocka_unit_test_setup_teardown(null_is_refused_or_read_as_absent, create, destroy),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
