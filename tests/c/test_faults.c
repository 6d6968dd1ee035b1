/* Whatever fails, and whenever, a folder holds the old checkpoint or the new one, whole. LeakSanitizer watches the
 * memory. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/alloc.h"
#include "io/folder.h"
#include "io/hook.h"
#include "optstate/check.h"
#include "optstate/convert.h"
#include "support/sample_run.h"
#include "support/testing.h"

#define OLD_STEP 1
#define NEW_STEP 2
#define SHORT_TRANSFER (-1)

typedef struct fault {
    int code;     /* an errno, SHORT_TRANSFER, or 0 for an allocation */
    bool lasting; /* every later call fails too */
} fault;

static fault injected;
static atomic_int calls_left;
static const char *folder;

static bool strikes(void) {
    const int left = --calls_left;
    return left == 0 || (left < 0 && injected.lasting);
}

static int fail_io(ost_io_call *call) {
    if (!strikes()) {
        return 0;
    }
    if (injected.code == SHORT_TRANSFER && (call->op == OST_IO_READ || call->op == OST_IO_WRITE)) {
        call->size = (call->size + 1) / 2;
    }
    return injected.code == SHORT_TRANSFER ? 0 : injected.code;
}

static size_t count_entries(const char *path) {
    ost_arena scratch = {0};
    ost_value *entries;
    assert_ok(ost_folder_list(&scratch, path, &entries, &test_error));
    const size_t count = entries->count;
    ost_arena_release(&scratch);
    return count;
}

static optstate_status save_from_two_ranks(void) {
    return sample_save(folder, NEW_STEP, 2, &test_error);
}

static optstate_status save_in_background(void) {
    static sample data;
    sample_fill(&data, NEW_STEP);
    optstate_status status = OPTSTATE_OK;
    optstate_state *state = NULL;
    optstate_saver *saver = NULL;
    const optstate_save_options options = {.compress = sample_settings.compress, .reuse = sample_settings.reuse};
    OST_TRY_CLEANUP(optstate_saver_create(&saver, &test_error));
    OST_TRY_CLEANUP(sample_state(&data, NEW_STEP, 0, 1, &state, &test_error));
    OST_TRY_CLEANUP(optstate_saver_start(saver, state, folder, &options, &test_error));
    status = optstate_saver_wait(saver, &test_error);
cleanup:
    optstate_saver_destroy(saver);
    optstate_state_close(state);
    return status;
}

static const char *convert_source;

static optstate_status convert_over_it(void) {
    optstate_state *state;
    OST_TRY(optstate_state_open(convert_source, NULL, &state, &test_error));
    const optstate_convert_options options = {.force = true, .compress = sample_settings.compress};
    const optstate_status status = optstate_convert(state, folder, &options, NULL, &test_error);
    optstate_state_close(state);
    return status;
}

static optstate_status load(void) {
    int step;
    OST_TRY(sample_load(folder, &step, &test_error));
    return step == OLD_STEP ? OPTSTATE_OK : OPTSTATE_CANCELLED;
}

/* Fails the Nth call of the work, for every N that it reaches. A quick run takes a seeded share of them. */
static void fail_each_call(optstate_status (*work)(void), fault kind) {
    const size_t open_files = count_entries("/proc/self/fd");
    int failures = 0;
    static uint64_t seed = 3;
    for (int nth = 1;; nth += 1 + (nth < 10 ? 0 : (int)test_random_below(&seed, test_repeats(12, 1)))) {
        assert_ok(ost_path_remove_tree(folder, &test_error));
        assert_ok(sample_save(folder, OLD_STEP, 2, &test_error));
        injected = kind;
        calls_left = nth;
        test_error.message[0] = '\0';
        ost_alloc_set_hook(kind.code ? NULL : strikes);
        ost_io_set_hook(kind.code ? fail_io : NULL);
        const optstate_status status = work();
        ost_alloc_set_hook(NULL);
        ost_io_set_hook(NULL);
        if (status != OPTSTATE_OK) {
            failures++;
            assert_fails(status, kind.code ? OPTSTATE_IO : OPTSTATE_NO_MEMORY, kind.code ? "optstate-test-" : "memory");
        }
        int step;
        assert_ok(sample_load(folder, &step, &test_error));
        assert_in_range(step, status == OPTSTATE_OK && work != load ? NEW_STEP : OLD_STEP, NEW_STEP);
        assert_int_equal(count_entries("/proc/self/fd"), open_files);
        if (calls_left > 0) {
            break;
        }
    }
    const bool harmless = kind.code == EINTR || kind.code == SHORT_TRANSFER;
    assert_true(harmless ? failures == 0 : failures > 5);
}

