#include "formats/trainer/trainer.h"

const ost_format ost_format_trainer = {
    .name = "trainer", .probe = ost_trainer_probe, .read = ost_trainer_read, .write = ost_trainer_write};
