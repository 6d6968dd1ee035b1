/* A C program's own store takes saves, loads and conversions, and any of its calls may fail. */
#include <pthread.h>
#include <stdio.h>

#include "base/checked.h"
#include "codecs/json.h"
#include "io/folder.h"
#include "optstate/check.h"
#include "optstate/convert.h"
#include "optstate/store.h"
#include "support/allocations.h"
#include "support/memory_store.h"
#include "support/sample_run.h"
#include "support/testing.h"

#define FOLDER "mem://bucket/checkpoint"
#define SOURCE "mem://bucket/source"
#define CORPUS OST_SOURCE_DIR "/tests/corpus"
#define RANKS 3

static int step_at(const char *path) {
    static sample found, expected;
    optstate_state *state = NULL;
    assert_ok(optstate_state_open(path, NULL, &state, &test_error));
    const int step = (int)optstate_value_int(optstate_state_find(state, "step"));
    const optstate_read read = {optstate_value_tensor(optstate_state_find(state, "moment")), {.data = found.moment}};
    assert_ok(optstate_tensors_read(&read, 1, NULL, &test_error));
    optstate_state_close(state);
    sample_fill(&expected, step);
    assert_memory_equal(found.moment, expected.moment, sizeof found.moment);
    return step;
}

static optstate_status convert(const char *from, const char *to, const char *format) {
    optstate_state *state = NULL;
    OST_TRY(optstate_state_open(from, NULL, &state, &test_error));
    const optstate_status status =
        optstate_convert(state, to, &(optstate_convert_options){.format = format, .force = true}, NULL, &test_error);
    optstate_state_close(state);
    return status;
}

static void paths_and_tables_are_checked(UNUSED void **state) {
    memory_store_reset();
    assert_fails(optstate_store_register("mem", &(optstate_store){0}, &test_error), OPTSTATE_BAD_ARGUMENT, "with stat");
    assert_fails(optstate_store_register("mem", &ost_local_store, &test_error), OPTSTATE_BAD_ARGUMENT, "with stat");
    assert_fails(sample_save("ftp://host/run", 1, 1, &test_error), OPTSTATE_BAD_ARGUMENT, "none of mem://");
    assert_fails(sample_save("mem://bucket/../run", 1, 1, &test_error), OPTSTATE_BAD_ARGUMENT, "out of its bucket");
    assert_fails(sample_save("mem:///run", 1, 1, &test_error), OPTSTATE_BAD_ARGUMENT, "names no bucket");
    assert_ok(sample_save("MEM://bucket//other/.././checkpoint/", 4, 1, &test_error));
    assert_int_equal(step_at(FOLDER), 4);
}

static void *save_as_rank(void *options) {
    return sample_save_rank(FOLDER, 5, options, NULL) == OPTSTATE_OK ? options : NULL;
}

static void ranks_without_a_communicator_meet_in_the_store(UNUSED void **state) {
    memory_store_reset();
    optstate_save_options options[RANKS];
    optstate_save_id id;
    pthread_t threads[RANKS];
    assert_ok(optstate_save_id_create(&id, &test_error));
    for (int rank = 0; rank < RANKS; rank++) {
        options[rank] = (optstate_save_options){.id = id, .rank = rank, .ranks = RANKS};
        assert_int_equal(pthread_create(&threads[rank], NULL, save_as_rank, &options[rank]), 0);
    }
    for (int rank = 0; rank < RANKS; rank++) {
        void *result = NULL;
        pthread_join(threads[rank], &result);
        assert_non_null(result);
    }
    assert_int_equal(step_at(FOLDER), 5);
    assert_int_equal(memory_store_file_count(), RANKS + 1);
}

/* With a format it converts, and else it saves. */
static optstate_status overwrite(const void *format) {
    return format ? convert(SOURCE, FOLDER, format) : sample_save(FOLDER, 2, 2, &test_error);
}

static void start_with(const char *format) {
    memory_store_reset();
    assert_ok(sample_save(SOURCE, 1, 2, &test_error));
    assert_ok(convert(SOURCE, FOLDER, format));
    assert_ok(sample_save(SOURCE, 2, 2, &test_error));
}

static void every_call_may_fail(UNUSED void **state) {
    static const char *const formats[] = {NULL, "native", "dcp", "torch"};
    for (size_t i = 0; i < 4 * OST_COUNT_OF(formats); i++) {
        int failures = 0;
        for (int nth = 1, has_struck = true; has_struck; nth++) {
            start_with(formats[i / 4]);
            memory_store_fail(nth, i & 1, i & 2);
            const optstate_status status = overwrite(formats[i / 4]);
            has_struck = memory_store_recover();
            if (status != OPTSTATE_OK) {
                assert_fails(status, OPTSTATE_IO, "the store is down");
                failures++;
            }
            assert_in_range(step_at(FOLDER), status == OPTSTATE_OK ? 2 : 1, 2);
        }
        assert_true(failures > 5);
    }
}

static optstate_status convert_to_new_place(const void *format) {
    static int attempts;
    char path[64];
    snprintf(path, sizeof path, "mem://bucket/%d", attempts++);
    return convert(SOURCE, path, format);
}

static void every_allocation_may_fail(UNUSED void **state) {
    start_with("native");
    fail_each_allocation(overwrite, NULL);
    fail_each_allocation(convert_to_new_place, "dcp");
    fail_each_allocation(convert_to_new_place, "torch");
}

static void upload(ost_arena *arena, const char *path, const char *url) {
    ost_file_info info;
    ost_value *names = NULL;
    assert_ok(ost_path_info(path, &info, &test_error));
    if (info.is_regular) {
        const char *data = NULL;
        assert_ok(ost_file_slurp(arena, path, info.size, &data, NULL, &test_error));
        assert_ok(ost_file_store(url, data, info.size, &test_error));
        return;
    }
    assert_ok(ost_folder_list(arena, path, &names, &test_error));
    for (size_t i = 0; i < names->count; i++) {
        upload(arena, ost_path_join(arena, path, names->keys[i]->text),
               ost_path_join(arena, url, names->keys[i]->text));
    }
}

static void every_corpus_case_reads_as_it_does_from_a_disk(UNUSED void **state) {
    ost_arena arena = {0};
    ost_value *cases = NULL;
    assert_ok(ost_folder_list(&arena, CORPUS, &cases, &test_error));
    for (size_t i = 0; i < cases->count; i++) {
        ost_value *facts = NULL;
        const char *folder = ost_path_join(&arena, CORPUS, cases->keys[i]->text);
        assert_ok(ost_json_read(&arena, ost_path_join(&arena, folder, "case.json"), &facts, &test_error));
        const char *inner = ost_value_as_string(ost_map_get(facts, "path"));
        memory_store_reset();
        upload(&arena, folder, SOURCE);
        optstate_state *local = NULL, *stored = NULL;
        const optstate_value *differences = NULL;
        assert_ok(optstate_state_open(ost_path_join(&arena, folder, inner), NULL, &local, &test_error));
        assert_ok(optstate_state_open(ost_path_join(&arena, SOURCE, inner), NULL, &stored, &test_error));
        assert_ok(optstate_diff(local, stored, NULL, &differences, &test_error));
        assert_int_equal(differences->count, 0);
        optstate_state_close(local);
        optstate_state_close(stored);
    }
    ost_arena_release(&arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(paths_and_tables_are_checked),
        cmocka_unit_test(ranks_without_a_communicator_meet_in_the_store),
        cmocka_unit_test(every_call_may_fail),
        cmocka_unit_test(every_allocation_may_fail),
        cmocka_unit_test(every_corpus_case_reads_as_it_does_from_a_disk),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
