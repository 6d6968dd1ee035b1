#include "run/replace.h"

#include <string.h>

#include "formats/registry.h"
#include "io/folder.h"
#include "io/link.h"

typedef struct entry {
    const char *relative; /* "" for the root */
    const char *path;
    const char *twin; /* the same place in the other folder, if the walk has one */
    ost_file_info info;
    bool is_empty; /* a folder with nothing in it */
} entry;

typedef struct walk {
    const char *root;
    const char *other;
    optstate_status (*visit)(const struct walk *walk, ost_arena *scratch, const entry *found, optstate_error *error);
    const ost_replacement *plan;
    void *context;
} walk;

static optstate_status walk_from(const walk *run, const char *parent, const char *name, optstate_error *error);

static optstate_status walk_entry(const walk *run, ost_arena *scratch, const char *relative, optstate_error *error) {
    entry found = {relative, ost_path_join(scratch, run->root, relative), ost_path_join(scratch, run->other, relative)};
    OST_NEED(found.path && (found.twin || !run->other), error);
    OST_TRY(ost_link_info(found.path, &found.info, error));
    if (found.info.is_folder) {
        ost_value *names = NULL;
        OST_TRY(ost_folder_list(scratch, found.path, &names, error));
        found.is_empty = names->count == 0;
        for (size_t i = 0; i < names->count; i++) {
            OST_TRY(walk_from(run, relative, names->keys[i]->text, error));
        }
    }
    return found.info.exists ? run->visit(run, scratch, &found, error) : OPTSTATE_OK;
}

/* Visits a folder after what is in it, and follows no symbolic link. */
static optstate_status walk_from(const walk *run, const char *parent, const char *name, optstate_error *error) {
    ost_arena scratch = {0};
    const optstate_status status = walk_entry(run, &scratch, ost_path_join(&scratch, parent, name), error);
    ost_arena_release(&scratch);
    return status;
}

static bool is_replaced(const ost_replacement *plan, const char *relative) {
    return ost_map_get(plan->written, relative) || ost_format_place(plan->old, relative) != OST_NOT_OWN;
}

typedef struct survey {
    ost_arena *arena;
    ost_replacement *plan;
    const ost_format *target;
} survey;

static optstate_status refuse(const ost_replacement *plan, const char *what, const char *name, optstate_error *error) {
    return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                    "%s holds %s%s, and --force replaces only one checkpoint and nothing else; write somewhere else, "
                    "or clear the folder yourself",
                    plan->given, what, name);
}

/* A run's folder has a checkpoint in each of several subfolders, and DeepSpeed's `latest` makes it look like one. */
static optstate_status note_subfolder(survey *found, const char *relative, size_t size, optstate_error *error) {
    ost_replacement *plan = found->plan;
    OST_NEED(plan->subfolder = plan->subfolder ? plan->subfolder : ost_arena_copy(found->arena, relative, size), error);
    if (strlen(plan->subfolder) != size || strncmp(plan->subfolder, relative, size) != 0) {
        return refuse(plan, "a further checkpoint, with ", relative, error);
    }
    return OPTSTATE_OK;
}

static optstate_status survey_entry(const walk *run, ost_arena *scratch, const entry *file, optstate_error *error) {
    (void)scratch;
    survey *found = run->context;
    ost_replacement *plan = found->plan;
    if (file->info.is_folder) {
        return OPTSTATE_OK;
    }
    const ost_file_place place = ost_format_place(plan->old, file->relative);
    if (place == OST_OWN_INNER || place == OST_OWN_IN_SUBFOLDER) {
        OST_TRY(
            note_subfolder(found, file->relative, place == OST_OWN_INNER ? 0 : strcspn(file->relative, "/"), error));
    }
    /* Kept, it would go with the wrong weights. Removed, it would be lost to an export that holds nothing like it. */
    if (place == OST_OWN_RUN && found->target->holds == OST_HOLDS_MODEL) {
        return refuse(plan, "the state of a run beside its weights, ", file->relative, error);
    }
    if (!plan->first_kept && !is_replaced(plan, file->relative)) {
        OST_NEED(plan->first_kept = ost_arena_strdup(found->arena, file->relative), error);
    }
    return OPTSTATE_OK;
}

