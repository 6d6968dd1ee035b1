#include "formats/native/unite.h"

#include "base/alloc.h"
#include "base/names.h"
#include "base/pool.h"
#include "formats/native/files.h"
#include "formats/native/tree.h"
#include "io/requests.h"

#define LONGEST_SHOWN_VALUE 80
#define PARTS_AT_ONCE 32

/* The `finder` of a united tensor is its ost_records, and that of a part's tensor is the united tensor's. */
typedef struct uniting {
    ost_arena *arena;
    const char *folder;
    ost_manifest *whole;
    size_t shard_capacity;
    int rank;
    const ost_value *path[OST_MAX_DEPTH + 16]; /* the key on each level, or NULL in a list */
    uint32_t positions[OST_MAX_DEPTH + 16];
    const ost_value *leaves;
    ost_buffer *lone; /* if there is one rank: gets its part, if that can be the manifest as it is */
} uniting;

static void describe(ost_buffer *text, const ost_value *value) {
    if (value->kind == OPTSTATE_TENSOR) {
        ost_buffer_printf(text, "a tensor %s %s", optstate_dtype_name(value->tensor->dtype),
                          ost_shape_format(value->tensor->ndim, value->tensor->shape).text);
    } else {
        ost_value_format(text, value, LONGEST_SHOWN_VALUE);
    }
}

static optstate_status disagree(const uniting *work, int depth, const ost_value *before, const ost_value *now,
                                optstate_error *error) {
    ost_buffer text = {0};
    for (int level = 0; level < depth; level++) {
        ost_buffer_text(&text, level ? "/" : "");
        ost_name_append_key(&text, work->path[level] ? work->path[level]
                                                     : &(ost_value){OPTSTATE_INT, .integer = work->positions[level]});
    }
    ost_buffer_printf(&text, " differs between ranks: rank %d has ", work->rank);
    describe(&text, now);
    ost_buffer_text(&text, ", and an earlier rank has ");
    describe(&text, before);
    ost_error_set(error, OPTSTATE_BAD_ARGUMENT, "%s: %s; make them equal, or save it as a per-rank entry", work->folder,
                  ost_buffer_string(&text));
    ost_buffer_release(&text);
    return OPTSTATE_BAD_ARGUMENT;
}

static void free_records(void *records) {
    ost_free(((ost_records *)records)->numbers);
}

/* The first rank's value, moved out of its part's memory; containers start empty. */
static optstate_status adopt(ost_arena *arena, const ost_value *from, ost_value **to, optstate_error *error) {
    if (from->kind == OPTSTATE_TENSOR) {
        const ost_tensor *seen = from->tensor;
        ost_tensor *tensor;
        OST_TRY(ost_tensor_create(arena, seen->dtype, seen->ndim, seen->shape, &tensor, error));
        tensor->finder = OST_NEW(arena, ost_records, 1);
        OST_NEED(tensor->finder && ost_arena_defer(arena, free_records, tensor->finder), error);
        *to = ost_value_tensor(arena, tensor);
    } else {
        *to = ost_value_is_leaf(from) ? ost_value_copy(arena, from) : ost_value_like(arena, from);
    }
    OST_NEED(*to, error);
    (*to)->python_class = from->python_class;
    return OPTSTATE_OK;
}

static bool agree(const ost_value *to, const ost_value *from) {
    if (to->kind != from->kind || to->per_rank != from->per_rank) {
        return false;
    }
    if (from->kind == OPTSTATE_TENSOR) {
        return to->tensor->dtype == from->tensor->dtype &&
               ost_tensor_has_shape(to->tensor, from->tensor->ndim, from->tensor->shape);
    }
    if (from->kind == OPTSTATE_MAP) {
        return true;
    }
    return ost_value_is_leaf(from) ? ost_value_equal(to, from) : to->count == from->count && !ost_value_is_leaf(to);
}

static optstate_status merge(uniting *work, ost_value **slot, const ost_value *from, int depth, optstate_error *error) {
    if (!*slot) {
        OST_TRY(adopt(work->arena, from, slot, error));
    } else if (!agree(*slot, from)) {
        return disagree(work, depth, *slot, from, error);
    }
    ost_value *to = *slot;
    if (from->kind == OPTSTATE_TENSOR) {
        from->tensor->finder = to->tensor->finder;
        /* A rank that holds no piece of it may not know them. */
        if (from->tensor->attributes && !to->tensor->attributes) {
            to->tensor->attributes = ost_value_copy(work->arena, from->tensor->attributes);
            OST_NEED(to->tensor->attributes, error);
        }
    }
    for (uint32_t i = 0, count = ost_value_is_leaf(from) ? 0 : from->count; i < count; i++) {
        const ost_value *key = ost_value_has_keys(from) ? from->keys[i] : NULL;
        ost_value *item = key ? ost_map_find(to, key) : ost_value_item(to, i);
        const bool is_new = !item;
        work->path[depth] = key;
        work->positions[depth] = i;
        OST_TRY(merge(work, &item, from->items[i], depth + 1, error));
        OST_NEED(!is_new || (key ? ost_map_put(work->arena, to, ost_value_copy(work->arena, key), item)
                                 : ost_list_append(work->arena, to, item)),
                 error);
    }
    return OPTSTATE_OK;
}

