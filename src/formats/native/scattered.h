/* A checkpoint whose shards lie on several hosts. */
#ifndef OST_NATIVE_SCATTERED_H
#define OST_NATIVE_SCATTERED_H

#include "formats/native/manifest.h"
#include "state/state.h"

/* Has each shard read from its copies. None is looked at yet: the checksums of its blocks prove it to be the shard. */
OST_FALLIBLE ost_attach_copies(ost_state *state, const ost_manifest *manifest, const optstate_copy *copies,
                               size_t count, optstate_error *error);

#endif
