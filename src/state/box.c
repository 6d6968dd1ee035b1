#include "state/box.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/checked.h"

ost_box ost_box_whole(int ndim, const int64_t *shape) {
    ost_box box = {.ndim = ndim};
    for (int axis = 0; axis < ndim; axis++) {
        box.extent[axis] = shape[axis];
    }
    return box;
}

int64_t ost_box_elems(const ost_box *box) {
    int64_t elems = 1;
    for (int axis = 0; axis < box->ndim; axis++) {
        elems *= box->extent[axis];
    }
    return elems;
}

bool ost_box_fits(const ost_box *box, int ndim, const int64_t *shape) {
    bool fits = box->ndim == ndim;
    for (int axis = 0; fits && axis < ndim; axis++) {
        fits = ost_range_fits((uint64_t)box->offset[axis], (uint64_t)box->extent[axis], (uint64_t)shape[axis]);
    }
    return fits;
}

bool ost_box_intersect(const ost_box *a, const ost_box *b, ost_box *shared) {
    shared->ndim = a->ndim;
    for (int axis = 0; axis < a->ndim; axis++) {
        const int64_t begin = OST_MAX(a->offset[axis], b->offset[axis]);
        const int64_t end = OST_MIN(a->offset[axis] + a->extent[axis], b->offset[axis] + b->extent[axis]);
        if (begin >= end) {
            return false;
        }
        shared->offset[axis] = begin;
        shared->extent[axis] = end - begin;
    }
    return true;
}

void ost_row_major_strides(int ndim, const int64_t *extent, int64_t *strides) {
    int64_t stride = 1;
    for (int axis = ndim - 1; axis >= 0; axis--) {
        strides[axis] = stride;
        stride *= OST_MAX(extent[axis], 1);
    }
}

bool ost_box_is_run(const ost_box *box, const int64_t *strides) {
    int64_t expected = 1;
    for (int axis = box->ndim - 1; axis >= 0; axis--) {
        if (box->extent[axis] > 1 && strides[axis] != expected) {
            return false;
        }
        expected *= box->extent[axis];
    }
    return true;
}

int64_t ost_box_distance(const ost_box *outer, const ost_box *inner, const int64_t *strides) {
    int64_t distance = 0;
    for (int axis = 0; axis < outer->ndim; axis++) {
        distance += (inner->offset[axis] - outer->offset[axis]) * strides[axis];
    }
    return distance;
}

bool ost_box_next_part(const ost_box *box, int64_t *begin, int64_t end, ost_box *part) {
    if (*begin >= end) {
        return false;
    }
    int64_t strides[OPTSTATE_MAX_DIMS];
    ost_row_major_strides(box->ndim, box->extent, strides);
    *part = *box;
    /* The part runs along the outermost axis whose slices start at `begin` and fit. */
    for (int axis = 0; axis < box->ndim; axis++) {
        const int64_t index = *begin / strides[axis] % box->extent[axis];
        const int64_t slices = *begin % strides[axis] == 0 ? (end - *begin) / strides[axis] : 0;
        part->offset[axis] += index;
        part->extent[axis] = OST_MAX(OST_MIN(slices, box->extent[axis] - index), 1);
        if (slices > 0) {
            break;
        }
    }
    *begin += ost_box_elems(part);
    return true;
}

static ost_shape_text format_axes(int ndim, const int64_t *offset, const int64_t *extent) {
    char text[OPTSTATE_MAX_DIMS * 44 + 1] = "";
    int size = 0;
    for (int axis = 0; axis < ndim && axis < OPTSTATE_MAX_DIMS; axis++) {
        const char *comma = axis ? ", " : "";
        const size_t room = sizeof text - (size_t)size;
        size += offset ? snprintf(text + size, room, "%s%" PRId64 ":%" PRId64, comma, offset[axis],
                                  (int64_t)((uint64_t)offset[axis] + (uint64_t)extent[axis]))
                       : snprintf(text + size, room, "%s%" PRId64, comma, extent[axis]);
    }
    ost_shape_text shape;
    snprintf(shape.text, sizeof shape.text, "[%.*s]", (int)sizeof shape.text - 3, text);
    return shape;
}

ost_shape_text ost_shape_format(int ndim, const int64_t *shape) {
    return format_axes(ndim, NULL, shape);
}

ost_shape_text ost_box_format(const ost_box *box) {
    return format_axes(box->ndim, box->offset, box->extent);
}
