#include "training/layout/arrange.h"

#include <string.h>

#include "base/checked.h"
#include "state/transfer.h"
#include "state/view.h"
#include "training/attributes.h"
#include "training/edit/tree.h"
#include "training/layout/pattern.h"
#include "training/likeness.h"

#define PEEKED_ELEMS 256

static bool is_expert_bias(const ost_row *row) {
    return ost_pattern_match(OST_HF_EXPERT_BIAS, ost_row_name(row), &(ost_captures){0});
}

static const ost_row *find_stray(const ost_model_rows *model, const ost_value *expected) {
    for (const ost_rows *set = model->sets; set < model->sets + model->set_count; set++) {
        for (const ost_row *row = set->items; row && row < set->items + set->count; row++) {
            if (!ost_map_find(expected, row->key) && !is_expert_bias(row) && !ost_model_rows_excludes(model, row)) {
                return row;
            }
        }
    }
    return NULL;
}

static optstate_status compare_head(ost_arena *arena, const ost_row *embedding, const ost_row *head, bool *is_same,
                                    optstate_error *error) {
    ost_value *one = ost_value_new(arena, OPTSTATE_MAP), *other = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(ost_map_set(arena, one, "weight", embedding->value) && ost_map_set(arena, other, "weight", head->value),
             error);
    ost_likeness likeness;
    OST_TRY(ost_weights_compare(arena, one, other, &likeness, error));
    *is_same = likeness.compared && !likeness.different;
    return OPTSTATE_OK;
}

/* An optimizer lists a tied weight once, under either name. */
static optstate_status tie_states(ost_model_rows *model, bool *is_tied, optstate_error *error) {
    for (ost_rows *set = model->sets + 1; set < model->sets + model->set_count; set++) {
        ost_row *head = ost_rows_find(set, OST_HF_HEAD);
        if (head && ost_rows_find(set, OST_HF_EMBEDDING)) {
            *is_tied = false;
        } else if (head) {
            head->key = ost_value_string(&model->state->arena, OST_HF_EMBEDDING);
            OST_NEED(
                ost_map_put(&model->state->arena, set->positions, head->key, ost_map_get(set->positions, OST_HF_HEAD)),
                error);
            ost_map_remove(set->positions, OST_HF_HEAD);
            model->is_changed = true;
        }
    }
    return OPTSTATE_OK;
}

/* The head becomes an alias of the embedding, whether the source stored it again or not at all. */
static optstate_status tie_head(ost_model_rows *model, bool is_optional, optstate_error *error) {
    ost_arena *arena = &model->state->arena;
    const ost_row *embedding = ost_rows_find(model->sets, OST_HF_EMBEDDING);
    ost_row *head = ost_rows_find(model->sets, OST_HF_HEAD);
    ost_tensor *first = embedding ? ost_value_as_tensor(embedding->value) : NULL, *alias = NULL;
    if (!first) {
        return OPTSTATE_OK;
    }
    const bool is_alias = head && ost_attribute(ost_value_as_tensor(head->value), OST_ATTR_ALIAS_OF);
    bool is_tied = true;
    OST_TRY(head && !is_alias ? compare_head(arena, embedding, head, &is_tied, error) : OPTSTATE_OK);
    OST_TRY(is_tied ? tie_states(model, &is_tied, error) : OPTSTATE_OK);
    if (!is_tied) {
        return is_optional ? OPTSTATE_OK
                           : OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                                      "the config has tie_word_embeddings, but the head was trained apart from the "
                                      "embedding. " OST_OTHER_MODEL);
    }
    if (is_alias) {
        return OPTSTATE_OK;
    }
    const char *name = ost_name_in(arena, model->name, embedding->origin ? embedding->origin : embedding->key);
    OST_NEED(name, error);
    OST_TRY(ost_view_cast(arena, first, first->dtype, &alias, error));
    OST_TRY(ost_weight_retie(arena, alias, name, error));
    const ost_row row = {ost_value_string(arena, OST_HF_HEAD), ost_value_tensor(arena, alias)};
    OST_NEED(row.key && row.value, error);
    model->is_changed = true;
    if (head) {
        *head = row;
        return OPTSTATE_OK;
    }
    return ost_rows_add(arena, model->sets, row, error);
}

static optstate_status check_weight(const ost_model_rows *model, const char *name, const ost_value *expected,
                                    optstate_error *error) {
    const ost_row *row = ost_rows_find(model->sets, name);
    if (!row) {
        const bool is_left_out = !model->sets->count || ost_value_count(model->state->dropped_weights);
        return is_left_out ? OPTSTATE_OK
                           : OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                                      "the config's model has %s, and the checkpoint lacks it. " OST_OTHER_MODEL, name);
    }
    int64_t shape[OPTSTATE_MAX_DIMS];
    int ndim = 0;
    const ost_tensor *weight = ost_value_as_tensor(row->value);
    if (!ost_value_as_ints(expected, shape, OPTSTATE_MAX_DIMS, &ndim) || !weight ||
        !ost_tensor_has_shape(weight, ndim, shape)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s has the shape %s, and the config gives it %s. " OST_OTHER_MODEL, name,
                        weight ? ost_shape_format(weight->ndim, weight->shape).text : "of no plain tensor",
                        ost_shape_format(ndim, shape).text);
    }
    return OPTSTATE_OK;
}

