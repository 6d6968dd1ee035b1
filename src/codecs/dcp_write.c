/* Writing the data files and the metadata. That has a dozen objects for each chunk, so it is pickled from a table. */
#include <stdio.h>

#include "base/alloc.h"
#include "base/checked.h"
#include "base/python_class.h"
#include "codecs/dcp.h"
#include "codecs/pickle_opcodes.h"
#include "codecs/pickle_writer.h"
#include "codecs/torch_objects.h"
#include "io/folder.h"
#include "state/view.h"

/* A rank loads every chunk that it needs a part of whole, so large tensors are cut into rows. */
#define CHUNK_BYTES (32 * OST_MIB)
#define FILE_BYTES OST_GIB
/* A file is described all at once, in about 1 KiB for each chunk. */
#define FILE_CHUNKS 8192
#define FILE_NAME "__0_%zu.distcp"
#define FILES_MODULE "torch.distributed.checkpoint.filesystem"

typedef struct chunk {
    const ost_value *leaf;
    int64_t number; /* among those of the leaf */
    size_t file;
    uint64_t offset;
    uint64_t length;
} chunk;

/* It lasts as long as the output. */
typedef struct chunk_table {
    chunk *chunks;
    size_t count;
    size_t capacity;
    size_t described; /* where the file that was described last ended, or failed */
    const char *folder;
    uint64_t file_bytes;
} chunk_table;

typedef struct writer {
    const ost_dcp_contents *contents;
    chunk_table *table;
    size_t *first_chunks; /* for each leaf. A tied weight's second name has those of its first */
    ost_pickler pickler;
} writer;

bool ost_dcp_is_tensor(const ost_value *value) {
    return value->kind == OPTSTATE_TENSOR && !ost_attribute(value->tensor, OST_ATTR_NUMPY);
}

/* A chunk has `rows` of `axis`, all of each later axis, and one row of each earlier one. */
typedef struct cut {
    int axis;
    int64_t rows; /* 0 for what is stored whole */
    int64_t chunks_on_axis;
    int64_t chunks;
} cut;

static cut cut_of(const ost_value *leaf) {
    uint64_t bytes = ost_dcp_is_tensor(leaf) ? ost_tensor_bytes(leaf->tensor) : 0;
    cut found = {.chunks = 1};
    for (int axis = 0; bytes > CHUNK_BYTES; axis++) {
        const int64_t length = leaf->tensor->shape[axis];
        bytes /= (uint64_t)length;
        found.axis = axis;
        found.rows = (int64_t)OST_MAX(1, CHUNK_BYTES / bytes);
        found.chunks_on_axis = OST_DIV_UP(length, found.rows);
        found.chunks *= found.chunks_on_axis;
    }
    return found;
}

static size_t count_chunks(const ost_value *leaf) {
    return (size_t)cut_of(leaf).chunks;
}

static ost_box box_of(const chunk *part) {
    const cut how = cut_of(part->leaf);
    ost_box box = ost_tensor_box(part->leaf->tensor);
    if (!how.rows) {
        return box;
    }
    box.offset[how.axis] = part->number % how.chunks_on_axis * how.rows;
    box.extent[how.axis] = OST_MIN(how.rows, box.extent[how.axis] - box.offset[how.axis]);
    int64_t rest = part->number / how.chunks_on_axis;
    for (int axis = how.axis - 1; axis >= 0; axis--) {
        box.offset[axis] = rest % box.extent[axis];
        rest /= box.extent[axis];
        box.extent[axis] = 1;
    }
    return box;
}

static optstate_status list_chunks(writer *w, ost_arena *scratch, optstate_error *error) {
    const ost_value *leaves = w->contents->leaves;
    chunk_table *table = w->table;
    ost_value *firsts = ost_value_new(scratch, OPTSTATE_MAP); /* from a tensor to the position of its first name */
    OST_NEED(ost_value_reserve(scratch, firsts, leaves->count), error);
    for (size_t i = 0; i < leaves->count; i++) {
        ost_value *leaf = leaves->items[i];
        const ost_value *first = ost_dcp_is_tensor(leaf) ? ost_map_find(firsts, leaf) : NULL;
        w->first_chunks[i] = first ? w->first_chunks[first->integer] : table->count;
        const size_t count = first ? 0 : count_chunks(leaf);
        OST_NEED(
            first || !ost_dcp_is_tensor(leaf) || ost_map_put(scratch, firsts, leaf, ost_value_int(scratch, (int64_t)i)),
            error);
        OST_NEED(OST_RESERVE(table->chunks, table->capacity, table->count + count), error);
        for (size_t j = 0; j < count; j++) {
            table->chunks[table->count++] = (chunk){leaf, (int64_t)j};
        }
    }
    return OPTSTATE_OK;
}

