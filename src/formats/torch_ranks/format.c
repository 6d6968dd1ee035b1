/* The files may have any names, since a DTensor's mesh says which rank saved it. Those whose names differ only in
 * numbers are one set. A folder with several sets has a branch for each. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "formats/format.h"
#include "formats/torch_ranks/torch_ranks.h"
#include "io/folder.h"

#define SNIFFED_BYTES (256 * OST_KIB)
#define MOST_SNIFFED_SETS 8

static bool is_torch_file(const char *name) {
    return *name != '.' && ost_ends_with_any(name, OST_WORDS(".pt", ".pth", ".bin", ".ckpt"));
}

/* "model_rank_3.pt" gives "model". */
static const char *set_name(ost_arena *arena, const char *file) {
    char *name = ost_arena_strdup(arena, file);
    size_t size = 0;
    for (const char *at = file; name && at < strrchr(file, '.'); at++) {
        name[size] = *at;
        size += !isdigit((unsigned char)*at);
    }
    for (int round = 0; name && round < 2; round++) {
        while (size && strchr("-_.", name[size - 1])) {
            size--;
        }
        name[size] = '\0';
        size -= !round && ost_ends_with(name, "rank") ? strlen("rank") : 0;
    }
    return name;
}

/* A map from a set's name to a list of its paths. Where no two names are alike, all files are one set. */
static optstate_status list_sets(ost_arena *arena, const ost_input *input, ost_value **sets, optstate_error *error) {
    ost_value *by_name = ost_value_new(arena, OPTSTATE_MAP), *all = ost_value_new(arena, OPTSTATE_LIST);
    OST_NEED(by_name && all && (*sets = ost_value_new(arena, OPTSTATE_MAP)), error);
    for (size_t i = 0; i < ost_value_count(input->entries); i++) {
        const char *file = input->entries->keys[i]->text;
        if (!is_torch_file(file)) {
            continue;
        }
        const char *name = set_name(arena, file), *path = ost_path_join(arena, input->path, file);
        OST_NEED(name && path, error);
        ost_value *set = ost_map_get(by_name, name), *item = ost_value_string(arena, path);
        set = set ? set : ost_value_new(arena, OPTSTATE_LIST);
        OST_NEED(ost_list_append(arena, set, item) && ost_list_append(arena, all, item) &&
                     ost_map_set(arena, by_name, name, set) &&
                     (set->count != 2 || ost_map_set(arena, *sets, name, set)),
                 error);
    }
    OST_NEED((*sets)->count || all->count < 2 || ost_map_set(arena, *sets, "", all), error);
    return OPTSTATE_OK;
}

/* The pickle comes first in the file, and names each class in plain text. */
static optstate_status sniff(const char *path, char *head, bool *has_shards, optstate_error *error) {
    ost_file file = {0};
    ost_file_info info;
    OST_TRY(ost_path_info(path, &info, error));
    if (!info.is_regular) {
        return OPTSTATE_OK;
    }
    OST_TRY(ost_file_open_read(path, &file, &info, error));
    const size_t size = OST_MIN(info.size, SNIFFED_BYTES);
    const optstate_status status = ost_file_read(&file, 0, head, size, error);
    ost_file_close(&file);
    static const char *const classes[] = {"\nDTensor\n", "\nShardedTensor\n"};
    for (size_t i = 0; status == OPTSTATE_OK && i < OST_COUNT_OF(classes); i++) {
        *has_shards |= memmem(head, size, classes[i], strlen(classes[i])) != NULL;
    }
    return status;
}

static optstate_status probe(ost_arena *scratch, const ost_input *input, ost_bid *bid, optstate_error *error) {
    ost_value *sets = NULL;
    bool has_shards = false;
    OST_TRY(list_sets(scratch, input, &sets, error));
    char *head = sets->count ? OST_NEW(scratch, char, SNIFFED_BYTES) : NULL;
    OST_NEED(head || !sets->count, error);
    for (size_t i = 0; !has_shards && i < OST_MIN(sets->count, MOST_SNIFFED_SETS); i++) {
        OST_TRY(sniff(sets->items[i]->items[0]->text, head, &has_shards, error));
    }
    *bid = has_shards ? OST_BID_YES : OST_BID_NO;
    return OPTSTATE_OK;
}