/* What the config does not name comes last. */
static optstate_status sort_rows(ost_model_rows *model, ost_rows *set, const ost_value *expected,
                                 optstate_error *error) {
    ost_arena *arena = &model->state->arena;
    const ost_rows old = ost_rows_take(set);
    for (size_t i = 0; i < expected->count; i++) {
        const ost_row *row = ost_rows_find(&old, expected->keys[i]->text);
        model->is_changed |= row && !row->parameter && row != &old.items[set->count];
        OST_TRY(row ? ost_rows_add(arena, set, *row, error) : OPTSTATE_OK);
    }
    for (size_t i = 0; i < old.count; i++) {
        OST_TRY(ost_map_find(expected, old.items[i].key) ? OPTSTATE_OK : ost_rows_add(arena, set, old.items[i], error));
    }
    return OPTSTATE_OK;
}

static optstate_status arrange(ost_model_rows *model, const ost_model_sizes *sizes, const ost_value *expected,
                               bool is_optional, optstate_error *error) {
    const ost_row *stray = find_stray(model, expected);
    if (stray) {
        return is_optional ? OPTSTATE_OK
                           : OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                                      "the config's model, of the type %s, has no %s. " OST_OTHER_MODEL
                                      "; if it is whole without that weight, leave it out with --exclude",
                                      sizes->model_type, ost_row_name(stray));
    }
    for (size_t i = 0; i < expected->count; i++) {
        const bool is_implied = sizes->is_tied && ost_value_is_string(expected->keys[i], OST_HF_HEAD);
        const optstate_status status =
            is_implied ? OPTSTATE_OK
                       : check_weight(model, expected->keys[i]->text, expected->items[i], is_optional ? NULL : error);
        if (status != OPTSTATE_OK) {
            return is_optional ? OPTSTATE_OK : status;
        }
    }
    OST_TRY(sizes->is_tied ? tie_head(model, is_optional, error) : OPTSTATE_OK);
    for (size_t i = 0; i < model->set_count; i++) {
        OST_TRY(sort_rows(model, &model->sets[i], expected, error));
    }
    model->state->keeps_model_order = true;
    return OPTSTATE_OK;
}

optstate_status ost_model_arrange(ost_model_rows *model, const ost_family *family, const ost_value *config,
                                  bool is_optional, optstate_error *error) {
    ost_arena scratch = {0};
    ost_value *expected = NULL;
    const ost_model_sizes sizes = ost_model_sizes_of(config);
    optstate_status status = ost_family_weights(&scratch, family, config, &expected, error);
    status = status == OPTSTATE_OK ? arrange(model, &sizes, expected, is_optional, error) : status;
    ost_arena_release(&scratch);
    return status;
}

static optstate_status is_all_zeros(ost_arena *arena, ost_tensor *tensor, bool *is_zero, optstate_error *error) {
    *is_zero = tensor && tensor->elems <= OST_MOST_ROWS;
    for (int64_t begin = 0; *is_zero && begin < tensor->elems; begin += PEEKED_ELEMS) {
        double numbers[PEEKED_ELEMS];
        const int64_t count = OST_MIN(tensor->elems - begin, PEEKED_ELEMS);
        OST_TRY(ost_tensor_peek(arena, tensor, begin, begin + count, OPTSTATE_F64, numbers, error));
        for (int64_t i = 0; i < count; i++) {
            *is_zero &= numbers[i] == 0;
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_model_settle_expert_biases(ost_model_rows *model, bool may_stay, optstate_error *error) {
    ost_arena *arena = &model->state->arena;
    const ost_rows old = ost_model_rows_match(model, OST_HF_EXPERT_BIAS) ? ost_rows_take(model->sets) : (ost_rows){0};
    for (const ost_row *row = old.items; row && row < old.items + old.count; row++) {
        bool is_zero = false;
        OST_TRY(is_expert_bias(row) ? is_all_zeros(arena, ost_value_as_tensor(row->value), &is_zero, error)
                                    : OPTSTATE_OK);
        if (is_expert_bias(row) && !is_zero && !may_stay) {
            return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                            "%s is not zero, and the target's model has no such bias, so it would send tokens to other "
                            "experts. To accept that, as torchtitan's own export does, pass --exclude '*expert_bias*'",
                            row->origin ? row->origin->text : ost_row_name(row));
        }
        model->is_changed |= is_zero;
        OST_TRY(is_zero ? OPTSTATE_OK : ost_rows_add(arena, model->sets, *row, error));
    }
    return OPTSTATE_OK;
}
