/* Accelerate's and the Trainer's folders, and DCP's safetensors, with failing allocations: each attempt gives the right
 * answer, or says that memory ran out. */
#include <string.h>
#include <unistd.h>

#include "io/folder.h"
#include "optstate/check.h"
#include "optstate/convert.h"
#include "optstate/run.h"
#include "support/allocations.h"
#include "support/testing.h"

#define CASE(name) OST_SOURCE_DIR "/tests/corpus/" name "/checkpoint"
#define ZERO CASE("accelerate-zero2-dp2")

static optstate_status verify(const void *path) {
    optstate_state *state = NULL;
    optstate_verify_report report;
    optstate_status status = optstate_state_open(path, NULL, &state, &test_error);
    status = status == OPTSTATE_OK ? optstate_verify(state, NULL, &report, &test_error) : status;
    assert_true(status != OPTSTATE_OK || optstate_value_count(report.damage) == 0);
    optstate_state_close(state);
    return status;
}

static optstate_status plan(const char *path, const char *format) {
    static const char *target;
    target = target ? target : test_path("never-written");
    const optstate_convert_options options = {.format = format, .dp = 3, .dry_run = true};
    optstate_state *state = NULL;
    optstate_status status = optstate_state_open(path, NULL, &state, &test_error);
    status = status == OPTSTATE_OK ? optstate_convert(state, target, &options, NULL, &test_error) : status;
    optstate_state_close(state);
    return status;
}

static optstate_status resize(const void *path) {
    return plan(path, "deepspeed");
}

static optstate_status make_plain(const void *path) {
    return plan(path, "trainer");
}

static optstate_status find_first_step(const void *run) {
    optstate_run_step step;
    const optstate_status status = optstate_run_latest(run, NULL, &step, &test_error);
    assert_true(status != OPTSTATE_OK || step.step == 1);
    return status;
}

static void link_into(const char *folder, const char *name, const char *original) {
    assert_ok(ost_folder_create(folder, &test_error));
    ost_arena arena = {0};
    assert_int_equal(symlink(original, ost_path_join(&arena, folder, name)), 0);
    ost_arena_release(&arena);
}

static void several_engines(UNUSED void **unused) {
    const char *folders[] = {test_path("engines/checkpoint_1"), test_path("engines/checkpoint_2")};
    for (size_t i = 0; i < 2; i++) {
        link_into(folders[i], "pytorch_model", ZERO "/pytorch_model");
        link_into(folders[i], "pytorch_model_1", ZERO "/pytorch_model");
        link_into(folders[i], "scheduler.bin", ZERO "/scheduler.bin");
        link_into(folders[i], "random_states_0.pkl", ZERO "/random_states_0.pkl");
    }
    link_into(folders[0], "custom_checkpoint_0.pkl", ZERO "/custom_checkpoint_0.pkl");
    fail_each_allocation(resize, folders[0]);
    fail_each_allocation(find_first_step, test_path("engines"));
}

static void write_branch(const char *glob, const char *target) {
    optstate_state *state = NULL;
    const optstate_open_options options = {.include = (const char *[]){glob, NULL}};
    assert_ok(optstate_state_open(CASE("dcp-safetensors-dp2"), &options, &state, &test_error));
    assert_ok(optstate_convert(state, target, &(optstate_convert_options){.format = "dcp"}, NULL, &test_error));
    optstate_state_close(state);
}

static void sharded_fsdp(UNUSED void **unused) {
    static const char progress[] = "{\"global_step\": 1}";
    write_branch("model/*", test_path("fsdp/checkpoint-1/pytorch_model_fsdp_0"));
    write_branch("optimizer/*", test_path("fsdp/checkpoint-1/optimizer_0"));
    assert_ok(
        ost_file_store(test_path("fsdp/checkpoint-1/trainer_state.json"), progress, strlen(progress), &test_error));
    link_into(test_path("fsdp"), "checkpoint-2", CASE("hf-sharded"));
    fail_each_allocation(verify, test_path("fsdp/checkpoint-1"));
    fail_each_allocation(find_first_step, test_path("fsdp"));
}

static void plain_trainer(UNUSED void **unused) {
    fail_each_allocation(make_plain, CASE("deepspeed-zero2-bf16-dp3"));
    fail_each_allocation(resize, OST_SOURCE_DIR "/tests/inputs/trainer-lora/checkpoint");
}

static void dcps_safetensors(UNUSED void **unused) {
    assert_ok(ost_folder_create(test_path("shards"), &test_error));
    for (int rank = 0; rank < 2; rank++) {
        ost_arena arena = {0};
        char *file = ost_arena_printf(
            &arena,
            "........{\"__metadata__\": {\"DCP_SHARDING_INFO\": \"{\\\"w\\\": {\\\"saved_offsets\\\": [%d]}}\"},"
            " \"w\": {\"dtype\": \"F32\", \"shape\": [1], \"data_offsets\": [0, 4]}}data",
            rank);
        const size_t size = strlen(file);
        memcpy(file, &(uint64_t){size - sizeof(uint64_t) - sizeof(float)}, sizeof(uint64_t));
        const char *path = test_path("shards/shard-%05d-model-00001-of-00001.safetensors", rank + 1);
        assert_ok(ost_file_store(path, file, size, &test_error));
        ost_arena_release(&arena);
    }
    fail_each_allocation(verify, test_path("shards"));
    fail_each_allocation(verify, CASE("dcp-safetensors-dp2"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(several_engines),
        cmocka_unit_test(sharded_fsdp),
        cmocka_unit_test(plain_trainer),
        cmocka_unit_test(dcps_safetensors),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
