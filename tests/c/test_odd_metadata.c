/* Neuron and Paddle checkpoints, and plans, with damaged metadata and with failing allocations: each attempt works or
 * says why not. The sanitizers watch the rest. */
#include <fcntl.h>
#include <string.h>

#include "codecs/json.h"
#include "io/folder.h"
#include "optstate/convert.h"
#include "support/allocations.h"
#include "support/testing.h"

#define CASE(name) OST_SOURCE_DIR "/tests/corpus/" name "/checkpoint"

static const char PLAN[] =
    "{\"split\": {\"*.weight\": 0, \"*\": null}, \"fuse\": {\"down.weight\": [1, 1]},"
    " \"transpose\": [\"up.*\"], \"tie\": {\"head\": \"embed.weight\"}, \"rename\": {\"up.*\": \"a.*\"}}";

static optstate_status convert(const char *source, const char *plan, const char *target,
                               const optstate_convert_options *options) {
    optstate_state *state = NULL;
    test_error.message[0] = 0;
    optstate_status status =
        optstate_state_open(source, &(optstate_open_options){.plan_file = plan}, &state, &test_error);
    if (status == OPTSTATE_OK) {
        status = optstate_convert(state, target, options, NULL, &test_error);
    }
    optstate_state_close(state);
    assert_true(status == OPTSTATE_OK || test_error.message[0]);
    return status;
}

static optstate_status rehearse(const char *source, const char *plan, const char *format) {
    static const char *target;
    target = target ? target : test_path("never-written.ckpt");
    return convert(source, plan, target, &(optstate_convert_options){.format = format, .dry_run = true});
}

static void overwrite(const char *path, const void *data, size_t size) {
    ost_file file;
    assert_ok(ost_file_open(path, O_WRONLY | O_CREAT | O_TRUNC, &file, &test_error));
    assert_ok(ost_file_write(&file, 0, data, size, &test_error));
    ost_file_close(&file);
}

typedef struct mutation {
    ost_value *root;
    ost_value *oddities;
    const char *file;
    const char *source;
    const char *plan;
    size_t refusals;
} mutation;

/* Puts each oddity in each place of the JSON file in turn. */
static void mutate(mutation *job, ost_value **place) {
    ost_value *original = *place;
    for (size_t i = 0; i < job->oddities->count; i++) {
        ost_buffer text = {0};
        *place = job->oddities->items[i];
        ost_json_write(&text, job->root, 0);
        overwrite(job->file, text.data, text.size);
        ost_buffer_release(&text);
        job->refusals += rehearse(job->source, job->plan, "neuron") != OPTSTATE_OK;
    }
    *place = original;
    for (size_t i = 0; i < ost_value_count(original); i++) {
        mutate(job, &original->items[i]);
    }
}

static void mutate_file(const char *file, const char *source, const char *plan) {
    static const char ODDITIES[] = "[-1, 0, 3, 9223372036854775807, \"x\", [[]], {\"a\": 1}]";
    ost_arena arena = {0};
    mutation job = {.file = file, .source = source, .plan = plan};
    assert_ok(rehearse(source, plan, "neuron"));
    assert_ok(ost_json_parse(&arena, ODDITIES, strlen(ODDITIES), &job.oddities, &test_error));
    assert_ok(ost_json_read(&arena, file, &job.root, &test_error));
    mutate(&job, &job.root);
    assert_true(job.refusals > job.oddities->count);
    ost_arena_release(&arena);
}

static void odd_neuron_metadata(UNUSED void **unused) {
    const char *settings[] = {"trainer/framework/trn_config.json=\"{\\\"use_xser\\\": false}\"", NULL};
    optstate_state *state = NULL;
    assert_ok(optstate_state_open(CASE("neuron-tp2-pp1-xser"), &(optstate_open_options){.set = settings}, &state,
                                  &test_error));
    assert_ok(optstate_convert(state, test_path("neuron"), &(optstate_convert_options){.format = "neuron", .dp = 1},
                               NULL, &test_error));
    optstate_state_close(state);
    mutate_file(test_path("neuron/shards/mp_metadata_pp_rank_0.json"), test_path("neuron"), NULL);
}

static void odd_plans(UNUSED void **unused) {
    overwrite(test_path("odd.json"), PLAN, strlen(PLAN));
    mutate_file(test_path("odd.json"), CASE("paddle-pdparams-adamw"), test_path("odd.json"));
}

static void changed_bytes_in_paddle_metadata(UNUSED void **unused) {
    ost_arena arena = {0};
    const char *folder = test_path("paddle");
    const char *metadata = test_path("paddle/0.metadata");
    assert_ok(convert(CASE("paddle-tp2"), NULL, folder, &(optstate_convert_options){.format = "paddle"}));
    const char *original = NULL;
    size_t size = 0;
    assert_ok(ost_file_slurp(&arena, metadata, OST_MIB, &original, &size, &test_error));
    size_t refusals = 0;
    uint64_t seed = 1;
    for (int round = 0; round < 500; round++) {
        char *changed = ost_arena_copy(&arena, original, size);
        changed[test_random_below(&seed, (int64_t)size)] ^= (char)(1 << test_random_below(&seed, 8));
        overwrite(metadata, changed, size);
        refusals += rehearse(folder, NULL, "paddle") != OPTSTATE_OK;
    }
    assert_true(refusals > 100);
    ost_arena_release(&arena);
}

static optstate_status rehearse_job(const void *job) {
    const char *const *words = job;
    return rehearse(words[0], words[1], words[2]);
}

static void rehearse_without_memory(const char *source, const char *plan, const char *format) {
    fail_each_allocation(rehearse_job, (const char *const[]){source, plan, format});
}

static void any_allocation_may_fail(UNUSED void **unused) {
    overwrite(test_path("plan.json"), PLAN, strlen(PLAN));
    assert_ok(convert(CASE("neuron-2023-tp2"), NULL, test_path("a.safetensors"), &(optstate_convert_options){0}));
    rehearse_without_memory(test_path("a.safetensors"), NULL, "safetensors");
    rehearse_without_memory(CASE("neuron-tp2-pp1-xser"), NULL, "neuron");
    rehearse_without_memory(CASE("paddle-flat-bf16-dp4"), test_path("plan.json"), "paddle");
}

static void any_allocation_for_lightning_may_fail(UNUSED void **unused) {
    static const char *const formats[] = {"hf", "dcp", "torch"};
    for (size_t i = 0; i < OST_COUNT_OF(formats); i++) {
        rehearse_without_memory(OST_SOURCE_DIR "/tests/inputs/lightning/plugin.ckpt", NULL, formats[i]);
        rehearse_without_memory(OST_SOURCE_DIR "/tests/inputs/lightning/fsdp2.ckpt", NULL, formats[i]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(odd_neuron_metadata),
        cmocka_unit_test(odd_plans),
        cmocka_unit_test(any_allocation_for_lightning_may_fail),
        cmocka_unit_test(changed_bytes_in_paddle_metadata),
        cmocka_unit_test(any_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
