/* optstate average. */
#ifndef OST_TRAINING_EDIT_AVERAGE_H
#define OST_TRAINING_EDIT_AVERAGE_H

#include "training/training.h"

typedef struct ost_average {
    ost_state *const *earlier; /* finished states, which must outlive the result */
    size_t earlier_count;
    const double *coefficients; /* one for each of them and one for the last state; NULL for equal ones */
    optstate_dtype dtype;       /* of the result, if it is not that of the last state's weights */
    bool keeps_master_dtype;    /* without `dtype`: a weight that has a master gets the master's */
    bool takes_dropped_masters; /* that --include or --exclude left out */
} ost_average;

/* Makes the weights of `last` the mean of all, taken from masters where there are any, and drops the rest of it. */
OST_FALLIBLE ost_edit_average(ost_state *last, const ost_average *average, bool *has_masters, optstate_error *error);

#endif
