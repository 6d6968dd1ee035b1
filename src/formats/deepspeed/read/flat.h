/* ZeRO's flat buffers, and the tensors that lie in them. A tensor works its pieces out when it is read, so opening
 * costs ranks + parameters, and not ranks x parameters. */
#ifndef OST_DEEPSPEED_FLAT_H
#define OST_DEEPSPEED_FLAT_H

#include "codecs/torch_file.h"

/* What one rank saved of a flat buffer. */
typedef struct ost_dsr_span {
    const ost_source *source;
    uint64_t byte_offset;
    int64_t elems;
    int rank;
} ost_dsr_span;

typedef struct ost_dsr_flat {
    const char *key; /* "master", "exp_avg", ... */
    optstate_dtype dtype;
    ost_dsr_span *spans;
    size_t count;
    int64_t span_elems; /* of the longest. Those at the end may have had their padding cut off */
} ost_dsr_flat;

/* Element i of a tensor is in the span (begin + i) / stride, at offset + (begin + i) % stride. Stages 1 and 2 lay a
 * whole group across the spans, so `offset` is 0. Stage 3 lays each tensor across them, so `begin` is 0. */
typedef struct ost_dsr_place {
    int64_t begin;
    int64_t stride;
    int64_t offset;
} ost_dsr_place;

/* False unless the value is a tensor of `file` whose elements are consecutive. The rank is left alone. */
bool ost_dsr_span_of(const ost_torch_file *file, const ost_value *value, ost_dsr_span *span);

/* How many elements the spans hold end to end, up to the first that is cut short. */
int64_t ost_dsr_flat_elems(const ost_dsr_flat *flat);

/* The caller has checked that the spans hold all of it. They are borrowed. */
OST_FALLIBLE ost_dsr_flat_tensor(ost_arena *arena, const ost_dsr_flat *flat, ost_dsr_place place, int ndim,
                                 const int64_t *shape, ost_tensor **tensor, optstate_error *error);
/* The first ost_dsr_flat_elems elements, as a sealed 1-D tensor. */
OST_FALLIBLE ost_dsr_flat_whole(ost_arena *arena, const ost_dsr_flat *flat, ost_tensor **tensor, optstate_error *error);
/* ost_view_cast, which keeps a tensor of ost_dsr_flat_tensor as cheap as it was. */
OST_FALLIBLE ost_dsr_cast(ost_arena *arena, const ost_tensor *from, optstate_dtype dtype, ost_tensor **view,
                          optstate_error *error);

#endif