optstate_status ost_replacement_survey(ost_arena *arena, ost_replacement *plan, const ost_format *target,
                                       optstate_error *error) {
    survey found = {arena, plan, target};
    ost_value *entries = NULL;
    OST_TRY(ost_folder_list(arena, plan->folder, &entries, error));
    if (!plan->old && entries->count) {
        return refuse(plan, "files that make up no checkpoint, such as ", entries->keys[0]->text, error);
    }
    OST_TRY(walk_from(&(walk){plan->folder, NULL, survey_entry, plan, &found}, "", "", error));
    const char *second = ost_format_second_save(plan->old, entries);
    if (second) {
        return refuse(plan, "a further checkpoint, ", second, error);
    }
    if (plan->subfolder) {
        ost_map_remove(entries, plan->subfolder);
    }
    const ost_format *other = NULL;
    ost_bid bid = OST_BID_NO;
    OST_TRY(ost_format_of_rest(arena, plan->old, plan->folder, entries, &other, &bid, error));
    if (other) {
        return refuse(plan, "a further checkpoint, in the format ", other->name, error);
    }
    if (plan->first_kept && target->is_one_file) {
        return refuse(plan, "something that one file has no place for, ", plan->first_kept, error);
    }
    return OPTSTATE_OK;
}

static optstate_status keep(const char *path, const char *link, optstate_error *error) {
    const optstate_status status = ost_link_create(path, link, error);
    if (status != OPTSTATE_OK) {
        ost_error_append(error,
                         ". --force needs one to keep this file, so nothing was replaced; move the file out of "
                         "the folder, or write somewhere else");
    }
    return status;
}

optstate_status ost_replacement_try_link(ost_arena *arena, const ost_replacement *plan, const char *trial,
                                         optstate_error *error) {
    if (!plan->first_kept) {
        return OPTSTATE_OK;
    }
    const char *path = ost_path_join(arena, plan->folder, plan->first_kept);
    OST_NEED(path, error);
    OST_TRY(keep(path, trial, error));
    return ost_path_remove(trial, error);
}

static optstate_status link_folder(const ost_replacement *plan, const entry *folder, optstate_error *error) {
    const size_t size = plan->subfolder ? strlen(plan->subfolder) : 0;
    const bool is_own = size && strncmp(folder->relative, plan->subfolder, size) == 0 && folder->relative[size] == '/';
    OST_TRY(folder->is_empty && !is_own && *folder->relative ? ost_folder_create(folder->twin, error) : OPTSTATE_OK);
    ost_file_info twin;
    OST_TRY(ost_link_info(folder->twin, &twin, error));
    if (!twin.is_folder) {
        return OPTSTATE_OK;
    }
    OST_TRY(ost_folder_sync(folder->twin, error));
    return twin.mode == folder->info.mode ? OPTSTATE_OK : ost_path_set_mode(folder->twin, folder->info.mode, error);
}

static optstate_status link_entry(const walk *run, ost_arena *scratch, const entry *found, optstate_error *error) {
    if (found->info.is_folder) {
        return link_folder(run->plan, found, error);
    }
    if (is_replaced(run->plan, found->relative)) {
        return OPTSTATE_OK;
    }
    const char *parent = ost_path_parent(scratch, found->twin);
    OST_NEED(parent, error);
    OST_TRY(ost_folder_create(parent, error));
    return keep(found->path, found->twin, error);
}

optstate_status ost_replacement_link(const ost_replacement *plan, const char *new_folder, optstate_error *error) {
    return walk_from(&(walk){plan->folder, new_folder, link_entry, plan}, "", "", error);
}

static optstate_status remove_entry(const walk *run, ost_arena *scratch, const entry *found, optstate_error *error) {
    (void)scratch;
    ost_file_info twin = found->info;
    if (!found->info.is_folder && !is_replaced(run->plan, found->relative)) {
        OST_TRY(ost_link_info(found->twin, &twin, error));
    }
    if (twin.exists && twin.inode == found->info.inode) {
        OST_IGNORE(ost_path_remove(found->path, NULL));
    }
    return OPTSTATE_OK;
}

optstate_status ost_replacement_remove_old(const ost_replacement *plan, const char *moved, optstate_error *error) {
    OST_TRY(walk_from(&(walk){moved, plan->folder, remove_entry, plan}, "", "", error));
    return ost_path_remove(moved, error);
}
