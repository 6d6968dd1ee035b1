/* The native format when nothing goes wrong, and when the caller does. */
#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/text.h"
#include "formats/native/files.h"
#include "formats/native/manifest.h"
#include "formats/native/tree.h"
#include "io/hook.h"
#include "optstate/check.h"
#include "optstate/convert.h"
#include "support/sample_run.h"
#include "support/testing.h"

static ost_arena arena;
static sample data;

static void assert_holds(const char *path, int expected) {
    int step;
    assert_ok(sample_load(path, &step, &test_error));
    assert_int_equal(step, expected);
}

static const ost_value *entries_of(const char *path) {
    ost_value *entries;
    assert_ok(ost_folder_list(&arena, path, &entries, &test_error));
    return entries;
}

static optstate_save_options fresh_options(int ranks) {
    optstate_save_options options = {.ranks = ranks, .timeout_seconds = 60};
    assert_ok(optstate_save_id_create(&options.id, &test_error));
    return options;
}

static void save_part(const char *path, optstate_save_options options, int rank, int step, int cut_for) {
    optstate_state *state;
    options.rank = rank;
    sample_fill(&data, step);
    assert_ok(sample_state(&data, step, rank, cut_for, &state, &test_error));
    assert_ok(optstate_save_part(state, path, &options, &test_error));
    optstate_state_close(state);
}

static void any_rank_count_overwrites_and_leaves_only_its_own_files(UNUSED void **state) {
    const char *path = test_path("new/counts");
    static const int RANKS[] = {4, 1, 300, 3}; /* of 300, some have no rows */
    for (int step = 0; step < 4; step++) {
        assert_ok(sample_save(path, step, RANKS[step], &test_error));
        assert_ok(ost_file_store(test_path("new/counts/notes.txt"), "mine", 4, &test_error));
        assert_holds(path, step);
        assert_int_equal(entries_of(path)->count, RANKS[step] + 2);
    }
    assert_ok(optstate_save_remove(path, &test_error));
    assert_int_equal(entries_of(path)->count, 1);
    assert_non_null(ost_map_get(entries_of(path), "notes.txt"));
}

static void ties_and_replicas_are_written_once(UNUSED void **state) {
    const char *path = test_path("once");
    assert_ok(sample_save(path, 1, 2, &test_error));
    const ost_value *entries = entries_of(path);
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < entries->count; i++) {
        ost_file_info info;
        assert_ok(ost_path_info(ost_path_join(&arena, path, entries->keys[i]->text), &info, &test_error));
        bytes += info.size;
    }
    assert_in_range(bytes, offsetof(sample, master), offsetof(sample, master) + 3 * 4096);
}

static void a_commit_refuses_parts_that_do_not_make_a_whole(UNUSED void **state) {
    const char *path = test_path("refused");
    assert_ok(sample_save(path, 1, 2, &test_error));
    optstate_save_options options = fresh_options(2);
    save_part(path, options, 0, 2, 2);
    assert_fails(optstate_save_commit(path, &options, &test_error), OPTSTATE_IO, "rank 1 has not written its part");
    save_part(path, options, 1, 3, 2);
    assert_fails(optstate_save_commit(path, &options, &test_error), OPTSTATE_BAD_ARGUMENT,
                 "step differs between ranks: rank 1 has 3, and an earlier rank has 2");

    options = fresh_options(2);
    save_part(path, options, 0, 2, 3);
    save_part(path, options, 1, 2, 3);
    assert_fails(optstate_save_commit(path, &options, &test_error), OPTSTATE_BAD_ARGUMENT,
                 "do not make up model/weight");

    options = fresh_options(1);
    save_part(path, options, 0, 2, 1);
    assert_ok(optstate_save_sweep(path, 3600, &test_error));
    assert_true(entries_of(path)->count > 3);
    assert_ok(optstate_save_sweep(path, -1, &test_error));
    assert_int_equal(entries_of(path)->count, 3);
    assert_fails(optstate_save_commit(path, &options, &test_error), OPTSTATE_IO, "swept");
    assert_holds(path, 1);
}

