/* Which shares go into one shard. A later save reuses only whole shards, so what is likely to stay as it is gets shards
 * of its own. A wrong guess costs room, and never a wrong byte. */
#ifndef OST_NATIVE_DEAL_H
#define OST_NATIVE_DEAL_H

#include "formats/native/part.h"

/* Lays out shards for the stable or the unstable shares that have no place yet. */
OST_FALLIBLE ost_part_deal(ost_part *part, bool unstable, bool for_reuse, ost_output *output, optstate_error *error);

#endif
