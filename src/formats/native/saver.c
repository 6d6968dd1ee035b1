/* Saving in the background, from a snapshot. */
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/checked.h"
#include "base/cores.h"
#include "base/pool.h"
#include "formats/native/part.h"
#include "io/folder.h"
#include "state/storage.h"

#define COPY_ALIGNMENT 64

struct optstate_saver {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_t thread;
    pid_t owner;         /* a forked child has the handle, but not the thread */
    atomic_bool started; /* one thread may wait for the copy while another waits for the save */
    atomic_bool cancelled;
    optstate_work_options callers_work;

    char *snapshot;
    size_t snapshot_bytes;
    ost_part part;
    ost_uploads uploads;
    optstate_read *copies; /* the lazy ones come last */
    size_t eager_count;
    size_t copy_count;

    /* Guarded by the lock while the thread runs. */
    bool resumed;
    bool copied;
    bool released;
    bool local_is_over;
    bool is_past_local; /* whatever became of the local part, nothing else had failed by then */
    bool done;
    optstate_error refusal;
    optstate_error local_failure;
    optstate_status status;
    optstate_error error;
};

optstate_status optstate_saver_create(optstate_saver **saver, optstate_error *error) {
    OST_REQUIRE(saver, "a place for the saver", error);
    *saver = ost_calloc(1, sizeof **saver);
    OST_NEED(*saver, error);
    pthread_mutex_init(&(*saver)->lock, NULL);
    pthread_cond_init(&(*saver)->changed, NULL);
    return OPTSTATE_OK;
}

static bool runs_here(const optstate_saver *saver) {
    return saver && saver->started && saver->owner == getpid();
}

static void raise_flag(optstate_saver *saver, bool *flag) {
    pthread_mutex_lock(&saver->lock);
    *flag = true;
    pthread_cond_broadcast(&saver->changed);
    pthread_mutex_unlock(&saver->lock);
}

static void await_flag(optstate_saver *saver, const bool *flag) {
    pthread_mutex_lock(&saver->lock);
    while (!*flag) {
        pthread_cond_wait(&saver->changed, &saver->lock);
    }
    pthread_mutex_unlock(&saver->lock);
}

static bool is_copied(const ost_share *share) {
    return share->twin < 0 && !share->stable && !ost_tensor_needs_io(share->view);
}

static optstate_status reserve_snapshot(optstate_saver *saver, optstate_error *error) {
    size_t needed = 0;
    for (size_t i = 0; i < saver->part.share_count; i++) {
        const ost_share *share = &saver->part.shares[i];
        needed += is_copied(share) ? OST_ROUND_UP(ost_tensor_bytes(share->view), COPY_ALIGNMENT) : 0;
    }
    if (needed > saver->snapshot_bytes) {
        /* With room to spare, so that a state that grows a little does not fault all the pages in again. */
        const size_t size = needed + needed / 16;
        ost_free(saver->snapshot);
        saver->snapshot = ost_malloc_pages(size);
        saver->snapshot_bytes = saver->snapshot ? size : 0;
        if (!saver->snapshot) {
            return OST_FAIL(error, OPTSTATE_NO_MEMORY, "%s: no memory for a snapshot of %zu bytes; use a blocking save",
                            saver->part.folder, needed);
        }
    }
    return OPTSTATE_OK;
}

