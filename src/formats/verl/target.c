/* How the run that resumes will hold the model: as --set says, else as --like did, else as the source did, else as verl
 * does by default. */
#include "formats/verl/writer.h"

#include "state/sample.h"
#include "training/attributes.h"
#include "training/edit/edits.h"
#include "training/roles.h"

/* The same role of --like, or NULL. */
static const ost_value *like_root(const ost_verl_writer *role) {
    const ost_state *like = role->options->like;
    return !like ? NULL : role->name ? ost_map_get(like->root, role->name) : like->root;
}

static const ost_value *like_facts(const ost_verl_writer *role) {
    const ost_value *root = like_root(role);
    return role->options->like ? ost_tree_find(root ? root : role->options->like->root, OST_VERL_FACTS) : NULL;
}

/* What is set for the first role holds for the others, unless they have a setting of their own. */
static optstate_status find_setting(const ost_verl_writer *role, const char *key, const ost_value **value,
                                    optstate_error *error) {
    const char *const prefixes[] = {role->prefix, ""};
    for (size_t i = 0; i < OST_COUNT_OF(prefixes); i++) {
        const char *name = ost_arena_printf(role->arena, "%s" OST_VERL_FACTS "/%s", prefixes[i], key);
        OST_NEED(name, error);
        if (ost_is_set(role->state, name) && (*value = ost_tree_find(role->state->root, name))) {
            return OPTSTATE_OK;
        }
    }
    *value = ost_map_get(like_facts(role), key);
    *value = *value ? *value : ost_map_get(role->facts, key);
    return OPTSTATE_OK;
}

static optstate_status choose_mesh(ost_verl_writer *role, optstate_error *error) {
    const optstate_convert_options *options = role->options;
    const ost_value *size = NULL;
    int64_t ranks = ost_value_int_or(ost_map_get(role->facts, "ranks"), role->state->layout.dp);
    ranks = options->dp ? options->dp : ost_value_int_or(ost_map_get(like_facts(role), "ranks"), ranks);
    if (options->tp > 1 || ranks < 1 || ranks > INT32_MAX) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s; pass the number of all its ranks as --dp N",
                        options->tp > 1 ? "verl's FSDP engine has no tensor parallelism"
                                        : "verl opens only the files of its own number of ranks");
    }
    OST_TRY(find_setting(role, "fsdp_size", &size, error));
    int64_t shards = size ? ost_value_int_or(size, 0) : -1;
    shards = shards < 0 || shards > ranks ? ranks : shards;
    if (!shards || ranks % shards) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "an fsdp_size of %d does not divide %d ranks. Give that of the new run with " OST_VERL_SET
                        "fsdp_size=N', or -1 for all ranks",
                        (int)shards, (int)ranks);
    }
    role->ranks = (int)ranks;
    role->shards = (int)shards;
    return OPTSTATE_OK;
}

static optstate_status choose_strategy(ost_verl_writer *role, optstate_error *error) {
    const ost_value *strategy = NULL, *original = NULL, *wraps = NULL, *dtype = NULL;
    OST_TRY(find_setting(role, "strategy", &strategy, error));
    OST_TRY(find_setting(role, "use_orig_params", &original, error));
    OST_TRY(find_setting(role, "wraps_layers", &wraps, error));
    OST_TRY(find_setting(role, "param_dtype", &dtype, error));
    if ((strategy && !ost_is_among(ost_value_as_string(strategy), OST_WORDS("fsdp", "fsdp2"))) ||
        (dtype && !ost_is_among(ost_value_as_string(dtype), OST_WORDS("bf16", "fp16", "fp32"))) ||
        (original && original->kind != OPTSTATE_BOOLEAN)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "in " OST_VERL_FACTS
                        ", strategy is \"fsdp\" or \"fsdp2\", param_dtype is \"bf16\", \"fp16\" or "
                        "\"fp32\", and use_orig_params is true or false");
    }
    role->is_fsdp2 = ost_value_is_string(strategy, "fsdp2");
    if (!role->is_fsdp2 && wraps && wraps->kind != OPTSTATE_BOOLEAN) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "FSDP1's files follow the wrap_policy, and that of the run is not known. Resume with verl's "
                        "default and pass " OST_VERL_SET "wraps_layers=true', or as fsdp2 with " OST_VERL_SET
                        "strategy=\"fsdp2\"'");
    }
    role->is_flat = !role->is_fsdp2 && !ost_value_int_or(original, false);
    role->alignment = OST_VERL_ALIGNMENT(ost_value_is_string(dtype, "fp32"));
    role->wrapping = ost_value_int_or(wraps, true) ? OST_VERL_EACH_LAYER : OST_VERL_WHOLE_MODEL;
    role->dialect = ost_map_get(like_facts(role), "dtensor");
    role->dialect = role->dialect ? role->dialect : ost_map_get(role->facts, "dtensor");
    return strategy ? OPTSTATE_OK
                    : ost_state_warn(role->state, error,
                                     "written for verl's default, strategy=fsdp. For another, pass --like with a "
                                     "checkpoint of the new run, or " OST_VERL_SET "strategy=\"fsdp2\"'");
}

