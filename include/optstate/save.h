/* Saving in the native format, from one process or many.
 *
 * The library has no communicator. The caller gives every rank the same fresh save id, and then either
 *   - calls optstate_save_part on every rank, passes a barrier, and calls optstate_save_commit on one; or
 *   - calls optstate_save on every rank, or starts a saver there: those meet through the folder.
 * Until the commit, the checkpoint that was in the folder stays whole. The ranks' trees are united; a value that
 * differs between them, or a tensor that their pieces do not cover, fails the commit.
 */
#ifndef OPTSTATE_SAVE_H
#define OPTSTATE_SAVE_H

#include "optstate/state.h"

typedef struct optstate_save_id {
    uint8_t bytes[16];
} optstate_save_id;

/* A save may take over the shards of an earlier checkpoint whose every block has the hash of the live bytes: by a hard
 * link, or by a copy inside the bucket. It reads them first, and writes what it cannot link or finds damaged. The two
 * folders are of saves that had `is_enabled` too, and may be NULL. optstate_job_choose_reuse picks them in a run. */
typedef struct optstate_reuse {
    bool is_enabled;
    const char *newest; /* the save shares no file with this one, unless it is `source` too */
    const char *source;
    bool is_own; /* this job saved `source`. Then a saver does not fetch what it has itself put into a bucket */
} optstate_reuse;

typedef struct optstate_save_options {
    optstate_save_id id; /* a lone process may leave it zero for optstate_save and a saver */
    int rank;
    int ranks;              /* 1 by default */
    double timeout_seconds; /* how long to wait for other ranks; 1800 by default */
    bool hold;              /* a saver does not commit before optstate_saver_release */
    bool part_only;         /* a saver does what optstate_save_part does, and the caller meets the other ranks */
    bool paused;            /* a saver reads no lazy or stable piece before optstate_saver_resume */
    optstate_work_options work;
    /* A saver with `part_only` first writes the part to this folder, on the host's own disk. A disk's failure there
     * does not fail the save. Where it is the save's path too, the part is written once. */
    const char *local_path;
    bool is_scattered; /* for a commit: the folder has all parts, but other hosts have most of the shards */
    bool compress;     /* without loss, in version 2 of the format. All ranks say the same */
    optstate_reuse reuse;
    optstate_reuse local_reuse; /* for `local_path` */
} optstate_save_options;

OPTSTATE_FALLIBLE optstate_save_id_create(optstate_save_id *id, optstate_error *error);

/* The elements [*begin, *end) of a replicated box, in row-major order, that a save has the holder number `holder`
 * write. `name` is the tensor's full name, or that of the one it is tied to. A caller whose bytes are on a device
 * fetches only these, and adds them as a flat piece with one holder. */
OPTSTATE_FALLIBLE optstate_save_share(const char *name, optstate_dtype dtype, int ndim, const int64_t *extent,
                                      int holder, int holders, int64_t *begin, int64_t *end, optstate_error *error);

/* Writes and syncs this rank's pieces. */
OPTSTATE_FALLIBLE optstate_save_part(optstate_state *state, const char *path, const optstate_save_options *options,
                                     optstate_error *error);
/* Checks that every part is there, publishes the save atomically and removes the one that it replaces. */
OPTSTATE_FALLIBLE optstate_save_commit(const char *path, const optstate_save_options *options, optstate_error *error);
/* Removes this rank's files of a save that failed. It never touches a committed save. */
OPTSTATE_API void optstate_save_discard(const char *path, const optstate_save_options *options);
/* Part and commit in one call. It returns on every rank once the save is committed, or has failed on any. `options`
 * may be NULL for a lone process. */
OPTSTATE_FALLIBLE optstate_save(optstate_state *state, const char *path, const optstate_save_options *options,
                                optstate_error *error);
/* Removes the files of uncommitted saves of which nothing has changed for `idle_seconds`, and nothing else. A live
 * save that loses its files this way fails at its commit. */
OPTSTATE_FALLIBLE optstate_save_sweep(const char *path, double idle_seconds, optstate_error *error);
/* Removes a native checkpoint: the manifest first, then the files that saves wrote, then the folder if it is empty. */
OPTSTATE_FALLIBLE optstate_save_remove(const char *path, optstate_error *error);

/* Checks every byte of the manifest in the folder, whose shards may be on other hosts (optstate_copy). */
OPTSTATE_FALLIBLE optstate_save_examine(const char *path, size_t *shard_count, optstate_health *health,
                                        optstate_error *error);

/* Gives a shard of a save with `reuse` a second name by a hard link, and checks its blocks. For a host that keeps
 * copies of another's shards. After a failure `path` does not exist. */
OPTSTATE_FALLIBLE optstate_save_link_shard(const char *existing, const char *path, optstate_error *error);

/* Saves in the background, one save at a time, from a snapshot whose buffers are reused. */
typedef struct optstate_saver optstate_saver;

OPTSTATE_FALLIBLE optstate_saver_create(optstate_saver **saver, optstate_error *error);
/* Waits for a running save. */
OPTSTATE_API void optstate_saver_destroy(optstate_saver *saver);
/* Waits for the previous save, which fails if it is still held, and reports its error if no wait has. Then copies the
 * pieces in memory that are neither lazy nor stable, and returns while optstate_save runs on the copy, by default on
 * all but one of the rank's cores. `state` is borrowed until optstate_saver_wait; lazy pieces, and streams that are not
 * `in_memory`, must not change until optstate_saver_wait_copied. */
OPTSTATE_FALLIBLE optstate_saver_start(optstate_saver *saver, optstate_state *state, const char *path,
                                       const optstate_save_options *options, optstate_error *error);
/* Lets a save with `paused` go on. optstate_saver_release does so too. */
OPTSTATE_API void optstate_saver_resume(optstate_saver *saver);
/* Returns once the lazy pieces and the streams are no longer needed. Errors are left for optstate_saver_wait. */
OPTSTATE_API void optstate_saver_wait_copied(optstate_saver *saver);
/* Waits for the part at `local_path`, which a held save ends only once it is released. If the disk has failed, so does
 * this, with OPTSTATE_IO and `*goes_on` set. */
OPTSTATE_FALLIBLE optstate_saver_wait_local(optstate_saver *saver, bool *goes_on, optstate_error *error);
/* Lets a save with `hold` be committed, or with a `refusal` fails it on every rank with that message. */
OPTSTATE_API void optstate_saver_release(optstate_saver *saver, const char *refusal);
/* Makes a save that is still writing fail soon, with OPTSTATE_CANCELLED. From any thread. */
OPTSTATE_API void optstate_saver_cancel(optstate_saver *saver);
OPTSTATE_API bool optstate_saver_is_done(optstate_saver *saver);
OPTSTATE_FALLIBLE optstate_saver_wait(optstate_saver *saver, optstate_error *error);

#endif