static struct {
    const char *path;
    optstate_save_options options;
    int calls_left;
} quitter;

static int quit_without_locks(ost_io_call *call) {
    if (--quitter.calls_left == 0) {
        optstate_save_discard(quitter.path, &quitter.options);
    }
    return call->op == OST_IO_LOCK ? ENOSYS : 0;
}

static void a_rank_may_give_up_at_any_point_of_a_commit_that_has_no_lock(UNUSED void **state) {
    quitter.path = test_path("lockless");
    int outcomes[2] = {0};
    for (int nth = 1; nth == 1 || quitter.calls_left <= 0; nth++) {
        assert_ok(sample_save(quitter.path, 1, 2, &test_error));
        optstate_save_options options = fresh_options(2);
        options.work.threads = 1;
        save_part(quitter.path, options, 0, 2, 2);
        save_part(quitter.path, options, 1, 2, 2);
        quitter.options = options;
        quitter.options.rank = 1;
        quitter.calls_left = nth;
        ost_io_set_hook(quit_without_locks);
        const bool committed = optstate_save_commit(quitter.path, &options, &test_error) == OPTSTATE_OK;
        ost_io_set_hook(NULL);
        assert_holds(quitter.path, committed ? 2 : 1);
        outcomes[committed]++;
        assert_ok(optstate_save_sweep(quitter.path, -1, &test_error));
    }
    assert_true(outcomes[0] > 5 && outcomes[1] > 5);
}

static int refuse_new_files(ost_io_call *call) {
    return call->op == OST_IO_CREATE ? EDQUOT : 0;
}

static void a_failed_save_frees_its_space_where_no_file_can_be_made(UNUSED void **state) {
    const char *path = test_path("quota");
    const optstate_save_options options = fresh_options(2);
    save_part(path, options, 0, 1, 2);
    ost_io_set_hook(refuse_new_files);
    optstate_save_discard(path, &options);
    ost_io_set_hook(NULL);
    assert_int_equal(entries_of(path)->count, 0);
}

static void a_conversion_keeps_what_its_source_warned_of(UNUSED void **state) {
    /* Each conversion warns that there are no masters, which is no fact about the data. */
    const optstate_convert_options options = {.weights_from_master = true};
    const char *paths[] = {test_path("warned"), test_path("warned-once"), test_path("warned-again")};
    const optstate_open_options adding = {.set = (const char *const[]){"trainer/epoch=3", NULL}};
    assert_ok(sample_save(paths[0], 1, 2, &test_error));
    for (int i = 0; i < 3; i++) {
        optstate_state *opened;
        assert_ok(optstate_state_open(paths[i], i == 0 ? &adding : NULL, &opened, &test_error));
        const optstate_value *warnings = optstate_state_warnings(opened);
        assert_int_equal(optstate_value_count(warnings), 1);
        assert_true(ost_starts_with(warnings->items[0]->text, i == 0 ? "--set added" : OST_INHERITED "--set added"));
        assert_ok(i < 2 ? optstate_convert(opened, paths[i + 1], &options, NULL, &test_error) : OPTSTATE_OK);
        optstate_state_close(opened);
    }
}

static ost_records *same_records(void *records, UNUSED uint32_t tensor_number) {
    return records;
}

static optstate_status repeat_first_record(void *records, const ost_record *record, UNUSED optstate_error *error) {
    while (((ost_records *)records)->count < 2) {
        assert_true(ost_records_add(records, record));
    }
    return OPTSTATE_OK;
}

