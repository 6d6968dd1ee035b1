#include "state/extent.h"

#include <libdeflate.h>
#include <stdlib.h>

#include "kernels/finite.h"

ost_wanted ost_extent_wanted(const ost_extent *extent, uint64_t begin, uint64_t end, uint64_t step_bytes) {
    const uint64_t size = optstate_dtype_bytes(extent->tensor->dtype);
    return (ost_wanted){{extent->tensor},
                        ost_tensor_box(extent->tensor),
                        (int64_t)(begin / size),
                        (int64_t)(end / size),
                        (int64_t)(step_bytes / size)};
}

optstate_status ost_extent_gather(ost_gatherer *gatherer, ost_agenda *agenda, size_t item, const ost_extent *extent,
                                  uint64_t at, uint64_t size, void *out, optstate_error *error) {
    const ost_tensor *tensor = extent->tensor;
    const uint64_t elem_bytes = optstate_dtype_bytes(tensor->dtype);
    const int64_t begin = (int64_t)(at / elem_bytes);
    OST_TRY(ost_look_ahead(gatherer, agenda, item, begin, error));
    return ost_gather_range(gatherer, tensor, NULL, begin, (int64_t)((at + size) / elem_bytes), tensor->dtype, out,
                            error);
}

void ost_extent_take_in(const ost_output_file *file, ost_extent *extent, uint64_t at, const char *data, uint64_t size,
                        uint32_t *crc32, uint64_t *digests) {
    if (extent->crc_slots) {
        *crc32 = libdeflate_crc32(*crc32, data, size);
    }
    for (uint64_t done = 0; extent->is_digested && done < size; done += file->block_bytes) {
        digests[extent->first_digest + (at + done) / file->block_bytes] = ost_block_digest(
            data + done, OST_MIN(file->block_bytes, size - done), file->checksum_seed, extent->offset + at + done);
    }
    ost_extent_look_for_refused(extent, data, size);
}

void ost_extent_look_for_refused(ost_extent *extent, const char *data, uint64_t size) {
    if (extent->tensor && ost_has_refused_number(data, size, extent->tensor->dtype, extent->refused)) {
        extent->has_refused = true;
    }
}

static int compare_patches(const void *left, const void *right) {
    const ost_crc_patch *a = left, *b = right;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

optstate_status ost_crc_patches(ost_arena *arena, const ost_output_file *file, ost_crc_patch **patches, size_t *count,
                                optstate_error *error) {
    size_t capacity = *count = 0;
    *patches = NULL;
    for (const ost_extent *extent = file->first; extent; extent = extent->next) {
        for (const ost_crc_slot *slot = extent->crc_slots; slot; slot = slot->next) {
            OST_NEED(OST_GROW(arena, *patches, capacity, *count + 1), error);
            (*patches)[(*count)++] = (ost_crc_patch){slot->offset, &extent->crc32};
        }
    }
    if (*count > 1) {
        qsort(*patches, *count, sizeof **patches, compare_patches);
    }
    return OPTSTATE_OK;
}
