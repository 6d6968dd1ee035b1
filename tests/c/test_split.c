#include "state/transfer.h"
#include "support/testing.h"
#include "training/split.h"

static ost_tensor *row_of(ost_arena *arena, const int32_t *numbers, int64_t count) {
    ost_tensor *tensor = NULL;
    assert_ok(ost_tensor_literal(arena, OPTSTATE_I32, 2, (int64_t[]){1, count}, numbers, &tensor, &test_error));
    return tensor;
}

static void assert_holds(ost_arena *arena, ost_tensor *tensor, const int32_t *numbers, int64_t count) {
    int32_t found[16];
    assert_int_equal(tensor->elems, count);
    assert_ok(ost_tensor_peek(arena, tensor, 0, count, OPTSTATE_I32, found, &test_error));
    assert_memory_equal(found, numbers, count * sizeof *found);
}

static void unequal_fused_parts_join_and_come_apart(UNUSED void **unused) {
    static const int32_t FIRST[] = {0, 1, 2, 3, 6, 7};
    static const int32_t SECOND[] = {4, 5, 8};
    ost_arena arena = {0};
    ost_tensor *parts[] = {row_of(&arena, FIRST, 6), row_of(&arena, SECOND, 3)};
    const ost_split given = {
        .known = true, .axis = 1, .fused = ost_value_ints(&arena, OPTSTATE_LIST, (int64_t[]){2, 1}, 2)};
    ost_tensor *whole = NULL;
    assert_ok(ost_split_join(&arena, given, parts, 2, &whole, &test_error));
    assert_holds(&arena, whole, (int32_t[]){0, 1, 2, 3, 4, 5, 6, 7, 8}, 9);

    assert_ok(ost_split_record(&arena, given, parts, 2, whole, &test_error));
    const ost_split recorded = ost_split_of(whole);
    ost_tensor *part = NULL;
    assert_ok(ost_split_cut(&arena, recorded, whole, 0, 2, &part, &test_error));
    assert_holds(&arena, part, FIRST, 6);
    assert_ok(ost_split_cut(&arena, recorded, whole, 1, 2, &part, &test_error));
    assert_holds(&arena, part, SECOND, 3);
    assert_ok(ost_split_cut(&arena, recorded, whole, 1, 3, &part, &test_error));
    assert_holds(&arena, part, (int32_t[]){2, 3, 7}, 3);
    assert_fails(ost_split_cut(&arena, recorded, whole, 0, 4, &part, &test_error), OPTSTATE_BAD_ARGUMENT, "among 4");
    assert_fails(ost_split_cut(&arena, recorded, whole, 0, 9, &part, &test_error), OPTSTATE_BAD_ARGUMENT,
                 "fused parts");
    ost_arena_release(&arena);
}

static void replicas_give_the_first_and_must_be_alike(UNUSED void **unused) {
    ost_arena arena = {0};
    ost_tensor *parts[] = {row_of(&arena, (int32_t[]){1}, 1), row_of(&arena, (int32_t[]){2}, 1),
                           row_of(&arena, (int32_t[]){3, 4}, 2)};
    const ost_split replicated = {.known = true, .axis = OST_REPLICATED};
    ost_tensor *whole = NULL;
    assert_ok(ost_split_join(&arena, replicated, parts, 2, &whole, &test_error));
    assert_holds(&arena, whole, (int32_t[]){1}, 1);
    assert_fails(ost_split_join(&arena, replicated, parts, 3, &whole, &test_error), OPTSTATE_CORRUPT, "rank 2");
    assert_fails(ost_split_join(&arena, (ost_split){0}, parts, 2, &whole, &test_error), OPTSTATE_BAD_ARGUMENT,
                 "--plan");
    ost_arena_release(&arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(unequal_fused_parts_join_and_come_apart),
        cmocka_unit_test(replicas_give_the_first_and_must_be_alike),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
