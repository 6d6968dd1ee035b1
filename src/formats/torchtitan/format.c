#include "formats/dcp/dcp.h"
#include "formats/torchtitan/torchtitan.h"

const ost_format ost_format_torchtitan = {
    .name = OST_TITAN,
    .holds = OST_HOLDS_TRAINING,
    .options = OST_TAKES_LIKE,
    .casts_itself = true,
    .wraps = (const ost_format *const[]){&ost_format_dcp, NULL},
    .is_its_run = ost_titan_is_its_run,
    .adopt = ost_titan_adopt,
    .find_step = ost_titan_find_step,
    .place = ost_titan_place,
    .prepare = ost_titan_prepare,
    .write = ost_titan_write,
};
