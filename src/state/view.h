/* New tensors from old ones, by rearranging pieces. No data is read or moved. Readers join shards this way, and
 * writers cut them. A view shares sources with its origin but no pieces, and starts without attributes. An origin with
 * `find_pieces` must outlive it. Shapes that do not fit are OPTSTATE_CORRUPT; the caller adds the file and the tensor
 * to the message. */
#ifndef OST_STATE_VIEW_H
#define OST_STATE_VIEW_H

#include "state/tensor.h"

/* to[at : at + box.extent] = from[box], cast to `to`'s dtype. NULL stands for the origin, and for all of `from`. */
OST_FALLIBLE ost_view_paste(ost_arena *arena, ost_tensor *to, const int64_t *at, const ost_tensor *from,
                            const ost_box *box, optstate_error *error);
/* to[box].flat[to_begin : to_begin + count] = from.flat[from_begin : from_begin + count]. NULL is all of `to`. */
OST_FALLIBLE ost_view_paste_flat(ost_arena *arena, ost_tensor *to, const ost_box *box, int64_t to_begin,
                                 const ost_tensor *from, int64_t from_begin, int64_t count, optstate_error *error);
/* to[box] = 0. Only for a writer's padding: what a reader lacks is never zeros. */
OST_FALLIBLE ost_view_paste_zeros(ost_arena *arena, ost_tensor *to, const ost_box *box, optstate_error *error);

OST_FALLIBLE ost_view_slice(ost_arena *arena, const ost_tensor *from, const ost_box *box, ost_tensor **view,
                            optstate_error *error);
OST_FALLIBLE ost_view_narrow(ost_arena *arena, const ost_tensor *from, int axis, int64_t begin, int64_t length,
                             ost_tensor **view, optstate_error *error);
/* The parts must agree in dtype and on every other axis. */
OST_FALLIBLE ost_view_concat(ost_arena *arena, ost_tensor *const *parts, size_t count, int axis, ost_tensor **view,
                             optstate_error *error);
/* from[..., index, ...], which has one axis less. */
OST_FALLIBLE ost_view_select(ost_arena *arena, const ost_tensor *from, int axis, int64_t index, ost_tensor **view,
                             optstate_error *error);
/* The parts must agree in dtype and shape. They lie along a new axis. */
OST_FALLIBLE ost_view_stack(ost_arena *arena, ost_tensor *const *parts, size_t count, int axis, ost_tensor **view,
                            optstate_error *error);
/* The elements of `from` that start at the row-major position `begin`, under another shape. */
OST_FALLIBLE ost_view_reshape(ost_arena *arena, const ost_tensor *from, int64_t begin, int ndim, const int64_t *shape,
                              ost_tensor **view, optstate_error *error);
OST_FALLIBLE ost_view_transpose(ost_arena *arena, const ost_tensor *from, int axis_a, int axis_b, ost_tensor **view,
                                optstate_error *error);
/* Unlike the others it keeps a copy of the attributes, so with the same dtype it clones. */
OST_FALLIBLE ost_view_cast(ost_arena *arena, const ost_tensor *from, optstate_dtype dtype, ost_tensor **view,
                           optstate_error *error);

#endif
