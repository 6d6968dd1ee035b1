/* Every change of layout goes through Hugging Face's saved names. */
#include "training/layout/layout.h"

#include <string.h>
#include <strings.h>

#include "training/layout/arrange.h"
#include "training/layout/live.h"
#include "training/layout/megatron_args.h"
#include "training/layout/trainers.h"
#include "training/names.h"
#include "training/record.h"

static const ost_trainer_layout *const TRAINERS[] = {
    [OST_LAYOUT_MEGATRON] = &ost_megatron_layout, [OST_LAYOUT_TORCHTITAN] = &ost_torchtitan_layout};

/* Older releases of transformers saved this buffer. */
static const ost_mapping_rule RECOMPUTED[] = {{"*rotary_emb.inv_freq"}};

/* Other models have borrowed the trainers' names. So the names decide only where the user asks for a known family, or
 * the config or the files' format says that it is one. */
static bool has_layout(const ost_known_model *model, const ost_trainer_layout *trainer, bool is_asked) {
    const char *format = model->rows->state->format;
    const bool is_likely = is_asked || ost_family_named(ost_model_sizes_of(model->config).model_type) ||
                           (format && strcasecmp(format, trainer->name) == 0);
    bool found = !model->config && ost_model_rows_match(model->rows, trainer->proof);
    for (const char *const *mark = trainer->marks; is_likely && !found && *mark; mark++) {
        found = ost_model_rows_match(model->rows, *mark);
    }
    return found;
}

static ost_model_layout layout_of(const ost_known_model *model, bool is_asked) {
    for (size_t layout = 0; layout < OST_COUNT_OF(TRAINERS); layout++) {
        if (TRAINERS[layout] && has_layout(model, TRAINERS[layout], is_asked)) {
            return (ost_model_layout)layout;
        }
    }
    return OST_LAYOUT_HF;
}

static optstate_status lift(ost_state *state, bool weights_only, ost_model_rows *model, optstate_error *error) {
    OST_TRY(ost_model_rows_lift(state, NULL, weights_only, model, error));
    return ost_model_rows_unwrap(model, error);
}

optstate_status ost_model_layout_of(ost_state *state, ost_model_layout *layout, optstate_error *error) {
    ost_model_rows rows;
    ost_known_model model = {&rows};
    OST_TRY(ost_model_config(state, &model.config, error));
    OST_TRY(lift(state, true, &rows, error));
    *layout = layout_of(&model, false);
    return OPTSTATE_OK;
}

static bool has_keys_of(const ost_rows *rows, const ost_value *like) {
    bool has_all = true;
    for (size_t i = 0; like && i < ost_value_count(like); i++) {
        has_all = has_all && ost_map_find(rows->positions, like->keys[i]);
    }
    return has_all;
}

/* Megatron's spellings differ only in names, which its writer chooses, and a way round would lose the padding. */
static bool stays(const ost_model_rows *model, ost_model_layout source, const ost_layout_target *target) {
    return TRAINERS[source] && source == target->layout &&
           (source == OST_LAYOUT_MEGATRON ||
            (has_keys_of(model->sets, target->like_weights) &&
             (model->set_count == 1 || has_keys_of(&model->sets[1], target->like_states))));
}

static optstate_status identify(ost_model_layout source, const ost_trainer_layout *trainer, ost_known_model *model,
                                optstate_error *error) {
    ost_state *state = model->rows->state;
    const ost_value *args = source == OST_LAYOUT_MEGATRON ? ost_tree_find(state->root, OST_MEGATRON_ARGS) : NULL;
    OST_TRY(args ? ost_megatron_args_check(&state->arena, args, model->config, error) : OPTSTATE_OK);
    if (!model->config) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "the files do not say which model they hold, or how many heads it has, and the layout of %s "
                        "depends on that; pass --hf-config with the model's config.json",
                        trainer->name);
    }
    return ost_family_of(model->config, &model->family, error);
}

/* With the config in the record, a later conversion needs no --hf-config. */
static optstate_status record_config(const ost_known_model *model, optstate_error *error) {
    ost_state *state = model->rows->state;
    return model->config ? ost_record_put(state, OST_RECORDED_CONFIG, model->config, error) : OPTSTATE_OK;
}

