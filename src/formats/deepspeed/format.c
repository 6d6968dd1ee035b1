#include "formats/deepspeed/deepspeed.h"

const ost_format ost_format_deepspeed = {
    .name = "deepspeed",
    .holds = OST_HOLDS_TRAINING,
    .options = OST_TAKES_RANKS | OST_TAKES_ZERO,
    .casts_itself = true,
    .loads_live_names = true,
    .dates_ranks = true,
    .files = OST_WORDS("latest", "latest_universal"),
    .inner_files = OST_WORDS(
        "mp_rank_#_model_states.pt", "zero_pp_rank_#_mp_rank_#*_states.pt", "bf16_zero_pp_rank_#_mp_rank_#*_states.pt",
        "fp16_zero_pp_rank_#_mp_rank_#*_states.pt", "layer_#*model_states.pt", "expert_#_mp_rank_#_model_states.pt",
        "expp_rank_#_mp_rank_#_optim_states.pt", "zero/*.pt", "zero/*/*.pt", "offloaded_tensors/*/*.swp"),
    .lone_hint = "the folder of its tag",
    .part_names = OST_WORDS("*_model_states.pt", "*_optim_states.pt"),
    .probe = ost_deepspeed_probe,
    .read = ost_deepspeed_read,
    .write = ost_deepspeed_write,
};
