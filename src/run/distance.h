/* How large two runs of numbers are, and how far apart. */
#ifndef OST_RUN_DISTANCE_H
#define OST_RUN_DISTANCE_H

#include "kernels/distance.h"

/* Adds the elements to `total`. `dtype` has an ost_real_dtype. A NaN beside a number is infinitely far from it. A pair
 * of equal infinities, or of NaNs, is not apart, and only finite numbers count toward a size. */
void ost_distance_add(ost_distance *total, const void *a, const void *b, optstate_dtype dtype, size_t elems);
void ost_distance_merge(ost_distance *total, const ost_distance *part);

#endif
