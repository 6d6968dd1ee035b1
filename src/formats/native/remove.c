/* Removing the files of failed, abandoned and unwanted saves. */
#include <time.h>

#include "base/text.h"
#include "formats/native/files.h"
#include "formats/native/part.h"
#include "io/listings.h"

typedef struct locked_folder {
    ost_arena arena;
    const char *path;
    ost_file lock;
} locked_folder;

static optstate_status lock_folder(locked_folder *folder, optstate_error *error) {
    OST_REQUIRE(folder->path && *folder->path, "the path of a folder", error);
    const char *lock_path = ost_path_join(&folder->arena, folder->path, OST_LOCK_NAME);
    OST_NEED(lock_path, error);
    return ost_lock_acquire(lock_path, &folder->lock, error);
}

static void unlock_folder(locked_folder *folder) {
    ost_lock_release(&folder->lock);
    ost_arena_release(&folder->arena);
}

static bool is_shard_of(const char *name, const optstate_save_id *id) {
    return id && ost_starts_with(name, ost_save_id_text(id).text) &&
           (ost_ends_with(name, OST_PLAIN_ENDING) || ost_ends_with(name, OST_COMPRESSED_ENDING));
}

/* Removes the files of the saves whose ids are keys of `ids`, or of all saves; and of one rank, or of all for -1. The
 * shards of `committed`, if that is not NULL, stay. */
static optstate_status remove_saves(ost_arena *arena, const char *folder, const ost_value *ids, int only_rank,
                                    const optstate_save_id *committed, optstate_error *error) {
    ost_value *entries, *chosen = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(chosen, error);
    OST_TRY(ost_folder_list(arena, folder, &entries, error));
    for (uint32_t i = 0; i < entries->count; i++) {
        ost_id_text id;
        int rank;
        if (ost_parse_save_name(entries->keys[i]->text, &id, &rank) && (!ids || ost_map_get(ids, id.text)) &&
            (only_rank < 0 || rank == only_rank) && !is_shard_of(entries->keys[i]->text, committed)) {
            OST_NEED(ost_map_put(arena, chosen, entries->keys[i], entries->items[i]), error);
        }
    }
    return ost_files_remove(folder, chosen, error);
}

/* Takes this rank's part back, so that no commit can follow, and waits for one that may have seen it. The lock is taken
 * only then: a thousand failing ranks should not queue for it, and a full disk may have no room for its file. */
static optstate_status stop_commit(locked_folder *folder, const optstate_save_options *options, bool *undecided) {
    ost_arena *arena = &folder->arena;
    const char *part = ost_path_join(arena, folder->path, ost_part_name(arena, &options->id, options->rank));
    const char *pending = ost_path_join(arena, folder->path, ost_pending_name(arena, &options->id));
    OST_NEED(part && pending, NULL);
    OST_TRY(ost_path_remove(part, NULL));
    ost_file_info info;
    OST_TRY(ost_file_stat(pending, &info, NULL));
    if (info.exists) {
        OST_TRY(lock_folder(folder, NULL));
        OST_TRY(ost_file_stat(pending, &info, NULL));
    }
    /* If it is still there, either its committer died or the lock does not reach that host. */
    *undecided = info.exists;
    return OPTSTATE_OK;
}

bool ost_save_withdraw(const char *folder, const optstate_save_options *options) {
    locked_folder locked = {.path = folder};
    optstate_save_id committed = {0};
    bool undecided = true;
    OST_IGNORE(stop_commit(&locked, options, &undecided));
    const optstate_status status = ost_committed_id(&locked.arena, folder, &committed, NULL);
    const bool is_committed = ost_same_id(&committed, &options->id);
    /* A manifest that is damaged, or of a later version, is not this save's. One that cannot be read may be. */
    const bool is_known = status == OPTSTATE_OK || status == OPTSTATE_CORRUPT || status == OPTSTATE_UNSUPPORTED;
    if (!undecided && is_known && !is_committed) {
        ost_value *ids = ost_value_new(&locked.arena, OPTSTATE_MAP);
        if (ost_map_branch(&locked.arena, ids, ost_save_id_text(&options->id).text)) {
            OST_IGNORE(remove_saves(&locked.arena, folder, ids, options->rank, NULL, NULL));
        }
    }
    unlock_folder(&locked);
    return is_committed;
}

void optstate_save_discard(const char *path, const optstate_save_options *options) {
    optstate_save_options settled;
    if (ost_save_options_settle(path, options, false, &settled, NULL) == OPTSTATE_OK) {
        ost_save_withdraw(path, &settled);
    }
}

/* A map whose keys are the ids of the saves that left files behind, none of them changed since `deadline_ns`. */
static optstate_status find_idle(ost_arena *arena, const char *folder, const optstate_save_id *committed,
                                 double deadline_ns, ost_value **idle, optstate_error *error) {
    ost_value *entries;
    ost_value *busy = ost_value_new(arena, OPTSTATE_MAP);
    *idle = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(*idle && busy, error);
    OST_TRY(ost_folder_list(arena, folder, &entries, error));
    for (uint32_t i = 0; i < entries->count; i++) {
        ost_id_text id;
        int rank;
        if (!ost_parse_save_name(entries->keys[i]->text, &id, &rank) || ost_map_get(busy, id.text) ||
            is_shard_of(entries->keys[i]->text, committed)) {
            continue;
        }
        const char *path = ost_path_join(arena, folder, entries->keys[i]->text);
        OST_NEED(path, error);
        ost_file_info info;
        OST_TRY(ost_path_info(path, &info, error));
        const bool is_busy = !info.exists || (double)info.modified_ns > deadline_ns;
        OST_NEED(ost_map_branch(arena, is_busy ? busy : *idle, id.text), error);
        if (is_busy) {
            ost_map_remove(*idle, id.text);
        }
    }
    return OPTSTATE_OK;
}

