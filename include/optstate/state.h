/* A state: an ordered tree of tensors and small values, opened from a checkpoint or built for a save.
 *
 * A leaf's name is its path joined with '/'; a '/' or '\' inside a key is escaped with '\'.
 */
#ifndef OPTSTATE_STATE_H
#define OPTSTATE_STATE_H

#include "optstate/tensor.h"

/* How the run that wrote a state was laid out; -1 where that is unknown. */
typedef struct optstate_layout {
    int ranks;
    int dp;
    int tp;
    int pp;
    int ep;
    int zero_stage;
} optstate_layout;

/* A copy of one shard of a native checkpoint that is scattered over hosts. */
typedef struct optstate_copy {
    const char *path;  /* it ends in the shard's name */
    const char *place; /* what optstate_state_report_reads counts it under */
} optstate_copy;

/* Each list ends with NULL and may itself be NULL. In a glob, '*' also matches '/'. */
typedef struct optstate_open_options {
    const char *const *include; /* keep only the leaves that match one of these globs */
    const char *const *exclude;
    const char *const *set; /* "GLOB=VALUE", the value in JSON */
    const char *names_file; /* a JSON list: the parameter name of each optimizer index; or "model-order" */
    const char *plan_file;  /* rules for what the files do not record */
    /* An `include` glob or a plan's rule that applies to nothing is only a warning. For the two sides of a diff */
    bool allow_unmatched;
    const char *model;     /* the branch to take as `model`; "/" for weights at the top level */
    const char *optimizer; /* the branch to take as `optimizer` */
    bool as_stored;        /* torchtitan's folder keeps the tree that its dcp.save was given */
    /* "hf" gives the model and its optimizer's state Hugging Face's names and shapes, before `set` and the globs apply
     */
    const char *model_layout;
    const char *hf_config_file; /* the model's config.json, for sizes that the files lack */
    /* If there are any, a shard is read from its first copy here, and a block that fails there from the next. */
    const optstate_copy *copies;
    size_t copy_count;
} optstate_open_options;

/* Opens a checkpoint of any format, read-only. Only metadata is read. `options` may be NULL. */
OPTSTATE_FALLIBLE optstate_state_open(const char *path, const optstate_open_options *options, optstate_state **state,
                                      optstate_error *error);
OPTSTATE_FALLIBLE optstate_state_create(optstate_state **state, optstate_error *error);
OPTSTATE_API void optstate_state_close(optstate_state *state);

/* `bytes` gets a map, which belongs to the state, from each place to how much of a native checkpoint's tensors has been
 * read from there. Without copies the place is "dir". Each copy that has failed is added to the warnings. */
OPTSTATE_FALLIBLE optstate_state_report_reads(optstate_state *state, const optstate_value **bytes,
                                              optstate_error *error);

OPTSTATE_API const char *optstate_state_format(const optstate_state *state);
/* Equal for two opens that saw the same save. Ranks compare it before they load. */
OPTSTATE_API const char *optstate_state_identity(const optstate_state *state);
OPTSTATE_API optstate_layout optstate_state_layout(const optstate_state *state);
/* The optimizer's kind ("adamw") or, if it is of none, its class in lower case; NULL if the files do not prove it.
 * optstate/training.h tells of each of several. */
OPTSTATE_API const char *optstate_state_optimizer(const optstate_state *state);
/* What the save noted of its weights and optimizer state. Other formats, and saves of release 0.1.0, have no note. */
typedef enum optstate_health {
    OPTSTATE_HEALTH_UNKNOWN = 0,
    OPTSTATE_HEALTH_FINITE = 1,
    OPTSTATE_HEALTH_NOT_FINITE = 2,
} optstate_health;
/* `name` may be NULL. It gets the name of a tensor that is not finite, or NULL. */
OPTSTATE_API optstate_health optstate_state_health(const optstate_state *state, const char **name);
/* Why the state is only one rank's part of a checkpoint, and must not be loaded as the whole; or NULL. Opening with
 * "other_parts" in `exclude` takes the part as it is. */
OPTSTATE_API const char *optstate_state_partial(const optstate_state *state);
/* A list of strings. */
OPTSTATE_API const optstate_value *optstate_state_warnings(const optstate_state *state);
/* A map. */
OPTSTATE_API optstate_value *optstate_state_root(const optstate_state *state);
/* The leaf or branch of that name, or NULL. */
OPTSTATE_API const optstate_value *optstate_state_find(const optstate_state *state, const char *name);
/* A map from each leaf's name to the leaf, in tree order. NULL for a state that is being built or changed. */
OPTSTATE_API const optstate_value *optstate_state_leaves(const optstate_state *state);

/* The native format's checksums are checked by every read. A zip entry has one CRC for all its bytes, so zip-based
 * formats need these two calls around the reads, while no read is running. The second checks each entry that was read
 * from, and reads only what was left of it. */
OPTSTATE_FALLIBLE optstate_state_watch_crcs(optstate_state *state, optstate_error *error);
OPTSTATE_FALLIBLE optstate_state_check_crcs(optstate_state *state, const optstate_work_options *options,
                                            optstate_error *error);
/* Spares ranks that each read a part of an entry from all reading the rest. After its reads, every rank calls this and
 * replaces each bid by the largest among the ranks, as MPI_Allreduce with MPI_MAX does in place. Its check then leaves
 * out what another rank has won, so a failure on any rank counts for all. `bids` is lent until that check. */
OPTSTATE_FALLIBLE optstate_state_bid_for_crcs(optstate_state *state, int rank, int64_t **bids, size_t *count,
                                              optstate_error *error);
/* For reads that come one by one, from any threads: from now on each entry is checked, whole and once, before the first
 * read from it. A read from a damaged entry is OPTSTATE_CORRUPT. Call it while no read is running. */
OPTSTATE_FALLIBLE optstate_state_guard_reads(optstate_state *state, optstate_error *error);

/* Puts `value` under `name`, making the maps on the way. */
OPTSTATE_FALLIBLE optstate_state_put(optstate_state *state, const char *name, optstate_value *value,
                                     optstate_error *error);
OPTSTATE_API void optstate_state_set_layout(optstate_state *state, optstate_layout layout);
OPTSTATE_FALLIBLE optstate_state_set_optimizer(optstate_state *state, const char *name, optstate_error *error);

#endif
