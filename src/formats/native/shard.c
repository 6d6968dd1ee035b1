#include "formats/native/shard.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/text.h"
#include "codecs/safetensors.h"
#include "formats/native/files.h"
#include "state/blocks.h"
#include "state/scan.h"
#include "state/view.h"

#define HEADER_ALIGNMENT (4 * OST_KIB)
#define LARGEST_ELEMENT_BYTES 16
#define LABEL_KEY "optstate_pieces"
#define LABEL_START "{\"__metadata__\":{\"" LABEL_KEY "\":\""

static uint64_t blocks_of(uint64_t bytes) {
    return OST_DIV_UP(bytes, OST_BLOCK_BYTES);
}

/* As safetensors orders their data. Their digests and the label then have the same order. */
static ost_share **larger_elements_first(ost_arena *scratch, const ost_shard_plan *plan) {
    ost_share **sorted = OST_NEW(scratch, ost_share *, plan->count);
    size_t count = 0;
    for (size_t elem_bytes = LARGEST_ELEMENT_BYTES; sorted && elem_bytes > 0; elem_bytes /= 2) {
        for (size_t i = 0; i < plan->count; i++) {
            if (optstate_dtype_bytes(plan->members[i]->view->dtype) == elem_bytes) {
                sorted[count++] = plan->members[i];
            }
        }
    }
    return sorted;
}

static ost_value *make_label(ost_arena *scratch, ost_share *const *members, size_t count, uint64_t seed) {
    ost_buffer text = {0};
    ost_buffer_printf(&text, "%" PRIx64, seed);
    for (size_t i = 0; i < count; i++) {
        ost_buffer_printf(&text, " %" PRIx64 " %" PRIx64, members[i]->key, ost_tensor_bytes(members[i]->view));
    }
    ost_value *metadata = ost_value_new(scratch, OPTSTATE_MAP);
    const bool is_made =
        !text.failed && ost_map_set(scratch, metadata, LABEL_KEY, ost_value_string(scratch, text.data));
    ost_buffer_release(&text);
    return is_made ? metadata : NULL;
}

/* The shares' bytes, then the digests of their blocks. */
static optstate_status describe(ost_arena *scratch, ost_share *const *members, size_t count,
                                const ost_safetensors_options *options, ost_output_file *file, optstate_error *error) {
    ost_value *tensors = ost_value_new(scratch, OPTSTATE_MAP);
    OST_NEED(ost_value_reserve(scratch, tensors, count + 1), error);
    int64_t digest_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        char key[24];
        snprintf(key, sizeof key, "%zu", i);
        OST_NEED(ost_map_set(scratch, tensors, key, ost_value_tensor(scratch, members[i]->view)), error);
        digest_bytes += (int64_t)(blocks_of(ost_tensor_bytes(members[i]->view)) * sizeof(uint64_t));
    }
    ost_tensor *table;
    OST_TRY(ost_tensor_create(file->arena, OPTSTATE_U8, 1, &digest_bytes, &table, error));
    OST_TRY(ost_view_paste_zeros(file->arena, table, NULL, error));
    OST_NEED(ost_map_set(scratch, tensors, "checksums", ost_value_tensor(scratch, table)), error);
    return ost_safetensors_write(file, tensors, options, error);
}

static optstate_status lay_out(ost_part *part, ost_arena *scratch, const ost_shard_plan *plan, ost_output *output,
                               optstate_error *error) {
    ost_arena *arena = &part->arena;
    const optstate_save_options *options = &part->options;
    const size_t number = part->manifest.shard_count, count = plan->count;
    ost_share **members = larger_elements_first(scratch, plan);
    ost_extent **extents = OST_NEW(scratch, ost_extent *, count + 1);
    const char *name = ost_shard_name(arena, &options->id, options->rank, (int)number, options->compress);
    OST_NEED(members && extents && name && OST_GROW(arena, part->manifest.shards, part->shard_capacity, number + 1),
             error);
    const uint64_t seed = plan->seed ? *plan->seed : ost_hash(name, strlen(name), 0);
    ost_safetensors_options settings = {NULL, HEADER_ALIGNMENT, extents};
    OST_NEED(!plan->is_labelled || (settings.metadata = make_label(scratch, members, count, seed)), error);
    ost_output_file *file;
    OST_TRY(ost_output_add_file(output, name, &file, error));
    OST_TRY(describe(scratch, members, count, &settings, file, error));
    OST_NEED(!options->compress || (file->compressed_size = OST_NEW(arena, uint64_t, 1)), error);

    file->digests = extents[count];
    file->block_bytes = OST_BLOCK_BYTES;
    file->checksum_seed = seed;
    part->manifest.shards[part->manifest.shard_count++] = (ost_shard){
        name,
        options->rank,
        file->first->size,
        ost_hash(file->first->bytes, file->first->size, 0),
        {.size = file->size,
         .block_bytes = OST_BLOCK_BYTES,
         .checksum_seed = seed,
         .decoded_size = options->compress ? file->digests->offset : 0},
        .plan = file,
    };
    for (uint64_t i = 0, blocks = 0; i < count; blocks += blocks_of(extents[i++]->size)) {
        members[i]->shard = number;
        members[i]->extent = extents[i];
        extents[i]->is_digested = true;
        extents[i]->refused = members[i]->refused;
        extents[i]->first_digest = blocks;
    }
    return OPTSTATE_OK;
}

