/* Replays the inputs that once broke a parser. The targets abort on a fault, and the sanitizers watch the rest. */
#include "base/checked.h"
#include "io/folder.h"
#include "support/testing.h"
#include "targets.h"

#define CORPUS OST_SOURCE_DIR "/fuzz/corpus"

static void replay(ost_arena *arena, const char *name) {
    const fuzz_fn target = fuzz_target(name);
    const char *folder = ost_path_join(arena, CORPUS, name);
    ost_value *inputs = NULL;
    assert_non_null(target);
    assert_ok(ost_folder_list(arena, folder, &inputs, &test_error));
    for (size_t i = 0; target && i < inputs->count; i++) {
        const char *data = NULL;
        size_t size = 0;
        assert_ok(ost_file_slurp(arena, ost_path_join(arena, folder, inputs->keys[i]->text), OST_MIB, &data, &size,
                                 &test_error));
        print_message("%s/%s\n", name, inputs->keys[i]->text);
        target((const uint8_t *)data, size);
    }
}

static void kept_inputs_break_no_parser(void **state UNUSED) {
    ost_arena arena = {0};
    ost_value *targets = NULL;
    assert_ok(ost_folder_list(&arena, CORPUS, &targets, &test_error));
    assert_true(targets->count > 0);
    for (size_t i = 0; i < targets->count; i++) {
        replay(&arena, targets->keys[i]->text);
    }
    ost_arena_release(&arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(kept_inputs_break_no_parser)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
