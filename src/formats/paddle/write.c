/* Writing a distributed checkpoint of whole tensors, which Paddle loads on any layout. */
#include <math.h>
#include <string.h>

#include "base/checked.h"
#include "base/python_class.h"
#include "base/text.h"
#include "codecs/pickle.h"
#include "formats/paddle/paddle.h"
#include "state/transfer.h"
#include "training/attributes.h"
#include "training/kinds.h"
#include "training/remainder.h"
#include "training/roles.h"

#define FLEX_MODULE "paddle.distributed.flex_checkpoint.dcp.metadata"
#define MODULE_SETTING "trainer/framework/metadata_module"
/* Paddle unpickles each file whole. */
#define DEFAULT_FILE_BYTES (2 * OST_GIB)

typedef struct power_cache {
    double beta;
    int64_t step;
    optstate_dtype dtype;
    double power;
} power_cache;

typedef struct writer {
    ost_state *state;
    ost_arena *arena;
    ost_output *output;
    optstate_error *error;
    const char *module;
    const ost_optimizer *optimizer;
    uint64_t file_limit;
    bool keeps_keys;      /* that the tensors had in a Paddle source */
    ost_value *flex_keys; /* of tied weights: Paddle files their optimizer state under the name that sorts first */
    ost_value *written;   /* names in the source */
    ost_value *fields;    /* of the Metadata */
    ost_value *arrays;    /* of the data file at hand, as are the next three */
    ost_value *names;
    ost_value *file_name;
    uint64_t file_bytes;
    int file_count;
    power_cache powers[2];
} writer;

static optstate_status flush_file(writer *at) {
    if (!at->arrays) {
        return OPTSTATE_OK;
    }
    ost_output_file *file = NULL;
    OST_NEED(ost_map_set(at->arena, at->arrays, OST_PADDLE_NAME_TABLE, at->names), at->error);
    OST_TRY(ost_output_add_file(at->output, at->file_name->text, &file, at->error));
    OST_TRY(ost_pickle_write(file, at->arrays, at->error));
    at->arrays = NULL;
    return OPTSTATE_OK;
}

static optstate_status make_room(writer *at, uint64_t bytes) {
    OST_TRY(at->file_bytes + bytes > at->file_limit ? flush_file(at) : OPTSTATE_OK);
    if (!at->arrays) {
        const char *name = ost_arena_printf(at->arena, "%d_0.distcp", at->file_count++);
        at->arrays = ost_value_new(at->arena, OPTSTATE_MAP);
        at->names = ost_value_new(at->arena, OPTSTATE_MAP);
        at->file_name = name ? ost_value_string(at->arena, name) : NULL;
        at->file_bytes = 0;
        OST_NEED(at->arrays && at->names && at->file_name, at->error);
    }
    at->file_bytes += bytes;
    return OPTSTATE_OK;
}

/* A LocalTensorIndex if `key` is given, or else a LocalTensorMetadata. */
static ost_value *make_record(writer *at, const ost_tensor *tensor, ost_value *key) {
    static const int64_t ORIGIN[OPTSTATE_MAX_DIMS];
    ost_arena *arena = at->arena;
    ost_value *fields = ost_value_new(arena, OPTSTATE_MAP);
    ost_value *shape = ost_value_ints(arena, OPTSTATE_TUPLE, tensor->shape, (size_t)tensor->ndim);
    ost_value *none = ost_value_new(arena, OPTSTATE_NONE);
    const bool made =
        (key ? ost_map_set(arena, fields, "tensor_key", key) && ost_map_set(arena, fields, "replica_id", none)
             : ost_map_set(arena, fields, "dtype", ost_value_string(arena, optstate_dtype_torch_name(tensor->dtype))) &&
                   ost_map_set(arena, fields, "global_shape", shape)) &&
        ost_map_set(arena, fields, "global_offset",
                    ost_value_ints(arena, OPTSTATE_TUPLE, ORIGIN, (size_t)tensor->ndim)) &&
        ost_map_set(arena, fields, "local_shape", shape) &&
        ost_map_set(arena, fields, "is_flattened", ost_value_bool(arena, false)) &&
        ost_map_set(arena, fields, "flattened_range", none);
    return made ? ost_object_instance(arena, at->module, key ? "LocalTensorIndex" : "LocalTensorMetadata", fields)
                : NULL;
}

static ost_value *flat_key(ost_arena *arena, const ost_value *path) {
    ost_buffer text = {0};
    for (size_t i = 0; i < path->count; i++) {
        ost_buffer_printf(&text, "%s%s", i ? "." : "", path->items[i]->text);
    }
    ost_value *key = text.failed ? NULL : ost_value_string(arena, ost_buffer_string(&text));
    ost_buffer_release(&text);
    return key;
}

