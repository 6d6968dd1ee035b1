#include "formats/deepspeed/read/owners.h"

#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "formats/deepspeed/read/samples.h"
#include "kernels/cast.h"
#include "state/view.h"

optstate_status ost_dsr_unclaimed(ost_dsr_reader *reader, const ost_dsr_part *part, const ost_value *recorded, int ep,
                                  ost_value **tensors, optstate_error *error) {
    const ost_value *names = recorded ? recorded : part->module;
    *tensors = ost_value_new(reader->arena, OPTSTATE_MAP);
    OST_NEED(*tensors, error);
    for (size_t i = 0; i < names->count; i++) {
        ost_value *name = names->keys[i];
        ost_value *item = ost_map_find(part->module, name);
        const bool is_tied = recorded && reader->is_pipeline && ost_dsr_is_tied_module(ost_dsr_text(name));
        if (is_tied) {
            ost_dsr_shape shape;
            OST_TRY(ost_dsr_shape_of(reader->files.folder, name, names->items[i], &shape, error));
            item = ost_dsr_tied_candidate(reader, part, name->text, &shape);
        }
        ost_tensor *tensor = ost_value_as_tensor(item);
        if (!tensor || !optstate_dtype_is_float(tensor->dtype) || ost_map_find(part->aliases, name) ||
            ost_map_find(reader->buffers, name) || (!is_tied && ost_map_find(part->moments, name)) ||
            !ost_dsr_is_on_first_rank(part, name->text, ep)) {
            continue;
        }
        if (ep > 1 && tensor->ndim > 0 && ost_dsr_is_stacked_expert(part, name->text)) {
            OST_TRY(ost_view_narrow(reader->arena, tensor, 0, 0, tensor->shape[0] / ep, &tensor, error));
        }
        OST_NEED(ost_map_put(reader->arena, *tensors, name, ost_value_tensor(reader->arena, tensor)), error);
    }
    return OPTSTATE_OK;
}

static int compare_positions(const void *a, const void *b) {
    const ost_torch_view *left = (*(ost_dsr_candidate *const *)a)->view;
    const ost_torch_view *right = (*(ost_dsr_candidate *const *)b)->view;
    if (left->storage != right->storage) {
        return (uintptr_t)left->storage < (uintptr_t)right->storage ? -1 : 1;
    }
    return (left->offset > right->offset) - (left->offset < right->offset);
}

optstate_status ost_dsr_start_finder(ost_dsr_reader *reader, ost_dsr_part *part, const ost_torch_file *model,
                                     const ost_value *tensors, ost_dsr_finder *find, optstate_error *error) {
    *find = (ost_dsr_finder){reader,
                             part,
                             OST_NEW(reader->arena, ost_dsr_candidate, tensors->count),
                             0,
                             OST_NEW(reader->arena, ost_dsr_candidate *, tensors->count),
                             0};
    OST_NEED(find->candidates && find->stored, error);
    for (size_t i = 0; i < tensors->count; i++) {
        ost_tensor *weight = tensors->items[i]->tensor;
        if (weight->elems == 0 || optstate_dtype_bytes(weight->dtype) > sizeof(double)) {
            continue;
        }
        ost_dsr_candidate *next = &find->candidates[find->count++];
        ost_dsr_span span;
        *next = (ost_dsr_candidate){.name = tensors->keys[i], .weight = weight};
        OST_TRY(ost_tensor_seal(reader->arena, weight, error));
        OST_TRY(ost_gather_range(&reader->gatherer, weight, NULL, 0, OST_MIN(weight->elems, OST_DSR_HEAD_ELEMS),
                                 weight->dtype, &next->first, error));
        if (model && ost_dsr_span_of(model, tensors->items[i], &span)) {
            next->view = ost_torch_view_of(model, weight);
            find->stored[find->stored_count++] = next;
        }
    }
    qsort(find->stored, find->stored_count, sizeof *find->stored, compare_positions);
    return OPTSTATE_OK;
}

static bool could_own(const ost_dsr_finder *find, const ost_dsr_search *at, const ost_dsr_candidate *next,
                      const ost_dsr_head *master_head) {
    const ost_tensor *weight = next->weight;
    const ost_tensor *master = at->master;
    if (next->claimed || weight->elems > master->elems - at->position ||
        !ost_cast_supported(weight->dtype, master->dtype) ||
        (at->shaped && !ost_tensor_has_shape(weight, master->ndim, master->shape))) {
        return false;
    }
    const size_t elems = (size_t)OST_MIN(weight->elems, OST_DSR_HEAD_ELEMS);
    ost_dsr_head rounded;
    ost_cast(&rounded, weight->dtype, master_head, master->dtype, elems);
    return memcmp(&rounded, &next->first, elems * optstate_dtype_bytes(weight->dtype)) == 0 &&
           ost_dsr_is_on_first_rank(find->part, next->name->text, at->ep);
}

