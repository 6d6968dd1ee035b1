/* Leaving out the 16-bit shares that are an fp32 share of the same rank, rounded. Samples find the pairs, so no name or
 * record has to, and a comparison of every element proves them. */
#ifndef OST_NATIVE_ROUNDINGS_H
#define OST_NATIVE_ROUNDINGS_H

#include "formats/native/part.h"

/* Makes each such share its master's twin. */
OST_FALLIBLE ost_part_find_roundings(ost_part *part, optstate_error *error);

#endif
