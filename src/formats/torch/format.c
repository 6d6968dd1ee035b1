/* One file of torch.save, whose tree is kept as the user made it. */
#include "formats/format.h"

#include "base/python_class.h"
#include "codecs/torch_file.h"
#include "training/attributes.h"
#include "training/pytorch_target.h"
#include "training/training.h"

static optstate_status probe(ost_arena *scratch, const ost_input *input, ost_bid *bid, optstate_error *error) {
    (void)scratch;
    (void)error;
    *bid = OST_BID_NO;
    if (input->head && ost_torch_has_magic(input->head, input->head_bytes)) {
        *bid = OST_BID_YES;
    } else if (input->head && ost_pickle_has_magic(input->head, input->head_bytes)) {
        *bid = OST_BID_TRACES; /* a bare pickle that no framework claims reads the same way */
    }
    return OPTSTATE_OK;
}

/* A state's root is a map, so a sequence's indices become keys, and anything else is named "value". */
static optstate_status set_root(ost_state *state, ost_value *value, optstate_error *error) {
    ost_arena *arena = &state->arena;
    if (value->kind == OPTSTATE_MAP) {
        state->root = value;
    } else if (ost_value_is_sequence(value) && !ost_value_is_leaf(value)) {
        state->root->python_class = value->kind == OPTSTATE_LIST ? OST_CLASS_ROOT_LIST : OST_CLASS_ROOT_TUPLE;
        for (size_t i = 0; i < value->count; i++) {
            OST_NEED(ost_map_put(arena, state->root, ost_value_int(arena, (int64_t)i), value->items[i]), error);
        }
    } else {
        state->root->python_class = OST_CLASS_ROOT_VALUE;
        OST_NEED(ost_map_set(arena, state->root, "value", value), error);
    }
    return OPTSTATE_OK;
}

/* Undoes set_root, unless an edit has changed the keys. NULL when memory runs out. */
static ost_value *file_root(ost_arena *arena, ost_value *root) {
    if (root->python_class == OST_CLASS_ROOT_VALUE && root->count == 1 && ost_map_get(root, "value")) {
        return root->items[0];
    }
    if (root->python_class != OST_CLASS_ROOT_LIST && root->python_class != OST_CLASS_ROOT_TUPLE) {
        return root;
    }
    ost_value *items = ost_value_new(arena, root->python_class == OST_CLASS_ROOT_LIST ? OPTSTATE_LIST : OPTSTATE_TUPLE);
    for (size_t i = 0; i < root->count; i++) {
        if (ost_value_int_or(root->keys[i], -1) != (int64_t)i) {
            return root;
        }
        items = ost_list_append(arena, items, root->items[i]) ? items : NULL;
    }
    return items;
}

typedef struct tie_search {
    ost_state *state;
    const ost_torch_file *file;
    ost_arena scratch;
    ost_buffer name; /* of the branch that is being searched, with its final '/' */
} tie_search;

/* `firsts` maps where a tensor starts, and its size, to the position in `map` of the first one that was found there. */
static optstate_status mark_if_tied(tie_search *search, const ost_value *map, size_t index, ost_value *firsts,
                                    optstate_error *error) {
    ost_tensor *tensor = map->items[index]->tensor;
    const ost_torch_view *view = ost_torch_view_of(search->file, tensor);
    if (!view) {
        return OPTSTATE_OK;
    }
    const int64_t place[] = {(int64_t)(intptr_t)view->storage, view->offset, tensor->elems,
                             tensor->ndim ? view->strides[0] : 0};
    ost_value *key = ost_value_bytes(&search->scratch, OPTSTATE_BYTES, place, sizeof place);
    OST_NEED(key, error);
    const ost_value *first = ost_map_find(firsts, key);
    if (!first) {
        OST_NEED(ost_map_put(&search->scratch, firsts, key, ost_value_int(&search->scratch, (int64_t)index)), error);
    } else if (ost_torch_views_are_tied(view, ost_torch_view_of(search->file, map->items[first->integer]->tensor))) {
        ost_arena *arena = &search->state->arena;
        ost_name_append_key(&search->name, map->keys[first->integer]);
        OST_TRY(ost_buffer_check(&search->name, error));
        OST_NEED(ost_attribute_set(arena, tensor, OST_ATTR_ALIAS_OF,
                                   ost_value_string(arena, ost_buffer_string(&search->name))),
                 error);
    }
    return OPTSTATE_OK;
}

