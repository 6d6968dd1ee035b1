#include "state/storage.h"

#include <string.h>

#include "base/hash.h"
#include "state/planner.h"

typedef struct question {
    bool (*holds)(const ost_piece *piece);
} question;

static bool any_piece(const ost_tensor *tensor, question asked);

static optstate_status stop_if_holds(void *context, const ost_piece *piece, optstate_error *error) {
    (void)error;
    const question *asked = context;
    bool holds = asked->holds(piece);
    for (size_t i = 0; !holds && ost_source_input(piece->source, i); i++) {
        holds = any_piece(ost_source_input(piece->source, i), *asked);
    }
    return holds ? OPTSTATE_CANCELLED : OPTSTATE_OK;
}

/* Pieces that are found on demand lie in files, in row-major order, so they are not looked up. */
static bool any_piece(const ost_tensor *tensor, question asked) {
    const ost_box whole = ost_tensor_box(tensor);
    return !tensor->find_pieces && ost_plan_overlaps(tensor, &whole, stop_if_holds, &asked, NULL) != OPTSTATE_OK;
}

static bool is_forward_only(const ost_piece *piece) {
    return piece->source->kind == OST_SOURCE_STREAM && piece->source->stream.forward_only;
}

static bool is_turned(const ost_piece *piece) {
    int64_t outer_stride = INT64_MAX;
    for (int axis = 0; axis < piece->box.ndim; axis++) {
        if (piece->box.extent[axis] > 1) {
            if (piece->strides[axis] > outer_stride) {
                return true;
            }
            outer_stride = piece->strides[axis];
        }
    }
    return false;
}

static bool is_outside_stream(const ost_piece *piece) {
    return piece->source->kind == OST_SOURCE_STREAM && !piece->source->stream.in_memory;
}

static bool needs_io(const ost_piece *piece) {
    return (piece->source->kind == OST_SOURCE_TENSOR && piece->source->tensor->find_pieces) ||
           piece->source->kind == OST_SOURCE_FILE || piece->source->kind == OST_SOURCE_COMPUTED ||
           is_outside_stream(piece);
}

static bool is_unstable(const ost_piece *piece) {
    return is_outside_stream(piece) && !piece->source->stream.stable;
}

bool ost_tensor_is_unstable(const ost_tensor *tensor) {
    return any_piece(tensor, (question){is_unstable});
}

bool ost_tensor_is_forward_only(const ost_tensor *tensor) {
    return any_piece(tensor, (question){is_forward_only});
}

bool ost_tensor_is_turned(const ost_tensor *tensor) {
    return any_piece(tensor, (question){is_turned});
}

bool ost_tensor_needs_io(const ost_tensor *tensor) {
    return tensor->find_pieces || any_piece(tensor, (question){needs_io});
}

typedef struct memory_search {
    const ost_tensor *tensor;
    const char *found;
} memory_search;

static optstate_status find_memory(void *context, const ost_piece *piece, optstate_error *error) {
    (void)error;
    memory_search *search = context;
    if (piece->source->kind != OST_SOURCE_MEMORY || piece->dtype != search->tensor->dtype ||
        ost_box_elems(&piece->box) != search->tensor->elems || !ost_box_is_run(&piece->box, piece->strides)) {
        return OPTSTATE_CANCELLED;
    }
    search->found = (const char *)piece->source->memory + piece->byte_offset;
    return OPTSTATE_OK;
}

const void *ost_tensor_memory(const ost_tensor *tensor) {
    const ost_box whole = ost_tensor_box(tensor);
    memory_search search = {tensor};
    const bool plain =
        !tensor->find_pieces && ost_plan_overlaps(tensor, &whole, find_memory, &search, NULL) == OPTSTATE_OK;
    return plain ? search.found : NULL;
}

static optstate_status hash_piece(void *context, const ost_piece *piece, optstate_error *error) {
    const ost_source *source = piece->source;
    uint64_t origin = (uintptr_t)source;
    if (source->kind == OST_SOURCE_MEMORY) {
        origin = (uintptr_t)source->memory;
    } else if (source->kind == OST_SOURCE_FILE) {
        origin = ost_hash(source->path, strlen(source->path), 0);
    } else if (source->kind == OST_SOURCE_TENSOR) {
        OST_TRY(ost_tensor_fingerprint(source->tensor, &origin, error));
    }
    const uint64_t facts[] = {origin + piece->byte_offset, source->kind, piece->dtype};
    const size_t axes_bytes = (size_t)piece->box.ndim * sizeof(int64_t);
    uint64_t *hash = context;
    *hash = ost_hash(facts, sizeof facts, *hash);
    *hash = ost_hash(piece->box.offset, axes_bytes, *hash);
    *hash = ost_hash(piece->box.extent, axes_bytes, *hash);
    *hash = ost_hash(piece->strides, axes_bytes, *hash);
    return OPTSTATE_OK;
}

optstate_status ost_tensor_fingerprint(const ost_tensor *tensor, uint64_t *fingerprint, optstate_error *error) {
    const ost_box whole = ost_tensor_box(tensor);
    *fingerprint = ost_hash(tensor->shape, (size_t)tensor->ndim * sizeof(int64_t), tensor->dtype);
    return ost_plan_overlaps(tensor, &whole, hash_piece, fingerprint, error);
}
