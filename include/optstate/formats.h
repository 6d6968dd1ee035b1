/* The checkpoint formats that this build knows. */
#ifndef OPTSTATE_FORMATS_H
#define OPTSTATE_FORMATS_H

#include "optstate/state.h"

/* Each format that is read, by the name that optstate_state_format gives it; NULL past the last. */
OPTSTATE_API const char *optstate_format_name(size_t index);
/* Whether optstate_convert takes that name as its target. */
OPTSTATE_API bool optstate_format_is_written(const char *name);

/* Reads the bytes of a torch.save as data, and runs nothing. The new state has a copy of them, and the result under
 * "value". A NumPy array becomes a tensor with the attribute "numpy". */
OPTSTATE_FALLIBLE optstate_torch_parse(const void *data, size_t size, optstate_state **state, optstate_error *error);

#endif
