#include "table/scratch.h"

#include <inttypes.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/text.h"
#include "io/folder.h"

#define RANDOM_DIGITS 16

static bool is_scratch_name(const char *name, const char *prefix) {
    return ost_starts_with(name, prefix) && strlen(name) == strlen(prefix) + RANDOM_DIGITS &&
           strspn(name + strlen(prefix), "0123456789abcdef") == RANDOM_DIGITS;
}

static void sweep(ost_arena *arena, const char *parent, const char *prefix) {
    ost_value *names = NULL;
    if (ost_folder_list(arena, parent, &names, NULL) != OPTSTATE_OK) {
        return;
    }
    for (size_t i = 0; i < ost_value_count(names); i++) {
        const char *name = names->keys[i]->text;
        const char *path = is_scratch_name(name, prefix) ? ost_path_join(arena, parent, name) : NULL;
        ost_file lock = {0};
        if (path && ost_folder_lock(path, false, &lock)) {
            OST_IGNORE(ost_path_remove_tree(path, NULL));
            ost_file_close(&lock);
        }
    }
}

optstate_status ost_scratch_create(const char *parent, ost_scratch *scratch, optstate_error *error) {
    ost_arena *arena = &scratch->arena;
    /* A shared file system may keep locks to one host, so each host judges only its own folders. */
    char host[256] = "";
    uint64_t random = 0;
    if (gethostname(host, sizeof host - 1) != 0 || getrandom(&random, sizeof random, 0) != sizeof random) {
        return OST_FAIL(error, OPTSTATE_IO, "%s: the system gave no host name or random name for a folder", parent);
    }
    OST_TRY(ost_folder_create(parent, error));
    OST_TRY(ost_path_resolve(arena, parent, &parent, error));
    const char *prefix = ost_arena_printf(arena, "optstate-table-%s-", host);
    OST_NEED(prefix, error);
    const char *path = ost_arena_printf(arena, "%s/%s%016" PRIx64, parent, prefix, random);
    OST_NEED(path, error);

    /* The parent's lock keeps a sweep away from a folder that is made and not yet locked. */
    ost_file parent_lock = {0};
    const bool has_locks = ost_folder_lock(parent, true, &parent_lock);
    if (has_locks) {
        sweep(arena, parent, prefix);
    }
    scratch->path = path;
    optstate_status status = ost_folder_create(path, error);
    if (status == OPTSTATE_OK && has_locks && !ost_folder_lock(path, true, &scratch->lock)) {
        status = OST_FAIL(error, OPTSTATE_IO, "%s: cannot lock the table's folder", path);
    }
    ost_file_close(&parent_lock);
    return status;
}

void ost_scratch_remove(ost_scratch *scratch) {
    if (scratch->path) {
        OST_IGNORE(ost_path_remove_tree(scratch->path, NULL));
    }
    ost_file_close(&scratch->lock);
    ost_arena_release(&scratch->arena);
    *scratch = (ost_scratch){0};
}
