#include "codecs/torch_shard_nodes.h"

#include <limits.h>
#include <string.h>

#include "codecs/torch_dtensor.h"
#include "codecs/torch_tensors.h"
#include "state/view.h"

/* A DTensor stores no offsets. They follow from its placements, and from where the rank is in the mesh. */
typedef struct mesh_place {
    int ndim;
    int64_t shape[OPTSTATE_MAX_DIMS];
    int64_t at[OPTSTATE_MAX_DIMS];
} mesh_place;

/* A class with slots has the pair (its dictionary, its slots) as its state. */
static ost_node *field_in(const ost_node *state, const char *key) {
    ost_node *slot = ost_node_get(ost_node_item(state, 1), key);
    return slot ? slot : ost_node_get(ost_node_count(state) ? state->items[0] : state, key);
}

static ost_node *field_of(const ost_node *object, const char *key) {
    return ost_node_is_object(object) ? field_in(object->state, key) : NULL;
}

/* An integer, or a tuple of them. -1 for anything else. */
static int64_t product_of(const ost_node *node) {
    int64_t product = ost_node_count(node) ? 1 : ost_node_size(node);
    for (size_t i = 0; i < ost_node_count(node); i++) {
        const int64_t factor = ost_node_size(node->items[i]);
        if (factor < 0 || !OST_CHECKED_MUL(product, factor, &product)) {
            return -1;
        }
    }
    return product;
}

/* Up to torch 2.9 a mesh has a tensor of ranks. Then it has a layout with a shape, and later one with a list of axes.
 */
static bool read_mesh_shape(const ost_node *mesh, mesh_place *place) {
    const ost_node *layout = field_of(mesh, "_layout"), *axes = field_of(layout, "axes");
    const ost_node *sizes = axes ? axes : field_of(layout, "shape");
    if (!sizes) {
        return ost_node_dims(ost_node_argument(field_of(mesh, "mesh"), 2), place->shape, &place->ndim);
    }
    place->ndim = (int)OST_MIN(ost_node_count(sizes), OPTSTATE_MAX_DIMS);
    for (int axis = 0; axis < place->ndim; axis++) {
        const ost_node *size = axes ? field_of(axes->items[axis], "shape") : sizes->items[axis];
        /* An axis of one rank may have no factors. */
        place->shape[axis] = ost_node_is(size, OST_NODE_TUPLE) && !size->count ? 1 : product_of(size);
    }
    return ost_node_count(sizes) <= OPTSTATE_MAX_DIMS;
}

static void note_ranks(ost_torch_mesh *mesh, int64_t rank, int64_t ranks, int64_t shards) {
    mesh->is_mixed |= mesh->ranks && (mesh->ranks != ranks || mesh->shards != shards);
    if (ranks > mesh->ranks && ranks <= INT_MAX && rank >= 0 && rank <= INT_MAX && shards > 0 && shards <= ranks) {
        mesh->rank = (int)rank;
        mesh->ranks = (int)ranks;
        mesh->shards = (int)shards;
    }
}

static bool read_place(const ost_node *node, size_t placements, ost_torch_mesh *mesh, mesh_place *place) {
    int count = 0;
    if (!read_mesh_shape(node, place) || !ost_node_dims(field_of(node, "_coordinate_on_dim"), place->at, &count) ||
        !count || count != place->ndim || (size_t)count != placements) {
        return false;
    }
    int64_t ranks = 1, position = 0;
    for (int axis = 0; axis < count; axis++) {
        if (place->at[axis] >= place->shape[axis] || !OST_CHECKED_MUL(ranks, place->shape[axis], &ranks)) {
            return false;
        }
        position = position * place->shape[axis] + place->at[axis];
    }
    const int64_t rank = ost_node_size(field_of(node, "_rank"));
    note_ranks(mesh, rank >= 0 ? rank : position, ranks, place->shape[count - 1]);
    return true;
}

static bool is_strided(const ost_node *placement) {
    return ost_node_names(placement, NULL, "_StridedShard");
}

