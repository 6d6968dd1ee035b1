/* PyTorch's distributed checkpoints: a pickle of metadata, and data files that are torch.save zips laid end to end, one
 * for each chunk of a tensor and for each value. The metadata knows each by a flat key: its path, joined with dots.
 * With SerializationFormat.SAFETENSORS, a data file has its values' zips and then one safetensors container. */
#ifndef OST_CODECS_DCP_H
#define OST_CODECS_DCP_H

#include "codecs/safetensors.h"
#include "codecs/torch_file.h"

#define OST_DCP_METADATA ".metadata"
#define OST_DCP_RANK_METADATA "__#.metadata"
#define OST_DCP_DATA "__#_#.distcp"
#define OST_DCP_MODULE "torch.distributed.checkpoint.metadata"

/* PyTorch's paths turn every key into a string, and leave out empty maps. Fields of our own in the metadata, which
 * PyTorch ignores, make up for that. In their paths, a key that is no string is wrapped in a tuple. */
#define OST_DCP_EXACT_PATHS "optstate_paths"     /* flat key to path, where PyTorch's is not exact */
#define OST_DCP_EMPTY_MAPS "optstate_empty_maps" /* a list of paths */
#define OST_DCP_RECORD "optstate_training"       /* the state's record */
#define OST_DCP_CLASSES "optstate_classes"       /* as ost_classes_of gives them */
/* A list of keys that only offer another item under a second name, for a loader that may ask for either. They are not
 * read back. */
#define OST_DCP_SPARE_KEYS "optstate_spare_keys"

/* A tensor or a value. */
typedef struct ost_dcp_item {
    const char *key;
    ost_tensor *tensor;          /* or else */
    ost_value *by_rank;          /* the value that each metadata file has */
    ost_torch_range first_range; /* two tensors are tied if they start with the same one */
    size_t first_file;           /* the position of that range's file */
} ost_dcp_item;

/* One zip in a data file, or one tensor of its container. */
typedef struct ost_dcp_chunk {
    size_t item;
    int rank;
    const int64_t *offset; /* of a tensor's chunk */
    const int64_t *extent;
} ost_dcp_chunk;

/* What the metadata files list. `scratch` holds the tables, and the state's arena what goes into its tree. */
typedef struct ost_dcp_index {
    ost_state *state;
    ost_arena scratch;
    const char *folder;
    ost_value *keys; /* a map, in the order of `items` */
    ost_dcp_item *items;
    size_t item_capacity;
    ost_dcp_chunk *chunks;
    ost_torch_range *ranges; /* one for each chunk */
    size_t chunk_count;
    size_t chunk_capacity;
    size_t range_capacity;
    ost_value *files; /* a map, in the order of `sources` */
    ost_source **sources;
    size_t source_capacity;
    ost_value *paths; /* flat key to path, in the order of the saved state */
    ost_value *empty_maps;
    ost_value *classes;
} ost_dcp_index;

/* Adds what the metadata file `name` lists. `rank` is its writer's, or 0. */
OST_FALLIBLE ost_dcp_read_metadata(ost_dcp_index *index, const char *name, int rank, optstate_error *error);
/* Reads every chunk's header, and gives the items their pieces and values. */
OST_FALLIBLE ost_dcp_read_chunks(ost_dcp_index *index, optstate_error *error);

/* A safetensors container that DCP wrote. Each of its tensors is one chunk, under its flat key. */
typedef struct ost_dcp_container {
    const ost_source *source;
    ost_value *tensors;
    ost_value *metadata;
    ost_value *places; /* from a key to {"saved_offsets": [...]} */
} ost_dcp_container;

OST_FALLIBLE ost_dcp_container_read(ost_arena *arena, const ost_source *source, uint64_t start,
                                    ost_dcp_container *container, optstate_error *error);
/* The chunk of `key`, and where it lies in its tensor. One that is absent is an error. */
OST_FALLIBLE ost_dcp_container_chunk(const ost_dcp_container *container, const char *key, ost_tensor **chunk,
                                     ost_box *box, optstate_error *error);

/* What to write. The leaves must last as long as the output. */
typedef struct ost_dcp_contents {
    ost_value *paths;      /* from flat key to path */
    ost_value *leaves;     /* a list, in the same order. A tensor that is there twice is stored once */
    ost_value *own_fields; /* a map of more fields for the metadata */
    const char *folder;    /* inside the destination, or NULL */
    bool is_flat;          /* its loader goes by the flat keys alone, so their paths are not recorded */
} ost_dcp_contents;

/* Whether it is stored in chunks. A NumPy array is a value. */
bool ost_dcp_is_tensor(const ost_value *value);
OST_FALLIBLE ost_dcp_write_files(ost_output *output, const ost_dcp_contents *contents, optstate_error *error);

#endif