static bool is_supported(optstate_dtype dtype) {
    return dtype <= OPTSTATE_U8 || dtype == OPTSTATE_BOOL || dtype == OPTSTATE_C64 || dtype == OPTSTATE_C128;
}

static optstate_status add_tensor(writer *at, ost_value *path, ost_tensor *tensor, ost_value *generated_name) {
    ost_arena *arena = at->arena;
    ost_value *key = path ? flat_key(arena, path) : NULL;
    ost_value *shards = ost_value_new(arena, OPTSTATE_LIST);
    OST_NEED(key && ost_list_append(arena, shards, make_record(at, tensor, NULL)), at->error);
    if (!is_supported(tensor->dtype)) {
        return OST_FAIL(at->error, OPTSTATE_UNSUPPORTED,
                        "Paddle's files cannot hold %.200s, which is %s; use --dtype or --exclude", key->text,
                        optstate_dtype_torch_name(tensor->dtype));
    }
    if (ost_map_find(ost_map_get(at->fields, "flat_mapping"), key)) {
        return OST_FAIL(at->error, OPTSTATE_BAD_ARGUMENT,
                        "two tensors would have the Paddle key %.200s; leave one out with --exclude", key->text);
    }
    OST_TRY(make_room(at, ost_tensor_bytes(tensor)));
    OST_NEED(ost_map_put(arena, at->arrays, key, ost_value_tensor(arena, tensor)) &&
                 ost_map_put(arena, at->names, key, generated_name ? generated_name : key) &&
                 ost_map_put(arena, ost_map_get(at->fields, "state_dict_metadata"), key, shards) &&
                 ost_map_put(arena, ost_map_get(at->fields, "storage_metadata"), make_record(at, tensor, key),
                             at->file_name) &&
                 ost_map_put(arena, ost_map_get(at->fields, "flat_mapping"), key, path),
             at->error);
    return OPTSTATE_OK;
}

static ost_value *recorded_path(const ost_tensor *tensor) {
    ost_value *path = ost_attribute(tensor, OST_ATTR_PADDLE_KEY);
    bool valid = ost_value_is(path, OPTSTATE_TUPLE) && path->count > 0;
    for (size_t i = 0; valid && i < path->count; i++) {
        valid = path->items[i]->kind == OPTSTATE_STRING;
    }
    return valid ? path : NULL;
}

/* The key of `like` in a Paddle source, or else this one. */
static ost_value *choose_path(writer *at, const ost_tensor *like, const char *key) {
    ost_value *path = at->keeps_keys ? recorded_path(like) : NULL;
    if (path || !key) {
        return path;
    }
    path = ost_value_new(at->arena, OPTSTATE_TUPLE);
    return ost_list_append(at->arena, path, ost_value_string(at->arena, key)) ? path : NULL;
}

static bool note_written(writer *at, const char *branch, const char *key) {
    const char *name = branch ? ost_name_join(at->arena, branch, key) : NULL;
    return name && ost_map_set(at->arena, at->written, name, ost_value_bool(at->arena, true));
}

static bool is_weight(const ost_value *model, size_t index) {
    return model->items[index]->kind == OPTSTATE_TENSOR;
}

/* Once a plan has renamed weights, the keys of the source no longer belong together. */
static bool has_paddle_keys(const ost_value *model) {
    for (size_t i = 0; i < ost_value_count(model); i++) {
        const ost_value *path = is_weight(model, i) ? recorded_path(model->items[i]->tensor) : NULL;
        if (!path || !ost_value_equal(path->items[path->count - 1], model->keys[i])) {
            return false;
        }
    }
    return true;
}

/* Tied weights share a generated name, which is how a reader knows them. */
static optstate_status add_weight(writer *at, const ost_value *model, size_t index) {
    ost_value *key = model->keys[index];
    ost_tensor *weight = model->items[index]->tensor;
    if (ost_paddle_is_state_key(key->text)) {
        return OST_FAIL(at->error, OPTSTATE_UNSUPPORTED,
                        "in Paddle's files, the weight %.200s would be read as optimizer state; rename it with --plan",
                        key->text);
    }
    ost_value *name = at->keeps_keys ? ost_attribute(weight, OST_ATTR_PADDLE_NAME) : NULL;
    size_t first_index = index;
    OST_TRY(ost_weights_first(at->state, model, index, &first_index, at->error));
    if (first_index != index) {
        ost_value *first = model->keys[first_index];
        const ost_value *earliest = ost_map_find(at->flex_keys, first);
        OST_NEED(strcmp(key->text, (earliest ? earliest : first)->text) > 0 ||
                     ost_map_put(at->arena, at->flex_keys, first, key),
                 at->error);
        name = name ? name : first;
    }
    OST_NEED(note_written(at, OST_MODEL, key->text), at->error);
    return add_tensor(at, choose_path(at, weight, key->text), weight, name);
}

