/* Copies between two strided blocks of memory, casting on the way. */
#ifndef OST_STATE_STRIDED_H
#define OST_STATE_STRIDED_H

#include "state/box.h"

typedef struct ost_axis {
    int64_t length;
    int64_t from_step; /* in bytes */
    int64_t to_step;
} ost_axis;

typedef struct ost_strided {
    int ndim; /* at least 1 */
    ost_axis axes[OPTSTATE_MAX_DIMS];
    optstate_dtype from;
    optstate_dtype via; /* elements are rounded to this first */
    optstate_dtype to;
    double *overflow; /* if set, and 0, it gets the first element that is too large for `narrowest` */
    optstate_dtype narrowest;
} ost_strided;

/* Sets the axes of `copy`, whose dtypes are set: in the source's order, and as few as will do. */
void ost_strided_plan(ost_strided *copy, const ost_box *box, const int64_t *from_strides, const int64_t *to_strides);
/* Whether the last axis is a plain run of bytes on both sides. */
bool ost_strided_ends_in_run(const ost_strided *copy);
/* Whether the axes from `first` on are two, which the destination has in the other order. */
bool ost_strided_is_turned(const ost_strided *copy, int first);
/* Copies the block made of the axes from `first` on. */
void ost_strided_copy(const ost_strided *copy, int first, char *to, const char *from);

#endif
