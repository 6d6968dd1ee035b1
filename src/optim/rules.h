/* From a group's settings to the constants of one step. */
#ifndef OST_OPTIM_RULES_H
#define OST_OPTIM_RULES_H

#include "kernels/update.h"
#include "optstate/optim.h"

OST_FALLIBLE ost_optim_check_group(const optstate_optim_group *group, size_t index, optstate_error *error);
/* `step` counts from 1. */
ost_update_factors ost_optim_factors(const optstate_optim_group *group, double step, double grad_factor);

#endif
