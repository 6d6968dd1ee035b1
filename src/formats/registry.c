#include "formats/registry.h"

#include <string.h>

#include "base/words.h"
#include "formats/claim.h"
#include "formats/input.h"
#include "io/folder.h"
#include "io/listings.h"
#include "optstate/formats.h"

/* The first is the default, and a last resort comes last. Of two that bid alike, the one that wraps the other is
 * earlier. */
// clang-format off
#define FORMATS(ROW) \
    ROW(native) ROW(safetensors) ROW(torch) ROW(dcp) ROW(hf) ROW(deepspeed) ROW(accelerate) ROW(neuron) \
    ROW(paddleformers) ROW(trainer) ROW(paddle) ROW(torchtitan) ROW(megatron) ROW(verl) ROW(torch_ranks)
// clang-format on

#define DECLARE(name) extern const ost_format ost_format_##name;
#define ADDRESS(name) &ost_format_##name,
FORMATS(DECLARE)
static const ost_format *const formats[] = {FORMATS(ADDRESS)};

const ost_format *ost_format_at(size_t index) {
    return index < OST_COUNT_OF(formats) ? formats[index] : NULL;
}

const ost_format *ost_format_named(const char *name) {
    for (size_t i = 0; name && i < OST_COUNT_OF(formats); i++) {
        if (strcmp(formats[i]->name, name) == 0) {
            return formats[i];
        }
    }
    return NULL;
}

const ost_format *ost_format_default(void) {
    return formats[0];
}

const char *optstate_format_name(size_t index) {
    return index < OST_COUNT_OF(formats) ? formats[index]->name : NULL;
}

bool optstate_format_is_written(const char *name) {
    const ost_format *format = ost_format_named(name);
    return format && (format->write || format->commit_file);
}

const ost_format *ost_format_of_ending(const char *path) {
    for (size_t i = 0; i < OST_COUNT_OF(formats); i++) {
        if (ost_ends_with_any(path, formats[i]->endings)) {
            return formats[i];
        }
    }
    return NULL;
}

bool ost_format_wraps(const ost_format *format, const ost_format *inner) {
    const ost_format *const *wrapped = format ? format->wraps : NULL;
    while (wrapped && *wrapped && *wrapped != inner) {
        wrapped++;
    }
    return wrapped && *wrapped;
}

bool ost_format_is_rank_file(const char *name) {
    for (size_t i = 0; i < OST_COUNT_OF(formats); i++) {
        if (formats[i]->is_rank_file && formats[i]->is_rank_file(name)) {
            return true;
        }
    }
    return false;
}

bool ost_format_is_part_name(const char *name) {
    for (size_t i = 0; i < OST_COUNT_OF(formats); i++) {
        if (ost_glob_match_any(formats[i]->part_names, name)) {
            return true;
        }
    }
    return false;
}

static bool path_matches(const char *pattern, const char *path) {
    if (*pattern == '*') {
        return path_matches(pattern + 1, path) || (*path && *path != '/' && path_matches(pattern, path + 1));
    }
    if (*pattern == '#') {
        const size_t digits = strspn(path, "0123456789");
        return digits && path_matches(pattern + 1, path + digits);
    }
    return *pattern == *path && (!*path || path_matches(pattern + 1, path + 1));
}

static bool path_matches_any(const char *const *patterns, const char *path) {
    while (patterns && *patterns && !path_matches(*patterns, path)) {
        patterns++;
    }
    return patterns && *patterns;
}

bool ost_format_is_mark(const ost_format *format, const char *path) {
    const char *slash = strchr(path, '/');
    return strcmp(path, OST_CLAIM_NAME) == 0 || path_matches_any(format->marks, path) ||
           (slash && path_matches_any(format->marks, slash + 1));
}

ost_file_place ost_format_place(const ost_format *format, const char *path) {
    if (!format) {
        return OST_NOT_OWN;
    }
    const char *slash = strchr(path, '/');
    ost_file_place place = path_matches_any(format->files, path) || (format->owns && format->owns(path)) ? OST_OWN
                           : path_matches_any(format->run_files, path)                                   ? OST_OWN_RUN
                           : path_matches_any(format->inner_files, path)                                 ? OST_OWN_INNER
                           : slash && path_matches_any(format->inner_files, slash + 1) ? OST_OWN_IN_SUBFOLDER
                                                                                       : OST_NOT_OWN;
    for (const ost_format *const *inner = format->wraps; !place && inner && *inner; inner++) {
        place = ost_format_place(*inner, path);
    }
    return place;
}

const char *ost_format_second_save(const ost_format *format, const ost_value *entries) {
    if (format && format->second_save) {
        return format->second_save(entries);
    }
    const char *name = NULL;
    for (const ost_format *const *inner = format ? format->wraps : NULL; !name && inner && *inner; inner++) {
        name = ost_format_second_save(*inner, entries);
    }
    return name;
}

void ost_format_set_rivalry(optstate_error *error, const char *folder, const ost_format *one, const ost_format *other) {
    ost_error_set(
        error, OPTSTATE_BAD_ARGUMENT,
        "%s holds files of two formats, %s and %s, and nothing tells which is the newer; move those of one to "
        "a folder of their own",
        folder, one->name, other->name);
    const ost_format *const both[] = {one, other};
    for (size_t i = 0; i < OST_COUNT_OF(both); i++) {
        if (both[i]->lone_hint) {
            ost_error_append(error, ", or for %s pass %s", both[i]->name, both[i]->lone_hint);
        }
    }
}

