/* The transformation specs that optimum-neuron's models would have at a tensor-parallel size. */
#ifndef OST_FORMATS_NEURON_SPECS_H
#define OST_FORMATS_NEURON_SPECS_H

#include "base/value.h"

/* `weights` maps the names of one stage to tensors. `config` is the model's config.json, or NULL; it gives the head
 * counts, and `fuse_qkv`, of attention layers whose attributes do not. `specs` gets the list that the metadata holds.
 */
OST_FALLIBLE ost_neuron_make_specs(ost_arena *arena, const ost_value *weights, const ost_value *config, int tp,
                                   ost_value **specs, optstate_error *error);

#endif
