/* Publishing a save. docs/native-format.md says why the steps come in this order. */
#include <inttypes.h>

#include "base/checked.h"
#include "base/pool.h"
#include "formats/native/files.h"
#include "formats/native/part.h"
#include "formats/native/unite.h"

optstate_status ost_shard_check_written(const ost_shard *shard, optstate_error *error) {
    ost_file_info info;
    OST_TRY(ost_path_info(shard->source.path, &info, error));
    if (!info.exists || info.size != shard->source.size) {
        return OST_FAIL(error, OPTSTATE_IO,
                        "%s: rank %d wrote %" PRIu64 " bytes, but %" PRIu64
                        " are there; something removed or changed the file, so save again",
                        shard->source.path, shard->rank, shard->source.size, info.size);
    }
    return OPTSTATE_OK;
}

/* On a shared file system each call is a round trip, so the calls for thousands of shards run on threads. */
static optstate_status check_shard(void *manifest, size_t index, int worker, optstate_error *error) {
    (void)worker;
    return ost_shard_check_written(&((const ost_manifest *)manifest)->shards[index], error);
}

static optstate_status remove_shard(void *manifest, size_t index, int worker, optstate_error *error) {
    (void)worker;
    const ost_shard *shard = &((const ost_manifest *)manifest)->shards[index];
    ost_id_text id;
    int rank;
    if (ost_parse_save_name(shard->name, &id, &rank)) {
        OST_IGNORE(ost_path_remove(shard->source.path, error));
    }
    return OPTSTATE_OK;
}

/* A rank that gives up removes its part before its shards. One that counted more ranks than the committer did would be
 * left out without a word. */
optstate_status ost_save_check_parts(ost_arena *arena, const char *folder, const optstate_save_options *options,
                                     optstate_error *error) {
    ost_value *entries;
    OST_TRY(ost_folder_list(arena, folder, &entries, error));
    const char *note = ost_failure_name(arena, &options->id);
    OST_NEED(note, error);
    if (optstate_path_is_url(folder) && ost_map_get(entries, note)) {
        return OST_FAIL(error, OPTSTATE_IO,
                        "%s: a rank gave the save up, or another job swept it as abandoned; save again", folder);
    }
    for (int rank = 0; rank <= options->ranks; rank++) {
        const char *name = ost_part_name(arena, &options->id, rank);
        OST_NEED(name, error);
        const bool present = ost_map_get(entries, name) != NULL;
        if (!present && rank < options->ranks) {
            return OST_FAIL(error, OPTSTATE_IO,
                            "%s: rank %d gave the save up during its commit; its own error says why", folder, rank);
        }
        if (present && rank == options->ranks) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s: the commit was told of %d ranks, but more have saved",
                            folder, options->ranks);
        }
    }
    return OPTSTATE_OK;
}

/* The parts are looked for once the pending manifest exists, and a rank that gives up looks for that once its part is
 * gone. One of the two sees the other, even where the lock does not reach from host to host. */
static optstate_status publish(ost_arena *arena, const char *folder, const optstate_save_options *options,
                               const char *manifest_path, const ost_buffer *encoded, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    const char *pending = ost_path_join(arena, folder, ost_pending_name(arena, &options->id));
    OST_NEED(pending, error);
    OST_TRY_CLEANUP(ost_file_store(pending, encoded->data, encoded->size, error));
    OST_TRY_CLEANUP(ost_save_check_parts(arena, folder, options, error));
    status = ost_path_rename(pending, manifest_path, error);
cleanup:
    if (status != OPTSTATE_OK) {
        OST_IGNORE(ost_path_remove(pending, NULL));
    }
    return status;
}

/* What is left here by a failure is swept later. */
static void tidy(ost_arena *arena, const char *folder, const optstate_save_options *options, ost_manifest *replaced) {
    if (replaced && !ost_same_id(&replaced->id, &options->id)) {
        OST_IGNORE(ost_pool_run(options->work.threads, replaced->shard_count, remove_shard, replaced, NULL));
    }
    for (int rank = 0; rank < options->ranks; rank++) {
        const char *path = ost_path_join(arena, folder, ost_part_name(arena, &options->id, rank));
        OST_IGNORE(path ? ost_path_remove(path, NULL) : OPTSTATE_OK);
    }
    OST_IGNORE(ost_save_sweep_locked(folder, OST_MAX(OST_ABANDONED_SECONDS, 2 * options->timeout_seconds), NULL));
}

optstate_status optstate_save_commit(const char *path, const optstate_save_options *options, optstate_error *error) {
    optstate_save_options settled;
    OST_TRY(ost_save_options_settle(path, options, false, &settled, error));
    if (optstate_path_is_url(path)) {
        return ost_commit_conditionally(path, &settled, error);
    }
    optstate_status status = OPTSTATE_OK;
    ost_arena arena = {0};
    ost_buffer encoded = {0};
    ost_file lock = {0};
    const char *lock_path = ost_path_join(&arena, path, OST_LOCK_NAME);
    const char *manifest_path = ost_path_join(&arena, path, OST_MANIFEST_NAME);
    OST_NEED_CLEANUP(lock_path && manifest_path, error);
    OST_TRY_CLEANUP(ost_lock_acquire(lock_path, &lock, error));

    ost_manifest manifest;
    OST_TRY_CLEANUP(ost_parts_unite(&arena, path, &settled, &manifest, &encoded, error));
    OST_TRY_CLEANUP(ost_pool_run(settled.work.threads, settled.is_scattered ? 0 : manifest.shard_count, check_shard,
                                 &manifest, error));
    ost_manifest *replaced = NULL;
    OST_IGNORE(ost_manifest_read_shards(&arena, manifest_path, &replaced, NULL));

    OST_TRY_CLEANUP(ost_folder_sync(path, error));
    OST_TRY_CLEANUP(publish(&arena, path, &settled, manifest_path, &encoded, error));
    OST_TRY_CLEANUP(ost_folder_sync(path, error));
    tidy(&arena, path, &settled, replaced);
cleanup:
    ost_lock_release(&lock);
    ost_buffer_release(&encoded);
    ost_arena_release(&arena);
    return status;
}
