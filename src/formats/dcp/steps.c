/* PyTorch spreads the parameters' step counts over the data files, which shows files of two saves. */
#include <string.h>

#include "base/text.h"
#include "formats/dcp/dcp.h"
#include "training/counts.h"

/* Whether the item is a step count of the optimizer whose keys start as `first` does. NULL stands for any. */
static bool is_step(const ost_dcp_item *item, const char *first) {
    const char *state = strstr(first ? first : item->key, ".state.");
    return state && item->tensor && item->tensor->elems == 1 && item->tensor->dtype == OPTSTATE_F32 &&
           item->first_range.source && ost_ends_with(item->key, ".step") &&
           (!first || strncmp(item->key, first, (size_t)(state - first) + 1) == 0);
}

optstate_status ost_dcp_compare_steps(ost_dcp_index *index, optstate_error *error) {
    ost_tensor **steps = NULL;
    size_t count = 0;
    size_t capacity = 0;
    const char *first_key = NULL;
    for (const ost_dcp_item *item = index->items; item && item < index->items + index->keys->count; item++) {
        if (is_step(item, first_key)) {
            first_key = item->key;
            OST_NEED(OST_GROW(&index->scratch, steps, capacity, count + 1), error);
            steps[count++] = item->tensor;
        }
    }
    return ost_counts_compare_files(index->state, steps, count, error);
}
