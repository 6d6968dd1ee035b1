#include "formats/deepspeed/deepspeed.h"

const ost_format ost_format_deepspeed = {
    .name = "deepspeed", .probe = ost_deepspeed_probe, .read = ost_deepspeed_read, .write = ost_deepspeed_write};
