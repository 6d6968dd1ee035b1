#include "formats/dcp/dcp.h"
#include "formats/megatron/megatron.h"
#include "formats/megatron/write/write.h"
#include "training/remainder.h"

const ost_format ost_format_megatron = {
    .name = "megatron",
    .holds = OST_HOLDS_TRAINING,
    .options = OST_TAKES_RANKS | OST_TAKES_PIPELINE | OST_TAKES_LIKE,
    .casts_itself = true,
    .dates_ranks = true,
    .files = OST_WORDS(OST_MEGATRON_TRACKER),
    .inner_files =
        OST_WORDS(OST_DCP_METADATA, OST_DCP_DATA, OST_MEGATRON_MARKER, OST_MEGATRON_COMMON_FILE, OST_REMAINDER_FILE),
    .marks = OST_WORDS("integrity.json"),
    .lone_hint = "the folder of its step",
    .part_names = OST_WORDS("model_optim_rng.pt", "distrib_optim.pt"),
    .wraps = (const ost_format *const[]){&ost_format_dcp, NULL},
    .end_file = OST_MEGATRON_MARKER,
    .find_cut = ost_megatron_find_cut,
    .probe = ost_megatron_probe,
    .read = ost_megatron_read,
    .place = ost_megatron_place,
    .write = ost_megatron_write,
};