static const fault FAULTS[] = {{0, false},      {0, true},      {EIO, false},           {EIO, true},
                               {ENOSPC, false}, {EINTR, false}, {SHORT_TRANSFER, false}};

static void every_call_may_fail(UNUSED void **state) {
    optstate_status (*const works[])(void) = {save_from_two_ranks, save_in_background, convert_over_it, load};
    folder = test_path("failing");
    convert_source = test_path("source");
    assert_ok(sample_save(convert_source, NEW_STEP, 2, &test_error));
    for (size_t work = 0; work < OST_COUNT_OF(works); work++) {
        for (size_t i = 0; i < OST_COUNT_OF(FAULTS); i++) {
            fail_each_call(works[work], FAULTS[i]);
        }
    }
}

static nlink_t most_links(const char *path) {
    ost_arena scratch = {0};
    ost_value *names;
    nlink_t most = 0;
    assert_ok(ost_folder_list(&scratch, path, &names, &test_error));
    for (size_t i = 0; i < names->count; i++) {
        struct stat facts;
        assert_int_equal(stat(ost_path_join(&scratch, path, names->keys[i]->text), &facts), 0);
        most = OST_MAX(most, facts.st_nlink);
    }
    ost_arena_release(&scratch);
    return most;
}

static int refuse_links(ost_io_call *call) {
    return call->op == OST_IO_LINK ? EPERM : 0;
}

/* Whatever becomes of the save, nothing is written through a link into the earlier step. */
static void every_call_of_a_save_that_reuses_may_fail(UNUSED void **state) {
    const char *earlier[] = {test_path("first"), test_path("second"), test_path("third")};
    folder = test_path("reusing");
    for (int step = 0; step < 3; step++) {
        sample_settings.reuse = (optstate_reuse){true, step ? earlier[step - 1] : NULL};
        assert_ok(sample_save(earlier[step], 10 + step, 2, &test_error));
    }
    sample_settings.reuse = (optstate_reuse){true, earlier[2], earlier[1]};
    ost_io_set_hook(refuse_links);
    assert_ok(sample_save(folder, NEW_STEP, 2, &test_error));
    ost_io_set_hook(NULL);
    assert_int_equal(most_links(earlier[1]), 1);
    for (size_t i = 0; i < OST_COUNT_OF(FAULTS); i++) {
        fail_each_call(save_from_two_ranks, FAULTS[i]);
        assert_int_equal(most_links(earlier[1]), 2);
    }
    sample_settings.reuse = (optstate_reuse){0};
    int step;
    assert_ok(sample_load(earlier[1], &step, &test_error));
    assert_int_equal(step, 11);
}

static void a_killed_overwrite_loses_nothing(UNUSED void **state) {
#ifdef __SANITIZE_THREAD__
    skip(); /* ThreadSanitizer cannot start threads in the child of a threaded process */
#endif
    enum {
        RANKS = 3
    };
    folder = test_path("killed");
    uint64_t seed = 7;
    int newest = OLD_STEP;
    int cut_short = 0;
    assert_ok(sample_save(folder, newest, RANKS, &test_error));
    for (int round = 0; round < test_repeats(20, 200); round++) {
        optstate_save_options options = {
            .ranks = RANKS, .timeout_seconds = 20, .work.threads = 1, .compress = sample_settings.compress};
        assert_ok(optstate_save_id_create(&options.id, &test_error));
        const int first_step = newest + 1;
        pid_t ranks[RANKS];
        for (options.rank = 0; options.rank < RANKS; options.rank++) {
            ranks[options.rank] = fork();
            assert_true(ranks[options.rank] >= 0);
            /* One overwrite follows another, so the kill always lands in one. */
            for (int step = first_step; ranks[options.rank] == 0; step++) {
                memcpy(options.id.bytes, &step, sizeof step);
                if (sample_save_rank(folder, step, &options, NULL) != OPTSTATE_OK) {
                    _exit(1);
                }
            }
        }
        for (int i = 0; i < RANKS; i++) {
            usleep((useconds_t)test_random_below(&seed, i == 0 ? 30000 : 500));
            kill(ranks[(i + round) % RANKS], SIGKILL);
        }
        for (int i = 0; i < RANKS; i++) {
            int ending = 0;
            assert_int_equal(waitpid(ranks[i], &ending, 0), ranks[i]);
            assert_true(WIFSIGNALED(ending) && WTERMSIG(ending) == SIGKILL);
        }
        assert_ok(sample_load(folder, &newest, &test_error));
        assert_true(newest >= first_step - 1);
        cut_short += count_entries(folder) > RANKS + 1;
        assert_ok(optstate_save_sweep(folder, -1, &test_error));
        assert_int_equal(count_entries(folder), RANKS + 1);
    }
    assert_true(cut_short > 0);
}

