/* Opening a native checkpoint. */
#include "formats/format.h"

#include <inttypes.h>

#include "base/checked.h"
#include "base/pool.h"
#include "formats/native/files.h"
#include "formats/native/manifest.h"
#include "formats/native/scattered.h"
#include "io/listings.h"
#include "io/open_log.h"
#include "state/copies.h"
#include "state/metadata.h"
#include "state/view.h"

/* With more shards than this, opening does not ask for the size of each: a thousand ranks would all ask. */
#define MOST_SIZES_AT_OPEN 256
#define LARGEST_HEADER_BYTES (128 * OST_MIB)

typedef struct shard_context {
    const ost_manifest *manifest;
    ost_shard *shard;
} shard_context;

static optstate_status report_missing(const shard_context *about, optstate_error *error) {
    ost_arena scratch = {0};
    optstate_save_id now;
    const char *folder = ost_path_parent(&scratch, about->shard->source.location);
    ost_listings_forget();
    const bool replaced = folder && ost_committed_id(&scratch, folder, &now, NULL) == OPTSTATE_OK &&
                          !ost_same_id(&now, &about->manifest->id);
    ost_arena_release(&scratch);
    if (replaced) {
        return OST_FAIL(error, OPTSTATE_IO,
                        "%s: the checkpoint was replaced by a newer save, or removed, while it was being read; "
                        "open it again",
                        about->manifest->path);
    }
    return OST_FAIL(
        error, OPTSTATE_CORRUPT,
        "%s: the file is missing, and with it the pieces that rank %d wrote; restore it from a copy, or use "
        "an earlier checkpoint",
        about->shard->source.path, about->shard->rank);
}

static optstate_status check_size(const shard_context *about, optstate_error *error) {
    const ost_source *source = &about->shard->source;
    ost_file_info info;
    OST_TRY(ost_file_stat(source->location, &info, error));
    if (source->store) {
        about->shard->source.seen = info;
    }
    if (!info.exists) {
        return report_missing(about, error);
    }
    if (info.size != source->size) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s: %s: it has %" PRIu64 " bytes, not %" PRIu64
                        "; restore it from a copy, or use an earlier checkpoint",
                        source->path, info.size < source->size ? "truncated" : "damaged", info.size, source->size);
    }
    return OPTSTATE_OK;
}

static optstate_status check_shard(const ost_source *source, const ost_file *file, optstate_error *error) {
    const shard_context *about = source->context;
    if (!file) {
        return report_missing(about, error);
    }
    if (about->shard->checked) {
        return OPTSTATE_OK;
    }
    OST_TRY(source->store ? OPTSTATE_OK : check_size(about, error));
    const uint64_t size = OST_MIN(about->shard->header_bytes, LARGEST_HEADER_BYTES);
    OST_TRY(ost_check_head(source->path, file, size, about->shard->header_digest, error));
    about->shard->checked = true;
    return OPTSTATE_OK;
}

/* A read only counts the elements that it finds, so a gap could hide behind an overlap of the same size. */
static optstate_status verify_coverage(const ost_tensor *tensor, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    ost_arena scratch = {0};
    ost_tensor *assembled;
    const ost_box whole = ost_tensor_box(tensor);
    OST_TRY_CLEANUP(ost_view_slice(&scratch, tensor, &whole, &assembled, error));
    OST_TRY_CLEANUP(ost_tensor_seal(&scratch, assembled, error));
    status = ost_tensor_check_coverage(assembled, error);
cleanup:
    ost_arena_release(&scratch);
    return status;
}

/* A load has no use for a shard's header, so at a URL it spends no request on it. */
static optstate_status check_header(void *manifest, size_t index, int worker, optstate_error *error) {
    (void)worker;
    const ost_source *source = &((const ost_manifest *)manifest)->shards[index].source;
    const ost_file file = ost_source_url(source);
    return source->check_opened ? check_shard(source, &file, error) : OPTSTATE_OK;
}

