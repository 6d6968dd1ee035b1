/* torchtitan's checkpoints. A step is a plain DCP folder, so only its keys tell whose it is: weights at the top level,
 * a flattened `optimizer`, and an entry for each other object of the run.
 *
 * Those objects are under trainer/ by their own names, such as train_state, lr_scheduler and dataloader. */
#ifndef OST_FORMATS_TORCHTITAN_H
#define OST_FORMATS_TORCHTITAN_H

#include "base/name_list.h"
#include "formats/format.h"
#include "training/training.h"

#define OST_TITAN "torchtitan"
#define OST_TITAN_PROGRESS "train_state"
#define OST_TITAN_SCHEDULER "lr_scheduler"
#define OST_TITAN_LOADER "dataloader"
#define OST_TITAN_EMBEDDING "tok_embeddings.weight"
/* Of a step with more than weights: `objects` lists the run's objects, and `nests_model` says that the weights lay
 * under `model`, as up to release 0.1. */
#define OST_TITAN_FRAMEWORK OST_TRAINER "/framework/" OST_TITAN

typedef struct ost_titan_job {
    ost_state *state;
    ost_arena *arena;
    ost_state *like;      /* or NULL */
    const ost_value *own; /* OST_TITAN_FRAMEWORK, if the source is a run of torchtitan's */
    ost_value *root;      /* what is written */
} ost_titan_job;

/* read.c */
/* Whether the tree is as torchtitan stores it. */
bool ost_titan_is_its_run(const ost_state *state);
OST_FALLIBLE ost_titan_adopt(ost_state *state, optstate_error *error);
/* An entry of a model that no optimizer trains. */
bool ost_titan_is_buffer(const char *name);
/* The entry of the output layer under either of its names, or NULL. */
ost_value *ost_titan_head(const ost_value *weights);

/* steps.c */
OST_FALLIBLE ost_titan_find_step(ost_arena *arena, const char *folder, ost_found_step *found, optstate_error *error);
OST_FALLIBLE ost_titan_place(ost_state *state, const char **destination, optstate_error *error);

/* write.c */
OST_FALLIBLE ost_titan_prepare(ost_state *state, const optstate_convert_options *options, optstate_error *error);
OST_FALLIBLE ost_titan_write(ost_state *state, const optstate_convert_options *options, ost_output *output,
                             optstate_error *error);

/* write_model.c */
/* Lists each key that `map` has and `other` has in none of its layers, buffers aside. */
OST_FALLIBLE ost_titan_list_lacking(ost_arena *arena, const ost_value *map, const ost_value *other,
                                    ost_name_list *names, optstate_error *error);
/* Gives the state torchtitan's names, and every entry that the live model asks for. */
OST_FALLIBLE ost_titan_settle_model(const ost_titan_job *job, optstate_error *error);

/* write_optimizer.c */
OST_FALLIBLE ost_titan_add_optimizer(const ost_titan_job *job, const ost_optimizer *optimizer, optstate_error *error);

/* write_progress.c */
/* The count of steps that the run goes on from. */
OST_FALLIBLE ost_titan_count_steps(ost_state *state, const ost_optimizer *optimizer, int64_t *step,
                                   optstate_error *error);
OST_FALLIBLE ost_titan_add_progress(const ost_titan_job *job, const ost_optimizer *optimizer, optstate_error *error);

#endif
