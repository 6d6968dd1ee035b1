#include "state/transfer.h"

#include <inttypes.h>

#include "base/alloc.h"
#include "kernels/cast.h"
#include "kernels/long_copy.h"
#include "state/look_ahead.h"
#include "state/planner.h"
#include "state/strided.h"

#define SCRATCH_BYTES ((int64_t)(256 * OST_KIB))
/* A system call costs about as much as reading this many bytes that are not wanted. */
#define CALL_BYTES ((int64_t)(4 * OST_KIB))

typedef struct gather {
    ost_gatherer *gatherer;
    const ost_box *box;
    char *out;
    const int64_t *strides;
    int64_t elems_found;
    const ost_piece *piece;
    ost_strided copy;
    double overflow;
} gather;

static optstate_status read_bytes(const gather *work, uint64_t offset, void *data, int64_t size,
                                  optstate_error *error) {
    ost_gatherer *gatherer = work->gatherer;
    const ost_source *source = work->piece->source;
    if (source->block_bytes) {
        return ost_blocks_read(&gatherer->reader, &gatherer->block, work->piece, offset, data, (size_t)size, error);
    }
    if (!ost_source_input(source, 0)) {
        return ost_source_read(&gatherer->reader, source, offset, data, (size_t)size, error);
    }
    if (gatherer->depth + 1 == OST_GATHER_DEPTH) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "%s: too many rearrangements at once; convert it to native first",
                        source->path);
    }
    const int64_t elem_bytes = (int64_t)optstate_dtype_bytes(work->piece->dtype);
    const int64_t begin = (int64_t)offset / elem_bytes, end = begin + size / elem_bytes;
    ost_workspace *space = &gatherer->workspaces[gatherer->depth++];
    const optstate_status status =
        source->kind == OST_SOURCE_COMPUTED
            ? source->computation->run(source->computation, gatherer, space, begin, end, data, error)
            : ost_gather_range(gatherer, source->tensor, NULL, begin, end, source->tensor->dtype, data, error);
    gatherer->depth--;
    return status;
}

/* Reads the slices along the axis `first` into the scratch memory, as many at once as fit, and copies them from there.
 * Slices that lie far apart are read one by one and packed, since a transpose is fast only on many together. */
static optstate_status read_through_scratch(gather *work, int first, int64_t slice_bytes, bool sparse, char *to,
                                            uint64_t from, optstate_error *error) {
    void **slot = &work->gatherer->scratch[work->gatherer->depth];
    *slot = *slot ? *slot : ost_malloc(SCRATCH_BYTES);
    OST_NEED(*slot, error);
    char *scratch = *slot;
    const ost_axis axis = work->copy.axes[first];
    ost_strided packed = work->copy;
    /* The extra cache line keeps the slices out of each other's cache sets. */
    const int64_t pitch = packed.axes[first].from_step = sparse ? slice_bytes + 64 : axis.from_step;
    const int64_t at_once = pitch == 0 ? axis.length : 1 + (SCRATCH_BYTES - slice_bytes) / pitch;
    for (int64_t i = 0; i < axis.length; i += at_once) {
        const int64_t count = packed.axes[first].length = OST_MIN(at_once, axis.length - i);
        const int64_t read_size = sparse ? slice_bytes : (count - 1) * pitch + slice_bytes;
        for (int64_t j = 0; j < (sparse ? count : 1); j++) {
            OST_TRY(
                read_bytes(work, from + (uint64_t)((i + j) * axis.from_step), scratch + j * pitch, read_size, error));
        }
        ost_strided_copy(&packed, first, to + i * axis.to_step, scratch);
    }
    return OPTSTATE_OK;
}

/* Reads the block of the axes from `first` on: runs straight into place, and the rest through the scratch memory. */
static optstate_status read_block(gather *work, int first, char *to, uint64_t from, optstate_error *error) {
    const ost_strided *copy = &work->copy;
    const ost_axis axis = copy->axes[first];
    const bool ends_in_run = ost_strided_ends_in_run(copy);
    if (first == copy->ndim - 1 && ends_in_run) {
        return read_bytes(work, from, to, axis.length * axis.from_step, error);
    }
    int64_t slice_bytes = (int64_t)optstate_dtype_bytes(copy->from);
    for (int inner = first + 1; inner < copy->ndim; inner++) {
        slice_bytes += (copy->axes[inner].length - 1) * copy->axes[inner].from_step;
    }
    const bool sparse = axis.from_step - slice_bytes > CALL_BYTES;
    const bool turned = ost_strided_is_turned(copy, first) && copy->axes[first + 1].from_step <= CALL_BYTES;
    const bool long_runs = ends_in_run && first == copy->ndim - 2 && slice_bytes > SCRATCH_BYTES / 4;
    if (first < copy->ndim - 1 && ((sparse && !turned) || long_runs || slice_bytes > SCRATCH_BYTES)) {
        for (int64_t i = 0; i < axis.length; i++) {
            OST_TRY(read_block(work, first + 1, to + i * axis.to_step, from + (uint64_t)(i * axis.from_step), error));
        }
        return OPTSTATE_OK;
    }
    return read_through_scratch(work, first, slice_bytes, sparse, to, from, error);
}

