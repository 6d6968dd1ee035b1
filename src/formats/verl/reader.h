/* Reading one role's folder. */
#ifndef OST_FORMATS_VERL_READER_H
#define OST_FORMATS_VERL_READER_H

#include "codecs/torch_shards.h"
#include "formats/verl/verl.h"

typedef struct ost_verl_reader {
    ost_state *state;
    ost_arena *arena;
    ost_arena scratch;
    const char *path;
    const ost_value *entries;
    const char *prefix; /* of its names: "", or "critic/" */
    ost_value *root;    /* the map that has those names */
    ost_value *facts;
    const ost_value *config; /* huggingface/config.json, or NULL */
    bool has[OST_VERL_FILE_KINDS];
    int ranks;
    int shards;            /* each run of this many ranks holds all; 0 until it is known */
    int version;           /* of FSDP, or 0 */
    ost_value *weights;    /* NULL without the model's files */
    ost_value *parameters; /* of those, what the optimizer got: no buffer, and no second name of a tie */
} ost_verl_reader;

/* `file` lasts only for the call. */
typedef optstate_status (*ost_verl_visit)(ost_verl_reader *role, void *context, const ost_torch_file *file, int rank,
                                          optstate_error *error);
/* Visits each rank's file of that kind, in order. */
OST_FALLIBLE ost_verl_visit_files(ost_verl_reader *role, ost_verl_file kind, ost_verl_visit visit, void *context,
                                  optstate_error *error);
/* Notes that the files are of two saves, in which a count differs. */
OST_FALLIBLE ost_verl_note_two_saves(ost_verl_reader *role, const char *path, const char *count, double first,
                                     double other, optstate_error *error);

OST_FALLIBLE ost_verl_read_weights(ost_verl_reader *role, optstate_error *error);
OST_FALLIBLE ost_verl_read_optimizer(ost_verl_reader *role, optstate_error *error);
/* Sets the fields from `facts` on, and fills `root`. */
OST_FALLIBLE ost_verl_read_role(ost_verl_reader *role, optstate_error *error);

/* What the ranks hold under one index and one name of their optimizers. */

typedef struct ost_verl_slice {
    ost_tensor *tensor;
    int rank;
    struct ost_verl_slice *next;
} ost_verl_slice;

/* It has one of the three. */
typedef struct ost_verl_entry {
    ost_value *key;
    ost_value *scalar;
    ost_shard_join joined;
    ost_verl_slice *slices, *last_slice;
    struct ost_verl_entry *next;
} ost_verl_entry;

typedef struct ost_verl_indices {
    ost_value *groups;        /* with indices as their `params` */
    ost_verl_entry **entries; /* a list for each index */
    size_t count;
    const char *unread; /* why they cannot be had, or NULL */
} ost_verl_indices;

OST_FALLIBLE ost_verl_gather_optimizer(ost_verl_reader *role, ost_verl_indices *indices, optstate_error *error);

#endif
