#include "targets.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "codecs/json.h"
#include "codecs/torch_file.h"
#include "optstate/check.h"
#include "optstate/config.h"
#include "optstate/convert.h"

/* A few bytes can describe a large tensor, and reading it would only slow the search. */
#define MAX_READ_BYTES (4 * OST_MIB)

void fuzz_require(optstate_status status, const optstate_error *error) {
    if (status != OPTSTATE_OK) {
        fprintf(stderr, "what must work did not: %s\n", error->message);
        abort();
    }
}

bool fuzz_worked(optstate_status status, const optstate_error *error) {
    if (status != OPTSTATE_OK && (!error->message[0] || strchr(error->message, '\x1b'))) {
        fprintf(stderr, "status %d came without a usable message\n", status);
        abort();
    }
    return status == OPTSTATE_OK;
}

static void read_everything(ost_state *state) {
    optstate_error error = {0};
    optstate_verify_report report;
    uint64_t bytes = 0;
    for (size_t i = 0; i < state->leaves->count; i++) {
        const ost_tensor *tensor = ost_value_as_tensor(state->leaves->items[i]);
        bytes += tensor ? OST_MIN(ost_tensor_bytes(tensor), MAX_READ_BYTES) : 0;
    }
    if (bytes < MAX_READ_BYTES) {
        fuzz_worked(optstate_verify(state, &(optstate_work_options){.threads = 1}, &report, &error), &error);
    }
}

void fuzz_open(const char *path, const optstate_open_options *options) {
    optstate_error error = {0};
    optstate_state *state = NULL;
    if (fuzz_worked(optstate_state_open(path, options, &state, &error), &error)) {
        read_everything(state);
    }
    optstate_state_close(state);
}

/* Reads the tree that `parse` finds in the bytes, and describes a torch.save file of it. */
static void fuzz_tree(optstate_status (*parse)(ost_state *, const ost_source *, ost_value **, optstate_error *),
                      const uint8_t *data, size_t size) {
    optstate_error error = {0};
    ost_state *state = NULL;
    ost_value *root = NULL;
    fuzz_require(optstate_state_create(&state, &error), &error);
    ost_output output = {.arena = &state->arena};
    ost_output_file *file = NULL;
    if (fuzz_worked(parse(state, ost_source_memory(&state->arena, "input", data, size), &root, &error), &error) &&
        ost_map_set(&state->arena, state->root, "value", root) &&
        fuzz_worked(ost_state_finish(state, &error), &error)) {
        read_everything(state);
        if (fuzz_worked(ost_output_add_file(&output, "", &file, &error), &error)) {
            fuzz_worked(ost_torch_write(file, root, &error), &error);
        }
    }
    optstate_state_close(state);
}

static optstate_status parse_pickle(ost_state *state, const ost_source *source, ost_value **root,
                                    optstate_error *error) {
    return ost_pickle_read(&state->arena, source, root, error);
}

static optstate_status parse_torch(ost_state *state, const ost_source *source, ost_value **root,
                                   optstate_error *error) {
    ost_torch_file file;
    OST_TRY(ost_torch_read(&state->arena, &state->arena, source, 0, source->size, &file, error));
    *root = file.root;
    return ost_torch_register(state, &file, error);
}

static void fuzz_pickle(const uint8_t *data, size_t size) {
    fuzz_tree(parse_pickle, data, size);
}

static void fuzz_torch_file(const uint8_t *data, size_t size) {
    fuzz_tree(parse_torch, data, size);
}

static void fuzz_json(const uint8_t *data, size_t size) {
    optstate_error error = {0};
    ost_arena arena = {0};
    ost_buffer text = {0};
    ost_value *value = NULL;
    if (fuzz_worked(ost_json_parse(&arena, (const char *)data, size, &value, &error), &error)) {
        ost_json_write(&text, value, 0);
        fuzz_require(ost_json_parse(&arena, text.data, text.size, &value, &error), &error);
    }
    ost_buffer_release(&text);
    ost_arena_release(&arena);
}