static optstate_status compute_power(writer *at, const ost_value *states, double beta, int which, ost_tensor **power) {
    double step = 0;
    OST_TRY(ost_value_read_number(at->arena, ost_map_get(states, "step"), &step, at->error));
    if (!(beta >= 0 && beta < 1 && step >= 0 && step <= UINT32_MAX)) {
        return OST_FAIL(at->error, OPTSTATE_BAD_ARGUMENT, "a beta of %g at step %g is out of range", beta, step);
    }
    const ost_tensor *moment = ost_value_as_tensor(ost_map_get(states, "exp_avg"));
    const optstate_dtype dtype = moment && moment->dtype == OPTSTATE_F64 ? OPTSTATE_F64 : OPTSTATE_F32;
    power_cache *cached = &at->powers[which];
    if (cached->dtype != dtype || cached->beta != beta || cached->step != (int64_t)step) {
        *cached = (power_cache){beta, (int64_t)step, dtype, ost_paddle_beta_power(beta, (int64_t)step, dtype)};
    }
    const float narrow = (float)cached->power;
    return ost_tensor_literal(at->arena, dtype, 1, (const int64_t[]){1},
                              dtype == OPTSTATE_F64 ? (const void *)&cached->power : &narrow, power, at->error);
}

/* A step and betas count for more than stored powers, which another trainer may have carried along unchanged. */
static optstate_status add_power(writer *at, const ost_parameter *entry, const ost_value *group, const char *owner,
                                 int which) {
    const char *accumulator = which ? OST_PADDLE_BETA2_POWER : OST_PADDLE_BETA1_POWER;
    ost_tensor *stored = ost_value_as_tensor(ost_map_get(entry->states, accumulator));
    ost_tensor *power = stored;
    const double beta = ost_value_number_or(ost_value_item(ost_map_get(group, "betas"), (size_t)which), NAN);
    if (!isnan(beta) && ost_map_get(entry->states, "step")) {
        OST_TRY(compute_power(at, entry->states, beta, which, &power));
    }
    if (!power) {
        return OST_FAIL(at->error, OPTSTATE_BAD_ARGUMENT,
                        "Paddle needs the powers of Adam's betas, and the source has no %s for %s; use --set '%s'",
                        isnan(beta) ? "betas" : "step", entry->name,
                        isnan(beta) ? "optimizer/param_groups/*/betas=[0.9,0.999]" : "optimizer/state/*/step=N");
    }
    return add_tensor(at, choose_path(at, stored, ost_arena_printf(at->arena, "%s.%s_0", owner, accumulator)), power,
                      NULL);
}

/* How many powers of the betas Paddle's optimizer keeps in place of a step count. -1 for PyTorch's NAdam and RAdam,
 * whose Paddle twins keep theirs in forms that we do not compute. */
static int count_powers(const optstate_optimizer_kind *kind, const ost_value *states) {
    if (ost_map_get(states, "beta2_pow")) {
        return 0; /* those twins */
    }
    if (ost_kind_is(kind, "nadam") || ost_kind_is(kind, "radam")) {
        return -1;
    }
    return !ost_map_get(states, "exp_avg")     ? 0
           : ost_map_get(states, "exp_avg_sq") ? 2
                                               : ost_map_get(states, "exp_inf") != NULL;
}

static optstate_status refuse_state(const writer *at, const ost_parameter *entry, const char *state) {
    return OST_FAIL(at->error, OPTSTATE_UNSUPPORTED,
                    "no optimizer of Paddle's can go on from optimizer/state/%s/%s. --exclude 'optimizer/*' writes "
                    "the weights alone",
                    entry->name, state);
}

