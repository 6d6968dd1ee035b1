/* Gives exported weights the names and shapes of save_pretrained. The state stays as it is. */
#include "formats/hf/architectures.h"
#include "formats/hf/write.h"
#include "state/view.h"
#include "training/attributes.h"
#include "training/edit/tree.h"
#include "training/layout/layout.h"
#include "training/layout/live.h"

/* A tied weight gets a tensor of its own, whose tie can be renamed. A master does not know of its weight's. */
static OST_FALLIBLE copy_tie(ost_arena *arena, const ost_tensor *weight, ost_value **exported, optstate_error *error) {
    const char *first = ost_value_as_string(ost_attribute(weight, OST_ATTR_ALIAS_OF));
    ost_tensor *tensor = (*exported)->tensor;
    if (first) {
        OST_TRY(ost_view_cast(arena, tensor, tensor->dtype, &tensor, error));
        OST_TRY(ost_weight_retie(arena, tensor, first, error));
        OST_NEED(*exported = ost_value_tensor(arena, tensor), error);
    }
    return OPTSTATE_OK;
}

/* A tied weight is left out only where the config brings it back. Any other is written under both names. */
static OST_FALLIBLE drop_tied_head(ost_arena *arena, const ost_value *config, const ost_rows *rows, ost_value *weights,
                                   optstate_error *error) {
    const ost_value *known = ost_hf_ties_of_config(arena, ost_hf_ties_embeddings(config) ? config : NULL);
    OST_NEED(known, error);
    for (const ost_row *row = rows->items; row && row < rows->items + rows->count; row++) {
        const char *alias_of = ost_value_as_string(ost_attribute(row->value->tensor, OST_ATTR_ALIAS_OF));
        if (!alias_of || !ost_starts_with(alias_of, OST_MODEL "/")) {
            continue;
        }
        const ost_value *path = ost_name_split(arena, alias_of);
        OST_NEED(path, error);
        const ost_value *first = path->items[path->count - 1], *name = row->key;
        const ost_hf_tie tie = ost_hf_find_tie(config, weights, name->text);
        if ((tie.head && ost_value_is_string(name, tie.head) && ost_value_is_string(first, tie.embedding)) ||
            (ost_value_is_string(ost_map_find(known, name), first->text) && ost_map_find(weights, first))) {
            ost_map_remove(weights, name->text);
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_hf_settle_names(ost_state *state, const ost_value *config, bool keeps_names,
                                    ost_value *const *origins, ost_value **weights, optstate_error *error) {
    ost_arena *arena = &state->arena;
    ost_rows rows = {0};
    ost_model_rows model = {state, .name = OST_MODEL, .sets = &rows, .set_count = 1};
    OST_TRY(ost_training_of(state, &model.training, error));
    const ost_value *branch = ost_model_named(model.training, OST_MODEL)->branch;
    for (size_t i = 0; i < (*weights)->count; i++) {
        ost_row row = {(*weights)->keys[i], (*weights)->items[i], origins[i]};
        OST_TRY(copy_tie(arena, ost_map_find(branch, row.origin)->tensor, &row.value, error));
        OST_TRY(ost_rows_add(arena, &rows, row, error));
    }
    OST_TRY(keeps_names ? OPTSTATE_OK : ost_model_rows_to_hf(&model, config, error));
    OST_TRY(ost_model_rows_follow_ties(&model, error));
    if (model.is_changed) {
        OST_NEED((*weights = ost_value_new(arena, OPTSTATE_MAP)) && ost_value_reserve(arena, *weights, rows.count),
                 error);
        for (size_t i = 0; i < rows.count; i++) {
            OST_TRY(ost_tensor_seal(arena, rows.items[i].value->tensor, error));
            OST_NEED(ost_map_put(arena, *weights, rows.items[i].key, rows.items[i].value), error);
        }
    }
    OST_TRY(drop_tied_head(arena, config, &rows, *weights, error));
    const char *type = state->has_saved_names || keeps_names ? NULL : ost_live_type_without_table(config);
    return type ? ost_state_warn(state, error,
                                 "the weights keep the live model's names, since those that save_pretrained gives a "
                                 "model of the type %s are not known. transformers 5 loads them; for other programs, "
                                 "save that model again",
                                 type)
                : OPTSTATE_OK;
}