optstate_status ost_shard_lay_out(ost_part *part, const ost_shard_plan *plan, ost_output *output,
                                  optstate_error *error) {
    ost_arena scratch = {0};
    const optstate_status status = lay_out(part, &scratch, plan, output, error);
    ost_arena_release(&scratch);
    return status;
}

/* Leaves `count` at 0 unless the pieces and their digests make up the file. */
static optstate_status parse_label(ost_arena *arena, const char *text, uint64_t header_bytes, ost_label *label,
                                   optstate_error *error) {
    ost_source *source = label->source;
    const bool is_compressed = ost_ends_with(source->path, OST_COMPRESSED_ENDING);
    char *at = NULL;
    source->block_bytes = OST_BLOCK_BYTES;
    source->checksum_seed = strtoull(text, &at, 16);
    size_t count = 0, capacity = 0;
    uint64_t end = header_bytes, blocks = 0;
    while (*at == ' ') {
        const char *start = at;
        const uint64_t key = strtoull(at, &at, 16), bytes = strtoull(at, &at, 16);
        if (at == start || !bytes || !ost_range_fits(end, bytes, INT64_MAX)) {
            return OPTSTATE_OK;
        }
        OST_NEED(OST_GROW(arena, label->pieces, capacity, count + 1), error);
        label->pieces[count++] = (ost_labelled_piece){key, {end, bytes, blocks}};
        end += bytes;
        blocks += blocks_of(bytes);
    }
    source->decoded_size = is_compressed ? end : 0;
    const uint64_t entry_bytes = ost_block_entry_bytes(source), table_bytes = blocks * entry_bytes;
    if (is_compressed ? table_bytes > source->size - header_bytes : end + table_bytes != source->size) {
        return OPTSTATE_OK;
    }
    for (size_t i = 0; i < count; i++) {
        uint64_t *digests = &label->pieces[i].blocks.digests_offset; /* so far it counts blocks */
        *digests = source->size - table_bytes + *digests * entry_bytes;
    }
    label->count = count;
    return OPTSTATE_OK;
}

static optstate_status read_label(ost_arena *arena, ost_arena *scratch, ost_source_reader *reader, ost_label *label,
                                  optstate_error *error) {
    const ost_source *source = label->source;
    uint64_t length = 0;
    OST_TRY(source->size >= sizeof length ? ost_source_read(reader, source, 0, &length, sizeof length, error)
                                          : OPTSTATE_OK);
    if (!length || length > OST_MIN(source->size - sizeof length, OST_SAFETENSORS_MAX_HEADER_BYTES)) {
        return OPTSTATE_OK;
    }
    const uint64_t header_bytes = sizeof length + length;
    char *header = ost_arena_alloc(scratch, header_bytes + 1, 1);
    OST_NEED(header, error);
    OST_TRY(ost_source_read(reader, source, 0, header, header_bytes, error));
    label->header_digest = ost_hash(header, header_bytes, 0);
    const char *json = header + sizeof length;
    return ost_starts_with(json, LABEL_START)
               ? parse_label(arena, json + strlen(LABEL_START), header_bytes, label, error)
               : OPTSTATE_OK;
}

optstate_status ost_label_read(ost_arena *arena, const char *path, ost_label *label, optstate_error *error) {
    *label = (ost_label){0};
    OST_TRY(ost_source_file(arena, path, &label->source, error));
    ost_arena scratch = {0};
    ost_source_reader reader = {0};
    const optstate_status status = read_label(arena, &scratch, &reader, label, error);
    ost_source_reader_close(&reader);
    ost_arena_release(&scratch);
    return status;
}

static optstate_status add_piece(ost_scan *scan, const ost_label *label, const ost_blocks *blocks,
                                 optstate_error *error) {
    ost_tensor *bytes;
    OST_TRY(ost_tensor_create(&scan->arena, OPTSTATE_U8, 1, &(int64_t){(int64_t)blocks->data_bytes}, &bytes, error));
    const ost_piece piece = {ost_tensor_box(bytes), {1}, label->source, blocks->data_offset, OPTSTATE_U8, -1, *blocks};
    OST_TRY(ost_tensor_add(&scan->arena, bytes, &piece, error));
    return ost_scan_add(scan, bytes, NULL, NULL, error);
}

optstate_status ost_label_check_blocks(const ost_label *label, const optstate_work_options *work,
                                       optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    ost_scan scan = {0};
    for (size_t i = 0; i < label->count; i++) {
        OST_TRY_CLEANUP(add_piece(&scan, label, &label->pieces[i].blocks, error));
    }
    status = ost_part_scan(&scan, work, error);
cleanup:
    ost_scan_release(&scan);
    return status;
}
