#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "base/alloc.h"
#include "codecs/regex.h"
#include "formats/deepspeed/read/names.h"
#include "io/hook.h"
#include "support/testing.h"

static optstate_status match(const char *pattern, const char *name, bool *matches) {
    ost_arena arena = {0};
    ost_regexes patterns = {"universal_checkpoint_info"};
    const ost_value *meaning = NULL;
    ost_value text = {OPTSTATE_STRING, .text = pattern, .size = strlen(pattern)};
    optstate_status status = ost_regexes_add(&arena, &patterns, &text, &text, &test_error);
    if (status == OPTSTATE_OK) {
        status = ost_regexes_find(&patterns, name, &meaning, &test_error);
    }
    *matches = meaning != NULL;
    ost_arena_release(&arena);
    return status;
}

static void patterns_match_as_pythons_do(UNUSED void **state) {
    static const struct {
        const char *pattern;
        const char *name;
        bool matches;
    } cases[] = {
        {"\\d+.input_layernorm.weight", "12.input_layernorm.weight", true},
        {"\\d+.input_layernorm.weight", "x12.input_layernorm.weight", false},
        {"\\d+.weight", "3.weight_scale", true},
        {"\\d+.weight$", "3.weight_scale", false},
        {"\\d+.weight", "3.mlp.weight", false},
        {".*\\.experts\\.w[123]$", "a.experts.w2", true},
        {".*\\.experts\\.w[123]$", "a.experts.w4", false},
        {"[^.]+\\.(q|kv)_proj", "attn.kv_proj.bias", true},
        {"[^.]+\\.(q|kv)_proj", "a.attn.q_proj", false},
        {"(?:[a-c]\\w)+?x", "a1b_x", true},
        {"ab?c*$", "a", true},
        {"a|b", "b", true},
        {"(?!lm_head).*", "lm_head.weight", false},
        {"(?!lm_head).*", "embed.weight", true},
        {"(?P<n>\\d{1,2})\\.(?P=n)\\Z", "12.12", true},
        {"a\\Z", "a\n", false},
        {"a{,2}b", "aab", true},
        {"a{,2}b", "a{,2}b", false},
        {"[{,2}]", "0", false},
        {"[]{,2}]", "0", false},
        {"[[:alpha:]]", "x", false},
        {"[[:alpha:]]", "a]", true},
        {"[.a.]", "a", true},
        {"\\v", "\n", false},
        {"\\\\Z", "\\Z", true},
        {"\\w.$", "\xc3\xa9\xc3\xa9", true},
        {"\\u00e9", "\xc3\xa9", true},
        {"a", "a\xff", true},
        {"b",
         "a\xff"
         "b",
         false},
        {"", "", true},
    };
    for (size_t i = 0; i < OST_COUNT_OF(cases); i++) {
        bool matches = !cases[i].matches;
        assert_ok(match(cases[i].pattern, cases[i].name, &matches));
        assert_int_equal(matches, cases[i].matches);
    }
}

static void bad_and_endless_patterns_are_refused(UNUSED void **state) {
    static const char *const patterns[] = {"(a", "a)", "[a", "[a-", "a\\", "\\1", "*a", "a**", "\\C", "(a+)+$"};
    for (size_t i = 0; i < OST_COUNT_OF(patterns); i++) {
        bool matches = false;
        assert_fails(match(patterns[i], "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaab", &matches), OPTSTATE_UNSUPPORTED,
                     patterns[i]);
    }
}

static long allocations_left;

static bool refuse_last_allocation(void) {
    return allocations_left-- == 0;
}

static void a_pattern_survives_each_failed_allocation(UNUSED void **state) {
    allocations_left = -1;
    for (long nth = 0; allocations_left < 0; nth++) {
        bool matches = false;
        allocations_left = nth;
        ost_alloc_set_hook(refuse_last_allocation);
        const optstate_status status = match(".*\\.(q|kv)_proj", "attn.kv_proj", &matches);
        ost_alloc_set_hook(NULL);
        assert_true(allocations_left < 0 ? status == OPTSTATE_NO_MEMORY : matches);
    }
}

static void round_robin_positions_follow_the_deal(UNUSED void **state) {
    for (size_t count = 0; count < 20; count++) {
        for (size_t ranks = 1; ranks < 25; ranks++) {
            size_t position = 0;
            for (size_t hand = 0; hand < ranks; hand++) {
                for (size_t index = hand; index < count; index += ranks) {
                    assert_int_equal(ost_dsr_round_robin_position(index, count, ranks), position++);
                }
            }
        }
    }
}

static _Atomic long calls_left;

static bool refuse_one_allocation(void) {
    return calls_left-- == 0;
}

static int fail_one_call(UNUSED ost_io_call *call) {
    return calls_left-- == 0 ? EIO : 0;
}

/* Fails the Nth call for rising N. Opening must then fail, or give all that it gives otherwise. */
static void open_with_each_failure(void) {
    static const char *const cases[] = {
        "zero3-nvme-dp2",   "autotp-fused-tp2", "pipe-tied-pp2-dp2",       "moe-ep2-dp4",
        "v0.3.2-zero1-dp3", "zero0-fp32-dp2",   "v0.2.0-fp16-unfused-dp2", "universal-from-zero3",
    };
    for (size_t i = 0; i < OST_COUNT_OF(cases); i++) {
        char path[4096];
        optstate_state *state = NULL;
        assert_true(snprintf(path, sizeof path, OST_SOURCE_DIR "/tests/corpus/deepspeed-%s/checkpoint", cases[i]) > 0);
        calls_left = -1;
        assert_ok(optstate_state_open(path, NULL, &state, &test_error));
        const long calls = -1 - calls_left;
        const size_t leaves = optstate_value_count(optstate_state_leaves(state));
        size_t failures = 0;
        optstate_state_close(state);
        for (long n = 0; n < calls; n += 1 + calls / 150) {
            state = NULL;
            calls_left = n;
            const optstate_status status = optstate_state_open(path, NULL, &state, &test_error);
            assert_true(status != OPTSTATE_OK || optstate_value_count(optstate_state_leaves(state)) == leaves);
            failures += status != OPTSTATE_OK;
            optstate_state_close(state);
        }
        assert_true(failures > 0);
    }
}

static void opening_survives_a_lack_of_memory(UNUSED void **state) {
    ost_alloc_set_hook(refuse_one_allocation);
    open_with_each_failure();
    ost_alloc_set_hook(NULL);
}

static void opening_survives_io_errors(UNUSED void **state) {
    ost_io_set_hook(fail_one_call);
    open_with_each_failure();
    ost_io_set_hook(NULL);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(patterns_match_as_pythons_do),
        cmocka_unit_test(bad_and_endless_patterns_are_refused),
        cmocka_unit_test(a_pattern_survives_each_failed_allocation),
        cmocka_unit_test(round_robin_positions_follow_the_deal),
        cmocka_unit_test(opening_survives_a_lack_of_memory),
        cmocka_unit_test(opening_survives_io_errors),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
