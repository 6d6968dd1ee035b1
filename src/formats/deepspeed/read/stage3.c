/* The model files of stage 3. Each data rank has one, with stand-ins for the parameters and a slice of each frozen one.
 */
#include "base/checked.h"
#include "formats/deepspeed/read/ranks.h"

optstate_status ost_dsr_mark_placeholders(ost_dsr_reader *reader, ost_dsr_part *part, optstate_error *error) {
    const ost_value *module = part->module;
    for (size_t i = 0; i < module->count; i++) {
        ost_value *name = module->keys[i];
        const ost_tensor *tensor = ost_value_as_tensor(module->items[i]);
        /* A stand-in has no element; in old versions, one. */
        const bool looks_like_one = tensor && tensor->ndim == 1 && tensor->elems <= 1 &&
                                    !ost_map_find(reader->buffers, name) && !ost_dsr_is_extra_state(name->text);
        if (looks_like_one) {
            OST_NEED(ost_map_put(reader->arena, part->placeholders, name, module->items[i]), error);
        }
    }
    return OPTSTATE_OK;
}

typedef struct frozen {
    ost_value *name;
    ost_dsr_shape shape;
    ost_dsr_flat flat;
} frozen;

typedef struct gatherer {
    ost_dsr_reader *reader;
    const ost_torch_file *first;
    int first_rank;
    frozen *parameters;
    size_t count;
} gatherer;

static optstate_status take_slices(const gatherer *all, int rank, const ost_torch_file *file, optstate_error *error) {
    const ost_value *fragments = ost_map_get(file->root, "frozen_param_fragments");
    for (frozen *next = all->parameters; next < all->parameters + all->count; next++) {
        const ost_value *fragment = ost_map_find(fragments, next->name);
        ost_dsr_span *span = &next->flat.spans[rank];
        span->rank = all->first_rank + rank;
        if (!ost_dsr_span_of(file, fragment, span) || span->elems != next->flat.span_elems ||
            fragment->tensor->dtype != next->flat.dtype) {
            return OST_FAIL(error, OPTSTATE_CORRUPT,
                            "%s and %s are from two different saves: they differ in their slices of the frozen %s",
                            file->path, all->first->path, next->name->text);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status take_other_rank(void *context, int rank, const ost_torch_file *file, ost_arena *scratch,
                                       optstate_error *error) {
    const gatherer *all = context;
    OST_TRY(ost_dsr_check_same_save(all->reader, file, error));
    OST_TRY(ost_dsr_compare_client_state(all->reader, all->first, file, scratch, error));
    return take_slices(all, rank, file, error);
}

/* Lists the frozen parameters that were saved in slices. One that was on NVMe or quantized was not, and keeps its
 * stand-in. */
static optstate_status list_frozen(gatherer *all, const ost_dsr_part *part, int ranks, optstate_error *error) {
    ost_arena *arena = all->reader->arena;
    const ost_value *shapes = ost_map_get(all->first->root, "frozen_param_shapes");
    const ost_value *fragments = ost_map_get(all->first->root, "frozen_param_fragments");
    all->parameters = OST_NEW(arena, frozen, ost_value_count(shapes));
    OST_NEED(all->parameters, error);
    for (size_t i = 0; ost_value_is(shapes, OPTSTATE_MAP) && i < shapes->count; i++) {
        frozen *next = &all->parameters[all->count];
        next->name = shapes->keys[i];
        const ost_tensor *placeholder = ost_value_as_tensor(ost_map_find(part->placeholders, next->name));
        const ost_tensor *fragment = ost_value_as_tensor(ost_map_find(fragments, next->name));
        OST_TRY(ost_dsr_shape_of(all->first->path, next->name, shapes->items[i], &next->shape, error));
        if (!placeholder || !fragment || fragment->dtype != placeholder->dtype) {
            continue;
        }
        if (fragment->elems == OST_DIV_UP(next->shape.elems, ranks)) {
            next->flat = (ost_dsr_flat){"frozen", fragment->dtype, OST_NEW(arena, ost_dsr_span, (size_t)ranks),
                                        (size_t)ranks, fragment->elems};
            OST_NEED(next->flat.spans, error);
            all->count++;
        }
    }
    return OPTSTATE_OK;
}

/* shared_params misses a whole module that is used twice, and old versions have none. But the names of one parameter
 * share its stand-in's storage, however empty. */
static optstate_status tie_placeholders(ost_dsr_reader *reader, ost_dsr_part *part, const ost_torch_file *file,
                                        optstate_error *error) {
    ost_arena *arena = reader->arena;
    const ost_value *module = ost_map_get(file->root, "module");
    ost_value *owners = ost_value_new(arena, OPTSTATE_MAP); /* from a storage to its one saved name, or None */
    OST_NEED(owners, error);
    for (int pass = 0; pass < 2; pass++) {
        for (size_t i = 0; i < module->count; i++) {
            ost_value *name = module->keys[i];
            if (!ost_map_find(part->placeholders, name)) {
                continue;
            }
            const ost_torch_view *view = ost_torch_view_of(file, ost_value_as_tensor(module->items[i]));
            const int64_t storage = view ? (int64_t)(intptr_t)view->storage : -(int64_t)i;
            const bool is_saved = !ost_dsr_is_placeholder(part, name) || ost_map_find(reader->trained, name);
            ost_value *owner = ost_map_get_int(owners, storage);
            if (pass == 0 && is_saved) {
                OST_NEED(ost_map_put(arena, owners, ost_value_int(arena, storage),
                                     owner ? ost_value_new(arena, OPTSTATE_NONE) : name),
                         error);
            } else if (pass == 1 && !is_saved && ost_value_is(owner, OPTSTATE_STRING) &&
                       !ost_map_find(part->aliases, name)) {
                OST_NEED(ost_map_put(arena, part->aliases, name, owner), error);
            }
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_dsr_read_sharded_model(ost_dsr_reader *reader, ost_dsr_part *part, optstate_error *error) {
    ost_arena *arena = reader->arena;
    const int ranks = reader->state->layout.dp > 0 ? reader->state->layout.dp : reader->files.model_ranks;
    const char *why = ost_arena_printf(arena, "each of %d ranks saved a model file", ranks);
    const char **paths = NULL;
    size_t capacity = 0;
    for (int rank = 0; rank < ranks; rank++) {
        const char *name = ost_dsr_model_file_name(arena, &reader->files, rank, part->tp_rank);
        OST_NEED(OST_GROW(arena, paths, capacity, (size_t)rank + 1), error);
        OST_TRY(ost_dsr_file_path(arena, &reader->files, name, why, &paths[rank], error));
    }
    gatherer all = {reader, ost_dsr_model_of(reader, part, 0), .first_rank = part->tp_rank * ranks};
    OST_TRY(list_frozen(&all, part, ranks, error));
    OST_TRY(take_slices(&all, 0, all.first, error));
    OST_TRY(ost_dsr_visit_other_ranks(reader->state, paths, ranks, take_other_rank, &all, error));
    for (const frozen *next = all.parameters; next < all.parameters + all.count; next++) {
        const ost_dsr_place place = {.stride = next->flat.span_elems};
        ost_tensor *weight = NULL;
        OST_TRY(ost_dsr_flat_tensor(arena, &next->flat, place, next->shape.ndim, next->shape.shape, &weight, error));
        OST_TRY(ost_dsr_set_weight(reader, part, next->name, weight, error));
    }
    return tie_placeholders(reader, part, all.first, error);
}
