/* PaddlePaddle's distributed checkpoints and paddle.save files; docs/paddle.md describes them. */
#ifndef OST_FORMATS_PADDLE_PADDLE_H
#define OST_FORMATS_PADDLE_PADDLE_H

#include "formats/format.h"

#define OST_PADDLE_NAME_TABLE "StructuredToParameterName@@"
#define OST_PADDLE_BETA1_POWER "beta1_pow_acc"
#define OST_PADDLE_BETA2_POWER "beta2_pow_acc"

/* Attributes: the tuple of nested keys that a tensor was saved under, and a weight's generated name ("linear_0.w_0").
 */
#define OST_ATTR_PADDLE_KEY "paddle.key"
#define OST_ATTR_PADDLE_NAME "paddle.name"

/* In the remainder (training/remainder.h): the object optstate.InPaddleFiles(path) stands for the tensor of that path.
 */
#define OST_PADDLE_STAND_IN "InPaddleFiles"

/* A leaf of the dictionary that was saved. */
typedef struct ost_paddle_entry {
    ost_value *path; /* a tuple of one or more strings */
    ost_value *value;
    ost_value *generated_name; /* a string, or NULL */
} ost_paddle_entry;

typedef struct ost_paddle_entries {
    ost_paddle_entry *items;
    size_t count;
    size_t capacity;
} ost_paddle_entries;

/* The dictionary of a pickle that paddle.save wrote, with arrays that it cut up joined again. */
OST_FALLIBLE ost_paddle_load(ost_state *state, const char *path, ost_value **root, optstate_error *error);
/* Sets `tensor` to NULL unless the value is one in any of Paddle's forms. uint16 stands for bf16. `name` is only set
 * by the form that has one. */
OST_FALLIBLE ost_paddle_tensor(ost_arena *arena, const ost_value *value, ost_tensor **tensor, ost_value **name,
                               optstate_error *error);

OST_FALLIBLE ost_paddle_read_file(ost_state *state, const char *path, ost_paddle_entries *entries,
                                  optstate_error *error);
/* The highest id among a distributed checkpoint's files, or -1 if the folder has none. */
int ost_paddle_newest_id(const ost_value *folder_entries);
OST_FALLIBLE ost_paddle_read_distributed(ost_state *state, const ost_input *input, ost_paddle_entries *entries,
                                         optstate_error *error);

/* Sorts the entries into model/, optimizer/state/ and trainer/. */
OST_FALLIBLE ost_paddle_present(ost_state *state, const ost_paddle_entries *entries, optstate_error *error);
/* Whether a tensor under this flat key is read as optimizer state. */
bool ost_paddle_is_state_key(const char *key);
/* Paddle's accumulator for one of PyTorch's states, among the parameter's `states`, or NULL. */
const char *ost_paddle_accumulator(const char *state_name, const ost_value *states);

/* Adds each parameter's step where `settings` give the betas, and warns where it cannot. */
OST_FALLIBLE ost_paddle_recover_steps(ost_state *state, const ost_value *settings, optstate_error *error);
/* The power that Paddle holds after that many steps. */
double ost_paddle_beta_power(double beta, int64_t step, optstate_dtype dtype);

OST_FALLIBLE ost_paddle_write(ost_state *state, const optstate_convert_options *options, ost_output *output,
                              optstate_error *error);

#endif
