/* A loaded group replaces the live one whole, so it must have every setting that the new optimizer reads. */
#include <string.h>

#include "base/name_list.h"
#include "base/text.h"
#include "formats/deepspeed/write/writer.h"
#include "training/kinds.h"

static const char *const *settings_of(const optstate_optimizer_kind *kind) {
    static const char *const of_any[] = {"lr", NULL};
    return kind && *kind->run_settings ? kind->run_settings : of_any;
}

static bool has_stepped(const ost_ds_out_group *group) {
    return group->moments->count + group->scalars->count > 0;
}

static OST_FALLIBLE refuse_partial_state(const ost_optimizer *optimizer, const ost_ds_out_group *group,
                                         optstate_error *error) {
    if (!optimizer->is_certain || !has_stepped(group)) {
        return OPTSTATE_OK;
    }
    for (const optstate_kind_state *state = optimizer->kind->states; state->name; state++) {
        if (!state->optional && !state->enabled_by && !ost_map_get(group->moments, state->name) &&
            !ost_map_get(group->scalars, state->name)) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "the state of %s lacks %s, so DeepSpeed could not step. Keep it, or resume with "
                            "load_optimizer_states=False",
                            optimizer->kind->name, state->name);
        }
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE complete_step(ost_ds_writer *writer, ost_ds_out_group *group, optstate_error *error) {
    const optstate_optimizer_kind *kind = writer->optimizer->kind;
    if (!kind || !kind->counts_steps || !has_stepped(group) || ost_map_get(group->scalars, "step")) {
        return OPTSTATE_OK;
    }
    ost_value *step = ost_map_get(group->fields, "step");
    if (!ost_value_is(step, OPTSTATE_INT)) {
        return ost_state_warn(writer->state, error,
                              "the source lacks the optimizer's step count, and DeepSpeed cannot step without it. "
                              "Supply it with --set 'optimizer/state/*/step=N'");
    }
    OST_NEED(ost_map_set(writer->arena, group->scalars, "step", step), error);
    return OPTSTATE_OK;
}

static bool is_on(const ost_ds_out_group *group, const char *field) {
    const ost_value *value = ost_map_get(group->fields, field);
    return ost_value_int_or(value, 0) != 0 || ost_value_number_or(value, 0) != 0;
}

static bool set_default(ost_arena *arena, ost_value *map, const char *key, ost_value *value) {
    return ost_map_get(map, key) || ost_map_set(arena, map, key, value);
}

/* DeepSpeed's own classes pass over the fields that they lack. */
static OST_FALLIBLE refuse_ignored(const ost_ds_out_group *group, const char *const *fields, const char *own_class,
                                   optstate_error *error) {
    for (; *fields; fields++) {
        if (is_on(group, *fields)) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "the source ran with %s, which the new run's %s would ignore. Resume with PyTorch's class, "
                            "or give it up with --set 'optimizer/param_groups/*/%s=0'",
                            *fields, own_class, *fields);
        }
    }
    return OPTSTATE_OK;
}

/* Offload swaps PyTorch's Adam for DeepSpeed's, which reads `bias_correction`. Each class fills in its other switches
 * on loading, so with this one the group suits all. */
static OST_FALLIBLE suit_adam(ost_ds_writer *writer, ost_ds_out_group *group, optstate_error *error) {
    static const char *const ignored[] = {"amsgrad", "maximize", NULL};
    const ost_config *given = writer->target.given_config;
    if (given && given->optimizer.is_named && given->optimizer.is_deepspeed_adam) {
        OST_TRY(refuse_ignored(group, ignored, "FusedAdam or DeepSpeedCPUAdam", error));
    } else if (given && given->optimizer.is_named && ost_starts_with(given->optimizer.algorithm, "adam") &&
               !ost_value_int_or(ost_map_get(group->fields, "bias_correction"), true)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "the source ran without bias correction, which the new run's torch.optim class always applies. "
                        "Resume without torch_adam, or pass --set 'optimizer/param_groups/*/bias_correction=true'");
    }
    /* A group of PyTorch's always corrected, and one of transformers' old AdamW says so. */
    const bool was_known = !given || ost_map_get(group->fields, "amsgrad");
    const ost_value *setting = ost_map_get(group->fields, "correct_bias");
    setting = setting || was_known ? setting : ost_map_get(given->optimizer.options, "bias_correction");
    ost_value *corrects = ost_value_bool(writer->arena, ost_value_int_or(setting, true));
    OST_NEED(set_default(writer->arena, group->fields, "bias_correction", corrects), error);
    return OPTSTATE_OK;
}

/* The two Adagrads name their sum differently. Both names at once would leave a stale one in every later checkpoint. */
static OST_FALLIBLE suit_adagrad(ost_ds_writer *writer, ost_ds_out_group *group, optstate_error *error) {
    static const char *const ignored[] = {"lr_decay", "maximize", NULL};
    ost_arena *arena = writer->arena;
    const ost_ds_target *target = &writer->target;
    const bool was_torch = ost_map_get(group->fields, "lr_decay") != NULL;
    const bool is_named = target->run.optimizer.is_named;
    group->has_cpu_adagrad = target->offloads && (target->given_config ? is_named || !was_torch : !was_torch);
    if (group->has_cpu_adagrad) {
        OST_NEED(set_default(arena, group->fields, "amsgrad", ost_value_bool(arena, false)), error);
        return refuse_ignored(group, ignored, "DeepSpeedCPUAdagrad", error);
    }
    OST_NEED(set_default(arena, group->fields, "lr_decay", ost_value_int(arena, 0)), error);
    return OPTSTATE_OK;
}