/* The tensor's axis that a placement cuts; -1 for a replica, and -2 for anything else. */
static int axis_of(const ost_node *placement, int ndim) {
    if (ost_node_names(placement, NULL, "Replicate")) {
        return -1;
    }
    const ost_node *dim = field_of(placement, "dim");
    const int64_t axis = ost_node_size(dim ? dim : ost_node_argument(placement, 0));
    return (ost_node_names(placement, NULL, "Shard") || is_strided(placement)) && axis >= 0 && axis < ndim ? (int)axis
                                                                                                           : -2;
}

/* FSDP2 cuts what tensor parallelism has cut already, and marks its own placement as strided by that many parts. */
static bool cuts_last(const ost_node *placements, int dim, const mesh_place *place, int ndim) {
    int64_t later = 1;
    for (int other = 0; other < place->ndim; other++) {
        if (other != dim && axis_of(placements->items[other], ndim) == axis_of(placements->items[dim], ndim)) {
            if (other < dim || is_strided(placements->items[other])) {
                return false;
            }
            later *= place->shape[other];
        }
    }
    return ost_node_size(field_of(placements->items[dim], "split_factor")) == later;
}

/* Mesh axes that cut one axis of the tensor do so from left to right, unless the spec gives another order. */
static bool has_usual_order(const ost_node *spec) {
    const ost_node *order = field_of(spec, "shard_order");
    for (size_t i = 0; i < ost_node_count(order); i++) {
        const ost_node *dims = ost_node_argument(order->items[i], 1);
        for (size_t k = 1; k < ost_node_count(dims); k++) {
            if (ost_node_size(dims->items[k]) < ost_node_size(dims->items[k - 1])) {
                return false;
            }
        }
    }
    return true;
}

static const char *find_box(const ost_node *spec, const mesh_place *place, ost_box *box) {
    const ost_node *placements = field_of(spec, "placements");
    bool has_strided = false;
    for (int pass = 0; pass < 2; pass++) {
        for (int dim = 0; dim < place->ndim; dim++) {
            const int axis = axis_of(placements->items[dim], box->ndim);
            if (axis < 0 || is_strided(placements->items[dim]) != (pass == 1)) {
                continue;
            }
            if (pass == 1 && !cuts_last(placements, dim, place, box->ndim)) {
                return "a DTensor has strided shards in an order that is not known";
            }
            has_strided |= pass == 1;
            const int64_t length = box->extent[axis], chunk = OST_DIV_UP(length, place->shape[dim]);
            int64_t begin = 0;
            begin = OST_CHECKED_MUL(chunk, place->at[dim], &begin) ? OST_MIN(begin, length) : length;
            box->offset[axis] += begin;
            box->extent[axis] = OST_MIN(chunk, length - begin);
        }
    }
    return has_strided || has_usual_order(spec) ? NULL : "a DTensor is cut by its mesh's axes in an unusual order";
}

static optstate_status build_local(ost_pickle_builder *builder, ost_node *node, ost_shard_node *shard,
                                   optstate_error *error) {
    shard->local = NULL;
    OST_TRY(node ? ost_pickle_build(builder, node, &shard->local, error) : OPTSTATE_OK);
    if (!ost_value_as_tensor(shard->local) || shard->local->tensor->dtype != shard->whole->dtype) {
        shard->fault = "a shard is no plain tensor of the whole's dtype";
    }
    return OPTSTATE_OK;
}

static optstate_status paste_local(ost_pickle_builder *builder, const ost_box *box, ost_shard_node *shard,
                                   optstate_error *error) {
    const ost_tensor *local = shard->local->tensor;
    if (!ost_box_fits(box, shard->whole->ndim, shard->whole->shape) ||
        ((local->elems || ost_box_elems(box)) && !ost_tensor_has_shape(local, box->ndim, box->extent))) {
        shard->fault = "a shard does not have the shape of its place in the whole";
        return OPTSTATE_OK;
    }
    return local->elems ? ost_view_paste(builder->arena, shard->whole, box->offset, local, NULL, error) : OPTSTATE_OK;
}

