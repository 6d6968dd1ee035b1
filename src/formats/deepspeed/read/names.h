/* Which parameters lie in a flat buffer, or own an unnamed master. */
#ifndef OST_DEEPSPEED_NAMES_H
#define OST_DEEPSPEED_NAMES_H

#include "formats/deepspeed/read/ranks.h"

/* A flat buffer, as each expert-parallel rank holds it. Without experts there is one share, the buffer itself. */
typedef struct ost_dsr_shares {
    const ost_dsr_buffer *by_rank;
    int ep;
} ost_dsr_shares;

typedef struct ost_dsr_naming {
    ost_dsr_reader *reader;
    ost_dsr_part *part;
    int stage;
    const ost_dsr_optimizer *optimizer;
    const ost_dsr_shares *shares; /* for each buffer */
} ost_dsr_naming;

/* names.c */

/* For each buffer a map from name to shape, in the buffer's order, as today's param_shapes is. It comes from the
 * files where they record it, or else from --names, or else from the weights' values. */
OST_FALLIBLE ost_dsr_buffer_shapes(const ost_dsr_naming *naming, const ost_value **shapes, optstate_error *error);
bool ost_dsr_is_round_robin(const ost_dsr_reader *reader);
/* Where the optimizer's parameter `index` of `count` lies in a buffer that was dealt round-robin over `ranks`. */
size_t ost_dsr_round_robin_position(size_t index, size_t count, size_t ranks);

/* recover.c */

/* Works the buffers' members out from storage that the weights share, or else from their values. */
OST_FALLIBLE ost_dsr_recover_shapes(const ost_dsr_naming *naming, const ost_value *recorded, const ost_value **shapes,
                                    optstate_error *error);

#define OST_DSR_ASK_FOR_NAMES \
    "Pass --names FILE, a JSON list of the parameters' names in the optimizer's order, one group after another"

#endif
