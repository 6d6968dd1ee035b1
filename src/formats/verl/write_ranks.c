/* The three files of each rank. */
#include "codecs/torch_dtensor.h"
#include "formats/verl/writer.h"
#include "training/edit/tree.h"
#include "training/pytorch_target.h"

#include "codecs/torch_file.h"
#include "state/transfer.h"

/* A tied weight's two names share one storage. Where FSDP1 does not shard, it saves and loads plain tensors. */
static optstate_status rank_weights(const ost_verl_writer *role, ost_dtensor_writer *rank, ost_value **saved,
                                    optstate_error *error) {
    ost_value *shards = ost_value_new(rank->arena, OPTSTATE_MAP);
    OST_NEED(shards && (*saved = ost_value_new(rank->arena, OPTSTATE_MAP)), error);
    (*saved)->python_class = OST_CLASS_ORDERED_DICT;
    for (size_t i = 0; i < role->parameters->count; i++) {
        ost_tensor *whole = role->parameters->items[i]->tensor;
        ost_value *own = ost_value_tensor(rank->arena, whole);
        OST_TRY(role->is_fsdp2 || role->shards > 1 ? ost_dtensor_object(rank, whole, &own, error) : OPTSTATE_OK);
        OST_NEED(ost_map_put(rank->arena, shards, role->parameters->keys[i], own), error);
    }
    for (size_t i = 0; i < role->weights->count; i++) {
        ost_value *key = role->weights->keys[i], *first = ost_map_find(role->firsts, key);
        ost_value *own = ost_map_find(shards, first ? first : key);
        OST_NEED(ost_map_put(rank->arena, *saved, key, own ? own : role->weights->items[i]), error);
    }
    return OPTSTATE_OK;
}

/* A new rank gets no generators, and keeps those that it was seeded with. verl passes over `global_steps`, which is for
 * a folder that is not named after its step. */
static optstate_status rank_extra(const ost_verl_writer *role, ost_dtensor_writer *rank, ost_value **saved,
                                  optstate_error *error) {
    ost_arena *arena = rank->arena;
    const ost_value *other = ost_map_get(role->facts, "extra");
    ost_value *rng = ost_map_get_int(ost_map_get(role->facts, "rng"), rank->rank);
    ost_value *step = ost_tree_find(role->root, OST_TRAINER "/global_steps");
    *saved = ost_map_copy_without(arena, ost_value_is(other, OPTSTATE_MAP) ? other : NULL, NULL);
    OST_NEED(ost_map_set(arena, *saved, "lr_scheduler",
                         role->scheduler ? role->scheduler : ost_value_new(arena, OPTSTATE_NONE)) &&
                 (!rng || ost_map_set(arena, *saved, "rng", rng)) &&
                 (!step || ost_map_set(arena, *saved, "global_steps", step)),
             error);
    return OPTSTATE_OK;
}

static optstate_status add_file(const ost_verl_writer *role, ost_verl_file kind, int rank, ost_arena *scratch,
                                ost_output *output, optstate_error *error) {
    ost_dtensor_writer dtensors = {scratch, output->arena, role->dialect, rank, role->ranks, role->shards};
    ost_value *saved = NULL;
    ost_output_file *file = NULL;
    const optstate_status status = kind == OST_VERL_MODEL   ? rank_weights(role, &dtensors, &saved, error)
                                   : kind == OST_VERL_OPTIM ? ost_verl_rank_optimizer(role, &dtensors, &saved, error)
                                                            : rank_extra(role, &dtensors, &saved, error);
    if (status == OPTSTATE_UNSUPPORTED && !dtensors.spec_fields) {
        ost_error_append(error, ". To write for torch " OST_DTENSOR_TORCH
                                ", leave out --like and pass --exclude "
                                "'*" OST_VERL_FACTS "/dtensor/*'");
    }
    OST_TRY(status);
    const char *name = ost_verl_file_name(scratch, kind, role->ranks, rank);
    OST_NEED(name && (name = ost_arena_printf(output->arena, "%s%s", role->folder, name)), error);
    OST_TRY(ost_output_add_file(output, name, &file, error));
    return ost_torch_write(file, saved, error);
}

