#include "formats/accelerate/accelerate.h"
#include "formats/deepspeed/deepspeed.h"
#include "formats/hf/hf.h"
#include "formats/trainer/trainer.h"

const ost_format ost_format_trainer = {
    .name = "trainer",
    .holds = OST_HOLDS_TRAINING,
    .has_hf_names = true,
    .options = OST_TAKES_RANKS | OST_TAKES_SHARDS | OST_TAKES_LIKE | OST_TAKES_ASSETS,
    .casts_itself = true,
    .loads_live_names = true,
    .dates_ranks = true,
    .files = OST_WORDS(OST_ACCELERATE_FSDP_WEIGHTS, OST_ACCELERATE_SHARDED(OST_ACCELERATE_SHARDED_WEIGHTS)),
    .run_files = OST_WORDS("optimizer.pt", "optimizer.bin", "scheduler.pt", "scaler.pt", "rng_state.pth",
                           "rng_state_#.pth", OST_TRAINER_STATE_FILE, OST_TRAINER_RANKS_FILE,
                           OST_ACCELERATE_SHARDED(OST_ACCELERATE_SHARDED_OPTIMIZER)),
    .wraps = (const ost_format *const[]){&ost_format_hf, &ost_format_deepspeed, NULL},
    .written_as = &ost_format_deepspeed,
    .options_as = OST_TAKES_ASSETS,
    .is_its_run = ost_trainer_is_its_run,
    .end_file = OST_TRAINER_STATE_FILE,
    .find_cut = ost_trainer_find_cut,
    .probe = ost_trainer_probe,
    .read = ost_trainer_read,
    .fit_names = ost_trainer_fit_names,
    .find_names = ost_trainer_find_names,
    .prepare = ost_trainer_prepare,
    .write = ost_trainer_write,
    .write_as = ost_trainer_write_deepspeed,
};
