/* Data files of two saves of one run fit each other exactly. But PyTorch spreads the parameters' step counts over the
 * files, so counts that agree within each file and differ between files give them away. */
#include <string.h>

#include "base/text.h"
#include "formats/dcp/dcp.h"
#include "state/transfer.h"

#define SAMPLES_PER_FILE 8

typedef struct file_steps {
    const char *path;
    double step;
    int count;
    bool is_mixed;
} file_steps;

/* Whether the item is a step count of the optimizer whose keys start as `first` does. NULL stands for any. */
static bool is_step(const ost_dcp_item *item, const char *first) {
    const char *state = strstr(first ? first : item->key, ".state.");
    return state && item->tensor && item->tensor->elems == 1 && item->tensor->dtype == OPTSTATE_F32 &&
           item->first_range.source && ost_ends_with(item->key, ".step") &&
           (!first || strncmp(item->key, first, (size_t)(state - first) + 1) == 0);
}

static optstate_status sample(ost_dcp_index *index, const ost_dcp_item *item, file_steps *file, optstate_error *error) {
    double step = 0;
    if (file->count < SAMPLES_PER_FILE) {
        OST_TRY(ost_tensor_peek(&index->state->arena, item->tensor, 0, 1, OPTSTATE_F64, &step, error));
        *file = (file_steps){item->first_range.source->path, step, file->count + 1,
                             file->is_mixed || (file->count && step != file->step)};
    }
    return OPTSTATE_OK;
}

optstate_status ost_dcp_compare_steps(ost_dcp_index *index, optstate_error *error) {
    file_steps *files = OST_NEW(&index->scratch, file_steps, index->files->count);
    OST_NEED(files, error);
    const char *first_key = NULL;
    for (const ost_dcp_item *item = index->items; item && item < index->items + index->keys->count; item++) {
        if (is_step(item, first_key)) {
            first_key = item->key;
            OST_TRY(sample(index, item, &files[item->first_file], error));
        }
    }
    const file_steps *first = NULL;
    const file_steps *other = NULL;
    for (const file_steps *file = files; file < files + index->files->count; file++) {
        if (file->is_mixed) {
            return OPTSTATE_OK; /* the run's parameters have counts of their own */
        }
        if (file->count > 1) {
            first = first ? first : file;
            other = file->step != first->step ? file : other;
        }
    }
    if (!other) {
        return OPTSTATE_OK;
    }
    return ost_state_warn(index->state, error,
                          "the optimizer's step counts are %.0f in %s, and %.0f in %s: these files seem to be from "
                          "different saves",
                          first->step, first->path, other->step, other->path);
}
