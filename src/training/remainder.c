#include "training/remainder.h"

#include "base/name_list.h"
#include "base/text.h"
#include "codecs/torch_file.h"
#include "io/folder.h"
#include "training/kinds.h"

typedef struct sieve {
    ost_leaf_fn take_out;
    void *context;
    ost_name_list kept;
    ost_name_list foreign;
} sieve;

static optstate_status sift(void *context, const char *name, ost_value **leaf, optstate_error *error) {
    sieve *at = context;
    const ost_value *before = *leaf;
    OST_TRY(at->take_out(at->context, name, leaf, error));
    /* Read back, another framework's layout would be taken for that of these files. */
    if (*leaf && ost_starts_with(name, "trainer/framework/")) {
        ost_name_list_add(&at->foreign, name);
        *leaf = NULL;
    } else if (*leaf == before) {
        ost_name_list_add(&at->kept, name);
    }
    return OPTSTATE_OK;
}

optstate_status ost_remainder_write(ost_state *state, const char *trainer, ost_leaf_fn take_out, void *context,
                                    ost_output *output, optstate_error *error) {
    sieve at = {take_out, context};
    ost_value *remainder = state->root;
    OST_TRY(ost_tree_rewrite(&state->arena, &remainder, sift, &at, error));
    if (at.foreign.count > 0) {
        OST_TRY(ost_state_warn(state, error, "left out, as only the source's framework understands them: %s",
                               ost_name_list_text(&at.foreign)));
    }
    if (at.kept.count > 0) {
        OST_TRY(ost_state_warn(state, error,
                               "%s has no place for %s. They are kept in " OST_REMAINDER_FILE
                               ", which optstate and torch.load read",
                               trainer, ost_name_list_text(&at.kept)));
    }
    const ost_optimizer *optimizer = NULL;
    OST_TRY(ost_training_optimizer(state, &optimizer, error));
    if (remainder->count == 0 && ost_kind_is_evident(optimizer)) {
        return OPTSTATE_OK;
    }
    ost_output_file *file = NULL;
    OST_TRY(ost_output_add_file(output, OST_REMAINDER_FILE, &file, error));
    return ost_torch_write_recorded(file, remainder, state->record, error);
}

optstate_status ost_remainder_read(ost_state *state, const char *folder, ost_value **remainder, optstate_error *error) {
    const char *path = ost_path_join(&state->arena, folder, OST_REMAINDER_FILE);
    ost_file_info info;
    ost_torch_file file;
    *remainder = NULL;
    OST_NEED(path, error);
    OST_TRY(ost_path_info(path, &info, error));
    if (!info.exists) {
        return OPTSTATE_OK;
    }
    OST_TRY(ost_torch_load(state, path, &file, error));
    if (file.root->kind != OPTSTATE_MAP) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s holds no dictionary, so optstate did not write it", path);
    }
    state->record = file.record;
    *remainder = file.root;
    return OPTSTATE_OK;
}

static bool merge(ost_arena *arena, ost_value *into, const ost_value *from) {
    for (size_t i = 0; into->kind == OPTSTATE_MAP && ost_value_is(from, OPTSTATE_MAP) && i < from->count; i++) {
        ost_value *there = ost_map_find(into, from->keys[i]);
        if (!(there ? merge(arena, there, from->items[i]) : ost_map_put(arena, into, from->keys[i], from->items[i]))) {
            return false;
        }
    }
    return true;
}

optstate_status ost_remainder_put_back(ost_state *state, const ost_value *remainder, optstate_error *error) {
    OST_NEED(merge(&state->arena, state->root, remainder), error);
    return OPTSTATE_OK;
}
