#include "base/python_class.h"
#include "formats/native/files.h"
#include "formats/native/manifest.h"
#include "formats/native/tree.h"
#include "io/listings.h"
#include "state/blocks.h"

/* A larger section of pieces stays in the file, and is read a page at a time, unless it is small beside the tree. */
#define RESIDENT_PIECES_BYTES OST_MIB
#define RESIDENT_BYTES_PER_TENSOR UINT64_C(32)
#define LONGEST_VARINT_BYTES 10
#define LARGEST_PAGE_BYTES (OST_PAGE_RECORDS * (2 * OPTSTATE_MAX_DIMS + 4) * LONGEST_VARINT_BYTES)

#define MALFORMED(manifest, what, error)                                                                  \
    OST_FAIL(error, OPTSTATE_CORRUPT, "%s: damaged: its %s is malformed; use another copy or checkpoint", \
             (manifest)->path, what)

static optstate_status read_section(ost_arena *arena, const ost_manifest *manifest, int section, ost_cursor *in,
                                    optstate_error *error) {
    return ost_section_read(arena, &manifest->sections, manifest->sections.known[section], in, error);
}

static optstate_status read_map(ost_arena *arena, const ost_manifest *manifest, int section, ost_value *tensors,
                                ost_value **map, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    ost_arena scratch = {0};
    ost_cursor in;
    OST_TRY_CLEANUP(read_section(&scratch, manifest, section, &in, error));
    status = ost_tree_decode(arena, &in, tensors, map, error);
    if (status != OPTSTATE_OK) {
        ost_error_prefix(error, "%s", manifest->path);
    } else if (!ost_value_is(*map, OPTSTATE_MAP) || ost_cursor_left(&in) != 0) {
        status = MALFORMED(manifest, "tree", error);
    }
cleanup:
    ost_arena_release(&scratch);
    return status;
}

static optstate_status read_info(ost_arena *arena, ost_manifest *manifest, optstate_error *error) {
    static const char *const KEYS[] = OST_LAYOUT_KEYS;
    optstate_layout *layout = &manifest->layout;
    int *fields[] = {&layout->ranks, &layout->dp, &layout->tp, &layout->pp, &layout->ep, &layout->zero_stage};
    ost_value *info = NULL;
    OST_TRY(read_map(arena, manifest, OST_SECTION_INFO, NULL, &info, error));
    for (size_t i = 0; i < OST_COUNT_OF(KEYS); i++) {
        const int64_t number = ost_value_int_or(ost_map_get(info, KEYS[i]), -1);
        *fields[i] = number >= 0 && number <= INT32_MAX ? (int)number : -1;
    }
    manifest->optimizer = ost_value_as_string(ost_map_get(info, "optimizer"));
    manifest->warnings = ost_map_get(info, "warnings");
    manifest->metadata = ost_map_get(info, "metadata");
    manifest->record = ost_map_get(info, "training");
    manifest->replaces = (uint64_t)ost_value_int_or(ost_map_get(info, "replaces"), 0);
    const ost_value *finite = ost_map_get(info, "finite");
    if (ost_value_is(finite, OPTSTATE_BOOLEAN)) {
        manifest->health = finite->integer ? OPTSTATE_HEALTH_FINITE : OPTSTATE_HEALTH_NOT_FINITE;
        manifest->not_finite = finite->integer ? NULL : ost_value_as_string(ost_map_get(info, "not_finite"));
    }
    OST_NEED(ost_classes_restore(arena, &manifest->root, ost_map_get(info, "classes")), error);
    return OPTSTATE_OK;
}

static optstate_status read_shard(ost_arena *arena, const ost_manifest *manifest, const char *folder, ost_cursor *in,
                                  ost_shard *shard, optstate_error *error) {
    const uint64_t name_bytes = ost_cursor_varint(in);
    const uint8_t *name = ost_cursor_take(in, name_bytes);
    const uint64_t rank = ost_cursor_varint(in);
    ost_source *source = &shard->source;
    source->kind = OST_SOURCE_FILE;
    source->size = ost_cursor_varint(in);
    shard->header_bytes = ost_cursor_varint(in);
    source->block_bytes = ost_cursor_varint(in);
    shard->header_digest = ost_cursor_uint(in, sizeof(uint64_t));
    source->checksum_seed = ost_cursor_uint(in, sizeof(uint64_t));
    source->decoded_size = manifest->sections.version == OST_COMPRESSED_VERSION ? ost_cursor_varint(in) : 0;
    if (in->failed || rank > INT32_MAX || source->size > INT64_MAX || source->decoded_size > INT64_MAX ||
        shard->header_bytes > source->size || source->block_bytes == 0 ||
        source->block_bytes > OST_LARGEST_BLOCK_BYTES) {
        return MALFORMED(manifest, "list of files", error);
    }
    shard->rank = (int)rank;
    shard->name = ost_arena_copy(arena, name, name_bytes);
    return ost_path_inside(arena, folder, shard->name, &source->path, error);
}