typedef struct record_sink {
    ost_records *records;
    uint64_t first_shard;
} record_sink;

static optstate_status keep_record(void *context, const ost_record *found, optstate_error *error) {
    const record_sink *sink = context;
    ost_record record = *found;
    record.shard += sink->first_shard;
    OST_NEED(ost_records_add(sink->records, &record), error);
    return OPTSTATE_OK;
}

static optstate_status add_shards(uniting *work, const ost_manifest *part, optstate_error *error) {
    ost_arena *arena = work->arena;
    ost_manifest *whole = work->whole;
    OST_NEED(OST_GROW(arena, whole->shards, work->shard_capacity, whole->shard_count + part->shard_count), error);
    for (size_t i = 0; i < part->shard_count; i++) {
        ost_shard *shard = memcpy(&whole->shards[whole->shard_count++], &part->shards[i], sizeof *shard);
        shard->name = ost_arena_strdup(arena, shard->name);
        shard->source.path = ost_arena_strdup(arena, shard->source.path);
        OST_NEED(shard->name && shard->source.path, error);
    }
    return OPTSTATE_OK;
}

static optstate_status require_whole(void *missing, const ost_record *record, optstate_error *error) {
    (void)error;
    int64_t *elems = missing;
    const bool is_all = *elems == ost_box_elems(&record->box);
    *elems = 0;
    return is_all ? OPTSTATE_OK : OPTSTATE_CANCELLED;
}

/* Whether each tensor is stored once, in one piece, which leaves nothing to check or to record. */
static bool has_whole_tensors(const ost_manifest *part) {
    for (uint32_t i = 0; i < part->tensors->count; i++) {
        const ost_tensor *tensor = part->tensors->items[i]->tensor;
        const ost_box box = ost_tensor_box(tensor);
        int64_t missing = tensor->elems;
        if (ost_manifest_find(&part->page_lists[i], tensor, &box, require_whole, &missing, NULL) != OPTSTATE_OK ||
            missing > 0) {
            return false;
        }
    }
    return true;
}

static optstate_status take_lone_part(uniting *work, const ost_manifest *part, uint64_t size, optstate_error *error) {
    ost_buffer_fill(work->lone, 0, size);
    OST_TRY(ost_buffer_check(work->lone, error));
    OST_TRY(ost_file_read(&part->sections.file, 0, work->lone->data, size, error));
    return add_shards(work, part, error);
}

static optstate_status add_part(uniting *work, const ost_manifest *part, optstate_error *error) {
    ost_arena *arena = work->arena;
    ost_manifest *whole = work->whole;
    if (work->rank == 0) {
        whole->layout = part->layout;
        whole->warnings = ost_value_copy(arena, part->warnings);
        whole->metadata = ost_value_copy(arena, part->metadata);
        OST_NEED((whole->warnings || !part->warnings) && (whole->metadata || !part->metadata), error);
    } else if (part->layout.ranks != whole->layout.ranks) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s: rank %d counted %d ranks, and rank 0 counted %d",
                        work->folder, work->rank, part->layout.ranks, whole->layout.ranks);
    }
    whole->optimizer = whole->optimizer ? whole->optimizer : ost_arena_strdup(arena, part->optimizer);
    OST_NEED(whole->optimizer || !part->optimizer, error);
    if (work->rank == 0 || (whole->health != OPTSTATE_HEALTH_NOT_FINITE && part->health != OPTSTATE_HEALTH_FINITE)) {
        whole->health = part->health;
        whole->not_finite = ost_arena_strdup(arena, part->not_finite);
        OST_NEED(whole->not_finite || !part->not_finite, error);
    }
    OST_TRY(merge(work, &whole->root, part->root, 0, error));
    OST_TRY(part->record ? merge(work, &whole->record, part->record, 0, error) : OPTSTATE_OK);
    for (uint32_t i = 0; i < part->tensors->count; i++) {
        const ost_tensor *tensor = part->tensors->items[i]->tensor;
        const ost_box box = ost_tensor_box(tensor);
        OST_TRY(ost_manifest_find(&part->page_lists[i], tensor, &box, keep_record,
                                  &(record_sink){tensor->finder, whole->shard_count}, error));
    }
    return add_shards(work, part, error);
}

