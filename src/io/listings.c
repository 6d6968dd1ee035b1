#include "io/listings.h"

#include <string.h>

#include "base/alloc.h"
#include "base/pool.h"
#include "io/folder.h"

/* Both maps go by the path. A folder's entries are a map from each name to its ost_file_info, as bytes. */
static _Thread_local struct {
    int depth;
    ost_arena arena;
    ost_value *folders;
    ost_value *files;
} kept;

void ost_listings_keep(void) {
    kept.depth++;
}

void ost_listings_forget(void) {
    kept.folders = kept.files = NULL;
}

void ost_listings_release(void) {
    if (--kept.depth == 0) {
        ost_listings_forget();
        ost_arena_release(&kept.arena);
    }
}

static ost_file_info info_in(const ost_value *bytes) {
    ost_file_info info = {0};
    if (bytes) {
        memcpy(&info, bytes->text, sizeof info);
    }
    return info;
}

static optstate_status remember(ost_value **map, const char *key, ost_value *item, optstate_error *error) {
    *map = *map ? *map : ost_value_new(&kept.arena, OPTSTATE_MAP);
    OST_NEED(ost_map_set(&kept.arena, *map, key, item), error);
    return OPTSTATE_OK;
}

static optstate_status remember_info(ost_value **map, const char *key, const ost_file_info *info,
                                     optstate_error *error) {
    return remember(map, key, ost_value_bytes(&kept.arena, OPTSTATE_BYTES, info, sizeof *info), error);
}

/* Other programs mark a folder with an empty file of its name, so of the two the folder counts. */
static optstate_status add_entry(void *listing, const char *name, const ost_file_info *info, optstate_error *error) {
    ost_value *entries = listing;
    const bool is_name = *name && !strchr(name, '/') && strcmp(name, ".") != 0 && strcmp(name, "..") != 0;
    const bool is_shadowed = info_in(ost_map_get(entries, name)).is_folder;
    return is_name && !is_shadowed ? remember_info(&entries, name, info, error) : OPTSTATE_OK;
}

static optstate_status entries_of(const optstate_store *store, const char *folder, const ost_value **entries,
                                  optstate_error *error) {
    if ((*entries = ost_map_get(kept.folders, folder))) {
        return OPTSTATE_OK;
    }
    ost_value *found = ost_value_new(&kept.arena, OPTSTATE_MAP);
    OST_NEED(*entries = found, error);
    OST_TRY(OST_STORE_CALL(store, list, error, folder, add_entry, found));
    return remember(&kept.folders, folder, found, error);
}

typedef struct expected_listing {
    const char *url;
    ost_arena arena;
    const char *folder;
    const ost_value *entries;
} expected_listing;

static optstate_status list_expected(void *listings, size_t index, int worker, optstate_error *error) {
    (void)worker;
    expected_listing *each = (expected_listing *)listings + index;
    const ost_value *entries = NULL;
    ost_address address;
    OST_TRY(ost_address_of(each->url, &address, error));
    ost_listings_keep();
    const optstate_status status = entries_of(address.store, address.path, &entries, error);
    each->folder = status == OPTSTATE_OK ? ost_arena_strdup(&each->arena, address.path) : NULL;
    each->entries = each->folder ? ost_value_copy(&each->arena, entries) : NULL;
    ost_listings_release();
    return status;
}

void ost_listings_expect(const ost_value *urls) {
    expected_listing *listings = ost_calloc(ost_value_count(urls) + 1, sizeof *listings);
    const size_t count = listings ? ost_value_count(urls) : 0;
    for (size_t i = 0; i < count; i++) {
        listings[i].url = urls->items[i]->text;
    }
    OST_IGNORE(ost_pool_run(OST_REQUESTS_AT_ONCE, count, list_expected, listings, NULL));
    for (size_t i = 0; i < count; i++) {
        ost_value *entries = listings[i].entries ? ost_value_copy(&kept.arena, listings[i].entries) : NULL;
        OST_IGNORE(entries ? remember(&kept.folders, listings[i].folder, entries, NULL) : OPTSTATE_OK);
        ost_arena_release(&listings[i].arena);
    }
    ost_free(listings);
}

