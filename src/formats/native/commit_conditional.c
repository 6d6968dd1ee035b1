/* Publishing a save at a URL, where there is no lock and no rename. docs/native-format.md says why the steps come in
 * this order. */
#include "base/text.h"
#include "formats/native/files.h"
#include "formats/native/part.h"
#include "formats/native/unite.h"
#include "io/listings.h"

typedef struct commit {
    ost_arena arena;
    const char *folder;
    const optstate_save_options *options;
    const char *manifest_path;
    const char *pending_path;
    ost_buffer encoded;
    ost_file_info old;
    ost_value *leftovers; /* a map whose keys are the names of the files that the commit makes needless */
    bool has_strays;      /* files of further saves */
} commit;

static optstate_status report_loss(const commit *save, optstate_error *error) {
    return OST_FAIL(error, OPTSTATE_IO,
                    "%s: another job saved there, or removed the checkpoint, while this save ran, so this one is not "
                    "committed. Give each job its own folder, or save again",
                    save->folder);
}

static optstate_status find_leftovers(commit *save, const ost_value *entries, optstate_error *error) {
    ost_arena *arena = &save->arena;
    ost_manifest *replaced = NULL;
    OST_IGNORE(save->old.exists ? ost_manifest_read_shards(arena, save->manifest_path, &replaced, NULL) : OPTSTATE_OK);
    const ost_id_text own = ost_save_id_text(&save->options->id);
    const ost_id_text old = replaced ? ost_save_id_text(&replaced->id) : own;
    OST_NEED(save->leftovers = ost_value_new(arena, OPTSTATE_MAP), error);
    for (uint32_t i = 0; i < entries->count; i++) {
        ost_value *name = entries->keys[i];
        ost_id_text id;
        if (!ost_parse_save_name(name->text, &id, &(int){0})) {
            continue;
        }
        const bool is_own = strcmp(id.text, own.text) == 0, is_old = !is_own && strcmp(id.text, old.text) == 0;
        const bool goes = is_own ? ost_ends_with(name->text, ".part") : is_old;
        OST_NEED(!goes || ost_map_put(arena, save->leftovers, name, name), error);
        save->has_strays |= !is_own && !is_old;
    }
    OST_NEED(ost_map_branch(arena, save->leftovers, ost_path_name(arena, save->pending_path)), error);
    return OPTSTATE_OK;
}

/* One listing answers all of its questions. */
static optstate_status prepare(commit *save, optstate_error *error) {
    ost_value *entries = NULL;
    ost_manifest manifest;
    OST_TRY(ost_folder_list(&save->arena, save->folder, &entries, error));
    OST_TRY(ost_parts_unite(&save->arena, save->folder, save->options, &manifest, &save->encoded, error));
    for (size_t i = 0; i < manifest.shard_count; i++) {
        OST_TRY(ost_shard_check_written(&manifest.shards[i], error));
    }
    OST_TRY(ost_file_stat(save->manifest_path, &save->old, error));
    return save->old.stamp == manifest.replaces ? find_leftovers(save, entries, error) : report_loss(save, error);
}

static optstate_status publish(commit *save, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    const ost_id_text id = ost_save_id_text(&save->options->id);
    bool is_stored = false;
    /* The condition lets a store find out, on a file that does not matter, whether it keeps any. */
    OST_TRY_CLEANUP(
        ost_file_store_if(save->pending_path, id.text, strlen(id.text), &(ost_file_info){0}, &is_stored, error));
    OST_TRY_CLEANUP(ost_save_check_parts(&save->arena, save->folder, save->options, error));
    /* After a failure here the manifest may yet arrive, so the pending file stays, and keeps the shards. */
    OST_TRY(
        ost_file_store_if(save->manifest_path, save->encoded.data, save->encoded.size, &save->old, &is_stored, error));
    if (is_stored) {
        return OPTSTATE_OK;
    }
    status = report_loss(save, error);
cleanup:
    OST_IGNORE(ost_path_remove(save->pending_path, NULL));
    return status;
}

optstate_status ost_commit_conditionally(const char *folder, const optstate_save_options *options,
                                         optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    commit save = {.folder = folder, .options = options};
    save.manifest_path = ost_path_join(&save.arena, folder, OST_MANIFEST_NAME);
    save.pending_path = ost_path_join(&save.arena, folder, ost_pending_name(&save.arena, &options->id));
    OST_NEED_CLEANUP(save.manifest_path && save.pending_path, error);
    ost_listings_keep();
    status = prepare(&save, error);
    ost_listings_release();
    OST_TRY_CLEANUP(status);
    OST_TRY_CLEANUP(publish(&save, error));
    /* What is left here by a failure is swept later. */
    OST_IGNORE(ost_files_remove(folder, save.leftovers, NULL));
    if (save.has_strays) {
        OST_IGNORE(ost_save_sweep_locked(folder, OST_MAX(OST_ABANDONED_SECONDS, 2 * options->timeout_seconds), NULL));
    }
cleanup:
    ost_buffer_release(&save.encoded);
    ost_arena_release(&save.arena);
    return status;
}