static optstate_status add_zip(ost_output_file *file, const chunk *part, optstate_error *error) {
    if (!ost_dcp_is_tensor(part->leaf)) {
        return ost_torch_write(file, part->leaf, error);
    }
    ost_value plain = {.kind = OPTSTATE_TENSOR, .tensor = part->leaf->tensor};
    const ost_box box = box_of(part);
    if (ost_box_elems(&box) != plain.tensor->elems) {
        OST_TRY(ost_view_slice(file->arena, part->leaf->tensor, &box, &plain.tensor, error));
    }
    return ost_torch_write(file, &plain, error);
}

static optstate_status add_file(const char *folder, const char *name, ost_output *output, ost_output_file **file,
                                optstate_error *error) {
    OST_NEED(name = folder ? ost_path_join(output->arena, folder, name) : name, error);
    return ost_output_add_file(output, name, file, error);
}

/* The data file that starts with the chunk `first`. */
static optstate_status describe_file(void *context, size_t first, ost_output *output, optstate_error *error) {
    chunk_table *table = context;
    const size_t number = first ? table->chunks[first - 1].file + 1 : 0;
    const char *name = ost_arena_printf(output->arena, FILE_NAME, number);
    ost_output_file *file = NULL;
    OST_TRY(add_file(table->folder, name, output, &file, error));
    const size_t end = OST_MIN(table->count, first + FILE_CHUNKS);
    for (table->described = first; table->described < end && file->size < table->file_bytes; table->described++) {
        chunk *part = &table->chunks[table->described];
        part->file = number;
        part->offset = file->size;
        OST_TRY(add_zip(file, part, error));
        part->length = file->size - part->offset;
    }
    return OPTSTATE_OK;
}

static optstate_status add_data_files(const writer *w, ost_output *output, optstate_error *error) {
    chunk_table *table = w->table;
    optstate_status status = OPTSTATE_OK;
    while (table->described < table->count && status == OPTSTATE_OK) {
        status = ost_output_add_group(output, (ost_output_group){describe_file, table, table->described}, error);
    }
    for (size_t i = 0; status == OPTSTATE_UNSUPPORTED && i < w->contents->leaves->count; i++) {
        if (w->first_chunks[i] == table->described) {
            ost_error_prefix(error, "%.200s", w->contents->paths->keys[i]->text);
            break;
        }
    }
    return status;
}

static void put_opcodes(ost_pickler *pickler, uint8_t first, uint8_t second) {
    ost_buffer_append(&pickler->out, (uint8_t[]){first, second}, 2);
}

static void put_instance(ost_pickler *pickler, const char *module, const char *name) {
    ost_pickler_global(pickler, module, name);
    put_opcodes(pickler, PICKLE_EMPTY_TUPLE, PICKLE_NEWOBJ);
}

/* The names and values of its fields follow, and then end_dataclass. */
static void start_dataclass(ost_pickler *pickler, const char *module, const char *name) {
    put_instance(pickler, module, name);
    put_opcodes(pickler, PICKLE_EMPTY_DICT, PICKLE_MARK);
}

static void end_dataclass(ost_pickler *pickler) {
    put_opcodes(pickler, PICKLE_SETITEMS, PICKLE_BUILD);
}

static void start_call(ost_pickler *pickler, const char *module, const char *name) {
    ost_pickler_global(pickler, module, name);
    ost_pickler_opcode(pickler, PICKLE_MARK);
}

static void end_call(ost_pickler *pickler) {
    put_opcodes(pickler, PICKLE_TUPLE, PICKLE_REDUCE);
}

/* Comes before the item at `index` of a list or a map. Items go in batches, to keep the reader's stack short. */
static void start_item(ost_pickler *pickler, size_t index, uint8_t batch_end) {
    if (index == 0) {
        ost_pickler_opcode(pickler, PICKLE_MARK);
    } else if (index % OST_PICKLER_BATCH == 0) {
        put_opcodes(pickler, batch_end, PICKLE_MARK);
    }
}