static optstate_status add_states(writer *at, const ost_parameter *entry, const ost_value *group) {
    const ost_value *states = entry->states;
    const char *alias = ost_value_as_string(ost_map_get(at->flex_keys, entry->name));
    const char *owner = alias ? alias : entry->name;
    const char *branch = ost_name_join(at->arena, "optimizer/state", entry->name);
    const int powers = count_powers(at->optimizer->kind, states);
    if (powers < 0) {
        return refuse_state(at, entry, "step");
    }
    for (size_t i = 0; i < states->count; i++) {
        const char *name = ost_value_as_string(states->keys[i]);
        if (states->items[i]->kind == OPTSTATE_NONE || (name && strcmp(name, "step") == 0)) {
            continue;
        }
        ost_tensor *tensor = ost_value_as_tensor(states->items[i]);
        const char *accumulator = !name || !tensor              ? NULL
                                  : strcmp(name, "master") == 0 ? "w"
                                                                : ost_paddle_accumulator(name, states);
        if (!accumulator) {
            return refuse_state(at, entry, name ? name : "*");
        }
        if (!powers || !ost_ends_with(name, "_pow_acc")) {
            OST_TRY(add_tensor(at, choose_path(at, tensor, ost_arena_printf(at->arena, "%s.%s_0", owner, accumulator)),
                               tensor, NULL));
        }
        OST_NEED(note_written(at, branch, name), at->error);
    }
    for (int which = 0; which < powers; which++) {
        OST_TRY(add_power(at, entry, group, owner, which));
    }
    return OPTSTATE_OK;
}

static optstate_status add_optimizer(writer *at) {
    for (size_t i = 0; i < at->optimizer->count; i++) {
        const ost_parameter *entry = &at->optimizer->parameters[i];
        OST_TRY(entry->states ? add_states(at, entry, entry->group->fields) : OPTSTATE_OK);
    }
    return OPTSTATE_OK;
}

/* Any other tensor is stored under its path, so that a Paddle program can load it. Only tensors can be. */
static optstate_status take_out_written(void *context, const char *name, ost_value **leaf, optstate_error *error) {
    writer *at = context;
    ost_tensor *tensor = ost_value_as_tensor(*leaf);
    if (ost_map_get(at->written, name) || strcmp(name, MODULE_SETTING) == 0) {
        *leaf = NULL;
        return OPTSTATE_OK;
    }
    if (ost_starts_with(name, "optimizer/state/") && ost_ends_with(name, "/step")) {
        OST_NEED(*leaf = ost_value_copy(at->arena, *leaf), error); /* Paddle has it, as powers that may underflow */
        return OPTSTATE_OK;
    }
    if (!tensor || !is_supported(tensor->dtype) || ost_attribute(tensor, OST_ATTR_NUMPY) || (*leaf)->python_class ||
        ost_starts_with(name, "optimizer/") || ost_starts_with(name, "trainer/framework/")) {
        return OPTSTATE_OK;
    }
    ost_value *path = choose_path(at, tensor, NULL);
    *leaf = NULL;
    if (!path) {
        OST_NEED(path = ost_name_split(at->arena, name), error);
        path->kind = OPTSTATE_TUPLE;
        OST_NEED(*leaf = ost_object_call(at->arena, "optstate", OST_PADDLE_STAND_IN, path), error);
    }
    return add_tensor(at, path, tensor, NULL);
}

optstate_status ost_paddle_write(ost_state *state, const optstate_convert_options *options, ost_output *output,
                                 optstate_error *error) {
    ost_arena *arena = &state->arena;
    const char *module = ost_value_as_string(ost_tree_find(state->root, MODULE_SETTING));
    const ost_value *model = NULL;
    OST_TRY(ost_training_weights(state, "Paddle", &model, error));
    const ost_optimizer *optimizer = NULL;
    OST_TRY(ost_training_optimizer(state, &optimizer, error));
    writer at = {
        .state = state,
        .arena = arena,
        .output = output,
        .error = error,
        .module = module ? module : FLEX_MODULE,
        .optimizer = optimizer,
        .file_limit = options->max_shard_bytes ? options->max_shard_bytes : DEFAULT_FILE_BYTES,
        .keeps_keys = has_paddle_keys(model),
        .flex_keys = ost_value_new(arena, OPTSTATE_MAP),
        .written = ost_value_new(arena, OPTSTATE_MAP),
        .fields = ost_value_new(arena, OPTSTATE_MAP),
    };
    OST_NEED(at.flex_keys && at.written && ost_map_branch(arena, at.fields, "state_dict_metadata") &&
                 ost_map_branch(arena, at.fields, "storage_metadata") &&
                 ost_map_branch(arena, at.fields, "flat_mapping"),
             error);
    for (size_t i = 0; i < ost_value_count(model); i++) {
        OST_TRY(is_weight(model, i) ? add_weight(&at, model, i) : OPTSTATE_OK);
    }
    OST_TRY(add_optimizer(&at));
    OST_TRY(ost_remainder_write(state, "Paddle", take_out_written, &at, output, error));
    OST_TRY(flush_file(&at));
    const ost_value *metadata = ost_object_instance(arena, at.module, "Metadata", at.fields);
    ost_output_file *file = NULL;
    OST_NEED(metadata, error);
    OST_TRY(ost_output_add_file(output, "0.metadata", &file, error));
    file->is_marker = true;
    return ost_pickle_write(file, metadata, error);
}