static optstate_status read_part(uniting *work, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    ost_arena scratch = {0};
    const char *path = ost_path_join(&scratch, work->folder, ost_part_name(&scratch, &work->whole->id, work->rank));
    OST_NEED_CLEANUP(path, error);
    ost_file_info info;
    OST_TRY_CLEANUP(ost_path_info(path, &info, error));
    if (!info.exists) {
        OST_TRY_CLEANUP(OST_FAIL(error, OPTSTATE_IO,
                                 "%s: rank %d has not written its part, or it was swept as abandoned; check that all "
                                 "ranks see this folder, and save again",
                                 path, work->rank));
    }
    ost_manifest *part;
    OST_TRY_CLEANUP(ost_manifest_read(&scratch, path, &part, error));
    work->whole->replaces = work->rank == 0 ? part->replaces : work->whole->replaces;
    status = work->lone && has_whole_tensors(part) ? take_lone_part(work, part, info.size, error)
                                                   : add_part(work, part, error);
cleanup:
    ost_arena_release(&scratch);
    return status;
}

static void expect_parts(const uniting *work, int end) {
    ost_arena scratch = {0};
    ost_value *paths = ost_value_new(&scratch, OPTSTATE_LIST);
    for (int rank = work->rank; rank < end; rank++) {
        const char *path = ost_path_join(&scratch, work->folder, ost_part_name(&scratch, &work->whole->id, rank));
        OST_IGNORE(path && ost_list_append(&scratch, paths, ost_value_string(&scratch, path)));
    }
    ost_files_expect(paths);
    ost_arena_release(&scratch);
}

static optstate_status cover(ost_arena *scratch, const ost_manifest *whole, const ost_tensor *tensor,
                             optstate_error *error) {
    ost_records *records = tensor->finder;
    ost_tensor *assembled;
    OST_TRY(ost_tensor_create(scratch, tensor->dtype, tensor->ndim, tensor->shape, &assembled, error));
    int64_t elems_left = tensor->elems;
    for (size_t i = 0; i < records->count; i++) {
        ost_record record;
        ost_records_get(records, tensor->ndim, i, &record);
        const ost_shard *shard = &whole->shards[record.shard];
        const ost_piece piece = ost_record_piece(&record, tensor, &shard->source, shard->rank);
        OST_TRY(ost_tensor_add(scratch, assembled, &piece, error));
        elems_left -= elems_left < 0 ? 0 : ost_box_elems(&record.box);
    }
    records->overlapping = elems_left < 0;
    OST_TRY(ost_tensor_seal(scratch, assembled, error));
    return ost_tensor_check_coverage(assembled, error);
}

static optstate_status check_leaf(void *context, size_t index, int worker, optstate_error *error) {
    (void)worker;
    const uniting *work = context;
    const ost_tensor *tensor = ost_value_as_tensor(work->leaves->items[index]);
    ost_arena scratch = {0};
    const optstate_status status = tensor ? cover(&scratch, work->whole, tensor, error) : OPTSTATE_OK;
    ost_arena_release(&scratch);
    if (status == OPTSTATE_CORRUPT) {
        ost_error_prefix(error, "%s: the ranks' pieces do not make up %s", work->folder,
                         work->leaves->keys[index]->text);
        return OPTSTATE_BAD_ARGUMENT;
    }
    return status;
}

static ost_records *records_of(void *manifest, uint32_t tensor_number) {
    return ((const ost_manifest *)manifest)->tensors->items[tensor_number]->tensor->finder;
}

optstate_status ost_parts_unite(ost_arena *arena, const char *folder, const optstate_save_options *options,
                                ost_manifest *manifest, ost_buffer *out, optstate_error *error) {
    *manifest = (ost_manifest){options->id, .tensors = ost_value_new(arena, OPTSTATE_LIST)};
    OST_NEED(manifest->tensors, error);
    uniting work = {arena, folder, manifest, .lone = options->ranks == 1 ? out : NULL};
    for (work.rank = 0; work.rank < options->ranks; work.rank++) {
        if (work.rank % PARTS_AT_ONCE == 0 && optstate_path_is_url(folder)) {
            expect_parts(&work, OST_MIN(work.rank + PARTS_AT_ONCE, options->ranks));
        }
        OST_TRY(read_part(&work, error));
    }
    if (out->size > 0) {
        return OPTSTATE_OK;
    }
    ost_value *leaves;
    OST_TRY(ost_tree_leaves(arena, manifest->root, &leaves, error));
    work.leaves = leaves;
    OST_TRY(ost_pool_run(options->ranks > 1 ? options->work.threads : 1, leaves->count, check_leaf, &work, error));

    optstate_status status = OPTSTATE_OK;
    ost_buffer tree = {0};
    OST_TRY_CLEANUP(ost_tree_encode(arena, manifest->root, &tree, manifest->tensors, error));
    status = ost_manifest_encode(arena, manifest, &tree, records_of, manifest, out, error);
cleanup:
    ost_buffer_release(&tree);
    return status;
}
