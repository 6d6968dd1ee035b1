#include "codecs/torch_dtensor.h"

#include "base/words.h"
#include "codecs/torch_file.h"
#include "state/view.h"

#define LAYOUT_MODULE "torch.distributed._mesh_layout"
#define OLD_MODULE "torch.distributed._tensor" /* up to torch 2.4 */

static const char *const *const MESH_FIELDS =
    OST_WORDS("_device_type", "_layout", "_rank_map", "_mesh_dim_names", "_root_mesh", "_flatten_rank_map",
              "_thread_id", "_flatten_mapping", "_dim_group_names", "_rank", "_coordinate_on_dim", "_hash");
static const char *const *const OLD_MESH_FIELDS =
    OST_WORDS("device_type", "mesh", "mesh_dim_names", "_flatten_mesh_list", "_parent_mesh", "_dim_group_infos");
static const char *const *const SPEC_FIELDS =
    OST_WORDS("mesh", "placements", "tensor_meta", "shard_order", "use_strided_shard_as_shard_order", "_hash");

static ost_value *constant_of(ost_arena *arena, const ost_node *node) {
    return node->kind == OST_NODE_BOOLEAN ? ost_value_bool(arena, node->integer)
           : node->kind == OST_NODE_MAP   ? ost_value_new(arena, OPTSTATE_MAP)
                                          : ost_value_new(arena, OPTSTATE_NONE);
}

/* A field of a later version is kept if it is None, a switch or an empty dictionary. */
static bool list_fields(ost_arena *arena, const ost_node *object, const char *key, ost_value *dialect) {
    const ost_node *state = ost_node_is_object(object) ? object->state : NULL;
    ost_value *names = ost_value_new(arena, OPTSTATE_LIST);
    for (size_t i = 0; ost_node_is(state, OST_NODE_MAP) && i < state->count; i += 2) {
        const char *name = ost_node_text(state->items[i]);
        const ost_node *item = state->items[i + 1];
        const bool is_known =
            ost_is_among(name, MESH_FIELDS) || ost_is_among(name, OLD_MESH_FIELDS) || ost_is_among(name, SPEC_FIELDS);
        const bool is_constant = item->kind <= OST_NODE_BOOLEAN || (item->kind == OST_NODE_MAP && !item->count);
        if (!ost_list_append(arena, names, ost_value_string(arena, name)) ||
            (!is_known && is_constant &&
             !ost_map_set(arena, ost_map_branch(arena, dialect, "constants"), name, constant_of(arena, item)))) {
            return false;
        }
    }
    return ost_map_set(arena, dialect, key, names);
}

ost_value *ost_dtensor_dialect(ost_arena *arena, const ost_node *class, const ost_node *spec) {
    const ost_node *mesh = ost_node_get(spec, "mesh"), *device = ost_node_get(mesh, "_device_type");
    device = device ? device : ost_node_get(mesh, "device_type");
    const bool is_old = ost_node_is(class, OST_NODE_GLOBAL) && ost_starts_with(class->module, OLD_MODULE);
    const bool has_axes = ost_node_get(ost_node_get(mesh, "_layout"), "axes");
    ost_value *dialect = ost_value_new(arena, OPTSTATE_MAP);
    const bool is_made = list_fields(arena, mesh, "mesh_fields", dialect) &&
                         list_fields(arena, spec, "spec_fields", dialect) &&
                         ost_map_set(arena, dialect, "layout_has_axes", ost_value_bool(arena, has_axes)) &&
                         (!is_old || ost_map_set(arena, dialect, "has_private_module", ost_value_bool(arena, true))) &&
                         (!*ost_node_text(device) ||
                          ost_map_set(arena, dialect, "device_type", ost_value_string(arena, ost_node_text(device))));
    return is_made ? dialect : NULL;
}

/* From here on, what returns a value returns NULL when memory runs out, and takes NULL for that. */

static ost_value *sequence(ost_arena *arena, optstate_kind kind, ost_value *const *items, size_t count) {
    ost_value *made = ost_value_new(arena, kind);
    for (size_t i = 0; i < count; i++) {
        made = ost_list_append(arena, made, items[i]) ? made : NULL;
    }
    return made;
}

#define ITEMS(...) (ost_value *[]){__VA_ARGS__}, sizeof((ost_value *[]){__VA_ARGS__}) / sizeof(ost_value *)
#define TUPLE(arena, ...) sequence(arena, OPTSTATE_TUPLE, ITEMS(__VA_ARGS__))

