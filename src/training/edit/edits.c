/* Which edits run, and in what order, when a state is opened and when it is converted. */
#include "training/edit/edits.h"

#include <string.h>

#include "base/name_list.h"
#include "base/text.h"
#include "base/words.h"
#include "training/edit/selection.h"
#include "training/edit/tree.h"
#include "training/kinds.h"
#include "training/layout/layout.h"
#include "training/lightning.h"
#include "training/names.h"
#include "training/record.h"

/* That of the optimizer of the usual name, or else the one that all have. */
static optstate_status label_optimizer(ost_state *state, const ost_training *training, optstate_error *error) {
    const ost_optimizer *usual = ost_optimizer_named(training, OST_OPTIMIZER);
    const char *common = state->optimizer;
    for (size_t i = 0; i < training->optimizer_count; i++) {
        const char *label = NULL;
        OST_TRY(ost_optimizer_label(&state->arena, usual ? usual : &training->optimizers[i], &label, error));
        common = !i || (label && common && strcmp(label, common) == 0) ? label : NULL;
    }
    /* First, since what the files called the optimizers is about to go. */
    OST_TRY(ost_record_tables(state, training, error));
    state->optimizer = common;
    return OPTSTATE_OK;
}

static optstate_status settle_kinds(ost_state *state, optstate_error *error) {
    ost_arena scratch = {0};
    ost_training training;
    optstate_status status = ost_training_survey(&scratch, state, &training, error);
    status = status == OPTSTATE_OK ? label_optimizer(state, &training, error) : status;
    ost_arena_release(&scratch);
    return status;
}

/* Whether --include or --exclude plainly leaves the optimizer out, so that an earlier edit need not fail on it. */
static bool drops_optimizer(const optstate_open_options *options) {
    bool drops = options->include && *options->include;
    for (const char *const *glob = options->include; drops && *glob; glob++) {
        drops = ost_starts_with(*glob, OST_MODEL);
    }
    for (const char *const *glob = options->exclude; !drops && glob && *glob; glob++) {
        drops = ost_glob_selects(*glob, OST_OPTIMIZER "/state/");
    }
    return drops;
}

optstate_status ost_edit_on_open(ost_state *state, const optstate_open_options *options, const ost_value *names,
                                 const ost_value *plan, const ost_value *settings, optstate_error *error) {
    /* What Lightning's plug-in recorded goes by the names that these options change. */
    const bool renames = options->model || options->optimizer || options->model_layout || ost_value_count(plan);
    OST_TRY(renames && !options->names_file ? ost_lightning_name_parameters(state, false, error) : OPTSTATE_OK);
    OST_TRY(options->model ? ost_edit_take_model(state, options->model, error) : OPTSTATE_OK);
    OST_TRY(options->optimizer ? ost_edit_take_optimizer(state, options->optimizer, OST_OPTIMIZER, error)
                               : OPTSTATE_OK);
    if (options->names_file) {
        OST_TRY(names ? ost_optimizer_bind_names(state, names, error) : ost_optimizer_name_in_order(state, error));
    }
    OST_TRY(ost_value_count(plan) ? ost_edit_plan(state, plan, error) : OPTSTATE_OK);
    const ost_layout_target layout = {OST_LAYOUT_HF, .weights_only = drops_optimizer(options), .needs_family = true,
                                      .keeps_buffers = true, .exclude = options->exclude};
    OST_TRY(options->model_layout ? ost_edit_model_layout(state, &layout, error) : OPTSTATE_OK);
    OST_TRY(settings ? ost_edit_set(state, settings, error) : OPTSTATE_OK);
    OST_TRY(ost_edit_filter(state, options, error));
    return settle_kinds(state, error);
}

static optstate_status refuse_unmended(const ost_state *state, optstate_error *error) {
    return state->unmended ? OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s", state->unmended) : OPTSTATE_OK;
}

optstate_status ost_edit_for_container(ost_state *state, optstate_error *error) {
    ost_training *training = NULL;
    OST_TRY(refuse_unmended(state, error));
    OST_TRY(ost_training_of(state, &training, error));
    /* A container has no config.json, and a later change of layout needs one. */
    OST_TRY(state->is_config_given ? ost_record_put(state, OST_RECORDED_CONFIG, state->hf_config, error) : OPTSTATE_OK);
    return ost_record_tables(state, training, error);
}

void ost_forget_training(ost_state *state) {
    state->optimizer = state->unmended = NULL;
    state->left_out = state->originals = state->own_replicas = NULL;
    ost_training_changed(state);
}

