/* Writes the flat keys that dcp.load asks for. Its planner reshards, so one set of files serves every world size. */
#include "formats/dcp/write.h"

#include <string.h>

#include "base/checked.h"
#include "codecs/pickle_graph.h"
#include "formats/dcp/dcp.h"
#include "training/pytorch_target.h"
#include "training/training.h"

typedef struct writer {
    ost_state *state;
    ost_arena scratch;
    ost_dcp_contents contents;
    ost_value *exact_paths;
    ost_value *empty_maps;
    ost_value *steps[OST_MAX_DEPTH]; /* the exact path of the value in hand */
    size_t depth;
} writer;

static ost_value *exact_path(writer *w) {
    return ost_value_copy(&w->scratch,
                          &(ost_value){.kind = OPTSTATE_TUPLE, .items = w->steps, .count = (uint32_t)w->depth});
}

/* Python's str() of a step, appended to the flat key. Gives the step as PyTorch's path has it. */
static ost_value *spell_step(ost_arena *arena, ost_value *step, ost_buffer *flat) {
    const size_t start = flat->size;
    if (step->kind == OPTSTATE_STRING) {
        ost_buffer_append(flat, step->text, step->size);
        return step;
    }
    ost_value_format(flat, step->kind == OPTSTATE_TUPLE ? step->items[0] : step, OST_KIB);
    return step->kind == OPTSTATE_INT ? step : ost_value_string(arena, flat->failed ? "" : flat->data + start);
}

static optstate_status add_leaf(writer *w, ost_value *leaf, optstate_error *error) {
    ost_arena *arena = &w->scratch;
    ost_buffer flat = {0};
    ost_value *path = ost_value_new(arena, OPTSTATE_TUPLE);
    OST_NEED(ost_value_reserve(arena, path, w->depth), error);
    bool is_exact = true;
    for (size_t i = 0; i < w->depth; i++) {
        ost_buffer_text(&flat, i ? "." : "");
        flat.failed |= !ost_list_append(arena, path, spell_step(arena, w->steps[i], &flat));
        is_exact &= w->steps[i]->kind != OPTSTATE_TUPLE;
    }
    ost_value *key = flat.failed ? NULL : ost_value_bytes(arena, OPTSTATE_STRING, ost_buffer_string(&flat), flat.size);
    ost_buffer_release(&flat);
    OST_NEED(key, error);
    if (key->size >= OST_PICKLE_INLINE_BYTES || strlen(key->text) != key->size) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "the DCP key that starts with %.200s has a zero byte, or is longer than %d bytes, and could "
                        "not be read back. Leave it out with --exclude, or write the native format",
                        key->text, OST_PICKLE_INLINE_BYTES - 1);
    }
    if (ost_map_find(w->contents.paths, key)) {
        return OST_FAIL(
            error, OPTSTATE_UNSUPPORTED,
            "DCP joins keys with dots, and two entries would both be named %s. Leave one out with --exclude",
            key->text);
    }
    OST_NEED(ost_map_put(arena, w->contents.paths, key, path) &&
                 (is_exact || ost_map_put(arena, w->exact_paths, key, exact_path(w))),
             error);
    OST_NEED(ost_list_append(arena, w->contents.leaves, leaf), error);
    return OPTSTATE_OK;
}

/* PyTorch's rule: it goes into every map, into a list that holds a map or a tensor, and into no tuple. */
static bool is_flattened(const ost_value *value) {
    for (size_t i = 0; value->kind == OPTSTATE_LIST && i < value->count; i++) {
        if (ost_dcp_is_tensor(value->items[i]) || is_flattened(value->items[i])) {
            return true;
        }
    }
    return value->kind == OPTSTATE_MAP && !ost_map_get(value, OST_PICKLE_OBJECT_MARK);
}

static ost_value *step_to(ost_arena *arena, const ost_value *container, size_t index) {
    if (container->kind == OPTSTATE_LIST) {
        return ost_value_int(arena, (int64_t)index);
    }
    ost_value *key = container->keys[index];
    ost_value *wrapped = key->kind == OPTSTATE_STRING ? NULL : ost_value_new(arena, OPTSTATE_TUPLE);
    return key->kind == OPTSTATE_STRING ? key : ost_list_append(arena, wrapped, key) ? wrapped : NULL;
}

static bool is_empty_map(const ost_value *value) {
    return value->kind == OPTSTATE_MAP && !value->count;
}