/* `call` is "reduce" or "new". */
static ost_value *called(ost_arena *arena, const char *module, const char *name, const char *call, ost_value *args) {
    ost_value *object = ost_value_object(arena, module, name, call);
    return ost_map_set(arena, object, "args", args) ? object : NULL;
}

static ost_value *with_fields(ost_arena *arena, const char *const *keys, ost_value *const *items, size_t count) {
    ost_value *fields = ost_value_new(arena, OPTSTATE_MAP);
    for (size_t i = 0; i < count; i++) {
        fields = ost_map_set(arena, fields, keys[i], items[i]) ? fields : NULL;
    }
    return fields;
}

static bool has_private_module(const ost_dtensor_writer *w) {
    return ost_value_int_or(ost_map_get(w->dialect, "has_private_module"), false);
}

static const char *placement_module(const ost_dtensor_writer *w) {
    return has_private_module(w) ? OLD_MODULE ".placement_types" : "torch.distributed.tensor.placement_types";
}

static const char *spec_module(const ost_dtensor_writer *w) {
    return has_private_module(w) ? placement_module(w) : "torch.distributed.tensor._dtensor_spec";
}

/* One item for each axis of the mesh, which has the first only if there are replicas. */
static ost_value *per_axis(const ost_dtensor_writer *w, optstate_kind kind, ost_value *of_replicas,
                           ost_value *of_shards) {
    return w->shards < w->ranks ? sequence(w->arena, kind, ITEMS(of_replicas, of_shards))
                                : sequence(w->arena, kind, ITEMS(of_shards));
}

static ost_value *numbers(const ost_dtensor_writer *w, int64_t of_replicas, int64_t of_shards) {
    return per_axis(w, OPTSTATE_TUPLE, ost_value_int(w->arena, of_replicas), ost_value_int(w->arena, of_shards));
}

static ost_value *rank_range(ost_arena *arena, optstate_kind kind, int first, int count, int stride) {
    ost_value *ranks = ost_value_new(arena, kind);
    for (int i = 0; i < count; i++) {
        ranks = ost_list_append(arena, ranks, ost_value_int(arena, first + (int64_t)i * stride)) ? ranks : NULL;
    }
    return ranks;
}

static ost_value *rank_tensor(const ost_dtensor_writer *w, bool is_flat) {
    const int ndim = is_flat || w->shards == w->ranks ? 1 : 2;
    const int64_t shape[] = {ndim == 1 ? w->ranks : w->ranks / w->shards, w->shards};
    int32_t *ranks = OST_NEW(w->arena, int32_t, (size_t)w->ranks);
    ost_tensor *tensor = NULL;
    for (int rank = 0; ranks && rank < w->ranks; rank++) {
        ranks[rank] = rank;
    }
    return ranks && ost_tensor_literal(w->lasting, OPTSTATE_I32, ndim, shape, ranks, &tensor, NULL) == OPTSTATE_OK
               ? ost_value_tensor(w->arena, tensor)
               : NULL;
}

static ost_value *layout_object(ost_arena *arena, const char *class, ost_value *shape, ost_value *stride) {
    return ost_object_instance(arena, LAYOUT_MODULE, class,
                               with_fields(arena, OST_WORDS("shape", "stride"), ITEMS(shape, stride)));
}

/* PyTorch drops a factor of 1 from an axis, and equal meshes must do so alike. So its own constructor makes the axis.
 */
static ost_value *layout_axis(ost_arena *arena, int64_t length, int64_t stride) {
    ost_value *shape = TUPLE(arena, ost_value_int(arena, length)), *step = TUPLE(arena, ost_value_int(arena, stride));
    return length > 1 ? layout_object(arena, "_FlatLayout", shape, step)
                      : called(arena, LAYOUT_MODULE, "_FlatLayout", "reduce", TUPLE(arena, shape, step));
}

static ost_value *layout(const ost_dtensor_writer *w) {
    ost_arena *arena = w->arena;
    const int replicas = w->ranks / w->shards;
    if (!ost_value_int_or(ost_map_get(w->dialect, "layout_has_axes"), true)) {
        return layout_object(arena, "_MeshLayout", numbers(w, replicas, w->shards), numbers(w, w->shards, 1));
    }
    ost_value *axes =
        per_axis(w, OPTSTATE_TUPLE, layout_axis(arena, replicas, w->shards), layout_axis(arena, w->shards, 1));
    return ost_object_instance(arena, LAYOUT_MODULE, "_MeshLayout", with_fields(arena, OST_WORDS("axes"), ITEMS(axes)));
}

/* FSDP1 gathers weights through the groups that their pickled mesh names. All ranks together are the default group,
 * "0". Other names count the groups that the job made before, so the loading process looks them up by their ranks. A
 * process without groups, which only merges the shards, gets "". */
