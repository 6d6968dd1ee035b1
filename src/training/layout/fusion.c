#include "training/layout/fusion.h"

#include <inttypes.h>

#include "base/checked.h"
#include "state/view.h"
#include "training/layout/steps.h"

ost_fused ost_fused_of(const ost_mapping *mapping, const ost_mapping_rule *rule, const ost_captures *captures) {
    ost_fused fused = {mapping, rule, *captures, .first_axis = ost_pattern_count_numbers(rule->own)};
    while (fused.parts < OST_MOST_FUSED && rule->hf[fused.parts]) {
        fused.parts++;
    }
    fused.axes = fused.parts ? ost_pattern_count_numbers(rule->hf[0]) - fused.first_axis : 0;
    fused.count = fused.parts;
    return fused;
}

static bool is_permuted(const ost_fused *fused) {
    return fused->mapping->pairs_adjoin && (fused->rule->flags & OST_RULE_ROTARY);
}

bool ost_fused_is_renaming(const ost_fused *fused) {
    return fused->parts == 1 && !fused->axes && !is_permuted(fused) &&
           !(fused->rule->flags & (OST_RULE_PADDED | OST_RULE_TRANSPOSED));
}

optstate_status ost_fused_count(ost_fused *fused, optstate_error *error) {
    fused->count = fused->parts;
    for (int axis = 0; axis < fused->axes; axis++) {
        if (fused->extents[axis] < 1 || fused->extents[axis] > (int64_t)(OST_MOST_ROWS / fused->count)) {
            return OST_FAIL(error, OPTSTATE_CORRUPT, "it stacks no tensor, or more than the limit of %d",
                            OST_MOST_ROWS);
        }
        fused->count *= (size_t)fused->extents[axis];
    }
    return OPTSTATE_OK;
}

const char *ost_fused_member_name(const ost_fused *fused, size_t member, ost_filled_name *name) {
    ost_captures captures = fused->captures;
    int64_t position = (int64_t)(member / fused->parts);
    for (int axis = fused->axes - 1; axis >= 0; axis--) {
        captures.numbers[fused->first_axis + axis] = position % fused->extents[axis];
        position /= fused->extents[axis];
    }
    return ost_pattern_fill(fused->rule->hf[member % fused->parts], &captures, name);
}

static optstate_status permute_heads(ost_arena *arena, const ost_fused *fused, bool to_hf, ost_tensor **parts,
                                     optstate_error *error) {
    const int64_t size = fused->mapping->sizes.head_size;
    for (size_t i = 0; is_permuted(fused) && i < OST_MIN(fused->parts, 2); i++) {
        const int64_t rows = parts[i]->ndim ? parts[i]->shape[0] : 0;
        if (size < 2 || size % 2 || rows % size) {
            return OST_FAIL(error, OPTSTATE_CORRUPT, "its %" PRId64 " rows are no heads of %" PRId64 " rotary features",
                            rows, size);
        }
        OST_TRY(ost_step_permute(arena, parts[i], rows / size, to_hf ? size / 2 : 2, &parts[i], error));
    }
    return OPTSTATE_OK;
}

static optstate_status cut_padding(ost_arena *arena, const ost_fused *fused, ost_tensor **tensor,
                                   optstate_error *error) {
    const int64_t vocabulary = fused->mapping->sizes.vocabulary, stored = (*tensor)->ndim ? (*tensor)->shape[0] : 0;
    if (!(fused->rule->flags & OST_RULE_PADDED) || !vocabulary || vocabulary == stored) {
        return OPTSTATE_OK;
    }
    if (stored < vocabulary) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%" PRId64 " rows cannot hold the config's vocab_size of %" PRId64,
                        stored, vocabulary);
    }
    return ost_step_pad(arena, *tensor, vocabulary, tensor, error);
}

static int64_t group_count(const ost_fused *fused) {
    return fused->rule->fusion == OST_BY_KEY_HEAD ? fused->mapping->sizes.key_value_heads : 1;
}

