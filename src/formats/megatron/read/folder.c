/* Which folders are Megatron's, and which step a run's folder stands for. */
#include <ctype.h>
#include <string.h>

#include "base/name_list.h"
#include "codecs/json.h"
#include "codecs/text_file.h"
#include "formats/dcp/dcp.h"
#include "formats/input.h"
#include "formats/megatron/read/reader.h"
#include "io/folder.h"

#define MAX_TRACKER_BYTES 4096
#define SEARCHED_METADATA_BYTES (64 * OST_KIB)
#define VERL_CONFIG "transformer_config.json"
#define NO_MARKER " is missing. Megatron writes it last, so the save did not finish, or the copy is incomplete"

typedef enum folder_kind {
    OTHER,
    RUN,
    STEP,
    UNMARKED_STEP,
    RANK_FOLDERS, /* the older format `torch` */
    VERL_ROLE,
} folder_kind;

static bool is_step_name(const char *name) {
    int step = 0;
    return ost_match_numbers("iter_#", name, &step) || strcmp(name, OST_MEGATRON_RELEASE) == 0;
}

static bool is_rank_folder(const char *name) {
    int ranks[3];
    return ost_match_numbers("mp_rank_#", name, ranks) || ost_match_numbers("mp_rank_#_#", name, ranks) ||
           ost_match_numbers("mp_rank_#_#_#", name, ranks);
}

static bool has_entry(const ost_value *entries, bool (*fits)(const char *name)) {
    for (size_t i = 0; i < ost_value_count(entries); i++) {
        if (fits(entries->keys[i]->text)) {
            return true;
        }
    }
    return false;
}

/* Whether the start of a file has one of the texts. One that is no file has none. */
static optstate_status mentions(ost_arena *arena, const ost_input *input, const char *name, const char *const *texts,
                                bool *found, optstate_error *error) {
    const char *path = ost_path_join(arena, input->path, name);
    ost_file_info info = {0};
    ost_source *source = NULL;
    *found = false;
    OST_NEED(path, error);
    OST_TRY(ost_map_get(input->entries, name) ? ost_path_info(path, &info, error) : OPTSTATE_OK);
    if (!info.is_regular) {
        return OPTSTATE_OK;
    }
    OST_TRY(ost_source_file(arena, path, &source, error));
    const size_t size = OST_MIN(source->size, SEARCHED_METADATA_BYTES);
    char *head = OST_NEW(arena, char, size + 1);
    OST_NEED(head, error);
    ost_source_reader reader = {0};
    const optstate_status status = ost_source_read(&reader, source, 0, head, size, error);
    ost_source_reader_close(&reader);
    for (; status == OPTSTATE_OK && *texts; texts++) {
        *found |= memmem(head, size, *texts, strlen(*texts)) != NULL;
    }
    return status;
}

/* Where the marker is missing or damaged, the keys tell. A plain checkpoint that was converted from one has them too,
 * but under the trainer's branch. */
static optstate_status has_own_keys(ost_arena *arena, const ost_input *input, bool *has, optstate_error *error) {
    const char *name = ost_path_name(arena, input->path);
    bool is_converted = false;
    OST_NEED(name, error);
    if (!is_step_name(name) && !ost_map_get(input->entries, OST_MEGATRON_COMMON_FILE)) {
        return OPTSTATE_OK;
    }
    OST_TRY(mentions(arena, input, OST_DCP_METADATA,
                     OST_WORDS("._extra_state/shard_", "rng_state/shard_", OST_MEGATRON_COMMON_ITEM), has, error));
    OST_TRY(mentions(arena, input, OST_DCP_METADATA, OST_WORDS("megatron.objects."), &is_converted, error));
    *has &= !is_converted;
    return OPTSTATE_OK;
}

static optstate_status classify_dcp(ost_arena *arena, const ost_input *input, folder_kind *kind,
                                    optstate_error *error) {
    bool is_own = false;
    OST_TRY(mentions(arena, input, OST_MEGATRON_MARKER, OST_WORDS("sharded_backend"), &is_own, error));
    OST_TRY(is_own ? OPTSTATE_OK : has_own_keys(arena, input, &is_own, error));
    *kind = !is_own ? OTHER : ost_map_get(input->entries, OST_MEGATRON_MARKER) ? STEP : UNMARKED_STEP;
    return OPTSTATE_OK;
}

static optstate_status classify(ost_arena *arena, const ost_input *input, folder_kind *kind, optstate_error *error) {
    const ost_value *entries = input->entries;
    if (ost_map_get(entries, OST_DCP_METADATA) || ost_map_get(entries, OST_MEGATRON_COMMON_FILE) ||
        ost_dcp_last_writer(entries) >= 0) {
        return classify_dcp(arena, input, kind, error);
    }
    /* verl's runs have a tracker of the same name, and steps of other names. */
    *kind = ost_map_get(entries, OST_MEGATRON_TRACKER) && has_entry(entries, is_step_name) ? RUN
            : has_entry(entries, is_rank_folder)                                           ? RANK_FOLDERS
            : ost_map_get(entries, VERL_CONFIG) && (ost_map_get(entries, "dist_ckpt") || ost_map_get(entries, "model"))
                ? VERL_ROLE
                : OTHER;
    return OPTSTATE_OK;
}