static optstate_status describe_rank(void *context, size_t rank, ost_output *output, optstate_error *error) {
    const ost_verl_writer *role = context;
    optstate_status status = OPTSTATE_OK;
    for (int kind = 0; kind < OST_VERL_FILE_KINDS && status == OPTSTATE_OK; kind++) {
        ost_arena scratch = {0};
        if (kind != OST_VERL_OPTIM || role->group) {
            status = add_file(role, (ost_verl_file)kind, (int)rank, &scratch, output, error);
        }
        ost_arena_release(&scratch);
    }
    return status;
}

static optstate_status count_steps(const ost_verl_writer *role, const ost_value *scheduler, double *step,
                                   optstate_error *error) {
    const ost_value *count = ost_map_get(scheduler, "lr_lambdas") ? ost_map_get(scheduler, "last_epoch") : NULL;
    count = count ? count : ost_tree_find(role->root, OST_TRAINER "/global_steps");
    count = count ? count : ost_map_get(ost_value_item(role->states, 0), "step");
    return count ? ost_value_read_number(role->arena, count, step, error) : OPTSTATE_OK;
}

/* verl's schedulers are LambdaLR, whose load_state_dict needs `lr_lambdas` and keeps whatever else is absent. */
static optstate_status choose_scheduler(ost_verl_writer *role, optstate_error *error) {
    ost_arena *arena = role->arena;
    ost_value *own = ost_tree_find(role->root, OST_TRAINER "/lr_scheduler");
    if (role->is_from_verl || !role->group) {
        role->scheduler = role->is_from_verl ? own : NULL;
        return OPTSTATE_OK;
    }
    double step = 0;
    OST_TRY(count_steps(role, own, &step, error));
    const int64_t epoch = step >= 0 && step < INT32_MAX ? (int64_t)step : 0;
    ost_value *lambdas = ost_value_new(arena, OPTSTATE_LIST), *rates = ost_value_new(arena, OPTSTATE_LIST);
    role->scheduler = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(ost_list_append(arena, lambdas, ost_value_new(arena, OPTSTATE_NONE)) &&
                 ost_list_append(arena, rates, ost_map_get(role->group, "lr")) &&
                 ost_map_set(arena, role->scheduler, "last_epoch", ost_value_int(arena, epoch)) &&
                 ost_map_set(arena, role->scheduler, "_last_lr", rates) &&
                 ost_map_set(arena, role->scheduler, "lr_lambdas", lambdas),
             error);
    return ost_state_warn(role->state, error,
                          "the next step has the source's learning rate. The new run then goes on from step %d of the "
                          "schedule that its own config gives",
                          (int)epoch);
}

/* verl loads these files with weights_only=False. */
static optstate_status refuse_code(const ost_verl_writer *role, optstate_error *error) {
    ost_arena *arena = role->arena;
    ost_value *copied = ost_value_new(arena, OPTSTATE_MAP);
    const struct {
        const char *name;
        const ost_value *value;
    } parts[] = {{OST_VERL_FACTS, role->facts},
                 {OST_TRAINER "/lr_scheduler", role->scheduler},
                 {OST_TRAINER "/global_steps", ost_tree_find(role->root, OST_TRAINER "/global_steps")},
                 {OST_OPTIMIZER, ost_map_get(role->root, OST_OPTIMIZER)}};
    for (size_t i = 0; i < OST_COUNT_OF(parts); i++) {
        const char *name = ost_arena_printf(arena, "%s%s", role->prefix, parts[i].name);
        OST_TRY(parts[i].value ? ost_tree_put(arena, copied, name, (ost_value *)parts[i].value, error) : OPTSTATE_OK);
    }
    OST_NEED(copied, error);
    return ost_pytorch_refuse_code(copied, error);
}

optstate_status ost_verl_write_ranks(ost_verl_writer *role, ost_output *output, optstate_error *error) {
    OST_TRY(choose_scheduler(role, error));
    OST_TRY(role->options->trust_objects ? OPTSTATE_OK : refuse_code(role, error));
    if (!role->dialect && (role->is_fsdp2 || role->shards > 1)) {
        OST_TRY(ost_state_warn(role->state, error,
                               "the DTensors are pickled for torch " OST_DTENSOR_TORCH
                               ", and an older one fails to load them. For that, pass --like with a checkpoint that it "
                               "saved"));
    }
    for (int rank = 0; rank < role->ranks; rank++) {
        OST_TRY(ost_output_add_group(output, (ost_output_group){describe_rank, role, (size_t)rank}, error));
    }
    return OPTSTATE_OK;
}
