/* Opening a checkpoint of any format. */
#include <string.h>

#include "base/text.h"
#include "codecs/json.h"
#include "config/document.h"
#include "formats/claim.h"
#include "formats/input.h"
#include "formats/model_config.h"
#include "formats/open_copy.h"
#include "formats/registry.h"
#include "io/folder.h"
#include "io/listings.h"
#include "io/open_log.h"
#include "training/edit/edits.h"
#include "training/names.h"
#include "training/omissions.h"
#include "training/rules.h"

#define MAX_PROBED_CHILDREN 200

/* A fault in a file that the user wrote is no damage to the checkpoint. */
static optstate_status blame_option(optstate_status status, const char *flag, const char *path, optstate_error *error) {
    if (status == OPTSTATE_OK || status == OPTSTATE_NO_MEMORY) {
        return status;
    }
    ost_error_prefix(error, "%s %s", flag, path);
    if (error) {
        error->status = OPTSTATE_BAD_ARGUMENT;
    }
    return OPTSTATE_BAD_ARGUMENT;
}

static optstate_status load_document(ost_arena *arena, const char *path, const ost_value **value,
                                     optstate_error *error) {
    ost_document document;
    OST_TRY(ost_document_read(arena, path, NULL, &document, error));
    *value = document.root;
    return OPTSTATE_OK;
}

static optstate_status load_names(ost_arena *arena, const char *path, const ost_value **names, optstate_error *error) {
    OST_TRY(load_document(arena, path, names, error));
    bool is_valid = ost_value_is(*names, OPTSTATE_LIST);
    for (size_t i = 0; is_valid && i < (*names)->count; i++) {
        is_valid = ost_value_is((*names)->items[i], OPTSTATE_STRING);
    }
    if (!is_valid) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "--names %s is not a JSON list of strings, such as [\"embed.weight\", \"head.bias\"]", path);
    }
    return OPTSTATE_OK;
}

/* The folder that holds the file will do, as it does for from_pretrained. */
static optstate_status load_hf_config(ost_arena *arena, const char *path, const ost_value **config,
                                      optstate_error *error) {
    ost_file_info info;
    OST_TRY(ost_path_info(path, &info, error));
    OST_NEED(path = info.is_folder ? ost_path_join(arena, path, "config.json") : path, error);
    /* The reader of training configs would turn 1.0 into 1, which transformers refuses for a float. */
    ost_value *parsed = NULL;
    OST_TRY(ost_json_read(arena, path, &parsed, error));
    *config = parsed;
    return ost_value_as_string(ost_map_get(*config, "model_type"))
               ? OPTSTATE_OK
               : OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                          "it has no model_type, so it is no config.json of transformers");
}

static optstate_status load_options(ost_arena *arena, const optstate_open_options *options, ost_input *input,
                                    optstate_error *error) {
    if (options->names_file && strcmp(options->names_file, OST_NAMES_IN_ORDER) != 0) {
        OST_TRY(load_names(arena, options->names_file, &input->names, error));
    }
    if (options->plan_file) {
        OST_TRY(load_document(arena, options->plan_file, &input->plan, error));
        OST_TRY(blame_option(ost_rules_check(input->plan, error), "--plan", options->plan_file, error));
    }
    if (options->model_layout && strcmp(options->model_layout, "hf") != 0) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "--model-layout takes only 'hf', not '%s'",
                        options->model_layout);
    }
    if (options->hf_config_file) {
        OST_TRY(blame_option(load_hf_config(arena, options->hf_config_file, &input->hf_config, error), "--hf-config",
                             options->hf_config_file, error));
    }
    return ost_settings_parse(arena, options->set, &input->settings, error);
}

/* For a hint only, so a path that cannot be looked at is simply no checkpoint. */
static const ost_format *checkpoint_at(const char *path) {
    const ost_format *format = NULL;
    ost_bid bid = OST_BID_NO;
    return path && ost_format_of_path(path, &format, &bid, NULL) == OPTSTATE_OK && bid >= OST_BID_YES ? format : NULL;
}

static optstate_status explain_folder(ost_arena *scratch, const ost_input *input, optstate_error *error) {
    const char *example = NULL;
    size_t found = 0;
    for (size_t i = 0; i < input->entries->count && i < MAX_PROBED_CHILDREN; i++) {
        const char *child = ost_path_join(scratch, input->path, input->entries->keys[i]->text);
        if (input->entries->keys[i]->text[0] != '.' && checkpoint_at(child)) {
            example = child;
            found++;
        }
    }
    if (found == 1) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s is not a checkpoint, but holds one; pass %s", input->path,
                        example);
    }
    if (found) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s is not a checkpoint, but holds several; pass one of them, such as %s. Of numbered steps, "
                        "`optstate latest` prints the newest",
                        input->path, example);
    }
    return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s is not a checkpoint: %s", input->path,
                    input->entries->count ? "it holds the files of no known format (`optstate info` lists the formats)"
                                          : "the folder is empty");
}