/* Reading the tensors checks every other byte. */
static optstate_status verify_manifest(const void *context, ost_progress *progress, optstate_error *error) {
    (void)progress;
    const ost_manifest *manifest = context;
    const size_t headers = optstate_path_is_url(manifest->path) ? manifest->shard_count : 0;
    optstate_status status = ost_pool_run(OST_REQUESTS_AT_ONCE, headers, check_header, (void *)manifest, error);
    for (uint32_t i = 0; i < manifest->sections.count && status == OPTSTATE_OK; i++) {
        ost_arena scratch = {0};
        ost_cursor contents;
        status = ost_section_read(&scratch, &manifest->sections, &manifest->sections.table[i], &contents, error);
        ost_arena_release(&scratch);
    }
    for (uint32_t i = 0; i < manifest->tensors->count && status == OPTSTATE_OK; i++) {
        status = verify_coverage(manifest->tensors->items[i]->tensor, error);
        if (status == OPTSTATE_CORRUPT) {
            ost_error_prefix(error, "%s: its tensor number %u", manifest->path, i);
        }
    }
    return status;
}

static optstate_status attach_shards(ost_state *state, const ost_manifest *manifest, const ost_value *entries,
                                     optstate_error *error) {
    shard_context *contexts = OST_NEW(&state->arena, shard_context, manifest->shard_count);
    OST_NEED(contexts && (state->copies = OST_NEW(&state->arena, ost_copy, manifest->shard_count)), error);
    state->copy_count = manifest->shard_count;
    ost_address folder;
    OST_TRY(ost_address_of(manifest->path, &folder, error));
    /* There, one listing has the sizes of all. */
    const bool is_url = folder.store != &ost_local_store;
    for (size_t i = 0; i < manifest->shard_count; i++) {
        ost_shard *shard = &manifest->shards[i];
        contexts[i] = (shard_context){manifest, shard};
        OST_TRY(ost_path_absolute(&state->arena, shard->source.path, &shard->source.location, error));
        ost_open_log_note(shard->source.path);
        shard->source.copy = &state->copies[i];
        shard->source.copy->place = "dir";
        shard->source.context = &contexts[i];
        shard->source.check_opened = check_shard;
        shard->source.store = is_url ? folder.store : NULL;
        if (is_url || manifest->shard_count <= MOST_SIZES_AT_OPEN || (entries && !ost_map_get(entries, shard->name))) {
            OST_TRY(check_size(&contexts[i], error));
        }
    }
    return OPTSTATE_OK;
}

typedef struct piece_search {
    const ost_tensor *tensor;
    const ost_box *box;
    ost_piece_fn visit;
    void *context;
} piece_search;

static optstate_status visit_record(void *context, const ost_record *record, optstate_error *error) {
    const piece_search *search = context;
    ost_box shared;
    if (!ost_box_intersect(&record->box, search->box, &shared)) {
        return OPTSTATE_OK;
    }
    const ost_page_list *list = search->tensor->finder;
    const ost_shard *shard = &list->manifest->shards[record->shard];
    const ost_piece piece = ost_record_piece(record, search->tensor, &shard->source, shard->rank);
    return search->visit(search->context, &piece, error);
}

static optstate_status find_pieces(const ost_tensor *tensor, const ost_box *box, ost_piece_fn visit, void *context,
                                   optstate_error *error) {
    return ost_manifest_find(tensor->finder, tensor, box, visit_record, &(piece_search){tensor, box, visit, context},
                             error);
}

typedef struct piece_sink {
    ost_arena *arena;
    ost_tensor *tensor;
} piece_sink;

static optstate_status keep_piece(void *context, const ost_piece *piece, optstate_error *error) {
    const piece_sink *sink = context;
    return ost_tensor_add(sink->arena, sink->tensor, piece, error);
}

static optstate_status attach_pieces(ost_arena *arena, const ost_manifest *manifest, optstate_error *error) {
    for (uint32_t i = 0; i < manifest->tensors->count; i++) {
        ost_tensor *tensor = manifest->tensors->items[i]->tensor;
        tensor->finder = &manifest->page_lists[i];
        if (manifest->page_lists[i].overlapping) {
            const ost_box whole = ost_tensor_box(tensor);
            OST_TRY(find_pieces(tensor, &whole, keep_piece, &(piece_sink){arena, tensor}, error));
        } else {
            tensor->find_pieces = find_pieces;
        }
    }
    return OPTSTATE_OK;
}