static OST_FALLIBLE suit_every_class(ost_ds_writer *writer, ost_ds_out_group *group, optstate_error *error) {
    ost_arena *arena = writer->arena;
    const optstate_optimizer_kind *kind = writer->optimizer->kind;
    if (ost_kind_is_adam(kind) && ost_map_get(group->fields, "betas")) {
        return suit_adam(writer, group, error);
    }
    if (ost_kind_is(kind, "adagrad")) {
        return suit_adagrad(writer, group, error);
    }
    if (ost_kind_is(kind, "lion") && has_stepped(group)) {
        /* DeepSpeed's Lions count steps, and nothing depends on the count. */
        OST_NEED(set_default(arena, group->scalars, "step", ost_value_int(arena, 0)), error);
    }
    if (ost_kind_is(kind, "sgd")) {
        OST_NEED(set_default(arena, group->fields, "dampening", ost_value_int(arena, 0)), error);
    }
    return OPTSTATE_OK;
}

static bool is_exempt_from_decay(const ost_optimizer_choice *optimizer, const ost_ds_out_group *group) {
    const char *name = group->count > 0 ? ost_value_as_string(group->members[0]->key) : NULL;
    for (const char *const *part = optimizer->no_decay; name && *part; part++) {
        if (strcasestr(name, *part)) {
            return true;
        }
    }
    return false;
}

/* What the optimizer that --config names would start the group with, or NULL. */
static OST_FALLIBLE configured_setting(const ost_ds_writer *writer, const ost_ds_out_group *group, const char *key,
                                       ost_value **value, optstate_error *error) {
    const ost_config *given = writer->target.given_config;
    if (!given || !given->optimizer.is_named) {
        return OPTSTATE_OK;
    }
    const ost_optimizer_choice *optimizer = &given->optimizer;
    *value = strcmp(key, "lr") == 0             ? optimizer->lr
             : strcmp(key, "betas") == 0        ? optimizer->betas
             : strcmp(key, "eps") == 0          ? optimizer->eps
             : strcmp(key, "weight_decay") == 0 ? optimizer->weight_decay
                                                : ost_map_get(optimizer->options, key);
    if (strcmp(key, "weight_decay") == 0 && is_exempt_from_decay(optimizer, group)) {
        OST_NEED(*value = ost_value_float(writer->arena, 0), error);
    }
    if (ost_config_is_auto(*value)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s leaves optimizer.%s%s to \"auto\", and the source lacks it. Write the new run's value "
                        "there, or give --set 'optimizer/param_groups/*/%s=VALUE'",
                        given->label, given->is_arctic ? "" : "params.", key, key);
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE warn_about_settings(ost_ds_writer *writer, const ost_value *lacking, optstate_error *error) {
    ost_name_list configured = {0}, missing = {0};
    ost_buffer flags = {0};
    for (size_t i = 0; i < lacking->count; i++) {
        const char *key = lacking->keys[i]->text;
        const bool found = lacking->items[i]->integer != 0;
        ost_name_list_add(found ? &configured : &missing, key);
        if (!found) {
            ost_buffer_printf(&flags, " --set 'optimizer/param_groups/*/%s=%s'", key,
                              strcmp(key, "betas") == 0 ? "[B1,B2]" : "VALUE");
        }
    }
    optstate_status status;
    OST_TRY_CLEANUP(ost_buffer_check(&flags, error));
    if (configured.count > 0) {
        OST_TRY_CLEANUP(ost_state_warn(writer->state, error,
                                       "the source lacks the optimizer's %s: every group takes the config's",
                                       ost_name_list_text(&configured)));
    }
    if (missing.count > 0) {
        OST_TRY_CLEANUP(ost_state_warn(writer->state, error,
                                       "the source lacks the optimizer's %s. DeepSpeed loads these files but cannot "
                                       "step until they are supplied:%s",
                                       ost_name_list_text(&missing), ost_buffer_string(&flags)));
    }
cleanup:
    ost_buffer_release(&flags);
    return status;
}

optstate_status ost_ds_complete_settings(ost_ds_writer *writer, optstate_error *error) {
    ost_arena *arena = writer->arena;
    ost_value *lacking = ost_value_new(arena, OPTSTATE_MAP); /* to whether the config has it */
    OST_NEED(lacking, error);
    for (size_t g = 0; g < writer->group_count; g++) {
        ost_ds_out_group *group = &writer->groups[g];
        for (const char *const *key = settings_of(writer->optimizer->kind); *key; key++) {
            if (ost_map_get(group->fields, *key)) {
                continue;
            }
            ost_value *configured = NULL;
            OST_TRY(configured_setting(writer, group, *key, &configured, error));
            OST_NEED(ost_map_set(arena, lacking, *key, ost_value_bool(arena, configured != NULL)) &&
                         (!configured || ost_map_set(arena, group->fields, *key, configured)),
                     error);
        }
        OST_TRY(refuse_partial_state(writer->optimizer, group, error));
        OST_TRY(complete_step(writer, group, error));
        OST_TRY(suit_every_class(writer, group, error));
    }
    const char *kind = NULL;
    OST_TRY(ost_optimizer_label(arena, writer->optimizer, &kind, error));
    OST_NEED(!kind || ost_map_set(arena, ost_map_branch(arena, writer->target.config, OST_DS_OWN), OST_DS_OWN_KIND,
                                  ost_value_string(arena, kind)),
             error);
    return warn_about_settings(writer, lacking, error);
}
