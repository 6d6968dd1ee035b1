/* One part of a conversion that several processes share.
 *
 * Every part makes the same plan, and writes its share of the files into one hidden folder. The part that finds the
 * records of all checks the source's CRCs from what they have read, writes the markers, and publishes the folder. */
#ifndef OST_RUN_CONVERT_PART_H
#define OST_RUN_CONVERT_PART_H

#include "run/conversion.h"

/* Also sets `*may_replace` where what lies at the destination is the job's own, from a part that died. */
OST_FALLIBLE ost_part_check_options(ost_state *state, const char *destination, const optstate_convert_options *options,
                                    bool *may_replace, optstate_error *error);
/* The size of file that lets the parts take equal shares of so many bytes. */
uint64_t ost_part_file_bytes(const optstate_convert_options *options, uint64_t total_bytes);
/* `saved_bytes` is the size of the state, for a format that commits in place. Any other has its `output`. */
OST_FALLIBLE ost_convert_part(ost_conversion *job, uint64_t saved_bytes, optstate_error *error);

#endif