static optstate_status gather_piece(void *context, const ost_piece *piece, optstate_error *error) {
    gather *work = context;
    work->elems_found += ost_box_elems(&piece->box);
    work->piece = piece;
    work->copy.from = piece->dtype;
    const bool is_watched = work->gatherer->refuses_overflow && piece->dtype != work->copy.narrowest &&
                            ost_cast_can_overflow(work->copy.narrowest, piece->dtype);
    work->copy.overflow = is_watched ? &work->overflow : NULL;
    ost_strided_plan(&work->copy, &piece->box, piece->strides, work->strides);
    char *to = work->out +
               ost_box_distance(work->box, &piece->box, work->strides) * (int64_t)optstate_dtype_bytes(work->copy.to);
    if (piece->source->store) {
        ost_expect_piece(work->gatherer, piece);
    }
    if (piece->source->kind != OST_SOURCE_MEMORY) {
        return read_block(work, 0, to, piece->byte_offset, error);
    }
    const char *from = (const char *)piece->source->memory + piece->byte_offset;
    if (work->gatherer->past_cache && work->copy.ndim == 1 && ost_strided_ends_in_run(&work->copy)) {
        ost_long_copy(to, from, (size_t)(work->copy.axes[0].length * work->copy.axes[0].from_step));
    } else {
        ost_strided_copy(&work->copy, 0, to, from);
    }
    return OPTSTATE_OK;
}

optstate_status ost_gather_box(ost_gatherer *gatherer, const ost_tensor *tensor, const ost_box *box,
                               optstate_dtype dtype, void *out, const int64_t *strides, optstate_error *error) {
    if (dtype != tensor->dtype && !ost_cast_supported(dtype, tensor->dtype)) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "elements of dtype %s cannot be read as %s",
                        optstate_dtype_name(tensor->dtype), optstate_dtype_name(dtype));
    }
    int64_t row_major[OPTSTATE_MAX_DIMS];
    ost_row_major_strides(box->ndim, box->extent, row_major);
    gather work = {gatherer, box, out, strides ? strides : row_major, .copy = {.via = tensor->dtype, .to = dtype}};
    const bool is_read_narrower = dtype != tensor->dtype && ost_cast_can_overflow(dtype, tensor->dtype);
    work.copy.narrowest = is_read_narrower ? dtype : tensor->dtype;
    OST_TRY(ost_plan_overlaps(tensor, box, gather_piece, &work, error));
    if (work.overflow != 0 && is_read_narrower) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "a tensor of %s holds %g, which is out of the range of %s. Use a dtype with a wider range, or "
                        "leave the tensor out; `optstate inspect --stats` shows the range of each",
                        optstate_dtype_name(tensor->dtype), work.overflow, optstate_dtype_name(dtype));
    }
    if (work.overflow != 0) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "a tensor holds %g, which is too large for %s. Choose a --dtype with a wider range, or "
                        "--exclude the tensor; `optstate inspect --stats` shows the range of each",
                        work.overflow, optstate_dtype_name(tensor->dtype));
    }
    if (work.elems_found != ost_box_elems(box)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "the stored pieces hold %" PRId64 " elements of the part %s, not %" PRId64, work.elems_found,
                        ost_box_format(box).text, ost_box_elems(box));
    }
    return OPTSTATE_OK;
}

optstate_status ost_gather_range(ost_gatherer *gatherer, const ost_tensor *tensor, const ost_box *box, int64_t begin,
                                 int64_t end, optstate_dtype dtype, void *out, optstate_error *error) {
    const ost_box outer = box ? *box : ost_tensor_box(tensor);
    if (begin < 0 || begin > end || end > ost_box_elems(&outer)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "the elements %" PRId64 " to %" PRId64 " are not within %s", begin,
                        end, ost_box_format(&outer).text);
    }
    char *to = out;
    for (ost_box part; ost_box_next_part(&outer, &begin, end, &part);) {
        OST_TRY(ost_gather_box(gatherer, tensor, &part, dtype, to, NULL, error));
        to += (size_t)ost_box_elems(&part) * optstate_dtype_bytes(dtype);
    }
    return OPTSTATE_OK;
}

void ost_gatherer_release(ost_gatherer *gatherer) {
    ost_source_reader_close(&gatherer->reader);
    for (int depth = 0; depth < OST_GATHER_DEPTH; depth++) {
        ost_free(gatherer->scratch[depth]);
        ost_free(gatherer->workspaces[depth].memory);
    }
    ost_block_cache_release(&gatherer->block);
    *gatherer = (ost_gatherer){0};
}

optstate_status ost_tensor_peek(ost_arena *arena, ost_tensor *tensor, int64_t begin, int64_t end, optstate_dtype dtype,
                                void *out, optstate_error *error) {
    OST_TRY(ost_tensor_seal(arena, tensor, error));
    ost_gatherer gatherer = {0};
    const optstate_status status = ost_gather_range(&gatherer, tensor, NULL, begin, end, dtype, out, error);
    ost_gatherer_release(&gatherer);
    return status;
}

optstate_status ost_value_read_number(ost_arena *arena, const ost_value *value, double *number, optstate_error *error) {
    ost_tensor *tensor = ost_value_as_tensor(value);
    if (tensor && tensor->elems == 1) {
        return ost_tensor_peek(arena, tensor, 0, 1, OPTSTATE_F64, number, error);
    }
    if (!ost_value_is(value, OPTSTATE_INT) && !ost_value_is(value, OPTSTATE_FLOAT)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "expected a number, found %s", value ? "something else" : "nothing");
    }
    *number = ost_value_number_or(value, 0);
    return OPTSTATE_OK;
}