static optstate_status read_dtensor(ost_pickle_builder *builder, const ost_node *node, ost_torch_mesh *mesh,
                                    ost_shard_node *shard, optstate_error *error) {
    const ost_node *state = ost_node_argument(node, 3), *spec = field_in(state, "_spec");
    const ost_node *placements = field_of(spec, "placements");
    OST_TRY(build_local(builder, field_in(state, "_local_tensor"), shard, error));
    int last_axis = -1;
    size_t cuts = 0;
    for (size_t i = 0; i < ost_node_count(placements); i++) {
        last_axis = axis_of(placements->items[i], shard->whole->ndim);
        cuts += last_axis >= 0;
        shard->fault = last_axis < -1 ? "a DTensor has a placement other than Shard and Replicate" : shard->fault;
    }
    if (shard->fault) {
        return OPTSTATE_OK;
    }
    if (!mesh->dialect) {
        OST_NEED(mesh->dialect = ost_dtensor_dialect(builder->arena, ost_node_argument(node, 1), spec), error);
    }
    mesh_place place = {0};
    ost_box box = ost_tensor_box(shard->whole);
    if (read_place(field_of(spec, "mesh"), ost_node_count(placements), mesh, &place)) {
        shard->fault = find_box(spec, &place, &box);
    } else if (cuts == 1 && last_axis >= 0) {
        shard->unplaced_axis = last_axis;
        return OPTSTATE_OK;
    } else if (cuts) {
        shard->fault = "a DTensor's mesh is of a version of PyTorch whose fields are not known";
    }
    return shard->fault ? OPTSTATE_OK : paste_local(builder, &box, shard, error);
}

/* The state is (the rank's shards, the metadata of all, the process group, ...). */
static optstate_status read_sharded_tensor(ost_pickle_builder *builder, const ost_node *node, ost_torch_mesh *mesh,
                                           ost_shard_node *shard, optstate_error *error) {
    const ost_node *state = ost_node_argument(node, 3), *own = ost_node_item(state, 0);
    const ost_node *group = ost_node_item(state, 2);
    note_ranks(mesh, ost_node_size(field_of(group, "global_rank")), ost_node_size(field_of(group, "global_world_size")),
               ost_node_size(field_of(group, "local_world_size")));
    for (size_t i = 0; i < ost_node_count(own) && !shard->fault; i++) {
        const ost_node *where = field_of(own->items[i], "metadata");
        ost_box box = {0};
        int count = 0;
        OST_TRY(build_local(builder, field_of(own->items[i], "tensor"), shard, error));
        if (!ost_node_dims(field_of(where, "shard_offsets"), box.offset, &count) ||
            !ost_node_dims(field_of(where, "shard_sizes"), box.extent, &box.ndim) || count != box.ndim) {
            shard->fault = "a ShardedTensor does not say where its shard lies";
        }
        OST_TRY(shard->fault ? OPTSTATE_OK : paste_local(builder, &box, shard, error));
    }
    shard->local = ost_node_count(own) == 1 ? shard->local : NULL;
    return OPTSTATE_OK;
}

/* Both are _rebuild_from_type_v2(_rebuild_wrapper_subclass, class, (class, dtype, global shape, ...), state). */
optstate_status ost_shard_node_read(ost_pickle_builder *builder, const ost_node *node, ost_torch_mesh *mesh,
                                    ost_shard_node *shard, optstate_error *error) {
    const ost_node *class = ost_node_argument(node, 1), *wrapper = ost_node_argument(node, 2);
    const bool is_dtensor = ost_node_names(class, NULL, "DTensor");
    const optstate_dtype dtype = ost_torch_dtype_of_node(ost_node_item(wrapper, 1));
    ost_box box = {0};
    *shard = (ost_shard_node){.unplaced_axis = -1};
    if (!ost_node_names(node, "torch._tensor", "_rebuild_from_type_v2") ||
        !(is_dtensor || ost_node_names(class, NULL, "ShardedTensor")) || !dtype ||
        !ost_node_dims(ost_node_item(wrapper, 2), box.extent, &box.ndim)) {
        return OPTSTATE_OK;
    }
    const optstate_status status = ost_tensor_create(builder->arena, dtype, box.ndim, box.extent, &shard->whole, error);
    if (status != OPTSTATE_OK) {
        ost_error_prefix(error, "%s", builder->graph->source->path);
        return status;
    }
    mesh->tensors++;
    return is_dtensor ? read_dtensor(builder, node, mesh, shard, error)
                      : read_sharded_tensor(builder, node, mesh, shard, error);
}
