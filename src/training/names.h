/* Giving names to optimizer state that is kept by index, as optimizer.state_dict() gives it. Those that take no
 * optimizer work on the one that ost_training_choose_optimizer gives, and do nothing unless it is indexed. */
#ifndef OST_TRAINING_NAMES_H
#define OST_TRAINING_NAMES_H

#include "training/training.h"

/* What --names takes in place of a file. */
#define OST_NAMES_IN_ORDER "model-order"

typedef enum ost_order {
    OST_ORDER_OF_FILES, /* whatever the files show of the order in which the optimizer got its parameters */
    OST_ORDER_OF_MODEL, /* each group is known to have them in the model's order */
} ost_order;

/* Gives each parameter its `weight_key`, and its `model` and `weight` unless several models have that key, without
 * changing the tree. The groups' `param_names` say; or else each group's shapes must fit a model's trainable tensors,
 * in order, in exactly one way. */
OST_FALLIBLE ost_optimizer_match_weights(ost_state *state, const ost_training *training, ost_optimizer *optimizer,
                                         ost_order order, bool *is_matched, optstate_error *error);
/* The same, and puts the names in the tree. If they are not found the indices stay, and that is no error. */
OST_FALLIBLE ost_optimizer_try_names(ost_state *state, const ost_training *training, ost_optimizer *optimizer,
                                     ost_order order, optstate_error *error);
/* The same, or the error that asks for --names on behalf of `target`. */
OST_FALLIBLE ost_optimizer_need_names(ost_state *state, const ost_training *training, ost_optimizer *optimizer,
                                      const char *target, optstate_error *error);

/* Gives index n the nth of `names`, a list of strings, after checking their count and, where the state has a model,
 * that each is in it with the shape of its optimizer state. */
OST_FALLIBLE ost_optimizer_bind_names(ost_state *state, const ost_value *names, optstate_error *error);
/* For --names model-order: the user's word that the order is the model's. */
OST_FALLIBLE ost_optimizer_name_in_order(ost_state *state, optstate_error *error);
/* For a reader whose trainer hands the parameters over in the model's order. It warns where it names them so. */
OST_FALLIBLE ost_optimizer_infer_names(ost_state *state, optstate_error *error);

#endif
