#include "formats/deepspeed/read/files.h"

#include <ctype.h>
#include <limits.h>
#include <string.h>

#include "base/checked.h"
#include "base/text.h"
#include "codecs/text_file.h"
#include "formats/deepspeed/deepspeed.h"
#include "io/folder.h"

/* A folder with more entries than this is not searched for a tag folder that no marker names. */
#define MAX_SEARCHED_ENTRIES 1000
#define MAX_TAG_BYTES 4096

static const char *const markers[] = {"latest", "latest_universal"};

bool ost_dsr_is_layer_file(const char *name, int numbers[2]) {
    if (ost_match_numbers("layer_#-model_#-model_states.pt", name, numbers)) {
        return true;
    }
    numbers[1] = -1;
    return ost_match_numbers("layer_#-model_states.pt", name, numbers);
}

bool ost_dsr_is_expert_file(const char *name, int numbers[3]) {
    if (ost_match_numbers("layer_#_expert_#_mp_rank_#_model_states.pt", name, numbers)) {
        return true;
    }
    numbers[0] = -1;
    return ost_match_numbers("expert_#_mp_rank_#_model_states.pt", name, numbers + 1);
}

static bool is_optimizer_file(const char *name, const char **prefix, const char **suffix, int numbers[2]) {
    *prefix = ost_starts_with(name, "bf16_") ? "bf16_" : ost_starts_with(name, "fp16_") ? "fp16_" : "";
    *suffix = ost_ends_with(name, "_optim_states.pt") ? "_optim_states.pt" : "optim_states.pt";
    name += strlen(*prefix);
    return ost_match_numbers("zero_pp_rank_#_mp_rank_#_optim_states.pt", name, numbers) ||
           ost_match_numbers("zero_pp_rank_#_mp_rank_#optim_states.pt", name, numbers);
}

static bool is_tag_folder(const ost_value *entries) {
    for (size_t i = 0; i < ost_value_count(entries); i++) {
        const char *name = entries->keys[i]->text;
        const char *prefix = NULL;
        const char *suffix = NULL;
        int numbers[2];
        if (ost_match_numbers("mp_rank_#_model_states.pt", name, numbers) ||
            ost_match_numbers("zero_pp_rank_#_mp_rank_#_model_states.pt", name, numbers) ||
            is_optimizer_file(name, &prefix, &suffix, numbers)) {
            return true;
        }
    }
    return false;
}

/* `entries` stays NULL unless the path is a tag folder. */
static optstate_status list_if_tag(ost_arena *arena, const char *path, ost_value **entries, optstate_error *error) {
    ost_file_info info;
    ost_value *found = NULL;
    *entries = NULL;
    OST_NEED(path, error);
    OST_TRY(ost_path_info(path, &info, error));
    if (info.is_folder) {
        OST_TRY(ost_folder_list(arena, path, &found, error));
        *entries = is_tag_folder(found) ? found : NULL;
    }
    return OPTSTATE_OK;
}

/* `tag` stays NULL if the folder has no such marker. */
static optstate_status read_marker(ost_arena *arena, const ost_input *input, const char *marker, const char **tag,
                                   optstate_error *error) {
    *tag = NULL;
    if (!ost_map_get(input->entries, marker)) {
        return OPTSTATE_OK;
    }
    const char *path = ost_path_join(arena, input->path, marker);
    ost_file_info info;
    OST_NEED(path, error);
    OST_TRY(ost_path_info(path, &info, error));
    if (!info.is_regular || info.size > MAX_TAG_BYTES) {
        return OPTSTATE_OK;
    }
    const char *text = NULL;
    size_t size = 0;
    OST_TRY(ost_text_read(arena, path, MAX_TAG_BYTES, &text, &size, error));
    while (size > 0 && isspace((unsigned char)text[size - 1])) {
        size--;
    }
    *tag = ost_arena_copy(arena, text, size);
    OST_NEED(*tag, error);
    return OPTSTATE_OK;
}

/* A map from the name of each tag folder in the input to its entries. */
static optstate_status list_tags(ost_arena *arena, const ost_input *input, ost_value **tags, optstate_error *error) {
    const size_t count = ost_value_count(input->entries);
    *tags = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(*tags, error);
    for (size_t i = 0; i < count && count <= MAX_SEARCHED_ENTRIES; i++) {
        ost_value *name = input->entries->keys[i];
        ost_value *entries = NULL;
        const optstate_status status =
            list_if_tag(arena, ost_path_join(arena, input->path, name->text), &entries, NULL);
        /* A folder that cannot be listed, such as lost+found, is no reason to give up on the others. */
        OST_NEED(status != OPTSTATE_NO_MEMORY && (!entries || ost_map_put(arena, *tags, name, entries)), error);
    }
    return OPTSTATE_OK;
}