static optstate_status read_native(ost_state *state, const ost_input *input, optstate_error *error) {
    ost_arena *arena = &state->arena;
    const char *path = input->entries ? ost_path_join(arena, input->path, OST_MANIFEST_NAME) : input->path;
    OST_NEED(path, error);
    if (input->entries && !ost_map_get(input->entries, OST_MANIFEST_NAME)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s: the file is missing, so the save in this folder is still running, did not finish, or was "
                        "copied in part; use an earlier checkpoint",
                        path);
    }
    ost_manifest *manifest;
    OST_TRY(ost_manifest_read(arena, path, &manifest, error));
    OST_TRY(input->copy_count ? ost_attach_copies(state, manifest, input->copies, input->copy_count, error)
                              : attach_shards(state, manifest, input->entries, error));
    OST_TRY(attach_pieces(arena, manifest, error));
    for (size_t i = 0; i < ost_value_count(manifest->warnings); i++) {
        const char *text = ost_value_as_string(manifest->warnings->items[i]);
        OST_TRY(text ? ost_state_warn(state, error, OST_INHERITED "%s", text) : OPTSTATE_OK);
    }
    OST_TRY(ost_metadata_keep(state, manifest->metadata, error));
    state->root = manifest->root;
    state->layout = manifest->layout;
    state->optimizer = manifest->optimizer;
    state->record = manifest->record;
    state->health = manifest->health;
    state->not_finite = manifest->not_finite;
    state->identity = ost_arena_strdup(arena, ost_save_id_text(&manifest->id).text);
    OST_NEED(state->identity, error);
    return ost_state_add_check(state, &(ost_check){verify_manifest, manifest}, error);
}

static optstate_status probe_native(ost_arena *scratch, const ost_input *input, ost_bid *bid, optstate_error *error) {
    const char *own_name = ost_path_name(scratch, input->path);
    OST_NEED(own_name, error);
    if (!input->entries) {
        *bid = strcmp(own_name, OST_MANIFEST_NAME) == 0 ? OST_BID_YES : OST_BID_NO;
        return OPTSTATE_OK;
    }
    uint32_t ours = 0;
    for (uint32_t i = 0; i < input->entries->count; i++) {
        const char *name = input->entries->keys[i]->text;
        ost_id_text id;
        int rank;
        ours += ost_parse_save_name(name, &id, &rank) || strcmp(name, OST_LOCK_NAME) == 0;
    }
    /* The shards are safetensors files, so other formats may think that the folder is theirs. */
    const bool certain = ost_map_get(input->entries, OST_MANIFEST_NAME) || (ours > 0 && ours == input->entries->count);
    *bid = certain ? OST_BID_WRAPPER : ours > 0 ? OST_BID_TRACES : OST_BID_NO;
    return OPTSTATE_OK;
}

static bool is_save_file(const char *path) {
    ost_id_text id;
    int rank = 0;
    return ost_parse_save_name(path, &id, &rank);
}

static optstate_status read_commit_id(ost_arena *arena, const char *folder, const char **text, optstate_error *error) {
    optstate_save_id id;
    OST_TRY(ost_committed_id(arena, folder, &id, error));
    OST_NEED(*text =
                 ost_same_id(&id, &(optstate_save_id){0}) ? "" : ost_arena_strdup(arena, ost_save_id_text(&id).text),
             error);
    return OPTSTATE_OK;
}

const ost_format ost_format_native = {
    .name = "native",
    .has_checksums = true,
    .keeps_metadata = true,
    .options = OST_TAKES_COMPRESSION,
    .commit_file = OST_MANIFEST_NAME,
    .commit_id = read_commit_id,
    .data_files = "*.safetensors",
    .files = OST_WORDS(OST_MANIFEST_NAME, OST_LOCK_NAME, ".managed-step-#", ".begun-step-#", ".last-save"),
    .marks = OST_WORDS(OST_LOCK_NAME, ".managed-step-#", ".begun-step-#", ".last-save"),
    .owns = is_save_file,
    .part_names = OST_WORDS("*-rank0*.safetensors", "*-rank0*.compressed"),
    .lone_hint = "its " OST_MANIFEST_NAME,
    .probe = probe_native,
    .read = read_native,
};