/* PyTorch drops empty maps, but where that leaves a hole in a list, it asks for a value to fill it. */
static bool is_hole(const ost_value *container, size_t index) {
    return container->kind == OPTSTATE_LIST && is_empty_map(container->items[index]) &&
           !is_empty_map(container->items[container->count - 1]);
}

static optstate_status add_branch(writer *w, ost_value *value, optstate_error *error) {
    if (!is_flattened(value) || w->depth == OST_COUNT_OF(w->steps)) {
        return add_leaf(w, value, error);
    }
    if (!value->count && w->depth) {
        OST_NEED(ost_list_append(&w->scratch, w->empty_maps, exact_path(w)), error);
    }
    for (size_t i = 0; i < value->count; i++) {
        OST_NEED(w->steps[w->depth++] = step_to(&w->scratch, value, i), error);
        OST_TRY(is_hole(value, i) ? add_leaf(w, value->items[i], error) : add_branch(w, value->items[i], error));
        w->depth--;
    }
    return OPTSTATE_OK;
}

static optstate_status add_own_fields(writer *w, const ost_value *root, optstate_error *error) {
    ost_arena *arena = &w->scratch;
    ost_value *own = w->contents.own_fields;
    ost_value *classes = NULL;
    OST_NEED(
        ost_classes_of(arena, root, &classes) && ost_map_set(arena, own, OST_DCP_EXACT_PATHS, w->exact_paths) &&
            ost_map_set(arena, own, OST_DCP_EMPTY_MAPS, w->empty_maps) &&
            (!w->state->record || w->contents.folder || ost_map_set(arena, own, OST_DCP_RECORD, w->state->record)) &&
            (!classes || ost_map_set(arena, own, OST_DCP_CLASSES, classes)),
        error);
    return OPTSTATE_OK;
}

static optstate_status warn_of_indices(ost_state *state, optstate_error *error) {
    ost_training *training = NULL;
    OST_TRY(ost_training_of(state, &training, error));
    for (size_t i = 0; i < training->optimizer_count; i++) {
        if (training->optimizers[i].is_indexed) {
            return ost_state_warn(
                state, error,
                "the optimizer's state stays under its indices, as optimizer.state_dict() has it. For "
                "set_state_dict, which needs names, convert with --names FILE");
        }
    }
    return OPTSTATE_OK;
}

static optstate_status describe(writer *w, ost_value *root, ost_output *output, optstate_error *error) {
    ost_value **const maps[] = {&w->contents.paths, &w->contents.own_fields, &w->exact_paths};
    for (size_t i = 0; i < OST_COUNT_OF(maps); i++) {
        OST_NEED(*maps[i] = ost_value_new(&w->scratch, OPTSTATE_MAP), error);
    }
    OST_NEED(w->empty_maps = ost_value_new(&w->scratch, OPTSTATE_LIST), error);
    w->contents.leaves = ost_value_new(&w->scratch, OPTSTATE_LIST);
    OST_NEED(ost_value_reserve(&w->scratch, w->contents.leaves, w->state->leaves->count) &&
                 ost_value_reserve(&w->scratch, w->contents.paths, w->state->leaves->count),
             error);
    OST_TRY(add_branch(w, root, error));
    OST_TRY(add_own_fields(w, root, error));
    return ost_dcp_write_files(output, &w->contents, error);
}

optstate_status ost_dcp_write_tree(ost_state *state, ost_value *root, const char *folder, ost_output *output,
                                   optstate_error *error) {
    writer w = {.state = state, .contents.folder = folder};
    const optstate_status status = describe(&w, root, output, error);
    ost_arena_release(&w.scratch);
    return status;
}

optstate_status ost_dcp_write_subfolder(ost_state *state, ost_value *root, const char *folder, ost_output *output,
                                        optstate_error *error) {
    OST_TRY(ost_pytorch_refuse_code(root, error));
    return ost_dcp_write_tree(state, root, folder, output, error);
}

optstate_status ost_dcp_write(ost_state *state, const optstate_convert_options *options, ost_output *output,
                              optstate_error *error) {
    /* dcp.load would have run a DCP source's objects anyway. */
    const bool is_trusted = options->trust_objects || ost_is_among(state->format, OST_WORDS("dcp", "torchtitan"));
    ost_value *root = NULL;
    OST_TRY(ost_pytorch_prepare(state, &root, error));
    OST_TRY(is_trusted ? OPTSTATE_OK : ost_pytorch_refuse_code(root, error));
    OST_TRY(warn_of_indices(state, error));
    return ost_dcp_write_tree(state, root, NULL, output, error);
}
