/* What the flat buffers of the form dp_reshardable hold. The files do not say, so it is derived from the arguments. */
#ifndef OST_FORMATS_MEGATRON_READ_ORDER_H
#define OST_FORMATS_MEGATRON_READ_ORDER_H

#include "formats/megatron/read/modules.h"

/* One rank's part of one parameter. */
typedef struct ost_mgr_member {
    const char *key;
    const ost_tensor *weight;
    const ost_mgr_row *row;
    int32_t layer, expert; /* its indices on the stacked axes, where the weight has them */
    int32_t rank, ranks;   /* of the tensor parallelism that cuts it */
    bool is_gated;         /* it is a part of each half */
    bool is_copy;          /* an earlier member is the same elements */
    int64_t elems;
    /* Where it lies. */
    struct ost_mgr_bucket *bucket;
    int64_t begin;
} ost_mgr_member;

/* The members of one buffer, in the order of the model's parameters. The buffer has them in reverse. */
typedef struct ost_mgr_buffer {
    int chained;
    int group; /* dp_group_idx */
    int index; /* gbuf_idx */
    ost_mgr_member *members;
    size_t count;
} ost_mgr_buffer;

typedef struct ost_mgr_buffers {
    ost_mgr_buffer *items;
    size_t count, capacity;
} ost_mgr_buffers;

/* It sets the reader's `unread` where the arguments do not fit the weights. `most_members` is what the files have room
 * for, and `optimizers` the length of their chain. */
OST_FALLIBLE ost_mgr_derive_buffers(ost_mgr_reader *reader, size_t most_members, int optimizers,
                                    ost_mgr_buffers *buffers, optstate_error *error);
/* The box of the weight that is the member, or one of the two if it is gated. */
ost_box ost_mgr_member_box(const ost_mgr_member *member, int half);

#endif
