/* Taking over the shards of an earlier checkpoint whose every block has the digest of the live bytes. Whatever cannot
 * be read, linked or proved is written, so no failure here but that of memory or a cancellation fails the save. */
#ifndef OST_NATIVE_REUSE_H
#define OST_NATIVE_REUSE_H

#include "formats/native/part.h"

/* Lays out those shards in `output`, and leaves out of it the ones that it has put into `folder`. The other stable
 * shares get their outlook. */
OST_FALLIBLE ost_part_reuse(ost_part *part, const optstate_reuse *reuse, const char *folder, ost_output *output,
                            optstate_error *error);
/* Call it once the shards are in `folder`. */
void ost_part_remember_uploads(ost_part *part, const char *folder);

#endif