optstate_status ost_megatron_probe(ost_arena *scratch, const ost_input *input, ost_bid *bid, optstate_error *error) {
    folder_kind kind = OTHER;
    OST_TRY(classify(scratch, input, &kind, error));
    *bid = kind == OTHER ? OST_BID_NO : kind == STEP || kind == UNMARKED_STEP ? OST_BID_WRAPPER : OST_BID_YES;
    return OPTSTATE_OK;
}

optstate_status ost_megatron_find_cut(ost_arena *scratch, const ost_saved_folder *folder, ost_cut *cut,
                                      optstate_error *error) {
    folder_kind kind = OTHER;
    OST_TRY(classify(scratch, folder->input, &kind, error));
    *cut = kind == UNMARKED_STEP ? (ost_cut){OST_MEGATRON_MARKER NO_MARKER, true} : (ost_cut){0};
    return OPTSTATE_OK;
}

/* `name` stays NULL if the tracker holds neither a number nor "release". */
static optstate_status read_tracker(ost_arena *arena, const char *path, const char **name, optstate_error *error) {
    const char *text = NULL;
    size_t size = 0;
    OST_TRY(ost_text_read(arena, path, MAX_TRACKER_BYTES, &text, &size, error));
    for (; size > 0 && isspace((unsigned char)*text); size--) {
        text++;
    }
    while (size > 0 && isspace((unsigned char)text[size - 1])) {
        size--;
    }
    const char *word = ost_arena_copy(arena, text, size);
    int step = 0;
    OST_NEED(word, error);
    *name = strcmp(word, OST_MEGATRON_RELEASE) == 0 ? word : NULL;
    OST_NEED(!ost_match_numbers("#", word, &step) || (*name = ost_arena_printf(arena, "iter_%07d", step)), error);
    return OPTSTATE_OK;
}

static optstate_status follow_tracker(ost_arena *arena, const ost_input *run, ost_input *step, optstate_error *error) {
    const char *tracker = ost_path_join(arena, run->path, OST_MEGATRON_TRACKER);
    const char *name = NULL;
    OST_NEED(tracker, error);
    OST_TRY(read_tracker(arena, tracker, &name, error));
    if (name && ost_map_get(run->entries, name)) {
        const char *path = ost_path_join(arena, run->path, name);
        OST_NEED(path, error);
        return ost_input_look(arena, path, step, error);
    }
    ost_name_list steps = {0};
    for (size_t i = run->entries->count; i-- > 0;) {
        if (is_step_name(run->entries->keys[i]->text)) {
            ost_name_list_add(&steps, run->entries->keys[i]->text);
        }
    }
    return OST_FAIL(error, OPTSTATE_CORRUPT, "%s names %s%s; correct it, or pass a step's folder: %s", tracker,
                    name ? name : "no step", name ? ", which is not there" : "", ost_name_list_text(&steps));
}

static optstate_status check_marker(ost_arena *arena, const char *folder, optstate_error *error) {
    const char *path = ost_path_join(arena, folder, OST_MEGATRON_MARKER);
    ost_value *marker = NULL;
    OST_NEED(path, error);
    OST_TRY(ost_json_read(arena, path, &marker, error));
    const char *backend = ost_value_as_string(ost_map_get(marker, "sharded_backend"));
    if (!backend) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s names no sharded_backend; restore it or copy it again", path);
    }
    if (strcmp(backend, "torch_dist") != 0 ||
        ost_value_int_or(ost_map_get(marker, "sharded_backend_version"), 1) != 1) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "%s: of Megatron's backends only version 1 of torch_dist is read, and this one is %s. Resume "
                        "the run, and save it with --ckpt-format torch_dist",
                        path, strcmp(backend, "torch_dist") ? backend : "a later version");
    }
    return OPTSTATE_OK;
}

optstate_status ost_mgr_find_step(ost_arena *arena, const ost_input *input, ost_input *step, optstate_error *error) {
    folder_kind kind = OTHER;
    *step = *input;
    OST_TRY(classify(arena, step, &kind, error));
    if (kind == RUN) {
        OST_TRY(follow_tracker(arena, input, step, error));
        OST_TRY(classify(arena, step, &kind, error));
    }
    switch (kind) {
    case STEP:
        return check_marker(arena, step->path, error);
    case RANK_FOLDERS:
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s is in Megatron's older format `torch` (mp_rank_*), which is not read. Resume the run, and "
                        "save it with --ckpt-format torch_dist",
                        step->path);
    case VERL_ROLE:
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s is in verl's Megatron layout, which is not read as a whole. For its weights, pass the "
                        "folder dist_ckpt, model/dist_ckpt or model/huggingface in it",
                        step->path);
    default:
        if (kind != UNMARKED_STEP && ost_map_get(step->entries, OST_DCP_METADATA)) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                            "%s is in Megatron's format torch_dcp or fsdp_dtensor, and only torch_dist is read as "
                            "Megatron's. Pass that folder to open it as a plain distributed checkpoint",
                            step->path);
        }
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s/" OST_MEGATRON_MARKER NO_MARKER, step->path);
    }
}