static ost_value *group_entry(const ost_dtensor_writer *w, bool is_of_replicas, bool with_ranks) {
    ost_arena *arena = w->arena;
    const int within = w->rank % w->shards;
    ost_value *ranks = is_of_replicas ? rank_range(arena, OPTSTATE_LIST, within, w->ranks / w->shards, w->shards)
                                      : rank_range(arena, OPTSTATE_LIST, w->rank - within, w->shards, 1);
    ost_value *nothing = ost_value_string(arena, ""), *name = ost_value_string(arena, "0");
    if (w->shards < w->ranks) {
        ost_value *group = called(arena, "torch.distributed.distributed_c10d", "_find_pg_by_ranks_and_tag", "reduce",
                                  TUPLE(arena, nothing, ranks));
        name = called(arena, "builtins", "getattr", "reduce",
                      TUPLE(arena, group, ost_value_string(arena, "group_name"), nothing));
    }
    return with_ranks ? TUPLE(arena, nothing, ranks, name) : name;
}

static ost_value *device_type(const ost_dtensor_writer *w) {
    ost_value *known = ost_map_get(w->dialect, "device_type");
    return ost_value_as_string(known)
               ? known
               : called(w->arena, "builtins", "getattr", "reduce",
                        TUPLE(w->arena, ost_value_object(w->arena, "torch._C", "_get_accelerator", "reduce"),
                              ost_value_string(w->arena, "type")));
}

static ost_value *mesh_field(const ost_dtensor_writer *w, const char *name) {
    ost_arena *arena = w->arena;
    if (ost_ends_with(name, "device_type")) {
        return device_type(w);
    }
    if (ost_ends_with(name, "mesh_dim_names")) {
        return per_axis(w, OPTSTATE_TUPLE, ost_value_string(arena, "ddp"), ost_value_string(arena, "fsdp"));
    }
    if (ost_is_among(name, OST_WORDS("mesh", "_rank_map"))) {
        return rank_tensor(w, *name == '_');
    }
    if (ost_is_among(name, OST_WORDS("_flatten_rank_map", "_flatten_mesh_list"))) {
        return rank_range(arena, OPTSTATE_TUPLE, 0, w->ranks, 1);
    }
    if (ost_starts_with(name, "_dim_group_")) {
        const bool with_ranks = ost_ends_with(name, "infos");
        return per_axis(w, OPTSTATE_LIST, group_entry(w, true, with_ranks), group_entry(w, false, with_ranks));
    }
    return strcmp(name, "_layout") == 0              ? layout(w)
           : strcmp(name, "_rank") == 0              ? ost_value_int(arena, w->rank)
           : strcmp(name, "_coordinate_on_dim") == 0 ? numbers(w, w->rank / w->shards, w->rank % w->shards)
           : strcmp(name, "_flatten_mapping") == 0   ? ost_value_new(arena, OPTSTATE_MAP)
                                                     : ost_value_new(arena, OPTSTATE_NONE);
}

static ost_value *spec_field(const ost_dtensor_writer *w, const char *name) {
    ost_arena *arena = w->arena;
    ost_value *zero = ost_value_int(arena, 0);
    if (strcmp(name, "placements") == 0) {
        const char *module = placement_module(w);
        ost_value *rows = with_fields(arena, OST_WORDS("dim"), ITEMS(zero));
        return per_axis(w, OPTSTATE_TUPLE,
                        ost_object_instance(arena, module, "Replicate", ost_value_new(arena, OPTSTATE_MAP)),
                        ost_object_instance(arena, module, "Shard", rows));
    }
    if (strcmp(name, "shard_order") == 0) {
        ost_value *entry = TUPLE(arena, zero, TUPLE(arena, ost_value_int(arena, w->shards < w->ranks)));
        return TUPLE(arena, called(arena, spec_module(w), "ShardOrderEntry", "new", entry));
    }
    return ost_starts_with(name, "use_strided") ? ost_value_bool(arena, false) : ost_value_new(arena, OPTSTATE_NONE);
}

