/* The files of torch.save, zipped or not. codecs/pickle.h says what their values become. */
#ifndef OST_CODECS_TORCH_FILE_H
#define OST_CODECS_TORCH_FILE_H

#include "codecs/pickle.h"
#include "state/state.h"

#define OST_TORCH_RECORD_ENTRY "optstate.json"

/* One for each storage of a file, so tensors share memory exactly when they point to the same one. */
typedef struct ost_torch_storage {
    const ost_source *source;
    uint64_t byte_offset;
    uint64_t bytes;
} ost_torch_storage;

/* How a tensor lies in its storage. */
typedef struct ost_torch_view {
    const ost_tensor *tensor;
    const ost_torch_storage *storage;
    int64_t offset; /* in elements, as are the strides */
    const int64_t *strides;
    const ost_value *attributes; /* a map of its Python attributes, such as ds_id, or NULL */
} ost_torch_view;

/* What a file's DTensors and ShardedTensors tell of the ranks. */
typedef struct ost_torch_mesh {
    size_t tensors;
    int rank; /* these three are of the largest mesh, and 0 if none is understood */
    int ranks;
    int shards;         /* the length of its last axis */
    bool is_mixed;      /* the meshes are not all of one size */
    ost_value *dialect; /* see codecs/torch_dtensor.h; NULL without a DTensor */
} ost_torch_mesh;

typedef struct ost_torch_file {
    const char *path;
    ost_value *root; /* of any kind. Each place in it has an ost_tensor of its own, not yet sealed */
    ost_torch_view *views;
    size_t view_count;
    ost_check *checks;    /* of the zip's CRCs, for `verify` */
    const char *warning;  /* about what could not be kept, or NULL */
    ost_value *record;    /* what ost_torch_write_recorded was given, or NULL. It lasts as the sources do */
    ost_value *versioned; /* a list of each module's state_dict, followed by its _metadata but for version 1 */
    ost_torch_mesh mesh;
    bool joins_shards; /* see codecs/torch_shards.h. Otherwise such tensors are objects, unless the rank has them whole
                        */
    bool is_part;      /* it has such objects */
} ost_torch_file;

/* Whether a file that starts with these bytes is a zip, or torch.save's older form. */
bool ost_torch_has_magic(const uint8_t *head, size_t size);

/* Reads the metadata of `count` files, on threads, and gives their checks and warnings to `state`. Errors name the
 * file, and none stays open. Sources live as long as the state. Trees, tensors and views go to `scratch`, which may be
 * the state's arena, or be released once views (state/view.h) and copies of what is wanted have been made. */
OST_FALLIBLE ost_torch_load_many(ost_state *state, ost_arena *scratch, const char *const *paths, size_t count,
                                 ost_torch_file *files, optstate_error *error);
/* One file, into the state's arena. */
OST_FALLIBLE ost_torch_load(ost_state *state, const char *path, ost_torch_file *file, optstate_error *error);

/* The same as ost_torch_load_many, for files that lie inside others. */
typedef struct ost_torch_range {
    const ost_source *source;
    uint64_t offset;
    uint64_t size;
} ost_torch_range;
OST_FALLIBLE ost_torch_load_ranges(ost_state *state, ost_arena *scratch, const ost_torch_range *ranges, size_t count,
                                   ost_torch_file *files, optstate_error *error);

/* The value in the bytes of a torch.save, with its tensors sealed. `name` and `data` must last as the state does. */
OST_FALLIBLE ost_torch_parse(ost_state *state, const char *name, const void *data, size_t size, ost_value **value,
                             optstate_error *error);

/* The two halves of a load, for a caller with its own threads. The first reads the range
 * [offset, offset + size) of `source` and touches nothing but its two arenas, which may be one; `lasting` must end up
 * in the state's. The second gives the checks and the warning to the state. */
OST_FALLIBLE ost_torch_read(ost_arena *lasting, ost_arena *scratch, const ost_source *source, uint64_t offset,
                            uint64_t size, ost_torch_file *file, optstate_error *error);
OST_FALLIBLE ost_torch_register(ost_state *state, const ost_torch_file *file, optstate_error *error);

/* NULL for a tensor that has no storage in this file, such as a NumPy array. */
const ost_torch_view *ost_torch_view_of(const ost_torch_file *file, const ost_tensor *tensor);
/* The view's whole storage as a 1-D tensor of the view's dtype. */
OST_FALLIBLE ost_torch_whole_storage(ost_arena *arena, const ost_torch_view *view, ost_tensor **tensor,
                                     optstate_error *error);
/* Whether two views are the same elements in the same order, as tied weights are. Empty or NULL ones never are. */
bool ost_torch_views_are_tied(const ost_torch_view *a, const ost_torch_view *b);

/* The dtype that an object such as torch.float16 names, or OPTSTATE_DTYPE_NONE. */
optstate_dtype ost_torch_dtype_of(const ost_value *value);
/* Objects to write: torch.float16 and torch.Size([...]). NULL when memory runs out. */
ost_value *ost_torch_dtype_object(ost_arena *arena, optstate_dtype dtype);
ost_value *ost_torch_size_object(ost_arena *arena, int ndim, const int64_t *shape);

/* Appends a whole torch.save zip, wherever the file has got to. Tensors may be any views, and are stored row-major.
 * Places in the tree that hold the same ost_tensor share one storage, which is how to tie weights.
 * Objects are written as they were pickled; codecs/torch_objects.h tells what loading them takes. */
OST_FALLIBLE ost_torch_write(ost_output_file *file, const ost_value *root, optstate_error *error);
/* The same with a state's record, which may be NULL, as JSON in an entry that torch.load passes over. */
OST_FALLIBLE ost_torch_write_recorded(ost_output_file *file, const ost_value *root, const ost_value *record,
                                      optstate_error *error);

#endif
