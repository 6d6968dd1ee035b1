/* Megatron's, verl's and torchtitan's readers and writers, with failing allocations. */
#include "base/value.h"
#include "optstate/convert.h"
#include "support/allocations.h"
#include "support/testing.h"

#define CORPUS OST_SOURCE_DIR "/tests/corpus/"
#define CASE(name) CORPUS name "/checkpoint"

typedef struct move {
    const char *source, *format, *config, *like;
    int dp;
} move;

static int64_t planned_bytes; /* by the attempt in which nothing failed */

static optstate_status plan(const void *job) {
    const move *current = job;
    const char *target = test_path("never-written");
    optstate_convert_options options = {.format = current->format, .dp = current->dp, .dry_run = true};
    const optstate_open_options reading = {.hf_config_file = current->config};
    optstate_state *state = NULL;
    const optstate_value *files = NULL;
    optstate_status status = optstate_state_open(current->source, &reading, &state, &test_error);
    if (status == OPTSTATE_OK && current->like) {
        status = optstate_state_open(current->like, NULL, &options.like, &test_error);
    }
    status = status == OPTSTATE_OK ? optstate_convert(state, target, &options, &files, &test_error) : status;
    if (status == OPTSTATE_OK) {
        int64_t bytes = 0;
        for (size_t i = 0; i < files->count; i++) {
            bytes += files->items[i]->integer;
        }
        planned_bytes = planned_bytes ? planned_bytes : bytes;
        assert_int_equal(bytes, planned_bytes);
    }
    optstate_state_close(state);
    optstate_state_close(options.like);
    return status;
}

static void a_conversion_is_whole_or_says_that_memory_ran_out(UNUSED void **unused) {
    static const move moves[] = {
        {CASE("megatron-moe-ep2-dp4"), "hf"},
        {CASE("megatron-v0.14-tp2-dp2"), "megatron"},
        {CASE("megatron-tp2-dp2"), "verl", .dp = 2},
        {CASE("verl-fsdp1-lora-dp3") "/global_step_3", "hf"},
        {CASE("verl-fsdp1-orig-dp2"), "verl", .dp = 3},
        {CASE("verl-fsdp2-dp3"), "torchtitan"},
        {CASE("torchtitan-llama-dp3") "/step-3", "megatron", CORPUS "torchtitan-llama-dp3/hf-config.json",
         CASE("megatron-tp2-dp2")},
    };
    for (size_t i = 0; i < OST_COUNT_OF(moves); i++) {
        planned_bytes = 0;
        fail_each_allocation(plan, &moves[i]);
    }
}

static optstate_status open_only(const void *path) {
    optstate_state *state = NULL;
    const optstate_status status = optstate_state_open(path, NULL, &state, &test_error);
    optstate_state_close(state);
    return status;
}

static void so_does_the_search_for_shifted_state(UNUSED void **unused) {
    fail_each_allocation(open_only, OST_SOURCE_DIR "/tests/inputs/megatron-dp3-full-miswritten/checkpoint");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_conversion_is_whole_or_says_that_memory_ran_out),
        cmocka_unit_test(so_does_the_search_for_shifted_state),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
