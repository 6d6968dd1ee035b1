#include "formats/neuron/rank_file.h"

#include <inttypes.h>

#include "codecs/torch_file.h"
#include "state/view.h"

#define REFERENCE_MODULE "torch_xla.utils.serialization"
#define REFERENCE_CLASS "TensorReference"

char *ost_neuron_rank_file_name(ost_arena *arena, const char *part, int dp_rank, int tp_rank, int pp_rank) {
    return ost_arena_printf(arena, "%s/dp_rank_%02d_tp_rank_%02d_pp_rank_%02d.pt", part, dp_rank, tp_rank, pp_rank);
}

static char *tensor_file_name(ost_arena *arena, const char *name, int64_t id) {
    return ost_arena_printf(arena, "%s.tensors/tensor_%" PRId64 ".pt", name, id);
}

/* The places in a tree that hold a tensor, or a reference to one. */
typedef struct places {
    ost_value ***slots;
    size_t count;
    size_t capacity;
} places;

static bool find_places(ost_arena *arena, ost_value **slot, bool references, places *found) {
    ost_value *value = *slot;
    if (references ? ost_object_is(value, NULL, REFERENCE_CLASS) : value->kind == OPTSTATE_TENSOR) {
        if (!OST_GROW(arena, found->slots, found->capacity, found->count + 1)) {
            return false;
        }
        found->slots[found->count++] = slot;
        return true;
    }
    for (size_t i = 0; i < ost_value_count(value); i++) {
        if (!find_places(arena, &value->items[i], references, found)) {
            return false;
        }
    }
    return true;
}

/* Of the many small files only the tensors are kept. */
static optstate_status resolve_references(ost_state *state, ost_arena *scratch, const char *path, ost_value **root,
                                          optstate_error *error) {
    places references = {0};
    OST_NEED(find_places(scratch, root, true, &references), error);
    if (references.count == 0) {
        return OPTSTATE_OK;
    }
    const char **paths = OST_NEW(scratch, const char *, references.count);
    ost_torch_file *files = OST_NEW(scratch, ost_torch_file, references.count);
    OST_NEED(paths && files, error);
    for (size_t i = 0; i < references.count; i++) {
        const int64_t id = ost_value_int_or(ost_object_field(*references.slots[i], "tid"), -1);
        if (id < 0) {
            return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: a reference to a tensor has no number", path);
        }
        paths[i] = tensor_file_name(scratch, path, id);
        OST_NEED(paths[i], error);
    }
    OST_TRY(ost_torch_load_many(state, scratch, paths, references.count, files, error));
    for (size_t i = 0; i < references.count; i++) {
        ost_tensor *tensor = ost_value_as_tensor(files[i].root);
        if (!tensor) {
            return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: it should hold one tensor", paths[i]);
        }
        OST_TRY(ost_view_cast(&state->arena, tensor, tensor->dtype, &tensor, error));
        *references.slots[i] = ost_value_tensor(&state->arena, tensor);
        OST_NEED(*references.slots[i], error);
    }
    return OPTSTATE_OK;
}

optstate_status ost_neuron_rank_file_read(ost_state *state, const char *path, int rank, ost_value **root,
                                          optstate_error *error) {
    ost_torch_file file;
    OST_NEED(path, error);
    OST_TRY(ost_torch_load(state, path, &file, error));
    if (!ost_value_is(file.root, OPTSTATE_MAP)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: it should hold a dictionary", path);
    }
    optstate_status status = OPTSTATE_OK;
    ost_arena scratch = {0};
    places tensors = {0};
    *root = file.root;
    OST_TRY_CLEANUP(resolve_references(state, &scratch, path, root, error));
    OST_NEED_CLEANUP(find_places(&scratch, root, false, &tensors), error);
    for (size_t i = 0; i < tensors.count; i++) {
        ost_tensor_set_rank((*tensors.slots[i])->tensor, rank);
    }
cleanup:
    ost_arena_release(&scratch);
    return status;
}

static optstate_status write_torch(ost_output *output, const char *name, const ost_value *root, optstate_error *error) {
    ost_output_file *file = NULL;
    OST_NEED(name, error);
    OST_TRY(ost_output_add_file(output, name, &file, error));
    return ost_torch_write(file, root, error);
}

static ost_value *describe(ost_arena *arena, const ost_tensor *tensor) {
    ost_value *info = ost_value_new(arena, OPTSTATE_MAP);
    const bool made = ost_map_set(arena, info, "dtype", ost_torch_dtype_object(arena, tensor->dtype)) &&
                      ost_map_set(arena, info, "shape", ost_torch_size_object(arena, tensor->ndim, tensor->shape)) &&
                      ost_map_set(arena, info, "expert_model_parallel", ost_value_bool(arena, false));
    return made ? info : NULL;
}

static optstate_status write_xser(ost_output *output, ost_arena *scratch, const char *name, const ost_value *root,
                                  optstate_error *error) {
    ost_value *skeleton = ost_value_copy(scratch, root);
    ost_value *infos = ost_value_new(scratch, OPTSTATE_MAP);
    places tensors = {0};
    OST_NEED(skeleton && infos && find_places(scratch, &skeleton, false, &tensors), error);
    for (size_t i = 0; i < tensors.count; i++) {
        ost_value **slot = tensors.slots[i];
        ost_value *id = ost_value_int(scratch, (int64_t)i);
        ost_value *fields = ost_value_new(scratch, OPTSTATE_MAP);
        OST_NEED(ost_map_set(scratch, fields, "tid", id) &&
                     ost_map_put(scratch, infos, id, describe(scratch, (*slot)->tensor)),
                 error);
        OST_TRY(write_torch(output, tensor_file_name(output->arena, name, (int64_t)i), *slot, error));
        *slot = ost_object_instance(scratch, REFERENCE_MODULE, REFERENCE_CLASS, fields);
        OST_NEED(*slot, error);
    }
    OST_TRY(write_torch(output, ost_arena_printf(output->arena, "%s.info.pt", name), infos, error));
    return write_torch(output, name, skeleton, error);
}

optstate_status ost_neuron_rank_file_write(ost_output *output, const char *name, const ost_value *root, bool xser,
                                           optstate_error *error) {
    ost_arena scratch = {0};
    const optstate_status status =
        xser && name ? write_xser(output, &scratch, name, root, error) : write_torch(output, name, root, error);
    ost_arena_release(&scratch);
    return status;
}
