/* Holding a model in Hugging Face's layout against its config. */
#ifndef OST_TRAINING_LAYOUT_ARRANGE_H
#define OST_TRAINING_LAYOUT_ARRANGE_H

#include "training/layout/family.h"

/* Checks that the weights are those of the config, ties the head if the config does, and puts all in the order of the
 * modules. With `is_optional`, a model that does not fit the config is left as it is. */
OST_FALLIBLE ost_model_arrange(ost_model_rows *model, const ost_family *family, const ost_value *config,
                               bool is_optional, optstate_error *error);
/* Drops each OST_HF_EXPERT_BIAS that is all zeros. Any other changes what the model computes: it stays with
 * `may_stay`, and is an error without. */
OST_FALLIBLE ost_model_settle_expert_biases(ost_model_rows *model, bool may_stay, optstate_error *error);

#endif
