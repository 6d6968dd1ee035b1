/* Writing a checkpoint that Megatron resumes from on any layout. */
#ifndef OST_MEGATRON_WRITE_H
#define OST_MEGATRON_WRITE_H

#include "formats/format.h"

OST_FALLIBLE ost_megatron_place(ost_state *state, const char **destination, optstate_error *error);
OST_FALLIBLE ost_megatron_write(ost_state *state, const optstate_convert_options *options, ost_output *output,
                                optstate_error *error);

#endif
