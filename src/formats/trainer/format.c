#include "formats/deepspeed/deepspeed.h"
#include "formats/hf/hf.h"
#include "formats/trainer/trainer.h"

const ost_format ost_format_trainer = {
    .name = "trainer",
    .holds = OST_HOLDS_TRAINING,
    .files = OST_WORDS("optimizer.pt", "optimizer.bin", "scheduler.pt", "scaler.pt", "rng_state*.pth",
                       "training_args.bin", OST_TRAINER_STATE_FILE),
    .part_folders = OST_WORDS("pytorch_model_fsdp*", "optimizer_*"),
    .wraps = (const ost_format *const[]){&ost_format_hf, &ost_format_deepspeed, NULL},
    .written_as = &ost_format_deepspeed,
    .probe = ost_trainer_probe,
    .read = ost_trainer_read,
    .write = ost_trainer_write,
};