static optstate_status read_shards(ost_arena *arena, ost_manifest *manifest, optstate_error *error) {
    ost_cursor in;
    OST_TRY(read_section(arena, manifest, OST_SECTION_FILES, &in, error));
    manifest->shard_count = ost_cursor_varint(&in);
    if (in.failed || manifest->shard_count > ost_cursor_left(&in) / (2 * sizeof(uint64_t))) {
        return MALFORMED(manifest, "list of files", error);
    }
    const char *folder = ost_path_parent(arena, manifest->path);
    manifest->shards = OST_NEW(arena, ost_shard, manifest->shard_count);
    OST_NEED(folder && manifest->shards, error);
    for (size_t i = 0; i < manifest->shard_count; i++) {
        OST_TRY(read_shard(arena, manifest, folder, &in, &manifest->shards[i], error));
    }
    return OPTSTATE_OK;
}

/* Reads offsets and extents, and says whether they make a box inside the tensor. */
static bool read_box(ost_cursor *in, const ost_tensor *tensor, ost_box *box) {
    box->ndim = tensor->ndim;
    for (int axis = 0; axis < tensor->ndim; axis++) {
        box->offset[axis] = (int64_t)ost_cursor_varint(in);
    }
    for (int axis = 0; axis < tensor->ndim; axis++) {
        box->extent[axis] = (int64_t)ost_cursor_varint(in);
    }
    return ost_box_fits(box, tensor->ndim, tensor->shape);
}

static optstate_status read_page_list(ost_arena *arena, ost_cursor *in, const ost_tensor *tensor, uint64_t *offset,
                                      ost_page_list *list, optstate_error *error) {
    const size_t ndim = (size_t)tensor->ndim;
    list->overlapping = ost_cursor_varint(in) != 0;
    list->count = ost_cursor_varint(in);
    if (in->failed || list->count > ost_cursor_left(in) / (sizeof(uint64_t) + 2 * ndim)) {
        return MALFORMED(list->manifest, "index", error);
    }
    list->pages = OST_NEW(arena, ost_page, list->count);
    OST_NEED(list->pages, error);
    for (size_t i = 0; i < list->count; i++) {
        ost_box box;
        const bool fits = read_box(in, tensor, &box);
        const uint64_t size = ost_cursor_varint(in);
        list->pages[i] = (ost_page){NULL, *offset, size, ost_cursor_uint(in, sizeof(uint64_t))};
        if (in->failed || !fits || size > LARGEST_PAGE_BYTES) {
            return MALFORMED(list->manifest, "index", error);
        }
        if (!ost_tensor_has_shape(tensor, box.ndim, box.extent)) {
            int64_t *bounds = OST_NEW(arena, int64_t, 2 * ndim);
            OST_NEED(list->pages[i].bounds = bounds, error);
            memcpy(bounds, box.offset, ndim * sizeof *bounds);
            memcpy(bounds + ndim, box.extent, ndim * sizeof *bounds);
        }
        *offset += size;
    }
    return OPTSTATE_OK;
}

static optstate_status read_index(ost_arena *arena, ost_arena *scratch, ost_manifest *manifest, optstate_error *error) {
    ost_cursor in;
    OST_TRY(read_section(scratch, manifest, OST_SECTION_INDEX, &in, error));
    manifest->page_lists = OST_NEW(arena, ost_page_list, manifest->tensors->count);
    OST_NEED(manifest->page_lists, error);
    uint64_t pages_bytes = 0;
    for (uint32_t i = 0; i < manifest->tensors->count; i++) {
        ost_page_list *list = &manifest->page_lists[i];
        list->manifest = manifest;
        OST_TRY(read_page_list(arena, &in, manifest->tensors->items[i]->tensor, &pages_bytes, list, error));
    }
    if (pages_bytes != manifest->sections.known[OST_SECTION_PIECES]->size) {
        return MALFORMED(manifest, "index", error);
    }
    if (pages_bytes <= OST_MAX(RESIDENT_PIECES_BYTES, RESIDENT_BYTES_PER_TENSOR * manifest->tensors->count)) {
        OST_TRY(read_section(arena, manifest, OST_SECTION_PIECES, &in, error));
        manifest->pieces = in.data;
    }
    return OPTSTATE_OK;
}

static void close_file(void *file) {
    ost_file_close(file);
}

optstate_status ost_manifest_read_shards(ost_arena *arena, const char *path, ost_manifest **manifest,
                                         optstate_error *error) {
    ost_manifest *made = OST_NEW(arena, ost_manifest, 1);
    OST_NEED(made && ost_arena_defer(arena, close_file, &made->sections.file), error);
    made->path = ost_arena_strdup(arena, path);
    made->tensors = ost_value_new(arena, OPTSTATE_LIST);
    OST_NEED(made->path && made->tensors, error);
    OST_TRY(ost_sections_open(made->path, &made->sections, error));
    made->id = made->sections.id;
    OST_TRY(read_shards(arena, made, error));
    *manifest = made;
    return OPTSTATE_OK;
}