/* Lists the copies to make, and has the shards written from those. */
static optstate_status plan_copies(optstate_saver *saver, optstate_error *error) {
    ost_part *part = &saver->part;
    OST_TRY(reserve_snapshot(saver, error));
    saver->copies = OST_NEW(&part->arena, optstate_read, part->share_count);
    saver->copy_count = 0;
    const ost_source *snapshot =
        ost_source_memory(&part->arena, "the snapshot", saver->snapshot, saver->snapshot_bytes);
    OST_NEED(saver->copies && snapshot, error);
    size_t offset = 0;
    for (int lazy = 0; lazy <= 1; lazy++) {
        saver->eager_count = saver->copy_count;
        for (size_t i = 0; i < part->share_count; i++) {
            ost_share *share = &part->shares[i];
            if (!is_copied(share) || share->lazy != lazy) {
                continue;
            }
            const ost_tensor *view = share->view;
            ost_tensor *copy;
            OST_TRY(ost_tensor_stored(&part->arena, view->dtype, view->ndim, view->shape, NULL, snapshot, offset, &copy,
                                      error));
            saver->copies[saver->copy_count++] = (optstate_read){view, {.data = saver->snapshot + offset}};
            share->view = copy;
            offset += OST_ROUND_UP(ost_tensor_bytes(view), COPY_ALIGNMENT);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status copy(const optstate_saver *saver, size_t begin, size_t end, int threads, optstate_error *error) {
    const optstate_work_options quietly = {.threads = threads};
    return optstate_tensors_read(saver->copies + begin, end - begin, &quietly, error);
}

static optstate_status await_release(optstate_saver *saver, optstate_error *error) {
    await_flag(saver, &saver->released);
    if (saver->refusal.status != OPTSTATE_OK) {
        return OST_FAIL(error, OPTSTATE_CANCELLED, "%s: %s", saver->part.folder, saver->refusal.message);
    }
    return OPTSTATE_OK;
}

static optstate_status write_stable_locally(ost_part *part, const char *folder, optstate_error *error) {
    return ost_part_write_stable(part, folder, &part->options.local_reuse, error);
}

typedef optstate_status (*stage_fn)(ost_part *part, const char *folder, optstate_error *error);

/* What a failed disk has taken is freed at once. */
static optstate_status write_locally(optstate_saver *saver, stage_fn stage, optstate_error *error) {
    ost_part *part = &saver->part;
    const char *folder = part->options.local_path;
    if (!folder || saver->local_failure.status != OPTSTATE_OK) {
        return OPTSTATE_OK;
    }
    optstate_error cause;
    const optstate_status status =
        ost_folder_create(folder, &cause) != OPTSTATE_OK ? OPTSTATE_IO : stage(part, folder, &cause);
    if (status == OPTSTATE_OK) {
        return OPTSTATE_OK;
    }
    ost_save_withdraw(folder, &part->options);
    ost_error_set(status == OPTSTATE_IO ? &saver->local_failure : error, status, "%s", cause.message);
    return status == OPTSTATE_IO ? OPTSTATE_OK : status;
}

static optstate_status write_part(optstate_saver *saver, optstate_error *error) {
    ost_part *part = &saver->part;
    const char *local = part->options.local_path, *folder = part->folder;
    const bool is_only_local = local && strcmp(local, folder) == 0;
    await_flag(saver, &saver->resumed);
    OST_TRY(copy(saver, saver->eager_count, saver->copy_count, part->options.work.threads, error));
    OST_TRY(is_only_local ? OPTSTATE_OK : ost_part_check_folder(part, error));
    if (part->has_unstable) {
        OST_TRY(write_locally(saver, ost_part_write_unstable, error));
        OST_TRY(is_only_local ? OPTSTATE_OK : ost_part_write_unstable(part, folder, error));
    }
    raise_flag(saver, &saver->copied);
    if (local) {
        OST_TRY(write_locally(saver, write_stable_locally, error));
        OST_TRY(await_release(saver, error));
        OST_TRY(write_locally(saver, ost_part_publish, error));
        saver->is_past_local = true;
        raise_flag(saver, &saver->local_is_over);
    }
    if (is_only_local) {
        return OPTSTATE_OK;
    }
    OST_TRY(ost_part_write_stable(part, folder, &part->options.reuse, error));
    OST_TRY(await_release(saver, error));
    return ost_part_publish(part, folder, error);
}

static optstate_status conclude(const char *folder, const optstate_save_options *options, optstate_status status,
                                optstate_error *error) {
    if (!options->part_only) {
        return ost_save_conclude(folder, options, status, error);
    }
    if (status != OPTSTATE_OK) {
        ost_save_withdraw(folder, options);
    }
    return status;
}

static bool may_go_on(void *handle, uint64_t done_bytes, uint64_t total_bytes) {
    const optstate_saver *saver = handle;
    const optstate_work_options *work = &saver->callers_work;
    return !saver->cancelled && (!work->progress || work->progress(work->progress_context, done_bytes, total_bytes));
}

static void *save_in_background(void *handle) {
    optstate_saver *saver = handle;
    const optstate_status written = write_part(saver, &saver->error);
    raise_flag(saver, &saver->copied);
    saver->status = conclude(saver->part.folder, &saver->part.options, written, &saver->error);
    raise_flag(saver, &saver->local_is_over);
    raise_flag(saver, &saver->done);
    return NULL;
}

/* The caller goes on, and may change folder. */
static optstate_status keep_path(ost_arena *arena, const char **path, optstate_error *error) {
    OST_TRY(*path && **path ? ost_path_absolute(arena, *path, path, error) : OPTSTATE_OK);
    OST_NEED(!*path || (*path = ost_arena_strdup(arena, *path)), error);
    return OPTSTATE_OK;
}

static optstate_status begin(optstate_saver *saver, ost_state *state, const char *path, optstate_error *error) {
    optstate_save_options *options = &saver->part.options;
    OST_REQUIRE(!options->local_path || options->part_only, "`part_only` with a `local_path`", error);
    const char **paths[] = {&path,
                            &options->local_path,
                            &options->reuse.newest,
                            &options->reuse.source,
                            &options->local_reuse.newest,
                            &options->local_reuse.source};
    for (size_t i = 0; i < OST_COUNT_OF(paths); i++) {
        OST_TRY(keep_path(&saver->part.arena, paths[i], error));
    }
    saver->part.uploads = &saver->uploads;
    OST_TRY(ost_part_plan(&saver->part, state, path, error));
    OST_TRY(plan_copies(saver, error));
    OST_TRY(copy(saver, 0, saver->eager_count, saver->callers_work.threads, error));
    saver->copied = saver->done = saver->local_is_over = saver->is_past_local = false;
    saver->resumed = !saver->part.options.paused;
    saver->released = !saver->part.options.hold;
    saver->refusal.status = saver->local_failure.status = OPTSTATE_OK;
    saver->owner = getpid();
    const int code = ost_thread_start(&saver->thread, save_in_background, saver);
    saver->started = code == 0;
    return saver->started ? OPTSTATE_OK : OST_FAIL_ERRNO(error, code, "%s: cannot start a thread for the save", path);
}

optstate_status optstate_saver_start(optstate_saver *saver, optstate_state *state, const char *path,
                                     const optstate_save_options *options, optstate_error *error) {
    OST_REQUIRE(saver, "a saver", error);
    optstate_error unwanted;
    error = error ? error : &unwanted;
    optstate_save_options settled;
    OST_TRY(ost_save_options_settle(path, options, true, &settled, error));
    optstate_saver_release(saver, "the next save was started while this one was held back");
    optstate_status status = optstate_saver_wait(saver, error);
    if (status == OPTSTATE_OK) {
        saver->callers_work = settled.work;
        if (settled.work.threads <= 0) {
            /* The other ranks of this host go on training on their cores, and so does the caller on one. */
            saver->callers_work.threads = ost_rank_cores(0);
            settled.work.threads = OST_MAX(saver->callers_work.threads - 1, 1);
        }
        saver->cancelled = false;
        settled.work.progress = may_go_on;
        settled.work.progress_context = saver;
        saver->part.options = settled;
        status = begin(saver, state, path, error);
    }
    if (status != OPTSTATE_OK) {
        ost_part_release(&saver->part);
        return conclude(path, &settled, status, error);
    }
    return OPTSTATE_OK;
}

void optstate_saver_resume(optstate_saver *saver) {
    if (runs_here(saver)) {
        raise_flag(saver, &saver->resumed);
    }
}

void optstate_saver_wait_copied(optstate_saver *saver) {
    if (runs_here(saver)) {
        await_flag(saver, &saver->copied);
    }
}

optstate_status optstate_saver_wait_local(optstate_saver *saver, bool *goes_on, optstate_error *error) {
    OST_REQUIRE(runs_here(saver) && saver->part.options.local_path && goes_on, "a running save with a `local_path`",
                error);
    await_flag(saver, &saver->local_is_over);
    *goes_on = saver->is_past_local;
    const optstate_status status = *goes_on ? saver->local_failure.status : saver->status;
    const optstate_error *cause = *goes_on ? &saver->local_failure : &saver->error;
    return status == OPTSTATE_OK ? OPTSTATE_OK : OST_FAIL(error, status, "%s", cause->message);
}

void optstate_saver_release(optstate_saver *saver, const char *refusal) {
    if (!runs_here(saver)) {
        return;
    }
    pthread_mutex_lock(&saver->lock);
    if (refusal && !saver->released) {
        ost_error_set(&saver->refusal, OPTSTATE_CANCELLED, "%s", refusal);
    }
    saver->resumed = saver->released = true;
    pthread_cond_broadcast(&saver->changed);
    pthread_mutex_unlock(&saver->lock);
}

void optstate_saver_cancel(optstate_saver *saver) {
    if (runs_here(saver)) {
        saver->cancelled = true;
    }
}

bool optstate_saver_is_done(optstate_saver *saver) {
    if (!runs_here(saver)) {
        return true;
    }
    pthread_mutex_lock(&saver->lock);
    const bool done = saver->done;
    pthread_mutex_unlock(&saver->lock);
    return done;
}

optstate_status optstate_saver_wait(optstate_saver *saver, optstate_error *error) {
    OST_REQUIRE(saver, "a saver", error);
    optstate_status status = OPTSTATE_OK;
    if (runs_here(saver)) {
        pthread_join(saver->thread, NULL);
        status = saver->status;
    } else if (saver->started) {
        pthread_mutex_init(&saver->lock, NULL);
        pthread_cond_init(&saver->changed, NULL);
    }
    saver->started = false;
    ost_part_release(&saver->part);
    return status == OPTSTATE_OK ? OPTSTATE_OK : OST_FAIL(error, status, "%s", saver->error.message);
}

void optstate_saver_destroy(optstate_saver *saver) {
    if (saver) {
        optstate_saver_release(saver, "the saver was destroyed while it held the save back");
        OST_IGNORE(optstate_saver_wait(saver, NULL));
        ost_free(saver->snapshot);
        ost_free(saver);
    }
}