static void end_items(ost_pickler *pickler, size_t count, uint8_t batch_end) {
    if (count > 0) {
        ost_pickler_opcode(pickler, batch_end);
    }
}

static void put_size(ost_pickler *pickler, const char *field, int ndim, const int64_t *dims) {
    ost_pickler_string(pickler, field);
    start_call(pickler, "torch", "Size");
    if (ndim) {
        ost_pickler_dims(pickler, ndim, dims);
    } else {
        ost_pickler_opcode(pickler, PICKLE_EMPTY_TUPLE);
    }
    end_call(pickler);
}

/* The state is the dtype, the layout, requires_grad, the memory format and pin_memory. */
static void put_properties(ost_pickler *pickler, optstate_dtype dtype) {
    ost_pickler_string(pickler, "properties");
    put_instance(pickler, OST_DCP_MODULE, "TensorProperties");
    ost_pickler_opcode(pickler, PICKLE_MARK);
    ost_pickler_global(pickler, "torch", optstate_dtype_torch_name(dtype));
    start_call(pickler, "torch.serialization", "_get_layout");
    ost_pickler_string(pickler, "torch.strided");
    end_call(pickler);
    ost_pickler_opcode(pickler, PICKLE_NEWFALSE);
    start_call(pickler, OST_DCP_MODULE, "_MEM_FORMAT_ENCODING");
    ost_pickler_int(pickler, 0);
    end_call(pickler);
    ost_pickler_opcode(pickler, PICKLE_NEWFALSE);
    put_opcodes(pickler, PICKLE_TUPLE, PICKLE_BUILD);
}

static void put_tensor(ost_pickler *pickler, const chunk *chunks) {
    const ost_tensor *tensor = chunks->leaf->tensor;
    start_dataclass(pickler, OST_DCP_MODULE, "TensorStorageMetadata");
    put_properties(pickler, tensor->dtype);
    put_size(pickler, "size", tensor->ndim, tensor->shape);
    ost_pickler_string(pickler, "chunks");
    ost_pickler_opcode(pickler, PICKLE_EMPTY_LIST);
    const size_t count = count_chunks(chunks->leaf);
    for (size_t i = 0; i < count; i++) {
        const ost_box box = box_of(&chunks[i]);
        start_item(pickler, i, PICKLE_APPENDS);
        start_dataclass(pickler, OST_DCP_MODULE, "ChunkStorageMetadata");
        put_size(pickler, "offsets", box.ndim, box.offset);
        put_size(pickler, "sizes", box.ndim, box.extent);
        end_dataclass(pickler);
    }
    end_items(pickler, count, PICKLE_APPENDS);
    end_dataclass(pickler);
}

static optstate_status put_items(writer *w, optstate_error *error) {
    const ost_value *paths = w->contents->paths;
    ost_pickler *pickler = &w->pickler;
    ost_pickler_opcode(pickler, PICKLE_EMPTY_DICT);
    for (size_t i = 0; i < paths->count; i++) {
        const chunk *chunks = &w->table->chunks[w->first_chunks[i]];
        start_item(pickler, i, PICKLE_SETITEMS);
        OST_TRY(ost_pickler_value(pickler, paths->keys[i], error));
        if (ost_dcp_is_tensor(chunks->leaf)) {
            put_tensor(pickler, chunks);
        } else {
            put_instance(pickler, OST_DCP_MODULE, "BytesStorageMetadata");
        }
    }
    end_items(pickler, paths->count, PICKLE_SETITEMS);
    return OPTSTATE_OK;
}

static void put_place(ost_pickler *pickler, const char *key, const chunk *part) {
    start_dataclass(pickler, OST_DCP_MODULE, "MetadataIndex");
    ost_pickler_string(pickler, "fqn");
    ost_pickler_string(pickler, key);
    ost_pickler_string(pickler, "index");
    ost_pickler_opcode(pickler, PICKLE_NONE);
    if (ost_dcp_is_tensor(part->leaf)) {
        const ost_box box = box_of(part);
        put_size(pickler, "offset", box.ndim, box.offset);
    }
    end_dataclass(pickler);

    char name[64];
    snprintf(name, sizeof name, FILE_NAME, part->file);
    start_dataclass(pickler, FILES_MODULE, "_StorageInfo");
    ost_pickler_string(pickler, "relative_path");
    ost_pickler_string(pickler, name);
    ost_pickler_string(pickler, "offset");
    ost_pickler_int(pickler, (int64_t)part->offset);
    ost_pickler_string(pickler, "length");
    ost_pickler_int(pickler, (int64_t)part->length);
    end_dataclass(pickler);
}

