#include <math.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/names.h"
#include "base/pool.h"
#include "base/text.h"
#include "io/folder.h"
#include "support/testing.h"

static ost_arena arena;

static const char *printed(const ost_value *value) {
    ost_buffer text = {0};
    ost_value_format(&text, value, 1000);
    const char *kept = ost_arena_strdup(&arena, ost_buffer_string(&text));
    ost_buffer_release(&text);
    return kept;
}

static void values_print_as_python_prints_them(UNUSED void **state) {
    static const struct {
        double real;
        const char *text;
    } FLOATS[] = {{1, "1.0"},
                  {0.1, "0.1"},
                  {1e-8, "1e-08"},
                  {1e16, "1e+16"},
                  {1e15, "1000000000000000.0"},
                  {-0.0, "-0.0"},
                  {1e-4, "0.0001"},
                  {NAN, "nan"},
                  {0.0028000000000000004, "0.0028000000000000004"}};
    for (size_t i = 0; i < OST_COUNT_OF(FLOATS); i++) {
        assert_string_equal(printed(ost_value_float(&arena, FLOATS[i].real)), FLOATS[i].text);
    }
    assert_string_equal(printed(ost_value_bytes(&arena, OPTSTATE_BIG_INT, "\0\0\0\0\0\0\0\0\1", 9)),
                        "18446744073709551616");
    assert_string_equal(printed(ost_value_bytes(&arena, OPTSTATE_BIG_INT, "\0\0\0\0\0\0\0\0\377", 9)),
                        "-18446744073709551616");
    assert_int_equal(ost_value_bytes(&arena, OPTSTATE_BIG_INT, "\376\377\377\377\377\377\377\377\377", 9)->integer, -2);
    assert_string_equal(printed(ost_value_string(&arena, "a\033[2J'")), "'a\\x1b[2J\\''");
    assert_string_equal(printed(ost_value_ints(&arena, OPTSTATE_TUPLE, (int64_t[]){7}, 1)), "(7,)");
}

static void maps_keep_their_order_and_their_key_types(UNUSED void **state) {
    ost_value *map = ost_value_new(&arena, OPTSTATE_MAP);
    for (int64_t i = 999; i >= 0; i--) {
        assert_true(ost_map_put(&arena, map, ost_value_int(&arena, i), ost_value_int(&arena, -i)));
        assert_true(ost_map_set(&arena, map, ost_arena_printf(&arena, "%d", (int)i), ost_value_int(&arena, i)));
    }
    ost_map_remove(map, "999");
    assert_int_equal(map->count, 1999);
    assert_int_equal(map->keys[1]->integer, 998);
    assert_int_equal(ost_map_get_int(map, 5)->integer, -5);
    assert_int_equal(ost_map_get(map, "5")->integer, 5);
    assert_null(ost_map_get(map, "999"));
    assert_true(ost_value_equal(map, ost_value_copy(&arena, map)));
    ost_value *leaves;
    assert_fails(ost_tree_leaves(&arena, map, &leaves, &test_error), OPTSTATE_BAD_ARGUMENT, "both be named 998");
}

static optstate_status drop_first(UNUSED void *context, const char *name, ost_value **leaf,
                                  UNUSED optstate_error *error) {
    *leaf = strcmp(name, "list/0/x") == 0 ? NULL : *leaf;
    return OPTSTATE_OK;
}

static void names_escape_and_survive_filtering(UNUSED void **state) {
    ost_value *root = ost_value_new(&arena, OPTSTATE_MAP);
    ost_value *list = ost_value_new(&arena, OPTSTATE_LIST);
    assert_true(ost_list_append(&arena, list, ost_value_new(&arena, OPTSTATE_MAP)) &&
                ost_list_append(&arena, list, ost_value_int(&arena, 2)) && ost_map_set(&arena, root, "list", list));
    assert_ok(ost_tree_put(&arena, root, "list/0/x", ost_value_int(&arena, 1), &test_error));
    assert_ok(ost_tree_put(&arena, root, "a\\/b/c\\\\", ost_value_int(&arena, 3), &test_error));
    assert_int_equal(ost_map_get(ost_map_get(root, "a/b"), "c\\")->integer, 3);
    assert_fails(ost_tree_put(&arena, root, "list/1/y", list, &test_error), OPTSTATE_BAD_ARGUMENT, "list/1/y");

    ost_value *leaves;
    assert_ok(ost_tree_rewrite(&arena, &root, drop_first, NULL, &test_error));
    assert_ok(ost_tree_leaves(&arena, root, &leaves, &test_error));
    assert_int_equal(leaves->count, 2);
    assert_string_equal(leaves->keys[0]->text, "list/1");
    assert_string_equal(leaves->keys[1]->text, "a\\/b/c\\\\");
    assert_int_equal(ost_tree_find(root, "list/1")->integer, 2);
    assert_int_equal(list->count, 2);
}