optstate_status ost_manifest_read(ost_arena *arena, const char *path, ost_manifest **manifest, optstate_error *error) {
    ost_manifest *made = NULL;
    OST_TRY(ost_manifest_read_shards(arena, path, &made, error));
    OST_TRY(read_map(arena, made, OST_SECTION_TREE, made->tensors, &made->root, error));
    OST_TRY(read_info(arena, made, error));
    ost_arena scratch = {0};
    const optstate_status status = read_index(arena, &scratch, made, error);
    ost_arena_release(&scratch);
    OST_TRY(status);
    *manifest = made;
    return OPTSTATE_OK;
}

static optstate_dtype stored_dtype(const ost_record *record, const ost_tensor *tensor) {
    return record->is_rounded ? OPTSTATE_F32 : tensor->dtype;
}

ost_piece ost_record_piece(const ost_record *record, const ost_tensor *tensor, const ost_source *source, int rank) {
    const optstate_dtype dtype = stored_dtype(record, tensor);
    const uint64_t bytes = (uint64_t)ost_box_elems(&record->box) * optstate_dtype_bytes(dtype);
    ost_piece piece = {record->box,
                       .source = source,
                       record->data_offset,
                       dtype,
                       rank,
                       {record->data_offset, bytes, record->digests_offset}};
    ost_row_major_strides(tensor->ndim, record->box.extent, piece.strides);
    return piece;
}

static bool read_record(ost_cursor *in, const ost_manifest *manifest, const ost_tensor *tensor, ost_record *record) {
    const bool fits = read_box(in, tensor, &record->box);
    record->shard = ost_cursor_varint(in);
    record->data_offset = ost_cursor_varint(in);
    record->digests_offset = ost_cursor_varint(in);
    const uint64_t rounding = manifest->sections.version == OST_COMPRESSED_VERSION ? ost_cursor_varint(in) : 0;
    record->is_rounded = rounding;
    if (in->failed || !fits || record->shard >= manifest->shard_count ||
        rounding > ost_may_be_rounding(tensor->dtype)) {
        return false;
    }
    const ost_source *source = &manifest->shards[record->shard].source;
    const uint64_t bytes = (uint64_t)ost_box_elems(&record->box) * optstate_dtype_bytes(stored_dtype(record, tensor));
    uint64_t table_bytes;
    return ost_range_fits(record->data_offset, bytes, ost_source_piece_bytes(source)) &&
           OST_CHECKED_MUL(OST_DIV_UP(bytes, source->block_bytes), ost_block_entry_bytes(source), &table_bytes) &&
           ost_range_fits(record->digests_offset, table_bytes, source->size);
}

static optstate_status visit_page(const ost_manifest *manifest, const ost_page *page, const ost_tensor *tensor,
                                  ost_record_fn visit, void *context, optstate_error *error) {
    uint8_t fetched[LARGEST_PAGE_BYTES];
    if (!manifest->pieces) {
        const uint64_t offset = manifest->sections.known[OST_SECTION_PIECES]->offset + page->offset;
        OST_TRY(ost_file_read(&manifest->sections.file, offset, fetched, page->size, error));
        OST_TRY(ost_check_digest(manifest->path, fetched, page->size, page->digest, error));
    }
    ost_cursor in = ost_cursor_over(manifest->pieces ? manifest->pieces + page->offset : fetched, page->size);
    while (ost_cursor_left(&in) > 0) {
        ost_record record;
        if (!read_record(&in, manifest, tensor, &record)) {
            return MALFORMED(manifest, "table of pieces", error);
        }
        OST_TRY(visit(context, &record, error));
    }
    return OPTSTATE_OK;
}

optstate_status ost_manifest_find(const ost_page_list *list, const ost_tensor *tensor, const ost_box *box,
                                  ost_record_fn visit, void *context, optstate_error *error) {
    for (size_t i = 0; i < list->count; i++) {
        if (!list->pages[i].bounds || ost_box_touches(box, list->pages[i].bounds)) {
            OST_TRY(visit_page(list->manifest, &list->pages[i], tensor, visit, context, error));
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_committed_id(ost_arena *arena, const char *folder, optstate_save_id *id, optstate_error *error) {
    const char *path = ost_path_join(arena, folder, OST_MANIFEST_NAME);
    OST_NEED(path, error);
    ost_file_info info;
    ost_sections sections = {0};
    ost_listings_keep();
    optstate_status status = ost_file_stat(path, &info, error);
    status = status == OPTSTATE_OK && info.exists ? ost_sections_open(path, &sections, error) : status;
    ost_listings_release();
    ost_file_close(&sections.file);
    *id = sections.id;
    return status;
}
