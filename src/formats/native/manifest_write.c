#include <stdlib.h>

#include "base/alloc.h"
#include "base/checked.h"
#include "base/hash.h"
#include "base/python_class.h"
#include "formats/native/manifest.h"
#include "formats/native/tree.h"

static size_t record_width(int ndim) {
    return 2 * (size_t)ndim + 4;
}

bool ost_records_add(ost_records *records, const ost_record *record) {
    const int ndim = record->box.ndim;
    if (!OST_RESERVE(records->numbers, records->capacity, (records->count + 1) * record_width(ndim))) {
        return false;
    }
    int64_t *numbers = records->numbers + records->count++ * record_width(ndim);
    for (int axis = 0; axis < ndim; axis++) {
        numbers[axis] = record->box.offset[axis];
        numbers[ndim + axis] = record->box.extent[axis];
    }
    numbers[2 * ndim] = (int64_t)record->shard;
    numbers[2 * ndim + 1] = (int64_t)record->data_offset;
    numbers[2 * ndim + 2] = (int64_t)record->digests_offset;
    numbers[2 * ndim + 3] = record->is_rounded;
    return true;
}

void ost_records_get(const ost_records *records, int ndim, size_t index, ost_record *record) {
    const int64_t *numbers = records->numbers + index * record_width(ndim);
    record->box.ndim = ndim;
    for (int axis = 0; axis < ndim; axis++) {
        record->box.offset[axis] = numbers[axis];
        record->box.extent[axis] = numbers[ndim + axis];
    }
    record->shard = (uint64_t)numbers[2 * ndim];
    record->data_offset = (uint64_t)numbers[2 * ndim + 1];
    record->digests_offset = (uint64_t)numbers[2 * ndim + 2];
    record->is_rounded = numbers[2 * ndim + 3];
}

static int compare_records(const void *left, const void *right, void *width) {
    const int64_t *a = left;
    const int64_t *b = right;
    for (size_t i = 0; i < *(const size_t *)width; i++) {
        if (a[i] != b[i]) {
            return a[i] < b[i] ? -1 : 1;
        }
    }
    return 0;
}

static void encode_page(const int64_t *numbers, size_t count, int ndim, uint32_t version, ost_buffer *index,
                        ost_buffer *pieces) {
    const size_t width = record_width(ndim);
    const size_t start = pieces->size;
    for (size_t i = 0; i < count * width; i++) {
        if (version == OST_COMPRESSED_VERSION || (i + 1) % width) {
            ost_buffer_varint(pieces, (uint64_t)numbers[i]);
        }
    }
    int64_t bounds[2 * OPTSTATE_MAX_DIMS] = {0};
    for (int axis = 0; axis < ndim; axis++) {
        int64_t begin = INT64_MAX;
        int64_t end = 0;
        for (const int64_t *record = numbers; record < numbers + count * width; record += width) {
            begin = OST_MIN(begin, record[axis]);
            end = OST_MAX(end, record[axis] + record[ndim + axis]);
        }
        bounds[axis] = begin;
        bounds[ndim + axis] = end - begin;
    }
    for (int i = 0; i < 2 * ndim; i++) {
        ost_buffer_varint(index, (uint64_t)bounds[i]);
    }
    ost_buffer_varint(index, pieces->size - start);
    ost_buffer_uint(index, ost_hash(ost_buffer_string(pieces) + start, pieces->size - start, 0), sizeof(uint64_t));
}

static void encode_records(ost_records *records, int ndim, uint32_t version, ost_buffer *index, ost_buffer *pieces) {
    size_t width = record_width(ndim);
    if (records->count > 1) {
        qsort_r(records->numbers, records->count, width * sizeof(int64_t), compare_records, &width);
    }
    ost_buffer_varint(index, records->overlapping);
    ost_buffer_varint(index, OST_DIV_UP(records->count, OST_PAGE_RECORDS));
    for (size_t first = 0; first < records->count; first += OST_PAGE_RECORDS) {
        encode_page(records->numbers + first * width, OST_MIN(records->count - first, OST_PAGE_RECORDS), ndim, version,
                    index, pieces);
    }
}

static uint32_t version_of(const ost_manifest *manifest) {
    for (size_t i = 0; i < manifest->shard_count; i++) {
        if (manifest->shards[i].source.decoded_size) {
            return OST_COMPRESSED_VERSION;
        }
    }
    return OST_PLAIN_VERSION;
}