static void globs_and_patterns_match(UNUSED void **state) {
    assert_true(ost_glob_match("optimizer/*/exp_avg", "optimizer/state/a.b/exp_avg"));
    assert_false(ost_glob_match("optimizer/*/exp_avg", "optimizer/state/a.b/exp_avg_sq"));
    int numbers[2];
    assert_true(ost_match_numbers("rank_#_#.pt", "rank_007_12.pt", numbers));
    assert_int_equal(numbers[0] * 100 + numbers[1], 712);
    assert_false(ost_match_numbers("rank_#", "rank_99999999999", numbers));
}

static void paths_cannot_leave_their_folder(UNUSED void **state) {
    static const char *const OUTSIDE[] = {"/etc/x", "..", "../x", "a/../../x", "a/..", ""};
    const char *path;
    for (size_t i = 0; i < OST_COUNT_OF(OUTSIDE); i++) {
        assert_fails(ost_path_inside(&arena, "run", OUTSIDE[i], &path, &test_error), OPTSTATE_CORRUPT, "outside");
    }
    assert_ok(ost_path_inside(&arena, "run/", "a/..b", &path, &test_error));
    assert_string_equal(path, "run/a/..b");
}

static void removing_a_tree_follows_no_link(UNUSED void **state) {
    assert_ok(ost_folder_create(test_path("kept/inner"), &test_error));
    assert_ok(ost_folder_create(test_path("doomed"), &test_error));
    assert_int_equal(symlink(test_path("kept"), test_path("doomed/link")), 0);
    assert_int_equal(symlink(test_path("kept"), test_path("link")), 0);
    assert_ok(ost_path_remove_tree(test_path("doomed"), &test_error));
    assert_ok(ost_path_remove_tree(test_path("link/"), &test_error));
    assert_int_equal(access(test_path("kept/inner"), F_OK), 0);
    assert_int_not_equal(access(test_path("doomed"), F_OK), 0);
}

static optstate_status count_task(void *sum, size_t task, UNUSED int worker, UNUSED optstate_error *error) {
    *(atomic_size_t *)sum += task;
    return OPTSTATE_OK;
}

static optstate_status nesting_task(void *sum, UNUSED size_t task, UNUSED int worker, optstate_error *error) {
    return ost_pool_run(3, 100, count_task, sum, error);
}

static optstate_status failing_task(UNUSED void *context, size_t task, UNUSED int worker, optstate_error *error) {
    return task < 40 ? OPTSTATE_OK : OST_FAIL(error, OPTSTATE_IO, "task %zu", task);
}

static void the_pool_nests_and_reports_the_first_failure(UNUSED void **state) {
    atomic_size_t sum = 0;
    assert_ok(ost_pool_run(4, 50, nesting_task, &sum, &test_error));
    assert_int_equal(sum, 50 * 4950);
    assert_fails(ost_pool_run(4, 1000, failing_task, NULL, &test_error), OPTSTATE_IO, "task 40");
}

/* Ends only if two threads are in it at once. */
static optstate_status meeting_task(void *arrived, UNUSED size_t task, UNUSED int worker,
                                    UNUSED optstate_error *error) {
    for (++*(atomic_int *)arrived; *(atomic_int *)arrived < 2;) {
        sched_yield();
    }
    return OPTSTATE_OK;
}

static void the_pool_has_threads_after_a_fork(UNUSED void **state) {
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
    skip(); /* their runtimes may hold a lock across the fork, on which the child's new thread then hangs */
#endif
    atomic_int met = 0;
    assert_ok(ost_pool_run(2, 2, meeting_task, &met, &test_error));
    const pid_t child = fork();
    if (child == 0) {
        alarm(60);
        met = 0;
        _exit(ost_pool_run(2, 2, meeting_task, &met, NULL));
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(values_print_as_python_prints_them),
        cmocka_unit_test(maps_keep_their_order_and_their_key_types),
        cmocka_unit_test(names_escape_and_survive_filtering),
        cmocka_unit_test(globs_and_patterns_match),
        cmocka_unit_test(paths_cannot_leave_their_folder),
        cmocka_unit_test(removing_a_tree_follows_no_link),
        cmocka_unit_test(the_pool_nests_and_reports_the_first_failure),
        cmocka_unit_test(the_pool_has_threads_after_a_fork),
    };
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    ost_arena_release(&arena);
    return failures;
}
