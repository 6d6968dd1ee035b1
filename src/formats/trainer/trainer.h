/* The checkpoint-<step> folders of the transformers Trainer: a model folder or a DeepSpeed checkpoint, with the
 * Trainer's own files beside it.
 *
 * trainer/lr_scheduler is scheduler.pt, and trainer/loss_scale is from scaler.pt. trainer/framework has the rest. */
#ifndef OST_FORMATS_TRAINER_H
#define OST_FORMATS_TRAINER_H

#include "formats/format.h"

#define OST_TRAINER_STATE_FILE "trainer_state.json"
/* Our writer's {"ranks": N}, where the copied training_args.bin and the ranks' files would tell another size. */
#define OST_TRAINER_RANKS_FILE "optstate_ranks.json"

extern const ost_format ost_format_trainer;

OST_FALLIBLE ost_trainer_probe(ost_arena *scratch, const ost_input *input, ost_bid *bid, optstate_error *error);
OST_FALLIBLE ost_trainer_read(ost_state *state, const ost_input *input, optstate_error *error);
OST_FALLIBLE ost_trainer_find_cut(ost_arena *scratch, const ost_saved_folder *folder, ost_cut *cut,
                                  optstate_error *error);
OST_FALLIBLE ost_trainer_fit_names(ost_state *state, const ost_value **names, optstate_error *error);
OST_FALLIBLE ost_trainer_find_names(ost_state *state, const char *assets, optstate_error *error);
/* Whether a Trainer saved the state, in whatever format it is now. */
bool ost_trainer_is_its_run(const ost_state *state);
OST_FALLIBLE ost_trainer_prepare(ost_state *state, const optstate_convert_options *options, optstate_error *error);
OST_FALLIBLE ost_trainer_write_deepspeed(ost_state *state, const optstate_convert_options *options, ost_output *output,
                                         optstate_error *error);
OST_FALLIBLE ost_trainer_write(ost_state *state, const optstate_convert_options *options, ost_output *output,
                               optstate_error *error);

/* How many ranks write into the folder, by its pickled TrainingArguments. 0 if they do not say. */
OST_FALLIBLE ost_trainer_read_world_size(ost_arena *scratch, const char *folder, int64_t *ranks, optstate_error *error);
/* Whether `name` is that of a rank's RNG file, and of which. */
bool ost_trainer_is_rng_file(const char *name, int *rank);

#endif
