#include "training/layout/members.h"

#include <string.h>

#include "state/transfer.h"
#include "training/attributes.h"

#define WITHOUT_OPTIMIZER "leave the optimizer out with --exclude '" OST_OPTIMIZER "/*'"

/* A state that has a number for each element of its weight, or NULL. */
static ost_tensor *shaped_state(const ost_value *states, size_t index) {
    ost_tensor *tensor = ost_value_as_tensor(states->items[index]);
    return tensor && tensor->ndim && !ost_value_is_string(states->keys[index], "step") ? tensor : NULL;
}

/* Gives a tensor of the row's shape, or NULL. A state of any other shape, or in a container, cannot be cut. */
static optstate_status find_shape(const ost_rows *weights, const ost_row *row, const ost_tensor **shape,
                                  optstate_error *error) {
    const ost_row *weight = row->parameter ? ost_rows_find(weights, ost_row_name(row)) : row;
    *shape = weight ? ost_value_as_tensor(weight->value) : NULL;
    if (weight && !*shape) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "it is no plain tensor; a quantized weight cannot be rearranged");
    }
    for (size_t i = 0; row->parameter && i < ost_value_count(row->value); i++) {
        const ost_value *item = row->value->items[i];
        const ost_tensor *state = shaped_state(row->value, i);
        *shape = *shape ? *shape : state;
        if (state                           ? !ost_tensor_has_shape(state, (*shape)->ndim, (*shape)->shape)
            : item->kind == OPTSTATE_TENSOR ? item->tensor->elems != 1
                                            : ost_holds_tensor(item)) {
            char key[128];
            optstate_value_format(row->value->keys[i], key, sizeof key);
            return OST_FAIL(
                error, OPTSTATE_UNSUPPORTED,
                "its optimizer state %s has another shape than the weight, as factored and quantized states "
                "do, and cannot be rearranged; " WITHOUT_OPTIMIZER,
                key);
        }
    }
    return OPTSTATE_OK;
}

/* What else was known of the tensor was about its old shape. */
static optstate_status carry_attributes(ost_arena *arena, const ost_tensor *from, bool is_whole, ost_tensor **to,
                                        size_t count, optstate_error *error) {
    ost_value *role = ost_attribute(from, OST_ATTR_ROLE);
    ost_value *first = is_whole ? ost_attribute(from, OST_ATTR_ALIAS_OF) : NULL;
    for (size_t i = 0; i < count && to[i] != from; i++) {
        OST_NEED((!role || ost_attribute_set(arena, to[i], OST_ATTR_ROLE, role)) &&
                     (!first || ost_attribute_set(arena, to[i], OST_ATTR_ALIAS_OF, first)),
                 error);
    }
    return OPTSTATE_OK;
}

/* Each member gets a step of its own, since an optimizer counts in place. */
static optstate_status copy_scalar(ost_arena *arena, ost_tensor *scalar, ost_tensor **copies, size_t count,
                                   optstate_error *error) {
    double number[2];
    OST_TRY(ost_tensor_peek(arena, scalar, 0, 1, scalar->dtype, number, error));
    for (size_t i = 0; i < count; i++) {
        OST_TRY(ost_tensor_literal(arena, scalar->dtype, scalar->ndim, scalar->shape, number, &copies[i], error));
    }
    return OPTSTATE_OK;
}

static optstate_status split_states(ost_arena *arena, const ost_fused *fused, const ost_value *states,
                                    ost_tensor **tensors, ost_row *members, optstate_error *error) {
    for (size_t m = 0; m < fused->count; m++) {
        OST_NEED(members[m].value = ost_value_like(arena, states), error);
    }
    for (size_t i = 0; i < states->count; i++) {
        ost_tensor *tensor = ost_value_as_tensor(states->items[i]);
        OST_TRY(!tensor                   ? OPTSTATE_OK
                : shaped_state(states, i) ? ost_fused_split(arena, fused, tensor, tensors, error)
                                          : copy_scalar(arena, tensor, tensors, fused->count, error));
        for (size_t m = 0; m < fused->count; m++) {
            ost_value *item = tensor ? ost_value_tensor(arena, tensors[m]) : states->items[i];
            OST_NEED(ost_map_put(arena, members[m].value, states->keys[i], item), error);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status split_weight(ost_arena *arena, const ost_fused *fused, ost_tensor *weight, ost_tensor **tensors,
                                    ost_row *members, optstate_error *error) {
    OST_TRY(ost_fused_split(arena, fused, weight, tensors, error));
    OST_TRY(carry_attributes(arena, weight, fused->count == 1, tensors, fused->count, error));
    for (size_t m = 0; m < fused->count; m++) {
        OST_NEED(members[m].value = ost_value_tensor(arena, tensors[m]), error);
    }
    return OPTSTATE_OK;
}

optstate_status ost_row_split(ost_arena *arena, ost_fused *fused, const ost_rows *weights, const ost_row *row,
                              ost_rows *to, optstate_error *error) {
    const ost_tensor *shape = NULL;
    OST_TRY(find_shape(weights, row, &shape, error));
    if (fused->axes && (!shape || shape->ndim <= fused->axes)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "it has no tensor with %d leading axes to unstack", fused->axes);
    }
    for (int axis = 0; axis < fused->axes; axis++) {
        fused->extents[axis] = shape->shape[axis];
    }
    OST_TRY(ost_fused_count(fused, error));
    if (to->count + fused->count > OST_MOST_ROWS) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "the model would have more than %d weights", OST_MOST_ROWS);
    }
    const size_t first = to->count;
    for (size_t m = 0; m < fused->count; m++) {
        ost_filled_name name;
        const ost_row member = {ost_value_string(arena, ost_fused_member_name(fused, m, &name)), NULL,
                                fused->count == 1 ? row->origin : NULL, row->parameter};
        OST_TRY(ost_rows_add(arena, to, member, error));
    }
    ost_tensor **tensors = OST_NEW(arena, ost_tensor *, fused->count);
    OST_NEED(tensors, error);
    return !row->value      ? OPTSTATE_OK
           : row->parameter ? split_states(arena, fused, row->value, tensors, to->items + first, error)
                            : split_weight(arena, fused, row->value->tensor, tensors, to->items + first, error);
}

