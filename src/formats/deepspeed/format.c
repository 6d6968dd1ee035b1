#include "formats/deepspeed/deepspeed.h"

const ost_format ost_format_deepspeed = {
    .name = "deepspeed",
    .holds = OST_HOLDS_TRAINING,
    .options = OST_TAKES_RANKS | OST_TAKES_ZERO,
    .casts_itself = true,
    .files = OST_WORDS("latest", "latest_universal", "zero_to_fp32.py", "zero_to_torch.py", "*_states.pt", "zero/*.pt",
                       "*/zero/*.pt", "*offloaded_tensors/*"),
    .part_names = OST_WORDS("*_model_states.pt", "*_optim_states.pt"),
    .has_tags = true,
    .probe = ost_deepspeed_probe,
    .read = ost_deepspeed_read,
    .write = ost_deepspeed_write,
};
