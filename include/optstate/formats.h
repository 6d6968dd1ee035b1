/* The checkpoint formats that this build knows. */
#ifndef OPTSTATE_FORMATS_H
#define OPTSTATE_FORMATS_H

#include "optstate/base.h"

/* Each format that is read, by the name that optstate_state_format gives it; NULL past the last. */
OPTSTATE_API const char *optstate_format_name(size_t index);
/* Whether optstate_convert takes that name as its target. */
OPTSTATE_API bool optstate_format_is_written(const char *name);

#endif
