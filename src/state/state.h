/* The state that readers fill and writers consume. */
#ifndef OST_STATE_STATE_H
#define OST_STATE_STATE_H

#include "base/names.h"
#include "optstate/state.h"
#include "state/progress.h"
#include "state/tensor.h"

/* Entries of a file that have a CRC each. */
typedef struct ost_crc_group {
    ost_source *source;
    uint64_t position; /* in the file; it orders the groups alike in every process */
    size_t count;
    /* Tells how much of each entry the source's log has seen, as ost_read_log_share does. */
    optstate_status (*weigh)(const struct ost_crc_group *group, ost_source_reader *reader, int64_t *shares,
                             optstate_error *error);
    /* Tests the entries whose number in `chosen` is not 0. */
    optstate_status (*test)(const struct ost_crc_group *group, ost_source_reader *reader, const int64_t *chosen,
                            optstate_error *error);
} ost_crc_group;

/* A test of the files that is too slow for opening, such as a zip entry's CRC. `verify` runs them on threads. */
typedef struct ost_check {
    optstate_status (*run)(const void *context, ost_progress *progress, optstate_error *error);
    const void *context;
    uint64_t bytes; /* what it adds to the progress */
    struct ost_check *next;
    const ost_crc_group *crcs; /* if it tests CRCs */
    bool spares_weights;       /* what it finds is in the optimizer's files alone */
} ost_check;

typedef struct optstate_state {
    ost_arena arena;
    ost_value *root;          /* a map */
    ost_value *leaves;        /* name to leaf, as of the last ost_state_finish; NULL after a caller's change */
    ost_value *warnings;      /* a list of strings */
    ost_value *warned;        /* the same as the keys of a map */
    uint32_t source_warnings; /* how many of them came from opening it */
    const char *format;
    const char *path;                      /* as opened; NULL for a state built in memory */
    const char *identity;                  /* a reader may set it; otherwise it is derived from the sources */
    const char *optimizer;                 /* what the files call its class */
    ost_value *record;                     /* what its save wrote down of its meaning (training/record.h), or NULL */
    ost_value *metadata;                   /* a map of strings (state/metadata.h), or NULL */
    const struct ost_open_log *files_read; /* by its reader; NULL unless it was opened from a folder */
    const ost_value *hf_config; /* the model's config.json: that of --hf-config, or the source's own. Or NULL */
    const char *hf_folder;      /* a reader sets it where the config and the tokenizer lie in a folder of their own */
    const char *hf_tokenizer_folder; /* where the tokenizer lies, if not in that one; or NULL */
    bool is_merged;                  /* its adapter has become a whole model, so `path` no longer describes it */
    bool is_config_given;            /* by --hf-config */
    bool has_saved_names;            /* its model is known to have the names that save_pretrained writes */
    /* For an adapter without an adapter_config.json: what that would hold, as far as the files tell. Or NULL. */
    const ost_value *hf_adapter_config;
    const char *rank_file; /* one of its files that is proved to hold only one rank's part, or NULL */
    /* For a writer that copies a small file unless it was edited: from the file's name to what it held. Or NULL. */
    ost_value *originals;
    /* Replicas that drift apart in training, of which the tree has the first: from a parameter's stored name to a map
     * from "weight" and each state's name to a list of the tensor-parallel ranks' own. Or NULL. */
    ost_value *own_replicas;
    optstate_layout layout;
    optstate_health health;
    const char *not_finite; /* the tensor that `health` blames, or NULL */
    ost_check *checks;
    struct ost_copy *copies; /* of a native checkpoint's shards; state/copies.h */
    size_t copy_count;
    struct ost_crc_watch *crc_watch;
    struct ost_training *training; /* the tables of a finished state, once they have been asked for */
    bool keeps_model_order;        /* its maps are in the order in which the saving program had them */
    /* By a weight's name, where --include or --exclude kept it or its master but not both: the master that went, or
     * None. NULL without those options. */
    ost_value *left_out;
    const ost_value *settings;  /* --set: a map from glob to value, or NULL */
    size_t dropped_tensors;     /* by --include and --exclude */
    ost_value *dropped_weights; /* the keys of those that were in `model`, or NULL */
    const char *unmended;       /* why an optimizer no longer fits what they kept of its model, or NULL */
    ost_value *unread;          /* name to reason, or NULL; training/omissions.h */
    ost_value *unmatched;       /* texts as the keys of a map, or NULL */
} ost_state;

/* The same text twice is kept once. Control characters other than the line break become '?'. */
OST_PRINTF(3) OST_FALLIBLE ost_state_warn(ost_state *state, optstate_error *error, const char *format, ...);
/* `context` must live as long as the state. */
OST_FALLIBLE ost_state_add_check(ost_state *state, const ost_check *check, optstate_error *error);

/* Undoes optstate_state_watch_crcs, if that was called, without checking. */
/* From here on a check uses the CRCs of what was read. `watch` may be NULL. */
void ost_crc_watch_close_logs(const struct ost_crc_watch *watch);
void ost_state_unwatch_crcs(ost_state *state);
/* Passes what has been read under a watch to another process, which then need not read it again for its check. Without
 * a watch both do nothing. */
void ost_state_encode_reads(const ost_state *state, ost_buffer *out);
void ost_state_adopt_reads(ost_state *state, const void *data, size_t size);

/* Lists the leaves, seals the tensors and refuses gaps. Call it again after changing the tree. */
OST_FALLIBLE ost_state_finish(ost_state *state, optstate_error *error);

#endif
