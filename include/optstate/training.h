/* What a state means: which branches are models and optimizers, whose state is whose, and which optimizer ran.
 *
 * A save records it. Of files without a record it is worked out from evidence, and what they do not prove is unknown.
 * Answers belong to the state, and hold until its tree is changed.
 */
#ifndef OPTSTATE_TRAINING_H
#define OPTSTATE_TRAINING_H

#include "optstate/state.h"

/* Kinds of optimizer. */

typedef enum optstate_state_shape {
    OPTSTATE_LIKE_WEIGHT = 0, /* one element for each of the weight's */
    OPTSTATE_SCALAR = 1,
    OPTSTATE_FACTORED = 2,
    OPTSTATE_BLOCK_QUANTIZED = 3,
} optstate_state_shape;

typedef struct optstate_kind_state {
    const char *name;
    optstate_state_shape shape;
    bool optional;          /* otherwise each parameter that has stepped has it, */
    const char *enabled_by; /* or, if this is set, each whose group has this field, not false or 0 */
    bool never_negative;
    bool may_stay_zero; /* otherwise a gradient leaves its mark on it */
} optstate_kind_state;

typedef struct optstate_optimizer_kind {
    const char *name;                  /* "adamw" */
    const char *torch_class;           /* its class in torch.optim, or NULL */
    const optstate_kind_state *states; /* beside `step` and `master`; the last has no name */
    const char *const *settings;       /* the group fields that tell it from other kinds; each list ends with NULL */
    const char *const *options;        /* those that it may have too */
    const char *const *run_settings;   /* those that its class needs and only the run can know, such as lr */
    const char *const *switches;       /* those that its class needs, and whose absence means "off" */
    bool counts_steps;                 /* the step count enters its update */
} optstate_optimizer_kind;

/* NULL past the last, and for a name that no kind has. */
OPTSTATE_API const optstate_optimizer_kind *optstate_optimizer_kind_at(size_t index);
OPTSTATE_API const optstate_optimizer_kind *optstate_optimizer_kind_named(const char *name);

/* Recording, for a save. Names are full names. A save unites the ranks' records. */

typedef struct optstate_optimizer_class {
    const char *kind; /* NULL unless its update is known to be that kind's. A class's name proves nothing */
    const char *name; /* of the class; may be NULL */
    const char *const
        *fields; /* the group fields that it reads, ending with NULL; only optstate_optimizer_check asks */
} optstate_optimizer_class;

OPTSTATE_FALLIBLE optstate_state_record_model(optstate_state *state, const char *name, optstate_error *error);
/* The optimizer's parameter KEY is the weight `model`/KEY. With no `model`, that is left to the evidence. */
OPTSTATE_FALLIBLE optstate_state_record_optimizer(optstate_state *state, const char *name,
                                                  const optstate_optimizer_class *ran, const char *model,
                                                  optstate_error *error);
/* The exceptions, as where one optimizer trains several models: its parameter `key` is the weight `weight`. */
OPTSTATE_FALLIBLE optstate_state_record_owner(optstate_state *state, const char *optimizer, const char *key,
                                              const char *weight, optstate_error *error);
/* Whose learning rates the scheduler `name` sets. */
OPTSTATE_FALLIBLE optstate_state_record_scheduler(optstate_state *state, const char *name, const char *optimizer,
                                                  optstate_error *error);

/* Asking. */

typedef struct optstate_optimizer_info {
    const char *name;                    /* of its branch; "" if it is the whole state */
    const optstate_optimizer_kind *kind; /* NULL if none fits */
    bool is_certain;                     /* false where "adamw" could be Adam, or a field is unknown to the kind */
    bool is_indexed;                     /* its state is kept by index, not by name */
    bool is_flattened;                   /* its keys are like state.fc.weight.exp_avg */
    const optstate_value *states;        /* a map from each parameter's key to its states, or NULL */
    const optstate_value *groups;        /* a list, or NULL */
    const char *class_name;              /* as recorded, or NULL */
} optstate_optimizer_info;

typedef struct optstate_training {
    const char *const *models; /* the name of each branch; "" for weights at the top level */
    size_t model_count;
    const optstate_optimizer_info *optimizers;
    size_t optimizer_count;
} optstate_training;

OPTSTATE_FALLIBLE optstate_state_training(optstate_state *state, optstate_training *training, optstate_error *error);
/* `masters` gets a map from the name of each weight that has a master, tied names included, to the master's name. */
OPTSTATE_FALLIBLE optstate_state_masters(optstate_state *state, const optstate_value **masters, optstate_error *error);
/* OPTSTATE_BAD_ARGUMENT, with the way out, unless `live` can go on from the state of the optimizer `name`. */
OPTSTATE_FALLIBLE optstate_optimizer_check(optstate_state *state, const char *name,
                                           const optstate_optimizer_class *live, optstate_error *error);

/* Choosing. These change the tree of an opened state, as the options `model` and `optimizer` do when it is opened.
 *
 * The branch `from` becomes `model`, or `to` ("optimizer" if NULL). An optimizer gets PyTorch's nested form. With no
 * `from`, it is the branch of the usual name or else the only one that fits. If several fit, the error lists them; if
 * none does, nothing changes. */
OPTSTATE_FALLIBLE optstate_state_take_model(optstate_state *state, const char *from, optstate_error *error);
OPTSTATE_FALLIBLE optstate_state_take_optimizer(optstate_state *state, const char *from, const char *to,
                                                optstate_error *error);

/* Loading into a model of transformers or PEFT, which save their weights under other names than they hold them. */

typedef struct optstate_live_adapter {
    const char *name;
    const char *peft_type; /* as adapter_config.json spells it: "LORA" */
} optstate_live_adapter;

typedef struct optstate_live_model {
    const char *const *keys;        /* of its state_dict(), without wrappers' prefixes; it ends with NULL */
    const char *const *model_types; /* of its config, and of those of its parts; the same, or NULL */
    const optstate_live_adapter *adapters;
    size_t adapter_count;
} optstate_live_model;

typedef struct optstate_model_fit {
    bool is_changed;
    /* NULL unless the weights are an adapter's file. Then, for each key, whether such a file leaves it out. */
    const bool *is_left_out;
} optstate_model_fit;

/* Gives the model at `branch`, and the optimizer state that has its names, the live model's names and shapes. What no
 * table maps stays as it is. */
OPTSTATE_FALLIBLE optstate_state_fit_model(optstate_state *state, const char *branch, const optstate_live_model *live,
                                           optstate_model_fit *fit, optstate_error *error);

#endif