optstate_status ost_edit_for_export(ost_state *state, optstate_error *error) {
    ost_training *training = NULL;
    OST_TRY(ost_training_of(state, &training, error));
    for (size_t i = 0; i < training->optimizer_count; i++) {
        ost_optimizer *optimizer = &training->optimizers[i];
        if (!optimizer->fault && ost_optimizer_has_masters(optimizer)) {
            OST_TRY(ost_optimizer_try_names(state, training, optimizer, OST_ORDER_OF_FILES, error));
        }
    }
    return ost_edit_take_model(state, NULL, error);
}

static optstate_status refuse_strays(const ost_training *training, const ost_optimizer *optimizer, const char *target,
                                     optstate_error *error) {
    ost_name_list strays = {0};
    const char *other = NULL;
    for (size_t i = 0; training->model_count && i < optimizer->count; i++) {
        const ost_parameter *parameter = &optimizer->parameters[i];
        if (!parameter->model || strcmp(parameter->model, OST_MODEL) != 0) {
            ost_name_list_add(&strays, parameter->name ? parameter->name : "an index");
            other = parameter->model && ost_model_named(training, parameter->model) ? parameter->model : other;
        }
    }
    if (!strays.count) {
        return OPTSTATE_OK;
    }
    ost_error_set(error, OPTSTATE_BAD_ARGUMENT,
                  "%s holds one model and its optimizer, but the optimizer has parameters that are not known to be the "
                  "model's: %s. ",
                  target, ost_name_list_text(&strays));
    if (other && strays.count == optimizer->count) {
        ost_error_append(error, "Pass --model '%s' for the model that it trains, or leave", ost_branch_spelling(other));
    } else if (other) {
        ost_error_append(error, "Leave out their weights with --exclude '%s', or leave", other);
    } else {
        ost_error_append(error, "Choose with --model and --optimizer, or leave");
    }
    ost_error_append(error, " the optimizer out with --exclude");
    return OPTSTATE_BAD_ARGUMENT;
}

/* torchtitan saves a fused parameter's weight in parts, and its state whole. Only a change of layout matches them. */
static optstate_status refuse_fused(const ost_optimizer *optimizer, const char *target, optstate_error *error) {
    const bool changes_layout = ost_is_among(target, OST_WORDS("megatron", "verl", "torchtitan"));
    for (size_t i = 0; !changes_layout && i < optimizer->count; i++) {
        const ost_parameter *parameter = &optimizer->parameters[i];
        if (parameter->name && !parameter->weight && !parameter->master &&
            ost_glob_match_any(OST_WORDS("*.qkv_linear.wqkv.*", "*.w13"), parameter->name)) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "%s needs a weight for each state, and that of %s is saved in parts. Split the state too "
                            "with --model-layout hf --hf-config FILE, or leave it out with --exclude optimizer",
                            target, parameter->name);
        }
    }
    return OPTSTATE_OK;
}

/* The two differ where one was taken from a wrapped model, or the optimizer once had other models too. */
static optstate_status key_as_weights(ost_state *state, ost_training *training, ost_optimizer *optimizer,
                                      optstate_error *error) {
    bool differs = false;
    for (size_t i = 0; i < optimizer->count; i++) {
        ost_parameter *parameter = &optimizer->parameters[i];
        if (parameter->weight && !ost_value_equal(parameter->key, parameter->weight_key)) {
            parameter->key = parameter->weight_key;
            differs = true;
        }
    }
    OST_TRY(differs ? ost_optimizer_store(state, optimizer, error) : OPTSTATE_OK);
    return differs ? ost_record_tables(state, training, error) : OPTSTATE_OK;
}

optstate_status ost_edit_for_framework(ost_state *state, const char *target, optstate_error *error) {
    ost_training *training = NULL;
    OST_TRY(refuse_unmended(state, error));
    OST_TRY(ost_edit_take_model(state, NULL, error));
    OST_TRY(ost_edit_take_optimizer(state, NULL, OST_OPTIMIZER, error));
    OST_TRY(ost_training_of(state, &training, error));
    ost_optimizer *optimizer = ost_optimizer_named(training, OST_OPTIMIZER);
    if (optimizer && optimizer->is_indexed) {
        OST_TRY(ost_optimizer_need_names(state, training, optimizer, target, error));
        OST_TRY(ost_training_of(state, &training, error));
        optimizer = ost_optimizer_named(training, OST_OPTIMIZER);
    }
    if (!optimizer) {
        return OPTSTATE_OK;
    }
    OST_TRY(ost_optimizer_require_sound(optimizer, error));
    OST_TRY(refuse_fused(optimizer, target, error));
    OST_TRY(refuse_strays(training, optimizer, target, error));
    OST_TRY(ost_refuse_undone_rate(state, OST_OPTIMIZER, error));
    return key_as_weights(state, training, optimizer, error);
}