static optstate_status make_fields(const ost_dtensor_writer *w, bool of_mesh, ost_value **fields,
                                   optstate_error *error) {
    const char *const *usual = of_mesh ? MESH_FIELDS : SPEC_FIELDS;
    const ost_value *listed = ost_map_get(w->dialect, of_mesh ? "mesh_fields" : "spec_fields");
    OST_NEED(*fields = ost_value_new(w->arena, OPTSTATE_MAP), error);
    for (size_t i = 0; ost_value_count(listed) ? i < listed->count : usual[i] != NULL; i++) {
        const char *name = ost_value_count(listed) ? ost_value_as_string(listed->items[i]) : usual[i];
        const bool is_known = ost_is_among(name, usual) || (of_mesh && ost_is_among(name, OLD_MESH_FIELDS));
        ost_value *constant = name ? ost_map_get(ost_map_get(w->dialect, "constants"), name) : NULL;
        if (!is_known && (!constant || ost_value_count(constant))) {
            return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                            "the %s of that version of PyTorch has the field %s, whose meaning is not known",
                            of_mesh ? "DeviceMesh" : "DTensorSpec", name ? name : "?");
        }
        OST_NEED(ost_map_set(w->arena, *fields, name,
                             !is_known ? constant
                             : of_mesh ? mesh_field(w, name)
                                       : spec_field(w, name)),
                 error);
    }
    return OPTSTATE_OK;
}

static optstate_status start(ost_dtensor_writer *w, optstate_error *error) {
    ost_value *fields = NULL;
    OST_TRY(make_fields(w, true, &fields, error));
    ost_value *mesh = ost_object_instance(w->arena, "torch.distributed.device_mesh", "DeviceMesh", fields);
    OST_TRY(make_fields(w, false, &w->spec_fields, error));
    OST_NEED(ost_map_set(w->arena, w->spec_fields, "mesh", ost_object_shared(w->arena, mesh)), error);
    return OPTSTATE_OK;
}

static ost_value *spec_of(const ost_dtensor_writer *w, ost_value *meta) {
    ost_value *fields = ost_value_new(w->arena, OPTSTATE_MAP);
    for (size_t i = 0; i < w->spec_fields->count; i++) {
        fields = ost_map_put(w->arena, fields, w->spec_fields->keys[i], w->spec_fields->items[i]) ? fields : NULL;
    }
    return ost_map_set(w->arena, fields, "tensor_meta", called(w->arena, spec_module(w), "TensorMeta", "new", meta))
               ? ost_object_instance(w->arena, spec_module(w), "DTensorSpec", fields)
               : NULL;
}

/* The shard itself is on the CPU under any mesh, as FSDP's own offload_to_cpu leaves it. */
optstate_status ost_dtensor_object(ost_dtensor_writer *w, const ost_tensor *whole, ost_value **object,
                                   optstate_error *error) {
    ost_arena *arena = w->arena;
    OST_TRY(w->spec_fields ? OPTSTATE_OK : start(w, error));
    const int64_t rows = whole->shape[0], chunk = OST_DIV_UP(rows, w->shards);
    const int64_t begin = OST_MIN(chunk * (w->rank % w->shards), rows);
    ost_tensor *local = NULL;
    OST_TRY(ost_view_narrow(w->lasting, whole, 0, begin, OST_MIN(chunk, rows - begin), &local, error));
    int64_t steps[OPTSTATE_MAX_DIMS];
    ost_row_major_strides(whole->ndim, whole->shape, steps);
    ost_value *strides = ost_value_ints(arena, OPTSTATE_TUPLE, steps, (size_t)whole->ndim);
    ost_value *dtype = ost_torch_dtype_object(arena, whole->dtype);
    ost_value *class = ost_value_object(arena, has_private_module(w) ? OLD_MODULE ".api" : "torch.distributed.tensor",
                                        "DTensor", "global");
    ost_value *wrapper =
        TUPLE(arena, class, dtype, ost_value_ints(arena, OPTSTATE_TUPLE, whole->shape, (size_t)whole->ndim), strides,
              ost_value_int(arena, 0),
              ost_object_call(arena, "torch.serialization", "_get_layout", ost_value_string(arena, "torch.strided")),
              ost_object_call(arena, "torch", "device", ost_value_string(arena, "cpu")), ost_value_bool(arena, false));
    ost_value *spec = spec_of(w, TUPLE(arena, ost_torch_size_object(arena, whole->ndim, whole->shape), strides, dtype));
    ost_value *slots =
        with_fields(arena, OST_WORDS("_local_tensor", "_spec"), ITEMS(ost_value_tensor(arena, local), spec));
    *object = called(arena, "torch._tensor", "_rebuild_from_type_v2", "reduce",
                     TUPLE(arena, ost_value_object(arena, "torch._utils", "_rebuild_wrapper_subclass", "global"), class,
                           wrapper, TUPLE(arena, ost_value_new(arena, OPTSTATE_NONE), slots)));
    return *object ? OPTSTATE_OK : OST_NO_MEMORY(error);
}