static optstate_status require_family(const ost_model_rows *model, optstate_error *error) {
    for (size_t i = 0; i < model->sets->count; i++) {
        const ost_row *row = &model->sets->items[i];
        if (!ost_family_has_name(ost_row_name(row)) && !ost_model_rows_excludes(model, row)) {
            return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                            "no known family of models has the weight %s. For another model of transformers, pass "
                            "--hf-config with its config.json",
                            ost_row_name(row));
        }
    }
    return OPTSTATE_OK;
}

/* In other models of transformers, such as AFMoE, a weight of that name is at home. */
static optstate_status settle_expert_biases(ost_model_rows *rows, const ost_value *config, bool may_stay,
                                            optstate_error *error) {
    return ost_family_named(ost_model_sizes_of(config).model_type)
               ? ost_model_settle_expert_biases(rows, may_stay, error)
               : OPTSTATE_OK;
}

/* Names that are transformers' already, whether live or saved. The family need not be known. */
static optstate_status change_among_hf(ost_known_model *model, const ost_layout_target *target, optstate_error *error) {
    ost_model_rows *rows = model->rows;
    OST_TRY(settle_expert_biases(rows, model->config, target->keeps_buffers, error));
    if (target->layout == OST_LAYOUT_LIVE) {
        const bool is_known = ost_family_of(model->config, &model->family, NULL) == OPTSTATE_OK;
        /* The family's order is that of its saved names. */
        OST_TRY(is_known && !rows->state->keeps_model_order ? ost_live_to_saved(rows, model->config, error)
                                                            : OPTSTATE_OK);
        OST_TRY(is_known ? ost_model_arrange(rows, model->family, model->config, true, error) : OPTSTATE_OK);
        return ost_live_from_saved(rows, model->config, error);
    }
    const char *type =
        target->needs_family && !rows->state->has_saved_names ? ost_live_type_without_table(model->config) : NULL;
    if (type) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "the names that save_pretrained gives a model of the type %s are not known. Leave "
                        "--model-layout out: transformers 5 also loads the live names, which --to hf then writes",
                        type);
    }
    const bool was_changed = rows->is_changed;
    rows->is_changed = false;
    OST_TRY(ost_live_to_saved(rows, model->config, error));
    OST_TRY(target->needs_family && !model->config && !rows->is_changed ? require_family(rows, error) : OPTSTATE_OK);
    rows->is_changed |= was_changed;
    return OPTSTATE_OK;
}

static optstate_status change_layout(ost_known_model *model, const ost_layout_target *target, optstate_error *error) {
    ost_model_rows *rows = model->rows;
    const ost_model_layout source = layout_of(model, target->needs_family || TRAINERS[target->layout]);
    const ost_trainer_layout *from = TRAINERS[source], *to = TRAINERS[target->layout];
    if (stays(rows, source, target)) {
        return OPTSTATE_OK;
    }
    if (!from && !to) {
        return change_among_hf(model, target, error);
    }
    OST_TRY(identify(source, from ? from : to, model, error));
    if (from) {
        OST_TRY(from->to_hf(model, error));
        OST_TRY(ost_mapping_to_hf(&model->family->spelling, rows, error));
    } else {
        OST_TRY(ost_live_to_saved(rows, model->config, error));
        OST_TRY(ost_mapping_to_hf(&(ost_mapping){OST_MAPPING_OF(RECOMPUTED)}, rows, error));
    }
    OST_TRY(ost_model_arrange(rows, model->family, model->config, false, error));
    if (target->layout != OST_LAYOUT_TORCHTITAN) {
        OST_TRY(ost_model_settle_expert_biases(rows, target->keeps_buffers, error));
    }
    if (to) {
        OST_TRY(ost_mapping_from_hf(&model->family->spelling, rows, error));
        return to->from_hf(model, target, error);
    }
    return target->layout == OST_LAYOUT_LIVE ? ost_live_from_saved(rows, model->config, error) : OPTSTATE_OK;
}

