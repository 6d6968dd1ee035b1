/* Finding a distributed checkpoint's metadata, and reading the folder. */
#include <inttypes.h>

#include "base/checked.h"
#include "base/text.h"
#include "formats/dcp/dcp.h"

/* The highest rank that has a file of this pattern, or -1. */
static int last_rank(const ost_value *entries, const char *pattern) {
    int last = -1;
    for (size_t i = 0; i < ost_value_count(entries); i++) {
        int numbers[3];
        if (ost_match_numbers(pattern, entries->keys[i]->text, numbers)) {
            last = OST_MAX(last, numbers[0]);
        }
    }
    return last;
}

int ost_dcp_last_writer(const ost_value *entries) {
    return last_rank(entries, OST_DCP_DATA);
}

static bool has_metadata(const ost_value *entries) {
    return ost_map_get(entries, OST_DCP_METADATA) || last_rank(entries, OST_DCP_RANK_METADATA) >= 0;
}

/* Once they are consolidated, the folder is a model's. */
static bool has_only_shards(const ost_value *entries) {
    return last_rank(entries, OST_DCP_SHARD) > 0 && !has_metadata(entries) &&
           !ost_map_get(entries, "model.safetensors.index.json") && !ost_map_get(entries, "model.safetensors");
}

static optstate_status probe(ost_arena *scratch, const ost_input *input, ost_bid *bid, optstate_error *error) {
    (void)scratch;
    (void)error;
    if (has_metadata(input->entries) || has_only_shards(input->entries)) {
        *bid = OST_BID_YES;
    } else {
        *bid = ost_dcp_last_writer(input->entries) >= 0 ? OST_BID_TRACES : OST_BID_NO;
    }
    return OPTSTATE_OK;
}

static optstate_status read_all_metadata(ost_dcp_index *index, const ost_value *entries, optstate_error *error) {
    const int last_described = last_rank(entries, OST_DCP_RANK_METADATA);
    if (ost_map_get(entries, OST_DCP_METADATA) && last_described >= 0) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s holds two saves, one with " OST_DCP_METADATA " and one with __%d" OST_DCP_METADATA
                        ", and nothing tells which is the newer; move the older one's metadata away",
                        index->folder, last_described);
    }
    if (ost_map_get(entries, OST_DCP_METADATA)) {
        return ost_dcp_read_metadata(index, OST_DCP_METADATA, 0, error);
    }
    if (last_described < 0) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s/" OST_DCP_METADATA
                        " is missing. PyTorch writes it last, so the save did not finish, or the "
                        "copy left out hidden files",
                        index->folder);
    }
    const int last_writer = ost_dcp_last_writer(entries);
    for (int64_t rank = 0; rank <= OST_MAX(last_described, last_writer); rank++) {
        const char *name = ost_arena_printf(&index->scratch, "__%" PRId64 OST_DCP_METADATA, rank);
        OST_NEED(name, error);
        OST_TRY(ost_dcp_read_metadata(index, name, (int)rank, error));
    }
    return OPTSTATE_OK;
}

static optstate_status read_folder(ost_state *state, const ost_input *input, optstate_error *error) {
    if (has_only_shards(input->entries)) {
        return ost_dcp_read_shards(state, input, error);
    }
    ost_dcp_index index = {.state = state, .folder = input->path};
    optstate_status status = OPTSTATE_OK;
    index.keys = ost_value_new(&index.scratch, OPTSTATE_MAP);
    index.files = ost_value_new(&index.scratch, OPTSTATE_MAP);
    index.paths = ost_value_new(&index.scratch, OPTSTATE_MAP);
    OST_NEED_CLEANUP(index.keys && index.files && index.paths, error);
    OST_TRY_CLEANUP(read_all_metadata(&index, input->entries, error));
    OST_TRY_CLEANUP(ost_dcp_read_chunks(&index, error));
    OST_TRY_CLEANUP(ost_dcp_compare_steps(&index, error));
    OST_TRY_CLEANUP(ost_dcp_build_tree(&index, error));
    status = ost_dcp_read_lightning_entries(state, input, error);
cleanup:
    ost_arena_release(&index.scratch);
    return status;
}

static bool is_shard_file(const char *name) {
    int numbers[3];
    return ost_match_numbers(OST_DCP_SHARD, name, numbers);
}

const ost_format ost_format_dcp = {
    .name = "dcp",
    .loads_by_name = true,
    .files = OST_WORDS(".metadata", "__#.metadata", "__#_#.distcp", OST_DCP_SHARD),
    .run_files = OST_WORDS(OST_DCP_LIGHTNING_FILE),
    .part_names = OST_WORDS("*.distcp"),
    .is_rank_file = is_shard_file,
    .probe = probe,
    .read = read_folder,
    .write = ost_dcp_write,
};