/* The key in `weights` that a weight is tied to, or NULL. */
static optstate_status find_first(ost_arena *arena, const ost_value *weights, const ost_value *weight,
                                  ost_value **first, optstate_error *error) {
    const char *name = ost_value_as_string(ost_attribute(ost_value_as_tensor(weight), OST_ATTR_ALIAS_OF));
    const ost_value *path = name ? ost_name_split(arena, name) : NULL;
    OST_NEED(path || !name, error);
    *first = path ? path->items[path->count - 1] : NULL;
    const ost_tensor *other = *first ? ost_value_as_tensor(ost_map_find(weights, *first)) : NULL;
    *first = other && !ost_attribute(other, OST_ATTR_ALIAS_OF) ? *first : NULL;
    return OPTSTATE_OK;
}

static optstate_status add_weight(ost_verl_writer *role, ost_value *key, ost_value *weight, ost_value *first,
                                  const ost_tensor *described, optstate_error *error) {
    const ost_tensor *tensor = ost_value_as_tensor(weight);
    if (!ost_value_as_string(key) || !tensor) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "%s" OST_MODEL "/%s is no plain tensor under a name; leave it out with --exclude", role->prefix,
                        ost_value_as_string(key) ? key->text : "*");
    }
    const bool is_buffer =
        ost_role_of(described) == OST_ROLE_BUFFER || !optstate_dtype_is_float(tensor->dtype) || !tensor->ndim;
    OST_NEED(ost_map_put(role->arena, role->weights, key, weight) &&
                 (is_buffer ||
                  ost_map_put(role->arena, first ? role->firsts : role->parameters, key, first ? first : weight)),
             error);
    return OPTSTATE_OK;
}

static optstate_status refuse_other_model(const ost_verl_writer *role, const char *name, const char *what,
                                          optstate_error *error) {
    return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                    "--like %s is of another model: %s%s %s. Pass a checkpoint of the run that is to resume",
                    role->options->like->path, role->prefix, name ? name : "an entry", what);
}

static optstate_status follow_like(ost_verl_writer *role, const ost_value *own, const ost_value *like,
                                   optstate_error *error) {
    for (size_t i = 0; i < like->count; i++) {
        const char *name = ost_value_as_string(like->keys[i]);
        const ost_tensor *wanted = ost_value_as_tensor(like->items[i]);
        ost_value *first = NULL, *own_first = NULL, *weight = ost_map_find(own, like->keys[i]);
        OST_TRY(find_first(role->arena, like, like->items[i], &first, error));
        OST_TRY(find_first(role->arena, own, weight, &own_first, error));
        weight = weight || !first ? weight : ost_map_find(own, first);
        const ost_tensor *found = ost_value_as_tensor(weight);
        if (!found || !wanted || !ost_tensor_has_shape(found, wanted->ndim, wanted->shape)) {
            return refuse_other_model(role, name, found ? "has another shape there" : "is not in the source", error);
        }
        bool is_tied = own_first != NULL;
        OST_TRY(
            first && !is_tied && ost_value_as_tensor(ost_map_find(own, first))
                ? ost_tensors_look_alike(role->arena, weight->tensor, ost_map_find(own, first)->tensor, &is_tied, error)
                : OPTSTATE_OK);
        if (is_tied != (first != NULL)) {
            return refuse_other_model(role, name, "is tied in only one of the two", error);
        }
        OST_TRY(add_weight(role, like->keys[i], weight, first, wanted, error));
    }
    for (size_t i = 0; i < own->count; i++) {
        if (!ost_map_find(like, own->keys[i])) {
            return refuse_other_model(role, ost_value_as_string(own->keys[i]), "is only in the source", error);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status follow_source(ost_verl_writer *role, const ost_value *own, optstate_error *error) {
    if (!role->state->keeps_model_order && ost_map_get(role->root, OST_OPTIMIZER)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "verl's optimizer goes by the order of the model's modules, which the source does not keep. "
                        "Pass --hf-config with the config.json of a known family, or --like with a checkpoint that "
                        "verl saved of this model");
    }
    for (size_t i = 0; i < own->count; i++) {
        ost_value *first = NULL;
        OST_TRY(find_first(role->arena, own, own->items[i], &first, error));
        OST_TRY(add_weight(role, own->keys[i], own->items[i], first, ost_value_as_tensor(own->items[i]), error));
    }
    return OPTSTATE_OK;
}

static optstate_status choose_weights(ost_verl_writer *role, optstate_error *error) {
    const ost_value *own = ost_map_get(role->root, OST_MODEL), *like = ost_map_get(like_root(role), OST_MODEL);
    if (!ost_value_is(own, OPTSTATE_MAP) || !own->count) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "the source has no %s" OST_MODEL ", and verl's files are laid out by its weights",
                        role->prefix);
    }
    OST_NEED((role->weights = ost_value_new(role->arena, OPTSTATE_MAP)) &&
                 (role->parameters = ost_value_new(role->arena, OPTSTATE_MAP)) &&
                 (role->firsts = ost_value_new(role->arena, OPTSTATE_MAP)),
             error);
    return like ? follow_like(role, own, like, error) : follow_source(role, own, error);
}

optstate_status ost_verl_choose_target(ost_verl_writer *role, optstate_error *error) {
    OST_TRY(choose_mesh(role, error));
    OST_TRY(choose_strategy(role, error));
    return choose_weights(role, error);
}