static bool verify_finds_damage(const char *file_name) {
    optstate_state *opened;
    const optstate_status status = optstate_state_open(folder, NULL, &opened, &test_error);
    if (status != OPTSTATE_OK) {
        return status == OPTSTATE_CORRUPT && strstr(test_error.message, file_name);
    }
    optstate_verify_report report;
    assert_ok(optstate_verify(opened, NULL, &report, &test_error));
    const char *first = optstate_value_bytes(optstate_value_item(report.damage, 0), NULL);
    const bool named = first && strstr(first, file_name);
    optstate_state_close(opened);
    return named;
}

static void flip(const char *path, uint64_t bit) {
    ost_file file;
    uint8_t byte = 0;
    assert_ok(ost_file_open(path, O_RDWR, &file, &test_error));
    assert_ok(ost_file_read(&file, bit / 8, &byte, 1, &test_error));
    byte ^= 1U << bit % 8;
    assert_ok(ost_file_write(&file, bit / 8, &byte, 1, &test_error));
    ost_file_close(&file);
}

static void every_flipped_bit_and_every_cut_is_noticed(UNUSED void **state) {
    ost_arena arena = {0};
    ost_value *names;
    uint64_t seed = 11;
    int step;
    folder = test_path("flipped");
    assert_ok(sample_save(folder, OLD_STEP, 3, &test_error));
    assert_ok(ost_folder_list(&arena, folder, &names, &test_error));
    for (int round = 0; round < 1000; round++) {
        const char *name = names->keys[(uint32_t)round % names->count]->text;
        const char *path = ost_path_join(&arena, folder, name);
        ost_file_info info;
        assert_ok(ost_path_info(path, &info, &test_error));
        /* Headers and checksums are few of the bytes, so a third of the flips go to each end. */
        const int64_t bits = (int64_t)info.size * 8;
        const int64_t near = test_random_below(&seed, round % 3 == 1 ? 256 : bits < 32768 ? bits : 32768);
        const int64_t bit = round % 3 == 0 ? near : round % 3 == 1 ? bits - 1 - near : test_random_below(&seed, bits);
        flip(path, (uint64_t)bit);
        assert_fails(sample_load(folder, &step, &test_error), OPTSTATE_CORRUPT, name);
        assert_true(verify_finds_damage(name));
        flip(path, (uint64_t)bit);
    }
    for (uint32_t i = 0; i < names->count; i++) {
        const char *path = ost_path_join(&arena, folder, names->keys[i]->text);
        const char *bytes;
        size_t size;
        assert_ok(ost_file_slurp(&arena, path, UINT64_MAX, &bytes, &size, &test_error));
        for (size_t kept = 0; kept < size; kept += 1 + size / 500) {
            assert_ok(ost_file_store(path, bytes, kept, &test_error));
            assert_fails(sample_load(folder, &step, &test_error), OPTSTATE_CORRUPT, "truncated");
        }
        assert_ok(ost_path_remove(path, &test_error));
        assert_fails(sample_load(folder, &step, &test_error), OPTSTATE_CORRUPT, "missing");
        assert_true(verify_finds_damage(names->keys[i]->text));
        assert_ok(ost_file_store(path, bytes, size, &test_error));
    }
    assert_ok(sample_load(folder, &step, &test_error));
    assert_int_equal(step, OLD_STEP);
    ost_arena_release(&arena);
}

int main(int argc, char **argv) {
    test_prefer_ram();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_killed_overwrite_loses_nothing),
        cmocka_unit_test(every_call_may_fail),
    };
    const struct CMUnitTest reading[] = {cmocka_unit_test(every_flipped_bit_and_every_cut_is_noticed)};
    const struct CMUnitTest reusing[] = {cmocka_unit_test(every_call_of_a_save_that_reuses_may_fail)};
    const bool is_compressed = argc > 1 && strcmp(argv[1], "compressed") == 0;
    sample_settings.compress = sample_settings.has_floats = is_compressed;
    int failures = cmocka_run_group_tests(reading, NULL, NULL);
    sample_settings.has_floats = true;
    failures += cmocka_run_group_tests(reusing, NULL, NULL);
    sample_settings.has_floats = is_compressed;
    return failures + test_on_each_write_path(tests, OST_COUNT_OF(tests));
}
