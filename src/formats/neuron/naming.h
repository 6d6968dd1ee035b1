/* Which stored parameter each optimizer index stands for. The files do not say. */
#ifndef OST_FORMATS_NEURON_NAMING_H
#define OST_FORMATS_NEURON_NAMING_H

#include "state/tensor.h"

/* A key of our own in a stage's metadata: the names by index, written only where they could not be inferred. */
#define OST_NEURON_NAMES_KEY "optimizer_parameter_names"

/* `parameters` maps each name to one rank's tensor, in the model's order. `groups` has a list for each group, of each
 * member's shape on that rank, or None where it is unknown. `names` gets one list for all groups, or NULL unless the
 * shapes fit in exactly one way, or fit the trainer's rule: decayed parameters, then biases and norms. */
OST_FALLIBLE ost_neuron_infer_names(ost_arena *arena, const ost_value *parameters, const ost_value *groups,
                                    ost_value **names, optstate_error *error);

/* Whether a tensor has the shape that a list gives. None fits any. */
bool ost_neuron_shape_fits(const ost_tensor *tensor, const ost_value *shape);

#endif
