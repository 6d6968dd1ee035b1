#include "state/compressor.h"

#include "base/alloc.h"

/* So much stays in a core's cache from one pass over it to the next. */
#define STEP_BYTES (256 * OST_KIB)

static uint64_t step_bytes(const ost_compressor *work, const ost_extent *extent) {
    const bool is_transposed = extent->size > STEP_BYTES && ost_tensor_is_turned(extent->tensor);
    return is_transposed ? ost_turned_step_bytes(work->window_bytes) : STEP_BYTES;
}

static void describe(const void *context, size_t item, ost_wanted *wanted) {
    const ost_compressor *work = context;
    const ost_extent *extent = work->extents[item];
    if (extent->is_digested) {
        *wanted = ost_extent_wanted(extent, 0, extent->size, step_bytes(work, extent));
    }
}

static uint64_t table_bytes(const ost_output_file *plan) {
    return plan->digests->size / sizeof(uint64_t) * sizeof(ost_block_entry);
}

static optstate_status begin(ost_compressor *work, optstate_error *error) {
    work->agenda = (ost_agenda){describe, work, 0, work->window_bytes};
    work->gatherer.refuses_overflow = true;
    for (ost_extent *extent = work->plan->first; extent; extent = extent->next) {
        OST_NEED(OST_RESERVE(work->extents, work->extent_capacity, work->agenda.end + 1), error);
        work->extents[work->agenda.end++] = extent;
    }
    OST_NEED(work->entries = ost_malloc(table_bytes(work->plan)), error);
    return OPTSTATE_OK;
}

static optstate_status encode_step(ost_compressor *work, ost_extent *extent, uint64_t *size, optstate_error *error) {
    const ost_output_file *plan = work->plan;
    const uint64_t at = work->taken_bytes - extent->offset;
    const uint64_t bytes = OST_MIN(extent->size - at, step_bytes(work, extent));
    const char *data = ost_tensor_memory(extent->tensor);
    if (!data) {
        OST_NEED(OST_RESERVE(work->gathered, work->gathered_capacity, bytes), error);
        OST_TRY(ost_extent_gather(&work->gatherer, work->window_bytes ? &work->agenda : NULL, work->item, extent, at,
                                  bytes, work->gathered, error));
    }
    data = data ? data + at : work->gathered;
    OST_NEED(OST_RESERVE(work->encoded, work->encoded_capacity, bytes + OST_DIV_UP(bytes, plan->block_bytes)), error);
    for (uint64_t done = 0; done < bytes; done += plan->block_bytes) {
        const size_t length = OST_MIN(plan->block_bytes, bytes - done);
        uint8_t *encoded = work->encoded + *size;
        size_t encoded_size = 0;
        OST_TRY(
            ost_block_encode(&work->codec, extent->tensor->dtype, data + done, length, encoded, &encoded_size, error));
        const uint64_t offset = work->given_bytes + *size;
        work->entries[extent->first_digest + (at + done) / plan->block_bytes] = (ost_block_entry){
            ost_block_digest(data + done, length, plan->checksum_seed, work->taken_bytes + done), offset,
            (uint32_t)encoded_size, (uint32_t)ost_block_digest(encoded, encoded_size, plan->checksum_seed, offset)};
        *size += encoded_size;
        ost_extent_look_for_refused(extent, data + done, length);
    }
    work->taken_bytes += bytes;
    return OPTSTATE_OK;
}

optstate_status ost_compressor_next(ost_compressor *work, const char **data, uint64_t *size, optstate_error *error) {
    *size = 0;
    if (work->taken_bytes == work->plan->size) {
        return OPTSTATE_OK;
    }
    OST_TRY(work->entries ? OPTSTATE_OK : begin(work, error));
    while (work->taken_bytes == work->extents[work->item]->offset + work->extents[work->item]->size) {
        work->item++;
    }
    ost_extent *extent = work->extents[work->item];
    if (extent->is_digested) {
        OST_TRY(encode_step(work, extent, size, error));
        *data = (const char *)work->encoded;
    } else {
        const bool is_table = extent == work->plan->digests;
        *data = is_table ? (const char *)work->entries : extent->bytes;
        *size = is_table ? table_bytes(work->plan) : extent->size;
        work->taken_bytes += extent->size;
    }
    work->given_bytes += *size;
    return OPTSTATE_OK;
}

void ost_compressor_rewind(ost_compressor *work) {
    work->taken_bytes = work->given_bytes = 0;
    work->item = work->agenda.planned_item = 0;
    work->agenda.planned_at = 0;
}

void ost_compressor_release(ost_compressor *work) {
    ost_gatherer_release(&work->gatherer);
    ost_block_codec_release(&work->codec);
    ost_free((void *)work->extents);
    ost_free(work->entries);
    ost_free(work->gathered);
    ost_free(work->encoded);
    *work = (ost_compressor){0};
}
