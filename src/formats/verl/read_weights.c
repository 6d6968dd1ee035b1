/* The ranks' state dicts. What FSDP shards is a parameter, and a plain tensor among those is a buffer. */
#include <string.h>

#include "formats/hf/architectures.h"
#include "formats/hf/hf.h"
#include "formats/verl/reader.h"
#include "state/sample.h"
#include "state/view.h"
#include "training/attributes.h"

#define MOST_SAMPLED_REPLICAS 8

typedef struct joining {
    ost_shard_join *joins; /* in the order of the weights */
    bool is_sharded;
} joining;

static optstate_status list_weights(ost_verl_reader *role, joining *job, const ost_torch_file *file,
                                    optstate_error *error) {
    const ost_value *saved = file->root;
    job->is_sharded = file->mesh.tensors > 0;
    job->joins = OST_NEW(&role->scratch, ost_shard_join, saved->count + 1);
    role->weights = ost_value_new(role->arena, OPTSTATE_MAP);
    OST_NEED(job->joins && ost_value_reserve(role->arena, role->weights, saved->count), error);
    for (size_t i = 0; i < saved->count; i++) {
        if (!ost_value_as_string(saved->keys[i]) || strlen(saved->keys[i]->text) != saved->keys[i]->size) {
            return OST_FAIL(error, OPTSTATE_CORRUPT, "%s holds no state dict, so verl did not write it", file->path);
        }
        ost_value *item = NULL;
        if (saved->items[i]->kind == OPTSTATE_TENSOR) {
            item = ost_value_new(role->arena, OPTSTATE_NONE);
        } else {
            OST_TRY(ost_torch_keep(role->arena, saved->items[i], &item, error));
        }
        OST_NEED(ost_map_set(role->arena, role->weights, saved->keys[i]->text, item), error);
    }
    return OPTSTATE_OK;
}

/* Where FSDP1 does not shard, it saves plain tensors. So would a program that took the shards out of their DTensors. */
static optstate_status require_replicas(ost_verl_reader *role, const joining *job, const ost_torch_file *file,
                                        optstate_error *error) {
    size_t sampled = 0, different = 0;
    for (size_t i = 0; i < role->weights->count && sampled < MOST_SAMPLED_REPLICAS; i++) {
        ost_tensor *own = ost_value_as_tensor(ost_map_find(file->root, role->weights->keys[i])), *pair[2];
        const ost_tensor *first = job->joins[i].whole;
        bool alike = true;
        if (own && first) {
            OST_TRY(ost_view_cast(&role->scratch, first, first->dtype, &pair[0], error));
            OST_TRY(ost_view_cast(&role->scratch, own, own->dtype, &pair[1], error));
            OST_TRY(ost_tensors_look_alike(&role->scratch, pair[0], pair[1], &alike, error));
            sampled++;
            different += !alike;
        }
    }
    return 2 * different <= sampled
               ? OPTSTATE_OK
               : OST_FAIL(
                     error, OPTSTATE_CORRUPT,
                     "%s has plain tensors that are not those of rank 0. If they are shards, nothing says where "
                     "they lie; save the model's state_dict() as FSDP gives it, with its DTensors. Under FSDP1 with "
                     "fsdp_size=1, each rank has trained a model of its own; to take one, pass its file with "
                     "--exclude other_parts",
                     file->path);
}

static optstate_status add_rank(ost_verl_reader *role, void *context, const ost_torch_file *file, int rank,
                                optstate_error *error) {
    joining *job = context;
    OST_TRY(rank ? OPTSTATE_OK : list_weights(role, job, file, error));
    OST_TRY(rank == 1 && !job->is_sharded ? require_replicas(role, job, file, error) : OPTSTATE_OK);
    for (size_t i = 0; i < role->weights->count; i++) {
        const ost_value *key = role->weights->keys[i], *item = ost_map_find(file->root, key);
        if (!item || file->root->count != role->weights->count) {
            return OST_FAIL(error, OPTSTATE_CORRUPT,
                            "%s does not have the weights of rank 0's file%s%s. The files are not of one save",
                            file->path, item ? "" : ": it lacks ", item ? "" : key->text);
        }
        const optstate_status status = item->kind == OPTSTATE_TENSOR
                                           ? ost_shard_join_add(role->arena, &job->joins[i], item->tensor, rank, error)
                                           : OPTSTATE_OK;
        if (status != OPTSTATE_OK) {
            ost_error_prefix(error, "%s: %s", file->path, key->text);
            return status;
        }
    }
    return OPTSTATE_OK;
}

