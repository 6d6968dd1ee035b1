/* Writers under the sanitizers: real conversions, failing allocations, and records that
 * no reader would leave but that a native checkpoint can hold. */
#include <stdatomic.h>
#include <string.h>

#include "base/alloc.h"
#include "codecs/json.h"
#include "optstate/check.h"
#include "optstate/convert.h"
#include "state/state.h"
#include "support/testing.h"

#define CASE(name) OST_SOURCE_DIR "/tests/corpus/" name "/checkpoint"

typedef struct conversion {
    const char *source;
    optstate_convert_options options;
} conversion;

static const conversion conversions[] = {
    {CASE("deepspeed-zero2-bf16-dp3"), {.format = "deepspeed", .dp = 2, .stage = 3}},
    {CASE("deepspeed-zero3-subgroups-dp2"), {.format = "deepspeed", .dp = 3}},
    {CASE("deepspeed-v0.5.10-zero2-dp3"), {.format = "deepspeed", .dp = 2}},
    {CASE("deepspeed-zero0-fp32-dp2"), {.format = "deepspeed", .dp = 3}},
    {CASE("deepspeed-autotp-tp2-dp2"), {.format = "deepspeed", .dp = 1}},
    {CASE("deepspeed-pipe-pp2-dp2"), {.format = "deepspeed", .dp = 1}},
    {CASE("deepspeed-zero2-bf16-dp3"), {.format = "neuron", .dp = 1}},
    {CASE("torch-save-adamw") "/state.pt", {.format = "torch"}},
    {CASE("hf-sharded"), {.format = "hf", .max_shard_bytes = 6000}},
};

static optstate_state *open_state(const char *path) {
    optstate_state *state;
    assert_ok(optstate_state_open(path, NULL, &state, &test_error));
    return state;
}

static optstate_status rehearse(optstate_state *state, const conversion *job, const optstate_value **files) {
    static const char *target;
    target = target ? target : test_path("never-written");
    optstate_convert_options options = job->options;
    options.dry_run = true;
    test_error.message[0] = '\0';
    return optstate_convert(state, target, &options, files, &test_error);
}

static void test_what_is_written_reads_back(void **unused UNUSED) {
    for (size_t i = 0; i < OST_COUNT_OF(conversions); i++) {
        const char *target = test_path("converted-%zu", i);
        optstate_state *source = open_state(conversions[i].source);
        assert_ok(optstate_convert(source, target, &conversions[i].options, NULL, &test_error));
        optstate_state *written = open_state(target);
        const optstate_value *differences;
        assert_ok(optstate_diff(source, written, NULL, &differences, &test_error));
        assert_int_equal(optstate_value_count(differences), 0);
        optstate_state_close(written);
        optstate_state_close(source);
    }
}

static atomic_int allocations_left;

static bool refuse_allocation(void) {
    return --allocations_left == 0;
}

static void test_a_failed_allocation_is_reported_or_harmless(void **unused UNUSED) {
    for (const conversion *job = conversions; job < conversions + OST_COUNT_OF(conversions); job++) {
        optstate_state *reference = open_state(job->source);
        const optstate_value *expected, *files;
        assert_ok(rehearse(reference, job, &expected));
        int failures = 0;
        for (int nth = 1; nth == 1 || allocations_left <= 0; nth++) {
            optstate_state *state = open_state(job->source);
            allocations_left = nth;
            ost_alloc_set_hook(refuse_allocation);
            const optstate_status status = rehearse(state, job, &files);
            ost_alloc_set_hook(NULL);
            if (status == OPTSTATE_OK) {
                assert_true(ost_value_equal(files, expected));
            } else {
                assert_fails(status, OPTSTATE_NO_MEMORY, "memory");
                failures++;
            }
            optstate_state_close(state);
        }
        assert_true(failures > 0);
        optstate_state_close(reference);
    }
}

/* The nth place of a tree, in depth-first order, looking only at the first items of long containers. */
static ost_value **nth_place(ost_value **place, int *nth) {
    if (!place || (*nth)-- == 0) {
        return place;
    }
    ost_tensor *tensor = ost_value_as_tensor(*place);
    ost_value *inner = tensor ? tensor->attributes : *place;
    const size_t count = ost_value_count(inner);
    for (size_t i = 0; i < (count > 14 ? 2 : count); i++) {
        ost_value **found = nth_place(&inner->items[i], nth);
        if (found) {
            return found;
        }
    }
    return NULL;
}

static void test_odd_records_work_or_are_refused(void **unused UNUSED) {
    static const char *const oddities[] = {"null", "-1", "9223372036854775807", "\"model/x\"", "[[]]", "{\"a\": 1}"};
    size_t refusals = 0, attempts = 0;
    for (const conversion *job = conversions; job < conversions + OST_COUNT_OF(conversions); job++) {
        bool has_more = true;
        for (int nth = 1; has_more; nth++) {
            optstate_state *state = open_state(job->source);
            int left = nth;
            ost_value **place = nth_place(&state->root, &left);
            has_more = place != NULL;
            for (size_t i = 0; place && i < OST_COUNT_OF(oddities); i++) {
                assert_ok(ost_json_parse(&state->arena, oddities[i], strlen(oddities[i]), place, &test_error));
                const optstate_status status = rehearse(state, job, NULL);
                assert_true(status == OPTSTATE_OK || (status != OPTSTATE_NO_MEMORY && test_error.message[0]));
                refusals += status != OPTSTATE_OK;
                attempts++;
            }
            optstate_state_close(state);
        }
    }
    assert_in_range(refusals, 1, attempts - 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_what_is_written_reads_back),
        cmocka_unit_test(test_a_failed_allocation_is_reported_or_harmless),
        cmocka_unit_test(test_odd_records_work_or_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