static void verify_finds_a_gap_behind_an_overlap(UNUSED void **state) {
    const char *path = test_path("hidden");
    int32_t held[2] = {0};
    optstate_state *opened;
    optstate_tensor *tensor;
    assert_ok(optstate_state_create(&opened, &test_error));
    assert_ok(optstate_tensor_create(opened, OPTSTATE_I32, 1, (int64_t[]){2}, &tensor, &test_error));
    for (int64_t i = 0; i < 2; i++) {
        const optstate_piece piece = {&i, (int64_t[]){1}, .data = held + i};
        assert_ok(optstate_tensor_add_piece(opened, tensor, &piece, &test_error));
    }
    assert_ok(optstate_state_put(opened, "x", optstate_value_new_tensor(opened, tensor), &test_error));
    assert_ok(optstate_save(opened, path, NULL, &test_error));

    ost_manifest *manifest;
    ost_records records = {0};
    ost_buffer tree = {0};
    ost_buffer out = {0};
    const ost_box whole = ost_tensor_box(tensor);
    assert_ok(ost_manifest_read(&arena, test_path("hidden/" OST_MANIFEST_NAME), &manifest, &test_error));
    assert_ok(ost_manifest_find(manifest->page_lists, tensor, &whole, repeat_first_record, &records, &test_error));
    assert_ok(ost_tree_encode(&arena, manifest->root, &tree, ost_value_new(&arena, OPTSTATE_LIST), &test_error));
    assert_ok(ost_manifest_encode(&arena, manifest, &tree, same_records, &records, &out, &test_error));
    assert_ok(ost_file_store(manifest->path, out.data, out.size, &test_error));
    free(records.numbers);
    ost_buffer_release(&tree);
    ost_buffer_release(&out);
    optstate_state_close(opened);

    optstate_verify_report report;
    assert_ok(optstate_state_open(path, NULL, &opened, &test_error));
    assert_ok(optstate_verify(opened, NULL, &report, &test_error));
    assert_int_equal(optstate_value_count(report.damage), 1);
    assert_non_null(strstr(report.damage->items[0]->text, "a gap"));
    optstate_state_close(opened);
}

static void of_overlapping_pieces_the_lowest_rank_wins(UNUSED void **state) {
    const char *path = test_path("overlap");
    optstate_save_options options = fresh_options(2);
    for (options.rank = 1; options.rank >= 0; options.rank--) {
        int32_t held[3] = {options.rank, options.rank, options.rank};
        optstate_state *saved;
        optstate_tensor *tensor;
        assert_ok(optstate_state_create(&saved, &test_error));
        assert_ok(optstate_tensor_create(saved, OPTSTATE_I32, 1, (int64_t[]){4}, &tensor, &test_error));
        const optstate_piece piece = {(int64_t[]){1 - options.rank}, (int64_t[]){3}, .data = held};
        assert_ok(optstate_tensor_add_piece(saved, tensor, &piece, &test_error));
        if (options.rank == 1) {
            optstate_value *role = optstate_value_new_string(saved, "buffer");
            assert_ok(optstate_tensor_set_attribute(saved, tensor, "role", role, &test_error));
        }
        assert_ok(optstate_state_put(saved, "x", optstate_value_new_tensor(saved, tensor), &test_error));
        assert_ok(optstate_save_part(saved, path, &options, &test_error));
        optstate_state_close(saved);
    }
    options.rank = 0;
    assert_ok(optstate_save_commit(path, &options, &test_error));
    optstate_state *opened;
    int32_t found[4];
    assert_ok(optstate_state_open(path, NULL, &opened, &test_error));
    const optstate_read read = {optstate_value_tensor(optstate_state_find(opened, "x")), {.data = found}};
    assert_ok(optstate_tensors_read(&read, 1, NULL, &test_error));
    assert_memory_equal(found, ((int32_t[]){1, 0, 0, 0}), sizeof found);
    assert_non_null(optstate_value_get(optstate_tensor_attributes(read.tensor), "role")); /* only rank 1 knew it */
    optstate_state_close(opened);
}

static void a_reader_that_a_commit_overtakes_says_so(UNUSED void **state) {
    const char *path = test_path("overtaken");
    optstate_state *opened;
    assert_ok(sample_save(path, 1, 2, &test_error));
    assert_ok(optstate_state_open(path, NULL, &opened, &test_error));
    assert_ok(sample_save(path, 2, 2, &test_error));
    const optstate_read read = {optstate_value_tensor(optstate_state_find(opened, "moment")), {.data = data.moment}};
    assert_fails(optstate_tensors_read(&read, 1, NULL, &test_error), OPTSTATE_IO, "replaced by a newer save");
    optstate_state_close(opened);
}

