/* A convert or an average as its arguments describe it. The command and the Python package both run this. */
#ifndef OPTSTATE_CLI_CONVERSION_H
#define OPTSTATE_CLI_CONVERSION_H

#include "arguments.h"

/* Start from {0}, and release it after a failure too. */
typedef struct conversion {
    optstate_state *state; /* of the last source; it has the warnings. NULL if that was not opened */
    const optstate_value *files;
    int parts_left;
    optstate_state **earlier;
    size_t earlier_count;
    optstate_state *like;
    optstate_state *lora_base;
} conversion;

optstate_status conversion_open(const arguments *given, conversion *job, optstate_error *error);
optstate_status conversion_run(const arguments *given, optstate_work_options work, conversion *job,
                               optstate_error *error);
void conversion_release(conversion *job);

#endif