static const char *archive_kind(const ost_input *input) {
    static const struct {
        size_t offset;
        const char *magic;
        const char *kind;
    } archives[] = {{0, "\x1f\x8b", "gzip"}, {0, "\x28\xb5\x2f\xfd", "zstd"}, {1, "7zXZ", "xz"},
                    {0, "BZh", "bzip2"},     {257, "ustar", "tar"},           {0, "PK\x03\x04", "zip"}};
    for (size_t i = 0; i < OST_COUNT_OF(archives); i++) {
        const size_t size = strlen(archives[i].magic);
        if (archives[i].offset + size <= input->head_bytes &&
            memcmp(input->head + archives[i].offset, archives[i].magic, size) == 0) {
            return archives[i].kind;
        }
    }
    return NULL;
}

static optstate_status explain_file(ost_arena *scratch, const ost_input *input, optstate_error *error) {
    if (archive_kind(input)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s is not a checkpoint but a %s archive; unpack it first",
                        input->path, archive_kind(input));
    }
    const char *parent = ost_path_parent(scratch, input->path);
    const ost_format *format = checkpoint_at(parent);
    if (format) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s is not a checkpoint, but its folder is one (%s); pass %s",
                        input->path, format->name, parent);
    }
    return OST_FAIL(
        error, OPTSTATE_BAD_ARGUMENT,
        "%s is not a checkpoint: it starts like a file of no known format (`optstate info` lists the formats)",
        input->path);
}

/* One rank's file opens like any other, and must not be taken for the whole. */
static optstate_status note_if_one_part(ost_state *state, optstate_error *error) {
    const char *name = ost_path_name(&state->arena, state->path);
    OST_NEED(name, error);
    state->rank_file = ost_format_is_rank_file(name) ? state->path : NULL;
    if (state->rank_file || !ost_format_is_part_name(name)) {
        return OPTSTATE_OK;
    }
    return ost_state_note_unread(state, OST_OTHER_PARTS, error,
                                 "%s is named like one part of a checkpoint, and is read as it is; for the whole, pass "
                                 "the checkpoint's folder",
                                 state->path);
}

/* Keeps which files the reader opens, so that the others can be named as left out. */
static optstate_status read_folder(ost_state *state, const ost_format *format, const ost_input *input,
                                   optstate_error *error) {
    ost_open_log *log = OST_NEW(&state->arena, ost_open_log, 1);
    OST_NEED(log, error);
    *log = (ost_open_log){&state->arena, input->path};
    OST_TRY(ost_path_absolute(&state->arena, input->path, &log->location, error));
    ost_open_log *outer = ost_open_log_swap(log);
    const optstate_status status = format->read(state, input, error);
    ost_open_log_swap(outer);
    OST_TRY(status);
    OST_NEED(!log->failed, error);
    state->files_read = log;
    return OPTSTATE_OK;
}

/* `*adopter` stays NULL where the tree is no trainer's. */
static optstate_status adopt(ost_state *state, const ost_format *stored, const optstate_open_options *options,
                             const ost_format **adopter, optstate_error *error) {
    /* Only the stored tree has weights at its top level. */
    const bool keeps_tree = options->as_stored || (options->model && strcmp(options->model, "/") == 0);
    for (size_t i = 0; !*adopter && ost_format_at(i); i++) {
        const ost_format *format = ost_format_at(i);
        if (format->adopt && ost_format_wraps(format, stored) && format->is_its_run(state)) {
            *adopter = format;
            state->format = format->name;
            OST_TRY(keeps_tree ? OPTSTATE_OK : format->adopt(state, error));
        }
    }
    return OPTSTATE_OK;
}

/* Other programs name their steps alike, and nothing says that they resume the highest. */
static optstate_status read_newest_step(ost_state *state, const optstate_open_options *options, ost_input *input,
                                        optstate_error *error) {
    ost_arena *arena = &state->arena;
    const ost_input run = *input;
    const ost_format *format = NULL, *adopter = NULL;
    ost_bid bid = OST_BID_NO;
    ost_found_step found;
    OST_TRY(ost_format_find_step(arena, run.path, &found, error));
    if (!found.name) {
        return explain_folder(arena, &run, error);
    }
    const char *step = ost_path_join(arena, run.path, ost_arena_printf(arena, "%s%s", found.subfolder, found.name));
    OST_NEED(step, error);
    OST_TRY(optstate_path_is_url(step) ? ost_claim_follow(arena, &step, error) : OPTSTATE_OK);
    OST_TRY(ost_input_look(arena, step, input, error));
    OST_TRY(ost_format_detect(arena, input, &format, &bid, error));
    if (format) {
        state->path = step;
        state->format = format->name;
        OST_TRY(read_folder(state, format, input, error));
        OST_TRY(adopt(state, format, options, &adopter, error));
    }
    if (!adopter) {
        return *found.subfolder
                   ? OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                              "%s is not a checkpoint, but holds steps; pass one of them, such as %s", run.path, step)
                   : explain_folder(arena, &run, error);
    }
    if (found.unfinished) {
        OST_TRY(ost_state_warn(state, error, "%s is an unfinished save, so %s is read", found.unfinished, step));
    }
    if (!ost_map_get(state->root, OST_OPTIMIZER)) {
        OST_TRY(ost_state_warn(state, error,
                               "%s is the newest step, and has only weights. For the optimizer's state, pass an "
                               "earlier one",
                               step));
    }
    return ost_copy_check_exports(state, format, input, error);
}