static void encode_shards(const ost_manifest *manifest, uint32_t version, ost_buffer *out) {
    ost_buffer_varint(out, manifest->shard_count);
    for (size_t i = 0; i < manifest->shard_count; i++) {
        const ost_shard *shard = &manifest->shards[i];
        ost_buffer_varint(out, strlen(shard->name));
        ost_buffer_text(out, shard->name);
        ost_buffer_varint(out, (uint64_t)shard->rank);
        ost_buffer_varint(out, shard->source.size);
        ost_buffer_varint(out, shard->header_bytes);
        ost_buffer_varint(out, shard->source.block_bytes);
        ost_buffer_uint(out, shard->header_digest, sizeof(uint64_t));
        ost_buffer_uint(out, shard->source.checksum_seed, sizeof(uint64_t));
        if (version == OST_COMPRESSED_VERSION) {
            ost_buffer_varint(out, shard->source.decoded_size);
        }
    }
}

static optstate_status encode_info(ost_arena *arena, const ost_manifest *manifest, ost_buffer *out,
                                   optstate_error *error) {
    static const char *const KEYS[] = OST_LAYOUT_KEYS;
    const optstate_layout *layout = &manifest->layout;
    const int fields[] = {layout->ranks, layout->dp, layout->tp, layout->pp, layout->ep, layout->zero_stage};
    ost_value *info = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(ost_map_set(arena, info, "writer", ost_value_string(arena, "optstate " OPTSTATE_VERSION)), error);
    for (size_t i = 0; i < OST_COUNT_OF(KEYS); i++) {
        OST_NEED(fields[i] < 0 || ost_map_set(arena, info, KEYS[i], ost_value_int(arena, fields[i])), error);
    }
    OST_NEED(
        !manifest->optimizer || ost_map_set(arena, info, "optimizer", ost_value_string(arena, manifest->optimizer)),
        error);
    OST_NEED(!ost_value_count(manifest->warnings) || ost_map_set(arena, info, "warnings", manifest->warnings), error);
    OST_NEED(!manifest->metadata || ost_map_set(arena, info, "metadata", manifest->metadata), error);
    OST_NEED(!manifest->record || ost_map_set(arena, info, "training", manifest->record), error);
    OST_NEED(!manifest->health ||
                 ost_map_set(arena, info, "finite", ost_value_bool(arena, manifest->health == OPTSTATE_HEALTH_FINITE)),
             error);
    OST_NEED(
        !manifest->not_finite || ost_map_set(arena, info, "not_finite", ost_value_string(arena, manifest->not_finite)),
        error);
    OST_NEED(
        !manifest->replaces || ost_map_set(arena, info, "replaces", ost_value_int(arena, (int64_t)manifest->replaces)),
        error);
    ost_value *classes = NULL;
    OST_NEED(
        ost_classes_of(arena, manifest->root, &classes) && (!classes || ost_map_set(arena, info, "classes", classes)),
        error);
    return ost_tree_encode(arena, info, out, NULL, error);
}

optstate_status ost_manifest_encode(ost_arena *arena, const ost_manifest *manifest, const ost_buffer *tree,
                                    ost_records_fn records_of, void *context, ost_buffer *out, optstate_error *error) {
    ost_buffer contents[OST_SECTION_COUNT] = {[OST_SECTION_TREE] = *tree};
    const optstate_status status = encode_info(arena, manifest, &contents[OST_SECTION_INFO], error);
    const uint32_t version = version_of(manifest);
    encode_shards(manifest, version, &contents[OST_SECTION_FILES]);
    for (uint32_t i = 0; i < manifest->tensors->count; i++) {
        ost_records *records = records_of(context, i);
        if (!records) {
            out->failed = true;
            break;
        }
        encode_records(records, manifest->tensors->items[i]->tensor->ndim, version, &contents[OST_SECTION_INDEX],
                       &contents[OST_SECTION_PIECES]);
    }
    ost_sections_write(out, &manifest->id, version, contents);
    for (int i = 0; i < OST_SECTION_COUNT; i++) {
        if (i != OST_SECTION_TREE) {
            ost_buffer_release(&contents[i]);
        }
    }
    return status == OPTSTATE_OK ? ost_buffer_check(out, error) : status;
}
