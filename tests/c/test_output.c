/* Groups of files that are described again when they are written. */
#include <string.h>

#include "base/checked.h"
#include "io/file.h"
#include "state/output.h"
#include "support/testing.h"

typedef struct describer {
    size_t scratch_bytes;
    size_t calls;
    const char *ending;
} describer;

static optstate_status describe(void *context, size_t index, ost_output *output, optstate_error *error) {
    describer *work = context;
    work->calls++;
    OST_NEED(ost_arena_alloc(output->arena, work->scratch_bytes, 1), error);
    for (int is_marker = 0; is_marker < 2; is_marker++) {
        const char *name = ost_arena_printf(output->arena, "%s-%zu", is_marker ? "marker" : "data", index);
        ost_output_file *file = NULL;
        OST_TRY(ost_output_add_file(output, name, &file, error));
        file->is_marker = is_marker;
        OST_TRY(ost_output_bytes(file, name, strlen(name), error));
        OST_TRY(ost_output_bytes(file, work->ending, strlen(work->ending), error));
    }
    return OPTSTATE_OK;
}

static void add_groups(ost_output *output, describer *work, size_t count) {
    for (size_t i = 0; i < count; i++) {
        assert_ok(ost_output_add_group(output, (ost_output_group){describe, work, i}, &test_error));
    }
}

static void assert_file(ost_arena *arena, const char *path, const char *expected) {
    const char *found = NULL;
    assert_ok(ost_file_slurp(arena, path, OST_KIB, &found, NULL, &test_error));
    assert_string_equal(found, expected);
}

static void small_groups_are_described_once(UNUSED void **state) {
    ost_arena arena = {0};
    ost_output output = {.arena = &arena};
    describer work = {.ending = "."};
    add_groups(&output, &work, 10);
    assert_ok(ost_output_write(&output, test_path("small"), NULL, &test_error));
    assert_int_equal(work.calls, 10);
    assert_file(&arena, test_path("small/data-9"), "data-9.");
    ost_arena_release(&arena);
}

static void large_groups_keep_only_their_sizes(UNUSED void **state) {
    ost_arena arena = {0};
    ost_output output = {.arena = &arena};
    describer work = {OST_OUTPUT_GROUP_BYTES / 2, .ending = "."};
    add_groups(&output, &work, 10);
    assert_true(arena.total_bytes < 2 * OST_OUTPUT_GROUP_BYTES);
    assert_int_equal(ost_output_size(&output), 10 * strlen("data-0.marker-0."));
    assert_ok(ost_output_write(&output, test_path("large"), NULL, &test_error));
    for (int i = 0; i < 10; i++) {
        assert_file(&arena, test_path("large/data-%d", i), ost_arena_printf(&arena, "data-%d.", i));
        assert_file(&arena, test_path("large/marker-%d", i), ost_arena_printf(&arena, "marker-%d.", i));
    }
    work.ending = "longer";
    assert_fails(ost_output_write(&output, test_path("changed"), NULL, &test_error), OPTSTATE_IO, "data-2");
    ost_arena_release(&arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(small_groups_are_described_once),
        cmocka_unit_test(large_groups_keep_only_their_sizes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