/* Some servers go on listing a folder after its last file is gone. */
static optstate_status holds_a_file(const optstate_store *store, const char *folder, bool *holds,
                                    optstate_error *error) {
    const ost_value *entries = NULL;
    OST_TRY(entries_of(store, folder, &entries, error));
    *holds = false;
    for (uint32_t i = 0; i < entries->count && !*holds; i++) {
        *holds = !info_in(entries->items[i]).is_folder;
    }
    for (uint32_t i = 0; i < entries->count && !*holds; i++) {
        const char *inner = ost_path_join(&kept.arena, folder, entries->keys[i]->text);
        OST_NEED(inner, error);
        OST_TRY(strlen(inner) < OST_LONGEST_URL_BYTES ? holds_a_file(store, inner, holds, error) : OPTSTATE_OK);
    }
    return OPTSTATE_OK;
}

static bool is_bucket(const ost_address *address) {
    return !address->path[ost_url_root_bytes(address->path)];
}

/* False if the folder that it lies in has not been listed. */
static bool recall(const ost_address *address, ost_file_info *info) {
    if (is_bucket(address)) {
        return false;
    }
    const char *slash = strrchr(address->path, '/');
    const ost_value parent = {.kind = OPTSTATE_STRING, .text = address->path, .size = (size_t)(slash - address->path)};
    const ost_value *entries = ost_map_find(kept.folders, &parent);
    *info = info_in(ost_map_get(entries, slash + 1));
    return entries != NULL;
}

static optstate_status stat_file(const ost_address *file, ost_file_info *info, optstate_error *error) {
    if (recall(file, info) && !info->is_folder) {
        return OPTSTATE_OK;
    }
    const ost_value *known = ost_map_get(kept.files, file->path);
    *info = info_in(known);
    if (known || is_bucket(file)) {
        return OPTSTATE_OK;
    }
    OST_TRY(OST_STORE_CALL(file->store, stat, error, file->path, info));
    return remember_info(&kept.files, file->path, info, error);
}

optstate_status ost_listed_file(const ost_address *file, ost_file_info *info, optstate_error *error) {
    ost_listings_keep();
    const optstate_status status = stat_file(file, info, error);
    ost_listings_release();
    return status;
}

static optstate_status stat_path(const ost_address *path, ost_file_info *info, optstate_error *error) {
    const bool is_known = recall(path, info);
    if (is_known && !info->is_folder) {
        return OPTSTATE_OK;
    }
    bool holds = false;
    const optstate_status listed = holds_a_file(path->store, path->path, &holds, error);
    *info = (ost_file_info){0};
    if (listed == OPTSTATE_OK && (holds || is_bucket(path))) {
        *info = (ost_file_info){.exists = true, .is_folder = true};
        return OPTSTATE_OK;
    }
    if (listed == OPTSTATE_OK) {
        return is_known ? OPTSTATE_OK : stat_file(path, info, error);
    }
    /* One may be allowed to read a file, and not to list anything. */
    return listed == OPTSTATE_IO && stat_file(path, info, NULL) == OPTSTATE_OK && info->size ? OPTSTATE_OK : listed;
}

optstate_status ost_listed_path(const ost_address *path, ost_file_info *info, optstate_error *error) {
    ost_listings_keep();
    const optstate_status status = stat_path(path, info, error);
    ost_listings_release();
    return status;
}

optstate_status ost_listed_names(const ost_address *folder, optstate_entry_fn visit, void *listing,
                                 optstate_error *error) {
    const ost_value *entries = NULL;
    ost_listings_keep();
    optstate_status status = entries_of(folder->store, folder->path, &entries, error);
    for (uint32_t i = 0; status == OPTSTATE_OK && i < entries->count; i++) {
        const ost_file_info info = info_in(entries->items[i]);
        status = visit(listing, entries->keys[i]->text, &info, error);
    }
    ost_listings_release();
    return status;
}
