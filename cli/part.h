/* Which part of a shared conversion this process is. */
#ifndef OPTSTATE_CLI_PART_H
#define OPTSTATE_CLI_PART_H

#include "optstate/convert.h"

/* Takes "I/N". */
bool parse_part(const char *text, optstate_convert_options *options);
/* Asks the launcher where a job was given no part. */
optstate_status settle_part(optstate_convert_options *options, optstate_error *error);

#endif
