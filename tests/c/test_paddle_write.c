/* Writing for Paddle with failing allocations and renames. */
#include <errno.h>
#include <stdatomic.h>

#include "io/folder.h"
#include "io/hook.h"
#include "optstate/convert.h"
#include "support/allocations.h"
#include "support/testing.h"

#define CASE(name) OST_SOURCE_DIR "/tests/corpus/" name "/checkpoint"
#define PAIR CASE("paddle-pdparams-adamw")

static optstate_status convert(const char *source, const char *like, const char *target, bool dry_run) {
    optstate_convert_options options = {.format = "paddle", .force = true, .dry_run = dry_run};
    optstate_state *state = NULL;
    optstate_status status = like ? optstate_state_open(like, NULL, &options.like, &test_error) : OPTSTATE_OK;
    status = status == OPTSTATE_OK ? optstate_state_open(source, NULL, &state, &test_error) : status;
    status = status == OPTSTATE_OK ? optstate_convert(state, target, &options, NULL, &test_error) : status;
    optstate_state_close(state);
    optstate_state_close(options.like);
    return status;
}

static optstate_status rehearse(const void *job) {
    const char *const *paths = job;
    return convert(paths[0], paths[1], paths[2], true);
}

static void any_allocation_may_fail(UNUSED void **unused) {
    const char *const jobs[][3] = {
        {CASE("paddleformers-unified-bf16"), CASE("paddleformers-unified-bf16"), test_path("out")},
        {CASE("paddleformers-flex-dp2"), CASE("paddleformers-split-dp2"), test_path("out")},
        {CASE("paddle-flat-bf16-dp4"), NULL, test_path("out.pdparams")},
        {PAIR, PAIR, test_path("out.pdopt")},
    };
    for (size_t i = 0; i < OST_COUNT_OF(jobs); i++) {
        fail_each_allocation(rehearse, jobs[i]);
    }
}

static atomic_long calls_left;

static int refuse_rename(ost_io_call *call) {
    return call->op == OST_IO_RENAME && --calls_left == 0 ? EIO : 0;
}

static uint64_t size_of(const char *path) {
    ost_file_info info;
    assert_ok(ost_path_info(path, &info, &test_error));
    return info.exists ? info.size : 0;
}

static void a_failed_rename_leaves_the_old_pair(UNUSED void **unused) {
    const char *weights = test_path("pair/a.pdparams"), *optimizer = test_path("pair/a.pdopt");
    assert_ok(convert(PAIR, NULL, weights, false));
    const uint64_t weights_bytes = size_of(weights), optimizer_bytes = size_of(optimizer);
    for (long nth = 1; nth <= 5; nth++) {
        calls_left = nth;
        ost_io_set_hook(refuse_rename);
        const optstate_status status = convert(CASE("paddleformers-flex-dp2"), NULL, weights, false);
        ost_io_set_hook(NULL);
        assert_int_equal(status, nth < 5 ? OPTSTATE_IO : OPTSTATE_OK);
        assert_int_equal(size_of(weights) == weights_bytes, nth < 5);
        assert_int_equal(size_of(optimizer) == optimizer_bytes, nth < 5);

        ost_arena arena = {0};
        ost_value *names = NULL;
        assert_ok(ost_folder_list(&arena, test_path("pair"), &names, &test_error));
        assert_int_equal(ost_value_count(names), 2);
        ost_arena_release(&arena);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_allocation_may_fail),
        cmocka_unit_test(a_failed_rename_leaves_the_old_pair),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
