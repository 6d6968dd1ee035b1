/* Tensors, and the pieces of them that a caller holds or wants. */
#ifndef OPTSTATE_TENSOR_H
#define OPTSTATE_TENSOR_H

#include "optstate/value.h"

/* Bytes that are not in memory, such as optimizer state on an SSD. Offsets count from the piece's first byte. The
 * functions are called from the library's threads, several at once unless `forward_only` is set. */
typedef struct optstate_stream {
    optstate_status (*read)(void *context, uint64_t offset, void *data, size_t size, optstate_error *error);
    optstate_status (*write)(void *context, uint64_t offset, const void *data, size_t size, optstate_error *error);
    void *context;
    bool forward_only; /* cheap only in rising order; it must still answer, from any thread, in any order */
    bool stable;       /* its bytes never change, so a saver need not read them early */
    bool in_memory;    /* it only computes from memory, so a saver copies it as it copies `data` */
} optstate_stream;

/* A part of a tensor, and where the caller keeps it. */
typedef struct optstate_piece {
    const int64_t *offset; /* the box: its first index on each axis; NULL for zeros */
    const int64_t *extent; /* its length on each axis; NULL for the tensor's shape */
    bool flat;             /* only the elements [begin, end) of the box, in row-major order, as ZeRO holds them */
    int64_t begin;
    int64_t end;
    optstate_dtype dtype;   /* of the caller's elements, where it is not the tensor's */
    void *data;             /* the first element, or NULL to use `stream` */
    const int64_t *strides; /* of `data`, in elements; NULL for row-major. Not with `flat` or `stream` */
    optstate_stream stream;
    /* For saving: `holders` ranks hold this same piece, and this rank is number `holder` among them. It is written
     * once, and the work is spread over them. */
    int holder;
    int holders;
    bool lazy;   /* for a saver: copy it in the background, not before the save starts */
    bool stable; /* for a saver: `data` stays as it is until the save has ended, so it is written with no copy */
} optstate_piece;

/* Given NULL, each returns zero or NULL. */
OPTSTATE_API optstate_dtype optstate_tensor_dtype(const optstate_tensor *tensor);
OPTSTATE_API int optstate_tensor_ndim(const optstate_tensor *tensor);
OPTSTATE_API const int64_t *optstate_tensor_shape(const optstate_tensor *tensor);
OPTSTATE_API int64_t optstate_tensor_elems(const optstate_tensor *tensor);
/* A map, or NULL if the tensor has none. docs/architecture.md lists the keys. */
OPTSTATE_API const optstate_value *optstate_tensor_attributes(const optstate_tensor *tensor);

/* Where one stored piece of a tensor lies. */
typedef struct optstate_place {
    const int64_t *offset;
    const int64_t *extent;
    const char *file; /* NULL if it is in none */
    int rank;         /* that wrote it, or -1 if unknown */
} optstate_place;

typedef void (*optstate_place_fn)(void *context, const optstate_place *place);
OPTSTATE_FALLIBLE optstate_tensor_places(const optstate_tensor *tensor, optstate_place_fn visit, void *context,
                                         optstate_error *error);

/* Makes a tensor of this global shape, with no pieces yet. It belongs to `state`. */
OPTSTATE_FALLIBLE optstate_tensor_create(optstate_state *state, optstate_dtype dtype, int ndim, const int64_t *shape,
                                         optstate_tensor **tensor, optstate_error *error);
/* The piece's memory or stream is borrowed until the state is closed. */
OPTSTATE_FALLIBLE optstate_tensor_add_piece(optstate_state *state, optstate_tensor *tensor, const optstate_piece *piece,
                                            optstate_error *error);
OPTSTATE_FALLIBLE optstate_tensor_set_attribute(optstate_state *state, optstate_tensor *tensor, const char *key,
                                                optstate_value *value, optstate_error *error);

/* For loading into a larger tensor: a tensor of `state` with more rows, and as `dtype` unless that is 0. The new rows
 * are zeros, but for those that `pieces` hold, which are borrowed until the state is closed. It is no part of the tree.
 */
OPTSTATE_FALLIBLE optstate_tensor_grow(optstate_state *state, const optstate_tensor *tensor, int64_t rows,
                                       optstate_dtype dtype, const optstate_piece *pieces, size_t count,
                                       optstate_tensor **grown, optstate_error *error);

typedef struct optstate_read {
    const optstate_tensor *tensor;
    optstate_piece into;
} optstate_read;

/* Fills every piece, whatever layout its tensor is stored in, checking checksums and casting to nearest even. A
 * finite number that the piece's dtype cannot hold is OPTSTATE_BAD_ARGUMENT. All requests are validated before the
 * first byte is written. `options` may be NULL. Threads may share a state here. */
OPTSTATE_FALLIBLE optstate_tensors_read(const optstate_read *reads, size_t count, const optstate_work_options *options,
                                        optstate_error *error);
/* A number for each read that is equal in two processes only if theirs take the same bytes of the same files, so that
 * one may read for both. It is 0 where the bytes are not a file's. No data is read, and no piece's memory is touched.
 */
OPTSTATE_FALLIBLE optstate_reads_identify(const optstate_read *reads, size_t count, uint64_t *ids,
                                          optstate_error *error);
/* About how many requests optstate_tensors_read would send to stores, and how many bytes it would fetch from them.
 * No tensor's data is fetched, and no piece's memory is touched. */
OPTSTATE_FALLIBLE optstate_reads_estimate(const optstate_read *reads, size_t count, uint64_t *requests, uint64_t *bytes,
                                          optstate_error *error);
/* A 64-bit hash of each tensor's elements in row-major order, however they are stored, for comparing replicas. It may
 * change between releases. `options` may be NULL. */
OPTSTATE_FALLIBLE optstate_tensors_hash(const optstate_tensor *const *tensors, size_t count, uint64_t *hashes,
                                        const optstate_work_options *options, optstate_error *error);

#endif