static optstate_status split_parts(ost_arena *arena, const ost_fused *fused, ost_tensor *own, ost_tensor **parts,
                                   optstate_error *error) {
    const ost_model_sizes *sizes = &fused->mapping->sizes;
    OST_TRY(fused->rule->flags & OST_RULE_TRANSPOSED ? ost_view_transpose(arena, own, 0, 1, &own, error) : OPTSTATE_OK);
    OST_TRY(cut_padding(arena, fused, &own, error));
    if (fused->parts == 1) {
        parts[0] = own;
    } else if (fused->rule->fusion != OST_PAIRED) {
        const int64_t groups = group_count(fused);
        const int64_t queries = fused->rule->fusion == OST_BY_KEY_HEAD && groups ? sizes->heads / groups : 1;
        OST_TRY(ost_step_split(arena, own, 0, groups, (int64_t[OST_MOST_FUSED]){queries, 1, 1}, fused->parts, parts,
                               error));
    } else if (own->ndim < 2 || own->shape[1] != (int64_t)fused->parts) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "the shape %s has no %zu parts on its second axis",
                        ost_shape_format(own->ndim, own->shape).text, fused->parts);
    } else {
        for (size_t i = 0; i < fused->parts; i++) {
            OST_TRY(ost_view_select(arena, own, 1, (int64_t)i, &parts[i], error));
        }
    }
    return permute_heads(arena, fused, true, parts, error);
}

static optstate_status unstack(ost_arena *arena, const ost_fused *fused, ost_tensor *own, int axis,
                               ost_tensor **members, size_t count, optstate_error *error) {
    if (axis == fused->axes) {
        return split_parts(arena, fused, own, members, error);
    }
    OST_TRY(ost_tensor_seal(arena, own, error));
    const size_t each = count / (size_t)fused->extents[axis];
    for (int64_t i = 0; i < fused->extents[axis]; i++) {
        ost_tensor *item = NULL;
        OST_TRY(ost_view_select(arena, own, 0, i, &item, error));
        OST_TRY(unstack(arena, fused, item, axis + 1, members + (size_t)i * each, each, error));
    }
    return OPTSTATE_OK;
}

optstate_status ost_fused_split(ost_arena *arena, const ost_fused *fused, ost_tensor *own, ost_tensor **members,
                                optstate_error *error) {
    return unstack(arena, fused, own, 0, members, fused->count, error);
}

static optstate_status join_parts(ost_arena *arena, const ost_fused *fused, ost_tensor **parts, ost_tensor **own,
                                  optstate_error *error) {
    OST_TRY(permute_heads(arena, fused, false, parts, error));
    ost_tensor *joined = parts[0];
    if (fused->parts > 1) {
        OST_TRY(fused->rule->fusion == OST_PAIRED
                    ? ost_view_stack(arena, parts, fused->parts, 1, &joined, error)
                    : ost_step_join(arena, parts, fused->parts, 0, group_count(fused), &joined, error));
    }
    *own = joined;
    return fused->rule->flags & OST_RULE_TRANSPOSED ? ost_view_transpose(arena, joined, 0, 1, own, error) : OPTSTATE_OK;
}

optstate_status ost_fused_join(ost_arena *arena, const ost_fused *fused, ost_tensor **members, ost_tensor **own,
                               optstate_error *error) {
    size_t count = fused->count / fused->parts;
    for (size_t i = 0; i < count; i++) {
        OST_TRY(join_parts(arena, fused, members + i * fused->parts, &members[i], error));
    }
    for (int axis = fused->axes - 1; axis >= 0; axis--) {
        const size_t extent = (size_t)fused->extents[axis];
        count /= extent;
        for (size_t i = 0; i < count; i++) {
            OST_TRY(ost_view_stack(arena, members + i * extent, extent, 0, &members[i], error));
        }
    }
    *own = members[0];
    return OPTSTATE_OK;
}
