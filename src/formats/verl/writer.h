/* Writing one role's folder. */
#ifndef OST_FORMATS_VERL_WRITER_H
#define OST_FORMATS_VERL_WRITER_H

#include "formats/verl/verl.h"

typedef struct ost_verl_writer {
    ost_state *state;
    ost_arena *arena;
    const optstate_convert_options *options;
    const char *name;   /* of the role; NULL for the first */
    const char *prefix; /* of its names: "", or "critic/" */
    const char *folder; /* of its files: "", or a path and a '/' */
    const ost_value *root;
    const ost_value *facts;
    bool is_from_verl;

    /* target.c */
    int ranks;
    int shards;
    bool is_fsdp2;
    bool is_flat;
    ost_verl_wrapping wrapping; /* of FSDP1, flat or not */
    const ost_value *dialect;
    int64_t alignment;     /* of an original parameter inside its flat one, in elements */
    ost_value *weights;    /* in module order */
    ost_value *parameters; /* of those: no buffer, and no second name of a tie */
    ost_value *firsts;     /* from such a second name to the first */

    /* write_optimizer.c */
    const ost_value *states; /* by name */
    ost_value *group;        /* with its indices; NULL without an optimizer */
    ost_value *units;        /* what each index stands for */
    const ost_value *indices;
    ost_value *places; /* of the original parameters */

    ost_value *scheduler; /* or NULL */
} ost_verl_writer;

/* How to pass a setting of verl's, for messages. */
#define OST_VERL_SET "--set '" OST_VERL_FACTS "/"

OST_FALLIBLE ost_verl_choose_target(ost_verl_writer *role, optstate_error *error);
OST_FALLIBLE ost_verl_plan_optimizer(ost_verl_writer *role, optstate_error *error);
/* The rank's optimizer.state_dict(). `dtensors` says which rank that is, and where memory comes from. */
struct ost_dtensor_writer;
OST_FALLIBLE ost_verl_rank_optimizer(const ost_verl_writer *role, struct ost_dtensor_writer *dtensors,
                                     ost_value **saved, optstate_error *error);
/* The three files of each rank. */
OST_FALLIBLE ost_verl_write_ranks(ost_verl_writer *role, ost_output *output, optstate_error *error);
/* data.pt or each rank's data_RANK.pt, in `folder`. */
OST_FALLIBLE ost_verl_write_data(const ost_verl_writer *first, const char *folder, ost_output *output,
                                 optstate_error *error);

#endif
