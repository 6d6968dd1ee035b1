/* Writing a state in any format. */
#ifndef OPTSTATE_CONVERT_H
#define OPTSTATE_CONVERT_H

#include "optstate/state.h"

typedef struct optstate_convert_options {
    const char *format; /* "native" by default, or "safetensors" where the destination ends in .safetensors */
    int dp;             /* the source's by default, as are tp, pp and stage */
    int tp;
    int stage;
    const char *config_file; /* the target's DeepSpeed config */
    optstate_dtype dtype;    /* for the floating tensors under model/ */
    bool weights_from_master;
    uint64_t max_shard_bytes;
    bool force;         /* replace a checkpoint at the destination, once the new one is whole */
    bool dry_run;       /* plan, and write nothing */
    bool ignore_crcs;   /* convert zip entries whose CRC shows them to be damaged */
    bool trust_objects; /* for torch and dcp: write pickled objects of any class, whose code their loader will run */
    bool ignore_checks; /* convert a state that optstate_verify finds fault with for another reason */
    optstate_work_options work;
    int pp;
    /* An open checkpoint of the target trainer, for what the source cannot know. Close it after the converted state. */
    optstate_state *like;
    const char *assets_folder; /* for hf and trainer: where the model's config and tokenizer are */
    /* With a `job`, `parts` processes that see the same storage share the conversion, in any order. Each makes the same
     * call but for `part`, which counts from 0. The last to end publishes the result. */
    const char *job;
    int part;
    int parts;
    int *parts_left; /* if not NULL, gets how many have still to end: 0 once the result is there */
    bool compress;   /* for native */
    /* These states are borrowed, may be changed, and are closed after the converted one. With either, the result holds
     * only weights. */
    optstate_state *const
        *averaged; /* the weights become the mean of theirs and the converted state's, which is last */
    size_t averaged_count;
    const double *coefficients; /* of a weighted mean: `averaged_count` + 1 numbers, whose sum is above zero */
    optstate_state *lora_base;  /* the converted state is a LoRA adapter, and is merged into this model */
} optstate_convert_options;

/* Writes `state` to `destination`. It may change the state's tree, and adds to its warnings what the target cannot
 * hold. `files`, if not NULL, gets a map from each file's name to its size, which belongs to the state. A part
 * that does not publish lists what it may have a share in. */
OPTSTATE_FALLIBLE optstate_convert(optstate_state *state, const char *destination,
                                   const optstate_convert_options *options, const optstate_value **files,
                                   optstate_error *error);

#endif
