#include "formats/claim.h"

#include <string.h>

#include "codecs/json.h"
#include "io/folder.h"
#include "io/listings.h"

#define MOST_READS 8

/* What it names is read and removed, so that must be a conversion's own folder. */
static bool is_unfinished_name(const char *name) {
    return *name == '.' && strstr(name, ".unfinished-") && !strchr(name, '/');
}

/* Its holder may renew or release it between the look and the read. */
static optstate_status read_file(ost_arena *arena, const char *path, ost_file_info *info, ost_value **root,
                                 optstate_error *error) {
    OST_TRY(ost_file_stat(path, info, error));
    for (int reads = 1; info->exists; reads++) {
        const optstate_status status = ost_json_read(arena, path, root, error);
        if (status == OPTSTATE_OK || reads == MOST_READS) {
            return status;
        }
        const uint64_t stamp = info->stamp;
        ost_listings_forget();
        if (ost_file_stat(path, info, NULL) != OPTSTATE_OK || (info->exists && info->stamp == stamp)) {
            return status;
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_claim_read(ost_arena *arena, const char *folder, ost_claim *claim, optstate_error *error) {
    *claim = (ost_claim){0};
    const char *path = ost_path_join(arena, folder, OST_CLAIM_NAME);
    ost_value *root = NULL;
    OST_TRY(read_file(arena, path, &claim->info, &root, error));
    if (!claim->info.exists) {
        return OPTSTATE_OK;
    }
    claim->id = ost_value_as_string(ost_map_get(root, "id"));
    claim->renewals = ost_value_int_or(ost_map_get(root, "renewals"), 0);
    claim->whole = ost_value_as_string(ost_map_get(root, "whole"));
    claim->writing = ost_value_as_string(ost_map_get(root, "writing"));
    claim->formats = ost_map_get(root, "formats");
    if (!claim->id || !claim->whole || !claim->writing || !ost_value_is(claim->formats, OPTSTATE_LIST) ||
        (*claim->whole && strcmp(claim->whole, ".") != 0 && !is_unfinished_name(claim->whole)) ||
        (*claim->writing && !is_unfinished_name(claim->writing))) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: this is not the claim of a conversion; remove it", path);
    }
    return OPTSTATE_OK;
}

optstate_status ost_claim_write(const char *folder, const ost_claim *claim, bool *is_written, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    ost_arena arena = {0};
    ost_buffer text = {0};
    ost_value *root = ost_value_new(&arena, OPTSTATE_MAP);
    OST_NEED_CLEANUP(ost_map_set(&arena, root, "id", ost_value_string(&arena, claim->id)) &&
                         ost_map_set(&arena, root, "renewals", ost_value_int(&arena, claim->renewals)) &&
                         ost_map_set(&arena, root, "whole", ost_value_string(&arena, claim->whole)) &&
                         ost_map_set(&arena, root, "writing", ost_value_string(&arena, claim->writing)) &&
                         ost_map_set(&arena, root, "formats", ost_value_copy(&arena, claim->formats)),
                     error);
    ost_json_write(&text, root, 0);
    OST_TRY_CLEANUP(ost_buffer_check(&text, error));
    status = ost_file_store_if(ost_path_join(&arena, folder, OST_CLAIM_NAME), text.data, text.size, &claim->info,
                               is_written, error);
cleanup:
    ost_buffer_release(&text);
    ost_arena_release(&arena);
    return status;
}

optstate_status ost_claim_follow(ost_arena *arena, const char **path, optstate_error *error) {
    ost_file_info info;
    ost_claim claim = {0};
    OST_TRY(ost_path_info(*path, &info, error));
    OST_TRY(info.is_folder ? ost_claim_read(arena, *path, &claim, error) : OPTSTATE_OK);
    if (!claim.info.exists || strcmp(claim.whole, ".") == 0) {
        return OPTSTATE_OK;
    }
    if (!*claim.whole) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s: the conversion into this folder is still running, or was killed; wait for it, or run it "
                        "again with --force",
                        *path);
    }
    OST_TRY(ost_path_resolve(arena, *path, path, error));
    OST_NEED(*path = ost_path_join(arena, ost_path_parent(arena, *path), claim.whole), error);
    return OPTSTATE_OK;
}
