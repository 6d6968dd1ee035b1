/* The rules of a --plan file, which supply what a checkpoint does not record. docs/plans.md describes them:
 *
 *   {"split": {"*.qkv.weight": 0, "*norm*": null}, "fuse": {"*.qkv.weight": [4, 1, 1]}, "transpose": ["*.fc.weight"],
 *    "role": {"*.mask": "buffer"}, "tie": {"head.weight": "embed.weight"}, "rename": {"encoder.*": "enc.*"}}
 *
 * Globs match a weight's key in the source's state dict, and the first match counts. `plan` may be NULL.
 */
#ifndef OST_TRAINING_RULES_H
#define OST_TRAINING_RULES_H

#include "state/state.h"
#include "training/split.h"

/* Refuses a parsed file that is no plan. The other functions rely on it. The caller adds the file's name. */
OST_FALLIBLE ost_rules_check(const ost_value *plan, optstate_error *error);

/* The position of the first glob that matches `weight` among the rules of one kind ("split"), or -1. */
int64_t ost_rules_find(const ost_value *plan, const char *kind, const char *weight);

/* For a reader: the split that the files record, with what it lacks taken from the plan. */
ost_split ost_rules_split(const ost_value *plan, const char *weight, ost_split recorded);

/* For a reader or writer that found splits unknown: sets the error, which lists the tensors and shows the rules to
 * write. `weights` maps each name to a tensor, whole or one rank's part. The status is OPTSTATE_BAD_ARGUMENT. */
void ost_rules_explain_missing(const ost_value *weights, optstate_error *error);
#define OST_FAIL_NO_SPLIT(weights, error) (ost_rules_explain_missing(weights, error), OPTSTATE_BAD_ARGUMENT)

#endif