/* A module's state_dict is one flat map, so ties are looked for among the entries of each map. */
static optstate_status mark_ties(tie_search *search, const ost_value *map, optstate_error *error) {
    const size_t prefix_bytes = search->name.size;
    ost_value *firsts = ost_value_new(&search->scratch, OPTSTATE_MAP);
    OST_NEED(firsts, error);
    for (size_t i = 0; i < map->count; i++) {
        if (map->items[i]->kind == OPTSTATE_TENSOR) {
            OST_TRY(mark_if_tied(search, map, i, firsts, error));
        } else if (map->items[i]->kind == OPTSTATE_MAP) {
            ost_name_append_key(&search->name, map->keys[i]);
            ost_buffer_text(&search->name, "/");
            OST_TRY(mark_ties(search, map->items[i], error));
        }
        ost_buffer_truncate(&search->name, prefix_bytes);
    }
    return OPTSTATE_OK;
}

static optstate_status keep_versions(ost_arena *arena, const ost_value *versioned, optstate_error *error) {
    for (size_t i = 0; i < ost_value_count(versioned); i += 2) {
        const ost_value *state_dict = versioned->items[i];
        ost_value *versions = versioned->items[i + 1];
        ost_tensor *first = NULL;
        for (size_t at = 0; !first && at < state_dict->count; at++) {
            first = ost_value_as_tensor(state_dict->items[at]);
        }
        OST_NEED(
            !first || ost_holds_tensor(versions) || ost_attribute_set(arena, first, OST_ATTR_MODULE_VERSIONS, versions),
            error);
    }
    return OPTSTATE_OK;
}

static optstate_status read_bare_pickle(ost_state *state, const char *path, optstate_error *error) {
    ost_source *source = NULL;
    ost_value *root = NULL;
    OST_TRY(ost_source_file(&state->arena, path, &source, error));
    OST_TRY(ost_pickle_read(&state->arena, source, &root, error));
    return set_root(state, root, error);
}

static optstate_status read_file(ost_state *state, const ost_input *input, optstate_error *error) {
    if (!ost_torch_has_magic(input->head, input->head_bytes)) {
        return read_bare_pickle(state, input->path, error);
    }
    ost_torch_file file;
    OST_TRY(ost_torch_load(state, input->path, &file, error));
    OST_TRY(set_root(state, file.root, error));
    OST_TRY(keep_versions(&state->arena, file.versioned, error));
    state->record = file.record;
    state->keeps_model_order = true;
    tie_search search = {.state = state, .file = &file};
    const optstate_status status = mark_ties(&search, state->root, error);
    ost_buffer_release(&search.name);
    ost_arena_release(&search.scratch);
    return status;
}

static optstate_status write_file(ost_state *state, const optstate_convert_options *options, ost_output *output,
                                  optstate_error *error) {
    ost_value *root = NULL;
    ost_output_file *file = NULL;
    OST_TRY(ost_pytorch_prepare(state, &root, error));
    OST_TRY(options->trust_objects ? OPTSTATE_OK : ost_pytorch_refuse_code(root, error));
    ost_name_list objects = {0};
    ost_pytorch_list_entries(root, OST_TORCH_PLAIN_DATA, &objects);
    if (objects.count > 0) {
        OST_TRY(ost_state_warn(
            state, error, "torch.load needs weights_only=False for the Python objects in %s. --exclude leaves them out",
            ost_name_list_text(&objects)));
    }
    OST_TRY(ost_output_add_file(output, "", &file, error));
    return ost_torch_write_recorded(file, file_root(&state->arena, root), state->record, error);
}

const ost_format ost_format_torch = {
    .name = "torch",
    .is_one_file = true,
    .endings = OST_WORDS(".pt", ".pth", ".bin", ".ckpt"),
    .implied_endings = OST_WORDS(".pt", ".pth", ".bin"),
    .step_endings = OST_WORDS(".pt", ".pth"),
    .probe = probe,
    .read = read_file,
    .write = write_file,
};
