#include "formats/verl/verl.h"
#include "training/remainder.h"

/* The only rank's file is whole. */
static bool is_rank_file(const char *name) {
    ost_verl_file kind;
    int ranks = 0, rank = 0;
    return ost_verl_parse_name(name, &kind, &ranks, &rank) && ranks > 1;
}

#define IN_STEP(name) name, OST_VERL_STEP "#/" name
#define IN_ROLE(name) IN_STEP(name), IN_STEP("actor/" name), IN_STEP("critic/" name)
#define OF_RANKS(kind) IN_ROLE(kind "_world_size_#_rank_#.pt")

const ost_format ost_format_verl = {
    .name = "verl",
    .holds = OST_HOLDS_TRAINING,
    .has_hf_names = true,
    .options = OST_TAKES_RANKS | OST_TAKES_LIKE | OST_TAKES_ASSETS,
    .is_rank_file = is_rank_file,
    .files = OST_WORDS(OF_RANKS("model"), IN_ROLE(OST_VERL_FSDP_CONFIG), IN_ROLE(OST_VERL_LORA_META),
                       IN_ROLE(OST_VERL_HF_FOLDER "/*"), IN_ROLE(""), OST_VERL_TRACKER),
    .run_files = OST_WORDS(OF_RANKS("optim"), OF_RANKS("extra_state"), IN_STEP(OST_VERL_DATA),
                           IN_STEP(OST_VERL_RANK_DATA), IN_STEP(OST_REMAINDER_FILE)),
    .marks = OST_WORDS(OST_VERL_TRACKER),
    .second_save = ost_verl_second_step,
    .end_file = OST_VERL_DATA,
    .find_cut = ost_verl_find_cut,
    .probe = ost_verl_probe,
    .read = ost_verl_read,
    .prepare = ost_verl_prepare,
    .write = ost_verl_write,
};