/* Weights are often exported into the folder of the checkpoint that they came from. */
static bool is_export_beside(const ost_format *format, const ost_format *checkpoint, ost_bid checkpoint_bid) {
    return format->holds == OST_HOLDS_MODEL && checkpoint->holds != OST_HOLDS_MODEL && checkpoint_bid >= OST_BID_YES;
}

optstate_status ost_format_detect(ost_arena *scratch, const ost_input *input, const ost_format **format, ost_bid *bid,
                                  optstate_error *error) {
    ost_bid bids[OST_COUNT_OF(formats)] = {0};
    size_t best = 0;
    *format = NULL;
    *bid = OST_BID_NO;
    for (size_t i = 0; i < OST_COUNT_OF(formats); i++) {
        const bool is_asked = formats[i]->probe && (!formats[i]->is_last_resort || bids[best] == OST_BID_NO);
        OST_TRY(is_asked ? formats[i]->probe(scratch, input, &bids[i], error) : OPTSTATE_OK);
        best = bids[i] > bids[best] || is_export_beside(formats[best], formats[i], bids[i]) ? i : best;
    }
    *bid = bids[best];
    *format = *bid == OST_BID_NO ? NULL : formats[best];
    for (size_t i = 0; *format && i < OST_COUNT_OF(formats); i++) {
        const bool is_claim = i != best && (bids[i] >= OST_BID_YES || bids[i] == *bid);
        if (is_claim && !ost_format_wraps(*format, formats[i]) && !is_export_beside(formats[i], *format, *bid)) {
            ost_format_set_rivalry(error, input->path, *format, formats[i]);
            return OPTSTATE_BAD_ARGUMENT;
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_format_find_step(ost_arena *arena, const char *folder, ost_found_step *found,
                                     optstate_error *error) {
    *found = (ost_found_step){.subfolder = ""};
    for (size_t i = 0; i < OST_COUNT_OF(formats) && !found->name && !found->unfinished; i++) {
        OST_TRY(formats[i]->find_step ? formats[i]->find_step(arena, folder, found, error) : OPTSTATE_OK);
    }
    return OPTSTATE_OK;
}

static optstate_status only_system_failure(optstate_status status) {
    return status == OPTSTATE_IO || status == OPTSTATE_NO_MEMORY ? status : OPTSTATE_OK;
}

optstate_status ost_format_of_path(const char *path, const ost_format **format, ost_bid *bid, optstate_error *error) {
    ost_arena scratch = {0};
    ost_input input = {0};
    *format = NULL;
    *bid = OST_BID_NO;
    ost_listings_keep();
    optstate_status status = ost_input_look(&scratch, path, &input, error);
    if (status == OPTSTATE_OK) {
        status = ost_format_detect(&scratch, &input, format, bid, error);
    }
    ost_listings_release();
    ost_arena_release(&scratch);
    return only_system_failure(status);
}

optstate_status ost_format_of_rest(ost_arena *scratch, const ost_format *own, const char *folder,
                                   const ost_value *entries, const ost_format **format, ost_bid *bid,
                                   optstate_error *error) {
    ost_value *rest = ost_value_new(scratch, OPTSTATE_MAP);
    OST_NEED(rest, error);
    for (size_t i = 0; i < entries->count; i++) {
        const char *name = entries->keys[i]->text;
        const char *as_folder = ost_arena_printf(scratch, "%s/", name);
        OST_NEED(as_folder, error);
        const bool is_own = ost_format_place(own, name) || ost_format_place(own, as_folder);
        OST_NEED(is_own || ost_map_put(scratch, rest, entries->keys[i], entries->items[i]), error);
    }
    return only_system_failure(ost_format_detect(scratch, &(ost_input){folder, rest}, format, bid, error));
}

static optstate_status refuse_sharing(ost_arena *scratch, const ost_format *format, const char *folder,
                                      optstate_error *error) {
    ost_file_info info;
    ost_value *entries = NULL;
    const ost_format *other = NULL;
    ost_bid bid = OST_BID_NO;
    OST_TRY(ost_path_info(folder, &info, error));
    OST_TRY(info.is_folder ? ost_folder_list(scratch, folder, &entries, error) : OPTSTATE_OK);
    if (optstate_path_is_url(folder) && ost_map_get(entries, OST_CLAIM_NAME)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "a conversion into %s is still running, or was killed; write to another folder, or finish it "
                        "with --force",
                        folder);
    }
    OST_TRY(entries ? ost_format_of_rest(scratch, format, folder, entries, &other, &bid, error) : OPTSTATE_OK);
    if (!other || (bid < OST_BID_YES && other->holds != OST_HOLDS_MODEL)) {
        return OPTSTATE_OK;
    }
    return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                    "%s holds a checkpoint in another format, %s, which that format's readers would go on loading in "
                    "place of this one; write to another folder, or move it away first",
                    folder, other->name);
}

optstate_status ost_format_refuse_sharing(const ost_format *format, const char *folder, optstate_error *error) {
    ost_arena scratch = {0};
    ost_listings_keep();
    const optstate_status status = refuse_sharing(&scratch, format, folder, error);
    ost_listings_release();
    ost_arena_release(&scratch);
    return status;
}
