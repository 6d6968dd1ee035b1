/* Model layouts: the names and shapes under which each trainer holds the same model. */
#ifndef OST_TRAINING_LAYOUT_LAYOUT_H
#define OST_TRAINING_LAYOUT_LAYOUT_H

#include "training/layout/rows.h"
#include "training/layout/sizes.h"

typedef enum ost_model_layout {
    OST_LAYOUT_HF,   /* what save_pretrained writes */
    OST_LAYOUT_LIVE, /* the state_dict() of a model of transformers 5 */
    OST_LAYOUT_MEGATRON,
    OST_LAYOUT_TORCHTITAN,
} ost_model_layout;

typedef struct ost_layout_target {
    ost_model_layout layout;
    /* Where a trainer has several spellings, those of these maps' keys are taken. Either may be NULL. */
    const ost_value *like_weights;
    const ost_value *like_states;
    bool weights_only;  /* the optimizers stay as they are, for a writer that has no use for them */
    bool needs_family;  /* refuse a model that nothing shows to be one of transformers', in place of passing it on */
    bool keeps_buffers; /* the result is no model, so a buffer that its family lacks may stay in it */
    const char *const *exclude; /* the globs of an --exclude that is yet to run, or NULL */
} ost_layout_target;

/* OST_LAYOUT_HF stands for any names but Megatron's and torchtitan's. */
OST_FALLIBLE ost_model_layout_of(ost_state *state, ost_model_layout *layout, optstate_error *error);

/* Brings the model, and the state and groups of its optimizers, from the layout that their names show into the
 * target's. Unless both are Hugging Face's, the weights of a known family come out in the order of its modules. A state
 * that is in that layout already stays as it is. It leaves the state unfinished. */
OST_FALLIBLE ost_edit_model_layout(ost_state *state, const ost_layout_target *target, optstate_error *error);
/* The same towards Hugging Face's layout, for rows that are not stored again. `config` may be NULL. */
OST_FALLIBLE ost_model_rows_to_hf(ost_model_rows *rows, const ost_value *config, optstate_error *error);
/* For a trainer that loads the state into a live model. Unless that `is_of_transformers`, it may as well be one that
 * has Megatron's or torchtitan's names, which then stay until a config.json says otherwise. */
OST_FALLIBLE ost_edit_for_live_model(ost_state *state, bool is_of_transformers, optstate_error *error);

#endif