/* Equal bits are a tie that a copy has undone, unless they are so few or so plain that chance explains them. */
static bool looks_tied(const ost_dsr_candidate *a, const ost_dsr_candidate *b) {
    const size_t bytes = optstate_dtype_bytes(a->weight->dtype);
    const char *bits = (const char *)&a->first;
    return a->weight->elems >= OST_DSR_HEAD_ELEMS &&
           ost_tensor_has_shape(b->weight, a->weight->ndim, a->weight->shape) &&
           memcmp(bits, bits + bytes, (OST_DSR_HEAD_ELEMS - 1) * bytes) != 0;
}

optstate_status ost_dsr_find_owner(const ost_dsr_finder *find, ost_dsr_search *at, optstate_error *error) {
    ost_gatherer *gatherer = &find->reader->gatherer;
    const ost_tensor *master = at->master;
    ost_dsr_head master_head;
    size_t matches = 0;
    at->owner = at->rival = NULL;
    if (!optstate_dtype_is_float(master->dtype) || optstate_dtype_bytes(master->dtype) > sizeof(double)) {
        return OPTSTATE_OK;
    }
    OST_TRY(ost_gather_range(gatherer, master, NULL, at->position,
                             OST_MIN(at->position + OST_DSR_HEAD_ELEMS, master->elems), master->dtype, &master_head,
                             error));
    for (ost_dsr_candidate *next = find->candidates; next < find->candidates + find->count; next++) {
        next->matches = could_own(find, at, next, &master_head);
        if (next->matches) {
            OST_TRY(ost_dsr_samples_round_to(gatherer, master, at->position, next->weight, &next->matches, error));
        }
        matches += next->matches;
    }
    for (ost_dsr_candidate *next = find->candidates; next < find->candidates + find->count && !at->rival; next++) {
        if (next->matches && matches > 1) {
            OST_TRY(ost_dsr_rounds_to(gatherer, master, at->position, next->weight, 0, next->weight->elems,
                                      &next->matches, error));
        }
        if (!next->matches) {
            continue;
        }
        if (!at->owner) {
            /* A tied weight is in the optimizer once, so this one only happens to equal its twin. */
            at->rival = next->twin;
            at->owner = next;
        } else if (looks_tied(at->owner, next)) {
            next->twin = at->owner;
        } else {
            at->rival = next;
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_dsr_settle_twins(const ost_dsr_finder *find, optstate_error *error) {
    /* In a pipeline the twin is another stage's copy, and that stage's optimizer will claim it. */
    for (size_t i = 0; i < find->count && !find->reader->is_pipeline; i++) {
        const ost_dsr_candidate *next = &find->candidates[i];
        if (next->twin && !next->claimed) {
            OST_NEED(ost_map_put(find->reader->arena, find->part->aliases, next->name, next->twin->name), error);
            OST_TRY(ost_state_warn(find->reader->state, error,
                                   "%s has the bits of %s and no optimizer state of its own, so they are taken as tied",
                                   next->name->text, next->twin->name->text));
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_dsr_recover_owners(ost_dsr_reader *reader, ost_dsr_part *part, int ep, const ost_value *masters,
                                       ost_value **names, optstate_error *error) {
    ost_value *tensors = NULL;
    ost_dsr_finder find;
    OST_TRY(ost_dsr_unclaimed(reader, part, NULL, ep, &tensors, error));
    OST_TRY(ost_dsr_start_finder(reader, part, NULL, tensors, &find, error));
    *names = ost_value_new(reader->arena, OPTSTATE_LIST);
    OST_NEED(*names, error);
    for (size_t i = 0; i < masters->count; i++) {
        ost_dsr_search at = {.master = masters->items[i]->tensor, .shaped = true, .ep = ep};
        OST_TRY(ost_tensor_seal(reader->arena, masters->items[i]->tensor, error));
        OST_TRY(ost_dsr_find_owner(&find, &at, error));
        if (!at.owner || at.rival) {
            *names = NULL;
            return OPTSTATE_OK;
        }
        at.owner->claimed = true;
        OST_NEED(ost_list_append(reader->arena, *names, at.owner->name), error);
    }
    return ost_dsr_settle_twins(&find, error);
}
