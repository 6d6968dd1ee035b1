#include "checkpoint.h"

#include <string.h>

#include "print.h"

bool has_filter(const arguments *given) {
    return *given->open.include || *given->open.exclude;
}

optstate_status checkpoint_open(const arguments *given, size_t index, optstate_state **state, optstate_error *error) {
    const optstate_status status = optstate_state_open(given->paths[index], &given->open, state, error);
    if (status != OPTSTATE_OK || leaf_count(*state) || !has_filter(given)) {
        return status;
    }
    optstate_state_close(*state);
    *state = NULL;
    return refuse(
        error,
        "--include and --exclude leave nothing of %s; a glob must match a whole name, as 'model/*' and '*.bias' "
        "do, and `optstate inspect` lists the names",
        given->paths[index]);
}

size_t leaf_count(const optstate_state *state) {
    return optstate_value_count(optstate_state_leaves(state));
}

leaf leaf_at(const optstate_state *state, size_t index) {
    const optstate_value *leaves = optstate_state_leaves(state);
    const optstate_value *value = optstate_value_item(leaves, index);
    return (leaf){optstate_value_bytes(optstate_value_key(leaves, index), NULL), value, optstate_value_tensor(value)};
}

totals totals_of(const optstate_state *state) {
    totals sum = {0};
    for (size_t i = 0; i < leaf_count(state); i++) {
        const optstate_tensor *tensor = leaf_at(state, i).tensor;
        sum.tensors += tensor != NULL;
        sum.values += tensor == NULL;
        sum.bytes += tensor && !attribute_text(tensor, "alias_of") ? tensor_bytes(tensor) : 0;
    }
    return sum;
}

uint64_t tensor_bytes(const optstate_tensor *tensor) {
    return (uint64_t)optstate_tensor_elems(tensor) * optstate_dtype_bytes(optstate_tensor_dtype(tensor));
}

const char *attribute_text(const optstate_tensor *tensor, const char *key) {
    const optstate_value *attributes = optstate_tensor_attributes(tensor);
    const optstate_value *value = attributes ? optstate_value_get(attributes, key) : NULL;
    return value ? optstate_value_bytes(value, NULL) : NULL;
}

bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}