static int compare_ranks(const void *a, const void *b) {
    const int first = ((const ost_torch_file *)a)->mesh.rank, second = ((const ost_torch_file *)b)->mesh.rank;
    return (first > second) - (first < second);
}

/* For a file without a mesh: the last number in its name. */
static int rank_by_name(const char *path) {
    const char *start = strrchr(path, '/') + 1, *at = start + strlen(start);
    while (at > start && !isdigit((unsigned char)at[-1])) {
        at--;
    }
    while (at > start && isdigit((unsigned char)at[-1])) {
        at--;
    }
    const long rank = strtol(at, NULL, 10);
    return rank >= 0 && rank < INT32_MAX ? (int)rank : 0;
}

static optstate_status sort_by_rank(ost_state *state, ost_torch_file *files, size_t count, optstate_error *error) {
    const ost_torch_file *widest = files;
    for (ost_torch_file *file = files; file < files + count; file++) {
        file->mesh.rank = file->mesh.ranks ? file->mesh.rank : rank_by_name(file->path);
        widest = file->mesh.ranks > widest->mesh.ranks ? file : widest;
    }
    if ((size_t)widest->mesh.ranks > count) {
        return OST_FAIL(
            error, OPTSTATE_CORRUPT,
            "%s is one of %d ranks' files, of which its folder has %zu. The save or the copy did not finish",
            widest->path, widest->mesh.ranks, count);
    }
    qsort(files, count, sizeof *files, compare_ranks);
    for (size_t i = 1; i < count; i++) {
        if (files[i].mesh.rank == files[i - 1].mesh.rank) {
            return OST_FAIL(
                error, OPTSTATE_BAD_ARGUMENT,
                "%s and %s are both of rank %d, so the folder holds several saves; move the files of one to "
                "a folder of their own",
                files[i - 1].path, files[i].path, files[i].mesh.rank);
        }
    }
    state->layout.ranks = OST_MAX(state->layout.ranks, (int)count);
    return OPTSTATE_OK;
}

static optstate_status read_set(ost_state *state, ost_arena *scratch, const ost_value *set, ost_value **tree,
                                optstate_error *error) {
    const char **paths = OST_NEW(scratch, const char *, set->count);
    ost_torch_file *files = OST_NEW(scratch, ost_torch_file, set->count);
    OST_NEED(paths && files, error);
    for (size_t i = 0; i < set->count; i++) {
        paths[i] = set->items[i]->text;
    }
    OST_TRY(ost_torch_load_shards(state, scratch, paths, set->count, files, error));
    OST_TRY(sort_by_rank(state, files, set->count, error));
    return ost_torch_ranks_join(state, scratch, files, set->count, tree, error);
}

static optstate_status read_folder(ost_state *state, const ost_input *input, optstate_error *error) {
    ost_value *sets = NULL;
    OST_TRY(list_sets(&state->arena, input, &sets, error));
    for (size_t i = 0; i < sets->count; i++) {
        ost_arena scratch = {0};
        ost_value *tree = NULL;
        const optstate_status status = read_set(state, &scratch, sets->items[i], &tree, error);
        ost_arena_release(&scratch);
        OST_TRY(status);
        if (sets->count == 1 && tree->kind == OPTSTATE_MAP && !tree->per_rank) {
            state->root = tree;
        } else {
            OST_NEED(ost_map_set(&state->arena, state->root, sets->keys[i]->size ? sets->keys[i]->text : "value", tree),
                     error);
        }
    }
    state->keeps_model_order = true;
    return OPTSTATE_OK;
}

const ost_format ost_format_torch_ranks = {
    .name = "torch-ranks",
    .is_last_resort = true,
    .probe = probe,
    .read = read_folder,
};