static void put_places(writer *w) {
    const ost_value *paths = w->contents->paths;
    size_t placed = 0;
    ost_pickler_opcode(&w->pickler, PICKLE_EMPTY_DICT);
    for (size_t i = 0; i < paths->count; i++) {
        const chunk *chunks = &w->table->chunks[w->first_chunks[i]];
        for (size_t j = 0, count = count_chunks(chunks->leaf); j < count; j++) {
            start_item(&w->pickler, placed++, PICKLE_SETITEMS);
            put_place(&w->pickler, paths->keys[i]->text, &chunks[j]);
        }
    }
    end_items(&w->pickler, placed, PICKLE_SETITEMS);
}

static optstate_status put_metadata(writer *w, optstate_error *error) {
    ost_pickler *pickler = &w->pickler;
    const ost_value *own = w->contents->own_fields;
    OST_TRY(ost_pickler_start(pickler, error));
    start_dataclass(pickler, OST_DCP_MODULE, "Metadata");
    pickler->depth = 2; /* in the object and its state */
    ost_pickler_string(pickler, "state_dict_metadata");
    OST_TRY(put_items(w, error));
    ost_pickler_string(pickler, "planner_data");
    OST_TRY(ost_pickler_value(pickler, w->contents->is_flat ? &(ost_value){OPTSTATE_NONE} : w->contents->paths, error));
    ost_pickler_string(pickler, "storage_data");
    put_places(w);
    ost_pickler_string(pickler, "storage_meta");
    ost_pickler_opcode(pickler, PICKLE_NONE);
    ost_pickler_string(pickler, "version");
    ost_pickler_string(pickler, "1.0.0");
    for (size_t i = 0; i < own->count; i++) {
        OST_TRY(ost_pickler_value(pickler, own->keys[i], error));
        OST_TRY(ost_pickler_value(pickler, own->items[i], error));
    }
    end_dataclass(pickler);
    ost_pickler_opcode(pickler, PICKLE_STOP);
    return OPTSTATE_OK;
}

static optstate_status refuse_tensor(ost_pickler *pickler, const ost_value *tensor, optstate_error *error) {
    (void)pickler;
    (void)tensor;
    return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "DCP cannot hold a map that has a tensor for a key");
}

/* Loading the metadata runs what it names, so an object that is a key of the user's is data. */
static bool is_harmless(const ost_value *object) {
    return ost_torch_class_trust(object) == OST_TORCH_WEIGHTS_ONLY;
}

static void free_chunks(void *table) {
    ost_free(((chunk_table *)table)->chunks);
}

optstate_status ost_dcp_write_files(ost_output *output, const ost_dcp_contents *contents, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    ost_arena scratch = {0};
    ost_output_file *file = NULL;
    writer w = {contents,
                OST_NEW(output->arena, chunk_table, 1),
                ost_calloc(contents->leaves->count, sizeof(size_t)),
                {.protocol = 4, .keeps_object = is_harmless, .put_tensor = refuse_tensor}};
    OST_NEED_CLEANUP(w.table && w.first_chunks && ost_arena_defer(output->arena, free_chunks, w.table), error);
    w.table->folder = contents->folder;
    w.table->file_bytes = output->liked_file_bytes ? OST_MIN(output->liked_file_bytes, FILE_BYTES) : FILE_BYTES;
    OST_TRY_CLEANUP(list_chunks(&w, &scratch, error));
    ost_arena_release(&scratch);
    OST_TRY_CLEANUP(add_data_files(&w, output, error));
    OST_TRY_CLEANUP(put_metadata(&w, error));
    OST_TRY_CLEANUP(add_file(contents->folder, OST_DCP_METADATA, output, &file, error));
    file->is_marker = true;
    status = ost_output_take(file, &w.pickler.out, error);
cleanup:
    ost_pickler_release(&w.pickler);
    ost_free(w.first_chunks);
    ost_arena_release(&scratch);
    return status;
}
