#include "training/likeness.h"

#include <math.h>
#include <string.h>

#include "base/checked.h"
#include "base/names.h"
#include "state/transfer.h"
#include "training/attributes.h"
#include "training/wrappers.h"

#define SAMPLE_ELEMS 512
#define SMALLEST_HALF 0x1p-24

typedef struct comparison {
    ost_arena *arena;
    ost_arena scratch;
    ost_gatherer gatherer;
    ost_value *namesakes; /* for each plain key of the copy, a list of the tree's tensors that have it */
} comparison;

/* Each part of the name and a dot, but for what an export drops: the wrappers, and PEFT's name for the adapter. */
static char *plain_key(ost_arena *arena, ost_value *key) {
    const ost_value *name = ost_plain_name(arena, key, SIZE_MAX);
    char *plain = name ? ost_arena_alloc(arena, name->size + 2, 1) : NULL;
    size_t size = 0;
    for (const char *part = name ? name->text : ""; plain && *part;) {
        const size_t length = strcspn(part, "./");
        memcpy(plain + size, part, length);
        plain[size + length] = '\0';
        if (strcmp(plain + size, "default") != 0) {
            size += length;
            plain[size++] = '.';
        }
        plain[size] = '\0';
        part += length + (part[length] != '\0');
    }
    return plain;
}

static optstate_status list_namesakes(comparison *run, ost_value *tree, const ost_value *copy, optstate_error *error) {
    ost_arena *scratch = &run->scratch;
    OST_NEED(run->namesakes = ost_value_new(scratch, OPTSTATE_MAP), error);
    for (size_t i = 0; i < copy->count; i++) {
        const char *key = plain_key(scratch, copy->keys[i]);
        OST_NEED(key && ost_map_set(scratch, run->namesakes, key, ost_value_new(scratch, OPTSTATE_LIST)), error);
    }
    ost_value *leaves = NULL;
    OST_TRY(ost_tree_leaves(scratch, tree, &leaves, error));
    for (size_t i = 0; i < leaves->count; i++) {
        const char *key = ost_value_as_tensor(leaves->items[i]) ? plain_key(scratch, leaves->keys[i]) : "";
        OST_NEED(key, error);
        for (; *key; key = strchr(key, '.') + 1) {
            ost_value *list = ost_map_get(run->namesakes, key);
            OST_NEED(!list || ost_list_append(scratch, list, leaves->items[i]), error);
        }
    }
    return OPTSTATE_OK;
}

/* The distance between neighbours, relative to their size. 0 for a dtype that is not compared. */
static double precision_of(optstate_dtype dtype) {
    return dtype == OPTSTATE_BF16  ? 0x1p-7
           : dtype == OPTSTATE_F16 ? 0x1p-10
           : dtype == OPTSTATE_F32 ? 0x1p-23
           : dtype == OPTSTATE_F64 ? 0x1p-52
                                   : 0;
}

static optstate_status compare_samples(comparison *run, ost_tensor *a, ost_tensor *b, bool *same,
                                       optstate_error *error) {
    OST_TRY(ost_tensor_seal(run->arena, a, error));
    OST_TRY(ost_tensor_seal(run->arena, b, error));
    const bool is_cast = a->dtype != b->dtype;
    const double relative = is_cast ? OST_MAX(precision_of(a->dtype), precision_of(b->dtype)) : 0;
    const double absolute = is_cast && (a->dtype == OPTSTATE_F16 || b->dtype == OPTSTATE_F16) ? SMALLEST_HALF : 0;
    const int64_t count = OST_MIN(a->elems, SAMPLE_ELEMS);
    *same = true;
    for (int64_t place = 0; *same && place < (count == a->elems ? 1 : 3); place++) {
        const int64_t begin = (a->elems - count) / 2 * place;
        double left[SAMPLE_ELEMS];
        double right[SAMPLE_ELEMS];
        OST_TRY(ost_gather_range(&run->gatherer, a, NULL, begin, begin + count, OPTSTATE_F64, left, error));
        OST_TRY(ost_gather_range(&run->gatherer, b, NULL, begin, begin + count, OPTSTATE_F64, right, error));
        for (int64_t i = 0; i < count; i++) {
            *same &= !(fabs(left[i] - right[i]) > relative * fmax(fabs(left[i]), fabs(right[i])) + absolute);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status compare_weight(comparison *run, ost_value *key, ost_tensor *weight, ost_likeness *likeness,
                                      optstate_error *error) {
    const char *plain = plain_key(&run->scratch, key);
    OST_NEED(plain, error);
    const ost_value *namesakes = ost_map_get(run->namesakes, plain);
    bool is_compared = false;
    bool same = false;
    for (size_t i = 0; !same && precision_of(weight->dtype) > 0 && i < namesakes->count; i++) {
        ost_tensor *other = namesakes->items[i]->tensor;
        if (precision_of(other->dtype) > 0 && ost_tensor_has_shape(other, weight->ndim, weight->shape)) {
            is_compared = true;
            same = ost_attribute(other, OST_ATTR_LEAVES_MASTER) != NULL; /* it may stand for its master */
            OST_TRY(same ? OPTSTATE_OK : compare_samples(run, other, weight, &same, error));
        }
    }
    *(is_compared ? &likeness->compared : &likeness->unmatched) += 1;
    likeness->different = is_compared && !same ? key->text : NULL;
    return OPTSTATE_OK;
}

optstate_status ost_weights_compare(ost_arena *arena, ost_value *tree, const ost_value *copy, ost_likeness *likeness,
                                    optstate_error *error) {
    comparison run = {.arena = arena};
    *likeness = (ost_likeness){0};
    optstate_status status = list_namesakes(&run, tree, copy, error);
    for (size_t i = 0; status == OPTSTATE_OK && !likeness->different && i < copy->count; i++) {
        ost_tensor *weight = ost_value_as_tensor(copy->items[i]);
        status = weight && weight->elems ? compare_weight(&run, copy->keys[i], weight, likeness, error) : OPTSTATE_OK;
    }
    ost_gatherer_release(&run.gatherer);
    ost_arena_release(&run.scratch);
    return status;
}