/* Leaves `files->entries` NULL if no marker leads to a tag folder; `stale` is then the first marker that is there. */
static optstate_status follow_markers(ost_arena *arena, const ost_input *input, ost_dsr_files *files,
                                      const char **stale, optstate_error *error) {
    *stale = NULL;
    for (size_t i = 0; i < OST_COUNT_OF(markers); i++) {
        const char *tag = NULL;
        const char *folder = NULL;
        ost_value *entries = NULL;
        OST_TRY(read_marker(arena, input, markers[i], &tag, error));
        if (tag && tag[0]) {
            const optstate_status inside = ost_path_inside(arena, input->path, tag, &folder, NULL);
            OST_NEED(inside != OPTSTATE_NO_MEMORY, error);
            OST_TRY(inside == OPTSTATE_OK ? list_if_tag(arena, folder, &entries, error) : OPTSTATE_OK);
        }
        if (entries) {
            *files = (ost_dsr_files){.folder = folder, .tag = tag, .entries = entries};
            return OPTSTATE_OK;
        }
        if (tag && !*stale) {
            *stale = markers[i];
            files->tag = tag;
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_deepspeed_probe(ost_arena *scratch, const ost_input *input, ost_bid *bid, optstate_error *error) {
    ost_dsr_files files = {.entries = is_tag_folder(input->entries) ? input->entries : NULL};
    const char *stale = NULL;
    ost_value *tags = NULL;
    if (input->entries && !files.entries) {
        /* A marker that is no text is for the reader to refuse, since the folder may hold another format too. */
        const optstate_status status = follow_markers(scratch, input, &files, &stale, error);
        OST_TRY(status == OPTSTATE_CORRUPT ? OPTSTATE_OK : status);
        stale = status == OPTSTATE_CORRUPT ? markers[0] : stale;
    }
    if (input->entries && !files.entries && !stale) {
        OST_TRY(list_tags(scratch, input, &tags, error));
    }
    *bid = files.entries ? OST_BID_YES : stale || ost_value_count(tags) ? OST_BID_TRACES : OST_BID_NO;
    return OPTSTATE_OK;
}

static void append_tags(const ost_value *tags, optstate_error *error) {
    for (size_t i = 0; i < ost_value_count(tags); i++) {
        ost_error_append(error, "%s %s", i ? "," : ". Pass one of these folders instead:", tags->keys[i]->text);
    }
}

static optstate_status find_folder(ost_arena *arena, const ost_input *input, ost_dsr_files *files,
                                   optstate_error *error) {
    if (is_tag_folder(input->entries)) {
        const char *resolved = NULL;
        OST_TRY(ost_path_resolve(arena, input->path, &resolved, error));
        *files = (ost_dsr_files){input->path, ost_path_name(arena, resolved), input->entries, .universal = false};
        OST_NEED(files->tag, error);
        return OPTSTATE_OK;
    }
    const char *stale = NULL;
    ost_value *tags = NULL;
    const optstate_status status = follow_markers(arena, input, files, &stale, error);
    if (status != OPTSTATE_CORRUPT && (status != OPTSTATE_OK || files->entries)) {
        return status;
    }
    OST_TRY(list_tags(arena, input, &tags, error));
    if (status == OPTSTATE_OK && stale) {
        ost_error_set(error, OPTSTATE_CORRUPT, "%s/%s names \"%s\", which is no folder of DeepSpeed's files in %s",
                      input->path, stale, files->tag, input->path);
    }
    if (status != OPTSTATE_OK || stale) {
        append_tags(tags, error);
        return OPTSTATE_CORRUPT;
    }
    if (tags->count != 1) {
        ost_error_set(error, OPTSTATE_BAD_ARGUMENT, "%s has %u DeepSpeed checkpoints and no file `latest`", input->path,
                      tags->count);
        append_tags(tags, error);
        return OPTSTATE_BAD_ARGUMENT;
    }
    files->tag = tags->keys[0]->text;
    files->entries = tags->items[0];
    files->folder = ost_path_join(arena, input->path, files->tag);
    OST_NEED(files->folder, error);
    return OPTSTATE_OK;
}

static void count_rank(int *ranks, int rank) {
    if (rank >= *ranks && rank < INT_MAX) {
        *ranks = rank + 1;
    }
}

/* The first file of each kind. One save writes one kind of model file, and one of optimizer file. */
typedef struct first_files {
    const char *model;
    const char *optimizer;
} first_files;

static optstate_status refuse_mixture(const ost_dsr_files *files, const char *a, const char *b, optstate_error *error) {
    return OST_FAIL(error, OPTSTATE_CORRUPT,
                    "%s: %s and %s are from two different saves; move the files of one to another folder",
                    files->folder, a, b);
}

static optstate_status note_file(ost_dsr_files *files, const char *name, first_files *first, optstate_error *error) {
    const char *prefix = NULL;
    const char *suffix = NULL;
    int numbers[3] = {0};
    const bool sharded = ost_match_numbers("zero_pp_rank_#_mp_rank_#_model_states.pt", name, numbers);
    if (sharded || ost_match_numbers("mp_rank_#_model_states.pt", name, numbers + 1)) {
        if (first->model && files->sharded_model != sharded) {
            return refuse_mixture(files, first->model, name, error);
        }
        first->model = first->model ? first->model : name;
        files->sharded_model = sharded;
        count_rank(&files->model_ranks, sharded ? numbers[0] : 0);
        count_rank(&files->mp_ranks, numbers[1]);
    } else if (is_optimizer_file(name, &prefix, &suffix, numbers)) {
        if (first->optimizer &&
            (strcmp(files->optimizer_prefix, prefix) != 0 || strcmp(files->optimizer_suffix, suffix) != 0)) {
            return refuse_mixture(files, first->optimizer, name, error);
        }
        first->optimizer = first->optimizer ? first->optimizer : name;
        files->optimizer_prefix = prefix;
        files->optimizer_suffix = suffix;
        count_rank(&files->optimizer_ranks, numbers[0]);
        count_rank(&files->mp_ranks, numbers[1]);
    } else if (ost_dsr_is_layer_file(name, numbers)) {
        files->has_layers = true;
        count_rank(&files->layer_ranks, numbers[1]);
    } else if (ost_dsr_is_expert_file(name, numbers)) {
        files->has_experts = true;
    } else if (ost_match_numbers("expp_rank_#_mp_rank_#_optim_states.pt", name, numbers)) {
        count_rank(&files->expert_optimizers, numbers[0]);
    }
    return OPTSTATE_OK;
}

optstate_status ost_dsr_files_find(ost_arena *arena, const ost_input *input, ost_dsr_files *files,
                                   optstate_error *error) {
    first_files first = {0};
    *files = (ost_dsr_files){0};
    OST_TRY(find_folder(arena, input, files, error));
    files->optimizer_prefix = "";
    files->optimizer_suffix = "_optim_states.pt";
    for (size_t i = 0; i < ost_value_count(files->entries); i++) {
        OST_TRY(note_file(files, files->entries->keys[i]->text, &first, error));
    }
    files->universal = files->optimizer_ranks == 0 && ost_map_get(files->entries, "zero");
    return OPTSTATE_OK;
}

char *ost_dsr_model_file_name(ost_arena *arena, const ost_dsr_files *files, int dp_rank, int mp_rank) {
    return files->sharded_model
               ? ost_arena_printf(arena, "zero_pp_rank_%d_mp_rank_%02d_model_states.pt", dp_rank, mp_rank)
               : ost_arena_printf(arena, "mp_rank_%02d_model_states.pt", mp_rank);
}

char *ost_dsr_optimizer_file_name(ost_arena *arena, const ost_dsr_files *files, int dp_rank, int mp_rank) {
    return ost_arena_printf(arena, "%szero_pp_rank_%d_mp_rank_%02d%s", files->optimizer_prefix, dp_rank, mp_rank,
                            files->optimizer_suffix);
}

optstate_status ost_dsr_file_path(ost_arena *arena, const ost_dsr_files *files, const char *name, const char *why,
                                  const char **path, optstate_error *error) {
    *path = ost_path_join(arena, files->folder, name);
    OST_NEED(*path && why, error);
    if (!ost_map_get(files->entries, name)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s is missing: %s. If each node saved to its own disk, copy their files into one folder",
                        *path, why);
    }
    return OPTSTATE_OK;
}
