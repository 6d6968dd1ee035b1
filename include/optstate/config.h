/* Which optimizer a training config asks for: DeepSpeed's JSON or Hjson, or ArcticTraining's YAML. */
#ifndef OPTSTATE_CONFIG_H
#define OPTSTATE_CONFIG_H

#include "optstate/value.h"

typedef struct optstate_config optstate_config;

/* A config that cannot run, such as one that offloads a device-only optimizer, is OPTSTATE_BAD_ARGUMENT. */
OPTSTATE_FALLIBLE optstate_config_open(const char *path, optstate_config **config, optstate_error *error);
/* The same for `size` bytes of text. `name` is what messages call it; its ending, if any, tells the syntax. */
OPTSTATE_FALLIBLE optstate_config_parse(const char *name, const void *text, size_t size, optstate_config **config,
                                        optstate_error *error);
OPTSTATE_API void optstate_config_close(optstate_config *config);

/* A map that belongs to `config`. What the file leaves to its trainer is the string "auto"; what does not apply is
 * None. "optimizer"        the algorithm, in lower case: "adamw", "adam", "sgd", "adagrad", "lion", ...
 *   "implementation"   "cpu" or "device"
 *   "offload"          "none", "cpu" or "nvme", with the folder in "offload_dir"
 *   "zero_stage", "lr", "betas", "eps", "weight_decay", "max_grad_norm"
 *   "options"          a map of the algorithm's other arguments, such as momentum and bias_correction
 *   "no_decay"         a list: a parameter whose name holds one of these strings gets no weight decay
 *   "dialect"          "deepspeed" or "arctic"
 *   "reason"           a sentence on why this optimizer runs
 *   "not_honoured"     a list of the keys that an optimizer made from this does not act on
 *   "warnings"         a list of strings
 */
OPTSTATE_API const optstate_value *optstate_config_choice(const optstate_config *config);

#endif