static optstate_status read_input(ost_state *state, const optstate_open_options *options, ost_input *input,
                                  optstate_error *error) {
    const ost_format *format = NULL;
    ost_bid bid = OST_BID_NO;
    OST_TRY(optstate_path_check(state->path, error));
    OST_TRY(optstate_path_is_url(state->path) ? ost_claim_follow(&state->arena, &state->path, error) : OPTSTATE_OK);
    OST_TRY(ost_input_look(&state->arena, state->path, input, error));
    OST_TRY(ost_format_detect(&state->arena, input, &format, &bid, error));
    if (!format) {
        return input->entries ? read_newest_step(state, options, input, error)
                              : explain_file(&state->arena, input, error);
    }
    state->format = format->name;
    if (format->is_one_file) {
        OST_TRY(note_if_one_part(state, error));
    }
    OST_TRY(input->entries ? read_folder(state, format, input, error) : format->read(state, input, error));
    OST_TRY(adopt(state, format, options, &(const ost_format *){NULL}, error));
    return ost_copy_check_exports(state, format, input, error);
}

/* A reader's own message about a pointer file or a partial download would only mislead, so the cause goes first. */
static void add_diagnosis(ost_state *state, optstate_status status, optstate_error *error) {
    const bool is_unrecognised = status == OPTSTATE_BAD_ARGUMENT && !state->format;
    if (!error || (status != OPTSTATE_CORRUPT && !is_unrecognised)) {
        return;
    }
    const char *cause = ost_input_diagnose(&state->arena, state->path);
    const char *message = ost_arena_strdup(&state->arena, error->message);
    if (cause && message) {
        ost_error_set(error, status, "%s\n(%s)", cause, message);
    }
}

static optstate_status fill_state(ost_state *state, const optstate_open_options *options, optstate_error *error) {
    ost_input input = {.model = options->model, .copies = options->copies, .copy_count = options->copy_count};
    OST_TRY(load_options(&state->arena, options, &input, error));
    const optstate_status status = read_input(state, options, &input, error);
    if (status != OPTSTATE_OK) {
        add_diagnosis(state, status, error);
        return status;
    }
    state->is_config_given = input.hf_config != NULL;
    state->hf_config = input.hf_config ? input.hf_config : state->hf_config;
    OST_TRY(options->names_file || options->model_layout ? ost_find_model_config(state, NULL, error) : OPTSTATE_OK);
    for (size_t i = 0; options->names_file && ost_format_at(i); i++) {
        const ost_format *format = ost_format_at(i);
        OST_TRY(format->fit_names ? format->fit_names(state, &input.names, error) : OPTSTATE_OK);
    }
    OST_TRY(options->model_layout && !options->names_file ? ost_find_optimizer_names(state, NULL, error) : OPTSTATE_OK);
    /* Before finishing, so that what is left of a checkpoint with gaps can be had by excluding the rest. */
    OST_TRY(ost_state_note_rank_file(state, error));
    OST_TRY(ost_edit_on_open(state, options, input.names, input.plan, input.settings, error));
    /* Choosing some of a rank's tensors does not make them whole. Only naming the other parts does. */
    state->rank_file = options->exclude && ost_is_among(OST_OTHER_PARTS, options->exclude) ? NULL : state->rank_file;
    OST_TRY(ost_state_note_rank_file(state, error));
    OST_TRY(options->allow_unmatched ? OPTSTATE_OK : ost_state_refuse_unmatched(state, state, error));
    state->source_warnings = state->warnings->count;
    return ost_state_finish(state, error);
}

optstate_status optstate_state_open(const char *path, const optstate_open_options *options, optstate_state **state,
                                    optstate_error *error) {
    if (!state || !path || !*path) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "the path of the checkpoint is empty");
    }
    *state = NULL;
    ost_state *opened = NULL;
    OST_TRY(optstate_state_create(&opened, error));
    opened->path = ost_arena_strdup(&opened->arena, path);
    opened->format = NULL;
    ost_listings_keep();
    const optstate_status status = opened->path
                                       ? fill_state(opened, options ? options : &(optstate_open_options){0}, error)
                                       : OST_NO_MEMORY(error);
    ost_listings_release();
    if (status != OPTSTATE_OK) {
        optstate_state_close(opened);
        return status;
    }
    *state = opened;
    return OPTSTATE_OK;
}