/* Rewrites the manifest as a later release might: with one more section, or another version. */
static void rewrite_manifest(const char *path, const char *original, size_t size, uint32_t version, uint32_t flags) {
    const size_t table_end = 32 + OST_SECTION_COUNT * sizeof(ost_section);
    ost_buffer out = {0};
    ost_buffer_append(&out, original, 8);
    ost_buffer_uint(&out, version, 4);
    ost_buffer_uint(&out, OST_SECTION_COUNT + 1, 4);
    ost_buffer_append(&out, original + 16, 16);
    for (size_t at = 32; at < table_end; at += sizeof(ost_section)) {
        ost_section section;
        memcpy(&section, original + at, sizeof section);
        section.offset += sizeof section;
        ost_buffer_append(&out, &section, sizeof section);
    }
    ost_buffer_append(&out,
                      &(ost_section){{'N', 'E', 'X', 'T'}, flags, size + sizeof(ost_section), 1, ost_hash("x", 1, 0)},
                      sizeof(ost_section));
    ost_buffer_uint(&out, ost_hash(out.data, out.size, 0), 8);
    ost_buffer_append(&out, original + table_end + 8, size - table_end - 8);
    ost_buffer_text(&out, "x");
    assert_ok(ost_file_store(path, out.data, out.size, &test_error));
    ost_buffer_release(&out);
}

static void later_versions_are_read_or_refused_as_they_say(UNUSED void **state) {
    const char *path = test_path("later");
    const char *manifest = test_path("later/" OST_MANIFEST_NAME);
    const char *original;
    size_t size;
    int step;
    assert_ok(sample_save(path, 1, 2, &test_error));
    assert_ok(ost_file_slurp(&arena, manifest, UINT64_MAX, &original, &size, &test_error));
    rewrite_manifest(manifest, original, size, 1, 0);
    assert_holds(path, 1);
    rewrite_manifest(manifest, original, size, 1, 1);
    assert_fails(sample_load(path, &step, &test_error), OPTSTATE_UNSUPPORTED, "'NEXT'");
    rewrite_manifest(manifest, original, size, 3, 0);
    assert_fails(sample_load(path, &step, &test_error), OPTSTATE_UNSUPPORTED, "format version 3");
}

static void a_saver_writes_the_state_as_it_was(UNUSED void **state) {
    const char *path = test_path("background");
    optstate_saver *saver;
    assert_ok(optstate_saver_create(&saver, &test_error));
    for (int step = 1; step <= 3; step++) {
        optstate_state *saved;
        sample_fill(&data, step);
        assert_ok(sample_state(&data, step, 0, 1, &saved, &test_error));
        assert_ok(optstate_saver_start(saver, saved, path, &(optstate_save_options){.hold = true}, &test_error));
        memset(data.weight, 0, sizeof data.weight);
        optstate_saver_wait_copied(saver);
        memset(data.moment, 0, sizeof data.moment);
        assert_false(optstate_saver_is_done(saver));
        optstate_saver_release(saver, step == 3 ? "it changed" : NULL);
        if (step == 3) {
            assert_fails(optstate_saver_start(saver, saved, path, NULL, &test_error), OPTSTATE_CANCELLED, "it changed");
        }
        assert_ok(optstate_saver_wait(saver, &test_error));
        optstate_state_close(saved);
        assert_holds(path, step == 3 ? 2 : step);
        assert_int_equal(entries_of(path)->count, 2);
    }
    optstate_saver_destroy(saver);
}

static void a_save_that_is_never_released_does_not_hang_the_next(UNUSED void **state) {
    const char *path = test_path("held");
    optstate_saver *saver;
    optstate_state *saved;
    assert_ok(optstate_saver_create(&saver, &test_error));
    assert_ok(sample_state(&data, 1, 0, 1, &saved, &test_error));
    assert_ok(optstate_saver_start(saver, saved, path, &(optstate_save_options){.hold = true}, &test_error));
    assert_fails(optstate_saver_start(saver, saved, path, NULL, &test_error), OPTSTATE_CANCELLED, "held back");
    optstate_saver_destroy(saver);
    optstate_state_close(saved);
}