static double seconds_ago_ns(double seconds) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return ((double)now.tv_sec - seconds) * 1e9 + (double)now.tv_nsec;
}

static optstate_status is_recent(ost_arena *arena, const char *folder, const char *id, const char *ending, bool *recent,
                                 optstate_error *error) {
    ost_file_info info;
    OST_TRY(ost_file_stat(ost_path_join(arena, folder, ost_arena_printf(arena, "%s%s", id, ending)), &info, error));
    *recent = info.exists && (double)info.modified_ns > seconds_ago_ns(OST_ABANDONED_SECONDS);
    return OPTSTATE_OK;
}

/* Leaves a failure note for each of the saves that has more than a note. */
static optstate_status fail_saves(ost_arena *arena, const char *folder, const ost_value *ids, optstate_error *error) {
    static const char note[] = "4another job swept this save as abandoned; give each job its own folder";
    ost_value *entries, *noted = ost_value_new(arena, OPTSTATE_MAP);
    OST_TRY(ost_folder_list(arena, folder, &entries, error));
    for (uint32_t i = 0; i < entries->count; i++) {
        const char *name = entries->keys[i]->text;
        ost_id_text id;
        if (ost_parse_save_name(name, &id, &(int){0}) && ost_map_get(ids, id.text) && !ost_map_get(noted, id.text) &&
            !ost_ends_with(name, ".failed")) {
            const char *path = ost_path_join(arena, folder, ost_arena_printf(arena, "%s.failed", id.text));
            OST_NEED(ost_map_branch(arena, noted, id.text), error);
            OST_TRY(ost_file_store(path, note, strlen(note), error));
        }
    }
    return OPTSTATE_OK;
}

/* At a URL no lock keeps commits out. But a commit looks for a failure note once its pending file exists, and this
 * looks for that file once the note exists, and then at the manifest. The note stays until it is old. */
static optstate_status sweep_url(ost_arena *arena, const char *folder, const ost_value *idle, optstate_error *error) {
    ost_value *entries, *chosen = ost_value_new(arena, OPTSTATE_MAP);
    optstate_save_id committed;
    OST_NEED(chosen, error);
    OST_TRY(fail_saves(arena, folder, idle, error));
    OST_TRY(ost_folder_list(arena, folder, &entries, error));
    for (uint32_t i = 0; i < entries->count; i++) {
        ost_value *name = entries->keys[i];
        ost_id_text id;
        bool stays = !ost_parse_save_name(name->text, &id, &(int){0}) || !ost_map_get(idle, id.text);
        const char *guard = ost_ends_with(name->text, ".failed") ? ".failed" : ".commit";
        OST_TRY(stays ? OPTSTATE_OK : is_recent(arena, folder, id.text, guard, &stays, error));
        OST_NEED(stays || ost_map_put(arena, chosen, name, name), error);
    }
    ost_listings_forget();
    OST_TRY(ost_committed_id(arena, folder, &committed, error));
    for (uint32_t i = chosen->count; i-- > 0;) {
        if (is_shard_of(chosen->keys[i]->text, &committed)) {
            ost_map_remove(chosen, chosen->keys[i]->text);
        }
    }
    return ost_files_remove(folder, chosen, error);
}

optstate_status ost_save_sweep_locked(const char *folder, double idle_seconds, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    ost_arena arena = {0};
    optstate_save_id committed;
    ost_value *idle;
    ost_listings_keep();
    OST_TRY_CLEANUP(ost_committed_id(&arena, folder, &committed, error));
    OST_TRY_CLEANUP(find_idle(&arena, folder, &committed, seconds_ago_ns(idle_seconds), &idle, error));
    if (idle->count > 0) {
        /* The manifest may not be on the disk yet, if its commit died before the sync. */
        OST_TRY_CLEANUP(ost_folder_sync(folder, error));
        status = optstate_path_is_url(folder) ? sweep_url(&arena, folder, idle, error)
                                              : remove_saves(&arena, folder, idle, -1, &committed, error);
    }
cleanup:
    ost_listings_release();
    ost_arena_release(&arena);
    return status;
}

optstate_status optstate_save_sweep(const char *path, double idle_seconds, optstate_error *error) {
    locked_folder locked = {.path = path};
    optstate_status status = lock_folder(&locked, error);
    status = status == OPTSTATE_OK ? ost_save_sweep_locked(path, idle_seconds, error) : status;
    unlock_folder(&locked);
    return status;
}

optstate_status optstate_save_remove(const char *path, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    locked_folder locked = {.path = path};
    OST_TRY_CLEANUP(lock_folder(&locked, error));
    const char *manifest = ost_path_join(&locked.arena, path, OST_MANIFEST_NAME);
    OST_NEED_CLEANUP(manifest, error);
    OST_TRY_CLEANUP(ost_path_remove(manifest, error));
    OST_TRY_CLEANUP(ost_folder_sync(path, error));
    status = remove_saves(&locked.arena, path, NULL, -1, NULL, error);
cleanup:
    unlock_folder(&locked);
    if (status == OPTSTATE_OK) {
        ost_folder_remove_if_empty(path);
    }
    return status;
}
