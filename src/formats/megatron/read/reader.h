/* What the steps of reading a Megatron checkpoint share. */
#ifndef OST_FORMATS_MEGATRON_READ_READER_H
#define OST_FORMATS_MEGATRON_READ_READER_H

#include "codecs/dcp.h"
#include "formats/megatron/megatron.h"
#include "state/transfer.h"

#define OST_MGR_EMBEDDING "embedding.word_embeddings.weight"
#define OST_MGR_HEAD "output_layer.weight"
#define OST_MGR_BUCKETS "optimizer.distributed.dp_group_idx_"
/* Of layers, experts, and the ranks on one axis of a run. docs/megatron.md states it. */
#define OST_MGR_MAX_SIZE 65536

typedef struct ost_mgr_reader {
    ost_state *state;
    ost_arena *arena; /* the state's */
    ost_dcp_index index;
    ost_gatherer gatherer;
    ost_value *common;
    const ost_value *args; /* a map; NULL if none were saved */
    ost_value *weights;
    ost_value *states;    /* from a weight's key to a map of its optimizer state */
    ost_value *groups;    /* a list of all optimizers' groups, each once */
    ost_value *framework; /* trainer/framework/megatron */
    const ost_value *common_step;
    const char *unread; /* why the optimizer's state cannot be given, or NULL */
    const char *damage; /* why it is wrong, or NULL */
} ost_mgr_reader;

/* None is absent too. */
static inline const ost_value *ost_mgr_arg(const ost_mgr_reader *reader, const char *name) {
    const ost_value *value = ost_map_get(reader->args, name);
    return ost_value_is(value, OPTSTATE_NONE) ? NULL : value;
}
static inline bool ost_mgr_flag(const ost_mgr_reader *reader, const char *name) {
    return ost_value_int_or(ost_mgr_arg(reader, name), 0) != 0;
}

/* Each keeps its first cause. The reader goes on, so that the weights can still be had. */
#define OST_MGR_UNREAD(reader, error, ...) \
    ost_mgr_keep_cause(&(reader)->unread, ost_arena_printf((reader)->arena, __VA_ARGS__), error)
#define OST_MGR_DAMAGE(reader, error, ...) \
    ost_mgr_keep_cause(&(reader)->damage, ost_arena_printf((reader)->arena, __VA_ARGS__), error)
static inline OST_FALLIBLE ost_mgr_keep_cause(const char **kept, const char *cause, optstate_error *error) {
    OST_NEED(cause, error);
    *kept = *kept ? *kept : cause;
    return OPTSTATE_OK;
}

/* folder.c: the step that `input` is, or that its tracker names. Any but a whole `torch_dist` one is an error. */
OST_FALLIBLE ost_mgr_find_step(ost_arena *arena, const ost_input *input, ost_input *step, optstate_error *error);

/* items.c */
/* Reads the chunks for which `wanted`, which has an entry for each of the index, is true. */
OST_FALLIBLE ost_mgr_read_chunks(ost_mgr_reader *reader, const bool *wanted, optstate_error *error);
/* The key without the "chained_N." of one of several optimizers. `chained`, which may be NULL, gets N or 0. */
const char *ost_mgr_unchained(const char *key, int *chained);
/* Reads all but the flat buckets, and takes the weights and the values. */
OST_FALLIBLE ost_mgr_read_items(ost_mgr_reader *reader, const ost_input *step, optstate_error *error);
/* The map of a weight's optimizer state, and our name for Megatron's kind of state. */
ost_value *ost_mgr_states_of(ost_mgr_reader *reader, const char *key);
const char *ost_mgr_state_name(const char *kind);

/* named.c and buckets.c: each fills `states` from the forms that are its own, or says why it cannot. */
OST_FALLIBLE ost_mgr_read_named(ost_mgr_reader *reader, optstate_error *error);
OST_FALLIBLE ost_mgr_read_buckets(ost_mgr_reader *reader, optstate_error *error);

/* groups.c: gives each state its step, and the optimizer its groups with their members. */
OST_FALLIBLE ost_mgr_settle_groups(ost_mgr_reader *reader, ost_value *optimizer, optstate_error *error);

/* samples.c */
#define OST_MGR_SAMPLE_ELEMS 4096
/* Some elements of a master, beside its weight's. */
typedef struct ost_mgr_sample {
    bool disagrees;  /* by more than rounding can */
    bool is_inexact; /* or is not the nearest rounding */
    uint64_t digest; /* of the weight's elements */
} ost_mgr_sample;
/* The elements of a sealed tensor's box from `begin` on. A NULL box is all of it. */
typedef struct ost_mgr_span {
    const ost_tensor *tensor;
    const ost_box *box;
    int64_t begin;
} ost_mgr_span;
/* Adds `count` elements to `sample`. */
OST_FALLIBLE ost_mgr_sample_span(ost_mgr_reader *reader, ost_mgr_span weight, ost_mgr_span master, int64_t count,
                                 ost_mgr_sample *sample, optstate_error *error);
/* How many of a parameter's elements to compare at each of its ends. */
int64_t ost_mgr_sample_elems(const char *key, const ost_tensor *weight, int64_t elems);
/* Whether training keeps this weight a rounding of that master. */
bool ost_mgr_rounds_from(const ost_tensor *weight, optstate_dtype master);

#endif
