/* Which weight is which parameter of an indexed optimizer, by their shapes and the model's order. */
#ifndef OST_TRAINING_ORDER_H
#define OST_TRAINING_ORDER_H

#include "training/names.h"

/* Fills `keys`, one for each parameter, if each group's shapes fit the model's trainable tensors in order in exactly
 * one way. Masters must then round to their weights. Without masters, OST_ORDER_OF_FILES also asks that no other order
 * in which scripts hand over parameters fits as well. */
OST_FALLIBLE ost_fit_in_order(ost_state *state, const ost_optimizer *optimizer, const ost_model *model, ost_order order,
                              ost_value **keys, bool *fits, optstate_error *error);

#endif