typedef struct rank_thread {
    pthread_t thread;
    const char *path;
    int step;
    optstate_save_options options;
    optstate_status status;
    optstate_error error;
} rank_thread;

static void *run_rank(void *argument) {
    rank_thread *rank = argument;
    rank->status = sample_save_rank(rank->path, rank->step, &rank->options, &rank->error);
    return NULL;
}

static void start_ranks(rank_thread *ranks, int count, const char *path, int step, optstate_save_options options) {
    for (options.rank = 0; options.rank < count; options.rank++) {
        rank_thread *rank = &ranks[options.rank];
        *rank = (rank_thread){.path = path, .step = step, .options = options};
        assert_int_equal(pthread_create(&rank->thread, NULL, run_rank, rank), 0);
    }
}

static void join_ranks(const rank_thread *ranks, int count) {
    for (int i = 0; i < count; i++) {
        pthread_join(ranks[i].thread, NULL);
    }
}

static void a_rank_that_never_comes_fails_the_others(UNUSED void **state) {
    const char *path = test_path("absent");
    assert_ok(sample_save(path, 1, 2, &test_error));
    optstate_save_options options = fresh_options(3);
    options.timeout_seconds = 0.2;
    rank_thread ranks[2];
    start_ranks(ranks, 2, path, 2, options);
    join_ranks(ranks, 2);
    for (int i = 0; i < 2; i++) {
        assert_int_equal(ranks[i].status, OPTSTATE_IO);
        assert_non_null(strstr(ranks[i].error.message, "timed out"));
    }
    assert_holds(path, 1);
    assert_int_equal(entries_of(path)->count, 4); /* the checkpoint and the failure note */
}

static void two_jobs_that_save_to_one_path_do_not_mix(UNUSED void **state) {
    const char *path = test_path("contested");
    for (int round = 0; round < test_repeats(10, 100); round++) {
        rank_thread ranks[5];
        start_ranks(ranks, 2, path, 2 * round, fresh_options(2));
        start_ranks(ranks + 2, 3, path, 2 * round + 1, fresh_options(3));
        join_ranks(ranks, 5);
        int step;
        assert_ok(sample_load(path, &step, &test_error));
        assert_in_range(step, 2 * round, 2 * round + 1);
        for (int i = step % 2 ? 2 : 0; i < (step % 2 ? 5 : 2); i++) {
            assert_int_equal(ranks[i].status, OPTSTATE_OK);
        }
    }
}

int main(void) {
    test_prefer_ram();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_rank_count_overwrites_and_leaves_only_its_own_files),
        cmocka_unit_test(ties_and_replicas_are_written_once),
        cmocka_unit_test(a_commit_refuses_parts_that_do_not_make_a_whole),
        cmocka_unit_test(a_rank_may_give_up_at_any_point_of_a_commit_that_has_no_lock),
        cmocka_unit_test(a_failed_save_frees_its_space_where_no_file_can_be_made),
        cmocka_unit_test(a_conversion_keeps_what_its_source_warned_of),
        cmocka_unit_test(verify_finds_a_gap_behind_an_overlap),
        cmocka_unit_test(of_overlapping_pieces_the_lowest_rank_wins),
        cmocka_unit_test(a_reader_that_a_commit_overtakes_says_so),
        cmocka_unit_test(later_versions_are_read_or_refused_as_they_say),
        cmocka_unit_test(a_saver_writes_the_state_as_it_was),
        cmocka_unit_test(a_save_that_is_never_released_does_not_hang_the_next),
        cmocka_unit_test(a_rank_that_never_comes_fails_the_others),
        cmocka_unit_test(two_jobs_that_save_to_one_path_do_not_mix),
    };
    const int failures = test_on_each_write_path(tests, OST_COUNT_OF(tests));
    ost_arena_release(&arena);
    return failures;
}