/* FSDP1 saves a tied weight twice, as it saves two that are equal. So the config and the name must allow the tie. */
static bool may_be_tied(const ost_verl_reader *role, const ost_value *known_ties, const char *name) {
    const bool ties_head = ost_hf_ties_embeddings(role->config) ||
                           ost_value_int_or(ost_tree_find(role->config, "text_config/tie_word_embeddings"), false);
    const bool is_head =
        ost_ends_with_any(name, OST_WORDS("lm_head.weight", "lm_head.base_layer.weight", "embed_out.weight"));
    return is_head ? ties_head : ost_map_get(known_ties, name) != NULL;
}

static optstate_status find_tie(ost_verl_reader *role, ost_tensor *weight, bool *is_tied, optstate_error *error) {
    const ost_value *earlier = role->parameters;
    for (size_t i = 0; !*is_tied && i < earlier->count; i++) {
        ost_tensor *first = earlier->items[i]->tensor;
        if (!weight->elems || !ost_tensor_has_shape(first, weight->ndim, weight->shape)) {
            continue;
        }
        OST_TRY(ost_tensors_look_alike(role->arena, first, weight, is_tied, error));
        if (*is_tied) {
            const char *model = ost_arena_printf(role->arena, "%s" OST_MODEL, role->prefix);
            const char *name = model ? ost_name_join(role->arena, model, earlier->keys[i]->text) : NULL;
            OST_NEED(
                name && ost_attribute_set(role->arena, weight, OST_ATTR_ALIAS_OF, ost_value_string(role->arena, name)),
                error);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status list_parameters(ost_verl_reader *role, const joining *job, optstate_error *error) {
    ost_arena *arena = role->arena;
    const ost_value *known_ties = ost_hf_ties_of_config(&role->scratch, role->config);
    const bool has_adapter = ost_verl_count_adapters(role->weights) > 0;
    OST_NEED(known_ties && (role->parameters = ost_value_new(&role->scratch, OPTSTATE_MAP)), error);
    for (size_t i = 0; i < role->weights->count; i++) {
        ost_tensor *weight = job->joins[i].whole;
        const char *name = role->weights->keys[i]->text;
        if (!weight) {
            continue;
        }
        const bool is_buffer = job->is_sharded ? !job->joins[i].is_sharded : !optstate_dtype_is_float(weight->dtype);
        const char *its_role = is_buffer                                   ? "buffer"
                               : has_adapter && !ost_verl_is_adapter(name) ? "frozen"
                                                                           : "parameter";
        bool is_tied = false;
        OST_NEED((role->weights->items[i] = ost_value_tensor(arena, weight)) &&
                     ost_attribute_set(arena, weight, OST_ATTR_ROLE, ost_value_string(arena, its_role)),
                 error);
        OST_TRY(!is_buffer && may_be_tied(role, known_ties, name) ? find_tie(role, weight, &is_tied, error)
                                                                  : OPTSTATE_OK);
        OST_NEED(is_buffer || is_tied ||
                     ost_map_put(&role->scratch, role->parameters, role->weights->keys[i], role->weights->items[i]),
                 error);
        role->shards = role->shards ? role->shards : job->joins[i].shards;
    }
    return OPTSTATE_OK;
}

optstate_status ost_verl_read_weights(ost_verl_reader *role, optstate_error *error) {
    joining job = {0};
    OST_TRY(ost_verl_visit_files(role, OST_VERL_MODEL, add_rank, &job, error));
    OST_TRY(list_parameters(role, &job, error));
    role->shards = role->shards ? role->shards : job.is_sharded ? role->ranks : 1;
    OST_NEED(ost_map_set(role->arena, role->root, OST_MODEL, role->weights), error);
    return OPTSTATE_OK;
}
