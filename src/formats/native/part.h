/* One rank's part of a save. */
#ifndef OST_NATIVE_PART_H
#define OST_NATIVE_PART_H

#include "formats/native/manifest.h"
#include "state/output.h"
#include "state/scan.h"
#include "state/state.h"

/* A commit also sweeps the saves that have been idle for this long, or for twice its own timeout. */
#define OST_ABANDONED_SECONDS 3600.0

/* What the next saves are likely to find of a share. */
typedef enum ost_outlook {
    OST_CHANGES,
    OST_MAY_STAY,
    OST_STAYS
} ost_outlook;

/* A box of a tensor that this rank writes. */
typedef struct ost_share {
    uint32_t tensor_number;
    bool lazy;
    bool stable;
    uint8_t refused;       /* an ost_refused_numbers */
    bool is_unstable;      /* it is read from a stream that may change */
    const int64_t *offset; /* of the box, whose extents are the view's; NULL for zeros */
    ost_tensor *view;
    int64_t twin; /* a share with the very same bytes, as of a tied weight, or whose rounding this is; or -1 */
    /* Its place, unless it has a twin. */
    ost_extent *extent;
    uint64_t shard;
    /* Only for a save that reuses. */
    uint64_t key;    /* a hash of its name, dtype and box */
    uint32_t branch; /* a hash of its name's first key */
    bool is_frozen;
    bool is_trained;
    uint8_t outlook;
} ost_share;

/* The last shards that a process has put into a bucket, each as a hash of its path and its stamp. */
typedef struct ost_uploads {
    uint64_t marks[256];
    size_t count;
} ost_uploads;

/* Start from {0}. */
typedef struct ost_part {
    ost_arena arena;
    optstate_save_options options;
    ost_uploads *uploads; /* may be NULL */
    const char *folder;
    ost_share *shares;
    size_t share_count;
    size_t share_capacity;
    size_t shard_capacity;
    bool has_unstable;
    bool is_dealt; /* the roundings are found, and the unstable shares have their places */
    ost_output unstable;
    size_t unstable_shards;
    ost_manifest manifest;
    ost_buffer tree; /* the encoded root */
} ost_part;

/* Checks the options and fills in their defaults. A lone process gets a fresh id if `may_draw_id`. */
OST_FALLIBLE ost_save_options_settle(const char *path, const optstate_save_options *options, bool may_draw_id,
                                     optstate_save_options *settled, optstate_error *error);
/* Decides what this rank writes. It does no I/O but to look up stored pieces. The options of `part` are set. */
OST_FALLIBLE ost_part_plan(ost_part *part, ost_state *state, const char *folder, optstate_error *error);
/* Refuses a folder that holds a checkpoint of another format, and notes which manifest the commit is to replace. Only
 * rank 0 looks: no save commits without it. */
OST_FALLIBLE ost_part_check_folder(ost_part *part, optstate_error *error);
/* Picks this rank's shares of the state's tensors. */
OST_FALLIBLE ost_part_choose_shares(ost_part *part, ost_state *state, optstate_error *error);
/* The shards that are read from streams which may change come first. A part may go to several folders: the unstable
 * shards to each, and then for each in turn the stable ones and the publication. */
OST_FALLIBLE ost_part_write_unstable(ost_part *part, const char *folder, optstate_error *error);
OST_FALLIBLE ost_part_write_stable(ost_part *part, const char *folder, const optstate_reuse *reuse,
                                   optstate_error *error);
/* Runs a scan that comes before the writing: it can be cancelled, and counts as no progress. `work` may be NULL. */
OST_FALLIBLE ost_part_scan(ost_scan *scan, const optstate_work_options *work, optstate_error *error);
/* Says that this rank is done, and whether what it wrote was finite. */
OST_FALLIBLE ost_part_publish(ost_part *part, const char *folder, optstate_error *error);
void ost_part_release(ost_part *part);

/* Ends a save whose ranks meet through the folder. `status` and `error`, which is not NULL, are how this rank fared. */
OST_FALLIBLE ost_save_conclude(const char *folder, const optstate_save_options *options, optstate_status status,
                               optstate_error *error);
/* optstate_save_discard. It returns true, and removes no shard, if the save turns out to be committed. */
bool ost_save_withdraw(const char *folder, const optstate_save_options *options);
/* optstate_save_commit at a URL. */
OST_FALLIBLE ost_commit_conditionally(const char *folder, const optstate_save_options *options, optstate_error *error);
/* Fails unless the shard is there at its size. */
OST_FALLIBLE ost_shard_check_written(const ost_shard *shard, optstate_error *error);
/* Fails unless the parts of exactly the save's ranks are there. */
OST_FALLIBLE ost_save_check_parts(ost_arena *arena, const char *folder, const optstate_save_options *options,
                                  optstate_error *error);
/* optstate_save_sweep, for a caller that holds the lock. */
OST_FALLIBLE ost_save_sweep_locked(const char *folder, double idle_seconds, optstate_error *error);

#endif