static optstate_status check_member(const ost_rows *weights, const ost_row *first, const ost_row *member,
                                    optstate_error *error) {
    const ost_tensor *shape = NULL;
    OST_TRY(find_shape(weights, member, &shape, error));
    if (!first->parameter) {
        return OPTSTATE_OK;
    }
    if (member->parameter->group != first->parameter->group) {
        return OST_FAIL(
            error, OPTSTATE_BAD_ARGUMENT,
            "%s and %s are in two of the optimizer's groups, and would be one parameter; " WITHOUT_OPTIMIZER,
            ost_row_name(first), ost_row_name(member));
    }
    bool is_alike = ost_value_count(member->value) == ost_value_count(first->value);
    for (size_t i = 0; is_alike && i < ost_value_count(first->value); i++) {
        const int64_t index = ost_map_index(member->value, first->value->keys[i]);
        is_alike = index >= 0 && !shaped_state(first->value, i) == !shaped_state(member->value, (size_t)index);
    }
    if (!is_alike) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s and %s have not the same kinds of optimizer state, and would be one "
                        "parameter; " WITHOUT_OPTIMIZER,
                        ost_row_name(first), ost_row_name(member));
    }
    return OPTSTATE_OK;
}

static optstate_status check_scalar(ost_arena *arena, const ost_row *first, const ost_row *member, size_t index,
                                    optstate_error *error) {
    const ost_value *key = first->value->keys[index], *mine = first->value->items[index];
    const ost_value *other = ost_map_find(member->value, key);
    bool is_equal = ost_value_equal(mine, other);
    if (!is_equal && (mine->kind == OPTSTATE_TENSOR || other->kind == OPTSTATE_TENSOR)) {
        double a = 0, b = 0;
        OST_TRY(ost_value_read_number(arena, mine, &a, error));
        OST_TRY(ost_value_read_number(arena, other, &b, error));
        is_equal = a == b;
    }
    const char *state = key->kind == OPTSTATE_STRING ? key->text : "state";
    return is_equal ? OPTSTATE_OK
                    : OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                               "%s and %s differ in their %s, and would be one parameter. Give them one with --set "
                               "'" OST_OPTIMIZER "/state/*/%s=N', or " WITHOUT_OPTIMIZER,
                               ost_row_name(first), ost_row_name(member), state, state);
}

static optstate_status join_states(ost_arena *arena, const ost_fused *fused, const ost_row *const *members,
                                   ost_tensor **tensors, ost_value **joined, optstate_error *error) {
    const ost_value *states = members[0]->value;
    OST_NEED(*joined = ost_value_like(arena, states), error);
    for (size_t i = 0; i < states->count; i++) {
        ost_tensor *own = shaped_state(states, i);
        for (size_t m = 0; m < fused->count; m++) {
            tensors[m] = ost_value_as_tensor(ost_map_find(members[m]->value, states->keys[i]));
            OST_TRY(own ? OPTSTATE_OK : check_scalar(arena, members[0], members[m], i, error));
        }
        OST_TRY(own ? ost_fused_join(arena, fused, tensors, &own, error) : OPTSTATE_OK);
        OST_NEED(ost_map_put(arena, *joined, states->keys[i], own ? ost_value_tensor(arena, own) : states->items[i]),
                 error);
    }
    return OPTSTATE_OK;
}

optstate_status ost_row_join(ost_arena *arena, const ost_fused *fused, const ost_rows *weights,
                             const ost_row *const *members, const char *name, ost_rows *to, optstate_error *error) {
    const ost_row *first = members[0];
    ost_row row = {ost_value_string(arena, name), NULL, fused->count == 1 ? first->origin : NULL, first->parameter};
    ost_tensor **tensors = OST_NEW(arena, ost_tensor *, fused->count), *own = NULL;
    OST_NEED(tensors, error);
    for (size_t m = 0; m < fused->count; m++) {
        OST_TRY(check_member(weights, first, members[m], error));
        tensors[m] = ost_value_as_tensor(members[m]->value);
    }
    if (!first->parameter) {
        OST_TRY(ost_fused_join(arena, fused, tensors, &own, error));
        OST_TRY(carry_attributes(arena, first->value->tensor, fused->count == 1, &own, 1, error));
        OST_NEED(row.value = ost_value_tensor(arena, own), error);
    } else if (first->value) {
        OST_TRY(join_states(arena, fused, members, tensors, &row.value, error));
    }
    return ost_rows_add(arena, to, row, error);
}
