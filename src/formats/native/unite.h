/* Uniting the part records of a save into its manifest. */
#ifndef OST_NATIVE_UNITE_H
#define OST_NATIVE_UNITE_H

#include "formats/native/manifest.h"

/* Reads every rank's record, and checks that they agree and cover their tensors. `manifest` gets the shards, and `out`,
 * which is empty, the encoded whole. */
OST_FALLIBLE ost_parts_unite(ost_arena *arena, const char *folder, const optstate_save_options *options,
                             ost_manifest *manifest, ost_buffer *out, optstate_error *error);

#endif