/* The name's ending picks the syntax. */
static void fuzz_config(const char *name, const uint8_t *data, size_t size) {
    optstate_error error = {0};
    optstate_config *config = NULL;
    fuzz_worked(optstate_config_parse(name, data, size, &config, &error), &error);
    optstate_config_close(config);
}

static void fuzz_hjson(const uint8_t *data, size_t size) {
    fuzz_config("input.hjson", data, size);
}

static void fuzz_yaml(const uint8_t *data, size_t size) {
    fuzz_config("input.yaml", data, size);
}

/* Only a file of our own has values and attributes in its header. */
static void seed_safetensors(const char *folder) {
    optstate_error error = {0};
    optstate_state *state = NULL;
    const optstate_open_options few = {.exclude = (const char *[]){"*blocks*", NULL}};
    const optstate_convert_options options = {.force = true};
    fuzz_require(
        optstate_state_open(OST_SOURCE_DIR "/tests/corpus/deepspeed-zero2-bf16-dp3/checkpoint", &few, &state, &error),
        &error);
    const char *path = ost_arena_printf(&state->arena, "%s/converted.safetensors", folder);
    fuzz_require(optstate_convert(state, path, &options, NULL, &error), &error);
    optstate_state_close(state);
}

static void fuzz_safetensors(const uint8_t *data, size_t size) {
    const char *seeds = getenv("FUZZ_SEEDS");
    if (seeds) {
        seed_safetensors(seeds);
    }
    fuzz_open(fuzz_store("input.safetensors", data, size), NULL);
}

/* The second rank's file, beside a first that is sound. */
static void fuzz_dcp_shards(const uint8_t *data, size_t size) {
    static const char header[] =
        "{\"__metadata__\": {\"DCP_SHARDING_INFO\": \"{\\\"w\\\": {\\\"saved_offsets\\\": [0]}}\"},"
        " \"w\": {\"dtype\": \"F32\", \"shape\": [1], \"data_offsets\": [0, 4]}}";
    const uint64_t length = sizeof header - 1;
    uint8_t first[sizeof length + sizeof header - 1 + sizeof(float)] = {0};
    memcpy(first, &length, sizeof length);
    memcpy(first + sizeof length, header, length);
    fuzz_store("shard-00001-model-00001-of-00001.safetensors", first, sizeof first);
    fuzz_store("shard-00002-model-00001-of-00001.safetensors", data, size);
    fuzz_open(fuzz_scratch(), NULL);
}

static void fuzz_plan(const uint8_t *data, size_t size) {
    fuzz_open(OST_SOURCE_DIR "/tests/corpus/dcp-torch2.1-dp2/checkpoint",
              &(optstate_open_options){.plan_file = fuzz_store("plan.json", data, size)});
}

fuzz_fn fuzz_target(const char *name) {
    static const struct {
        const char *name;
        fuzz_fn run;
    } targets[] = {
        {"pickle", fuzz_pickle},
        {"torch_file", fuzz_torch_file},
        {"safetensors", fuzz_safetensors},
        {"json", fuzz_json},
        {"hjson", fuzz_hjson},
        {"yaml", fuzz_yaml},
        {"plan", fuzz_plan},
        {"native", fuzz_native},
        {"compressed", fuzz_compressed},
        {"block", fuzz_block},
        {"dcp", fuzz_checkpoint},
        {"dcp_shards", fuzz_dcp_shards},
        {"deepspeed", fuzz_checkpoint},
        {"megatron", fuzz_checkpoint},
        {"verl_torchtitan", fuzz_checkpoint},
        {"other_formats", fuzz_checkpoint},
    };
    for (size_t i = 0; i < OST_COUNT_OF(targets); i++) {
        if (strcmp(targets[i].name, name) == 0) {
            return targets[i].run;
        }
    }
    return NULL;
}
