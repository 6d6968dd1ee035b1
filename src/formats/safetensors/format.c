/* One safetensors file, with every tensor whole under its full name. */
#include "formats/format.h"

#include <string.h>

#include "base/text.h"
#include "codecs/json.h"
#include "codecs/safetensors.h"
#include "formats/safetensors/outline.h"
#include "state/metadata.h"

static optstate_status probe(ost_arena *scratch, const ost_input *input, ost_bid *bid, optstate_error *error) {
    (void)scratch;
    (void)error;
    if (input->entries) {
        *bid = OST_BID_NO;
    } else if (ost_safetensors_sniff(input->head, input->head_bytes)) {
        *bid = OST_BID_YES;
    } else {
        *bid = ost_ends_with(input->path, ".safetensors") ? OST_BID_TRACES : OST_BID_NO;
    }
    return OPTSTATE_OK;
}

/* Whether a tensor can go under `name` without passing through, or replacing, something that is there. */
static bool is_vacant(const ost_value *root, const ost_value *keys) {
    const ost_value *at = root;
    for (size_t i = 0; at && i < keys->count; i++) {
        if (at->kind != OPTSTATE_MAP) {
            return false;
        }
        at = ost_map_find(at, keys->items[i]);
    }
    return !at;
}

/* A key is a name, split at '/'. One that cannot be, as "a/b" beside a tensor "a", stays in one piece. */
static optstate_status place(ost_state *state, ost_value *key, ost_value *tensor, optstate_error *error) {
    ost_arena *arena = &state->arena;
    if (strpbrk(key->text, "/\\") && strlen(key->text) == key->size) {
        const ost_value *keys = ost_name_split(arena, key->text);
        OST_NEED(keys, error);
        if (keys->count < OST_MAX_DEPTH && is_vacant(state->root, keys)) {
            return ost_tree_put(arena, state->root, key->text, tensor, error);
        }
    }
    if (ost_map_find(state->root, key)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "tensor %s has the name of another entry", key->text);
    }
    OST_NEED(ost_map_put(arena, state->root, key, tensor), error);
    return OPTSTATE_OK;
}

/* Places what no outline has taken. Undivided keys go first, since they have no other place. */
static optstate_status place_rest(ost_state *state, const ost_value *tensors, optstate_error *error) {
    for (int divided = 0; divided < 2; divided++) {
        for (size_t i = 0; i < tensors->count; i++) {
            if (tensors->items[i]->kind == OPTSTATE_TENSOR &&
                (strchr(tensors->keys[i]->text, '/') != NULL) == divided) {
                OST_TRY(place(state, tensors->keys[i], tensors->items[i], error));
            }
        }
    }
    return OPTSTATE_OK;
}

/* DCP notes where each tensor starts in the whole, which gives away a rank's file under any name. */
static optstate_status note_if_chunks(ost_state *state, const char *path, const ost_value *metadata,
                                      optstate_error *error) {
    const ost_value *text = ost_map_get(metadata, OST_METADATA_DCP_PLACES);
    ost_value *places = NULL;
    OST_NEED(!text || ost_json_parse(&state->arena, text->text, text->size, &places, NULL) != OPTSTATE_NO_MEMORY,
             error);
    for (size_t i = 0; i < ost_value_count(places); i++) {
        const ost_value *offsets = ost_map_get(places->items[i], "saved_offsets");
        for (size_t axis = 0; axis < ost_value_count(offsets); axis++) {
            state->rank_file = ost_value_int_or(offsets->items[axis], 0) ? path : state->rank_file;
        }
    }
    return OPTSTATE_OK;
}

static optstate_status read_file(ost_state *state, const ost_input *input, optstate_error *error) {
    ost_safetensors file;
    OST_TRY(ost_safetensors_read(&state->arena, input->path, &file, error));
    OST_TRY(ost_metadata_keep(state, file.metadata, error));
    OST_TRY(note_if_chunks(state, input->path, file.metadata, error));
    const ost_value *outline = ost_map_get(file.metadata, OST_METADATA_OWN_KEY);
    optstate_status status = outline ? ost_outline_read(state, outline, file.tensors, error) : OPTSTATE_OK;
    if (status != OPTSTATE_OK) {
        ost_error_prefix(error, "%s: __metadata__[\"" OST_METADATA_OWN_KEY "\"]", input->path);
        return status;
    }
    status = place_rest(state, file.tensors, error);
    if (status != OPTSTATE_OK) {
        ost_error_prefix(error, "%s", input->path);
    }
    return status;
}

static optstate_status write_file(ost_state *state, const optstate_convert_options *options, ost_output *output,
                                  optstate_error *error) {
    (void)options;
    optstate_status status = OPTSTATE_OK;
    ost_arena *arena = &state->arena;
    ost_value *tensors = ost_value_new(arena, OPTSTATE_MAP);
    ost_value *metadata = ost_metadata_for_header(state);
    ost_buffer text = {0};
    ost_output_file *file = NULL;
    OST_NEED_CLEANUP(tensors && metadata, error);
    OST_TRY_CLEANUP(ost_outline_write(state, &text, tensors, error));
    OST_NEED_CLEANUP(ost_map_set(arena, metadata, OST_METADATA_OWN_KEY,
                                 ost_value_bytes(arena, OPTSTATE_STRING, text.data, text.size)),
                     error);
    OST_TRY_CLEANUP(ost_output_add_file(output, "", &file, error));
    status = ost_safetensors_write(file, tensors, &(ost_safetensors_options){.metadata = metadata}, error);
cleanup:
    ost_buffer_release(&text);
    return status;
}

const ost_format ost_format_safetensors = {
    .name = "safetensors",
    .keeps_metadata = true,
    .is_one_file = true,
    .endings = OST_WORDS(".safetensors"),
    .implied_endings = OST_WORDS(".safetensors"),
    .step_endings = OST_WORDS(".safetensors"),
    .probe = probe,
    .read = read_file,
    .write = write_file,
};
