/* Boxes: an offset and an extent on each axis of a tensor. */
#ifndef OST_STATE_BOX_H
#define OST_STATE_BOX_H

#include "base/buffer.h"

typedef struct ost_box {
    int ndim;
    int64_t offset[OPTSTATE_MAX_DIMS];
    int64_t extent[OPTSTATE_MAX_DIMS];
} ost_box;

ost_box ost_box_whole(int ndim, const int64_t *shape);
int64_t ost_box_elems(const ost_box *box);
/* Whether the box has that many axes and lies inside the shape. */
bool ost_box_fits(const ost_box *box, int ndim, const int64_t *shape);
/* False if they share no element. */
bool ost_box_intersect(const ost_box *a, const ost_box *b, ost_box *shared);
void ost_row_major_strides(int ndim, const int64_t *extent, int64_t *strides);
/* Whether the elements of the box lie one after the other, in row-major order, under these strides. */
bool ost_box_is_run(const ost_box *box, const int64_t *strides);
/* How far `inner` starts from the start of `outer`, in elements under these strides. */
int64_t ost_box_distance(const ost_box *outer, const ost_box *inner, const int64_t *strides);

/* Whether the box meets one that is packed as its offsets, then its extents. */
static inline bool ost_box_touches(const ost_box *box, const int64_t *packed) {
    for (int axis = 0; axis < box->ndim; axis++) {
        if (packed[axis] >= box->offset[axis] + box->extent[axis] ||
            box->offset[axis] >= packed[axis] + packed[box->ndim + axis]) {
            return false;
        }
    }
    return true;
}

/* Cuts the row-major range [*begin, end) of a box into at most 2 x ndim - 1 boxes. Each call gives the next one and
 * moves `begin` past it, until it returns false. */
bool ost_box_next_part(const ost_box *box, int64_t *begin, int64_t end, ost_box *part);

/* For messages: "[2, 3]" and "[0:2, 4:8]". */
typedef struct ost_shape_text {
    char text[160];
} ost_shape_text;
ost_shape_text ost_shape_format(int ndim, const int64_t *shape);
ost_shape_text ost_box_format(const ost_box *box);

#endif