static optstate_status change_named(ost_known_model *model, const ost_layout_target *target, optstate_error *error) {
    const ost_state *state = model->rows->state;
    const optstate_status status = change_layout(model, target, error);
    if (status != OPTSTATE_OK && status != OPTSTATE_NO_MEMORY && state->path) {
        ost_error_prefix(error, "%s", state->path);
    }
    return status;
}

static optstate_status lift_and_change(ost_state *state, const ost_layout_target *target, bool weights_only,
                                       ost_known_model *model, optstate_error *error) {
    OST_TRY(lift(state, weights_only, model->rows, error));
    model->rows->exclude = target->exclude;
    return change_named(model, target, error);
}

/* Indices stand for the weights as they were, so they need their names before those change. */
static optstate_status name_parameters(ost_state *state, const ost_layout_target *target, ost_known_model *model,
                                       optstate_error *error) {
    ost_training *training = NULL;
    OST_TRY(ost_training_of(state, &training, error));
    bool is_tried = false;
    for (size_t i = 0; i < training->optimizer_count; i++) {
        ost_optimizer *optimizer = &training->optimizers[i];
        if (optimizer->is_indexed && !is_tried) {
            /* The trial puts only its own rows in order. */
            const bool was_ordered = state->keeps_model_order;
            OST_TRY(lift_and_change(state, target, true, model, error));
            state->keeps_model_order = was_ordered;
            is_tried = true;
        }
        if (optimizer->is_indexed && model->rows->is_changed &&
            (!optimizer->model || strcmp(optimizer->model, model->rows->name) == 0)) {
            OST_TRY(ost_optimizer_need_names(state, training, optimizer, "a change of the model's layout", error));
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_edit_model_layout(ost_state *state, const ost_layout_target *target, optstate_error *error) {
    ost_model_rows rows = {0};
    ost_known_model model = {&rows};
    OST_TRY(ost_model_config(state, &model.config, error));
    OST_TRY(target->weights_only ? OPTSTATE_OK : name_parameters(state, target, &model, error));
    OST_TRY(lift_and_change(state, target, target->weights_only, &model, error));
    OST_TRY(ost_model_rows_store(&rows, error));
    state->has_saved_names = target->layout == OST_LAYOUT_HF;
    return record_config(&model, error);
}

optstate_status ost_model_rows_to_hf(ost_model_rows *rows, const ost_value *config, optstate_error *error) {
    const bool was_ordered = rows->state->keeps_model_order;
    OST_TRY(change_named(&(ost_known_model){rows, .config = config}, &(ost_layout_target){OST_LAYOUT_HF}, error));
    rows->state->keeps_model_order = was_ordered;
    return OPTSTATE_OK;
}

optstate_status ost_edit_for_live_model(ost_state *state, bool is_of_transformers, optstate_error *error) {
    ost_model_layout layout = OST_LAYOUT_HF;
    OST_TRY(ost_model_layout_of(state, &layout, error));
    if (TRAINERS[layout]) {
        return is_of_transformers || state->hf_config
                   ? ost_edit_model_layout(state, &(ost_layout_target){OST_LAYOUT_LIVE}, error)
                   : ost_state_warn(state, error,
                                    "the weights keep the names and shapes of %s; for a model of transformers, pass "
                                    "--model-layout hf",
                                    TRAINERS[layout]->name);
    }
    const ost_value *config = NULL;
    OST_TRY(ost_model_config(state, &config, error));
    if (is_of_transformers && config) { /* whose Trainer would pass over the buffer */
        ost_model_rows rows;
        OST_TRY(ost_model_rows_lift(state, NULL, true, &rows, error));
        OST_TRY(settle_expert_biases(&rows, config, false, error));
    }
    OST_TRY(ost_edit_live_names(state, error));
    const char *type = state->has_saved_names ? ost_live_type_without_table(config) : NULL;
    return type ? ost_state_warn(
                      state, error,
                      "the weights keep the names of save_pretrained, since those of a live model of the type "
                      "%s are not known. optstate.transformers.Trainer loads them without DeepSpeed; for any other "
                      "run, rename them with --plan",
                      type)
                : OPTSTATE_OK;
}
