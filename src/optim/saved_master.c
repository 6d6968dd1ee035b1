/* A master as a save must write it, read without changing it. */
#include <string.h>

#include "base/checked.h"
#include "kernels/update.h"
#include "optstate/optim.h"

/* What is copied is compared while it is still in the cache. */
#define COPY_BYTES (16 * OST_KIB)

static optstate_status read_master(void *context, uint64_t offset, void *data, size_t size, optstate_error *error) {
    const optstate_optim_master *master = context;
    if ((offset | size) % sizeof(float) != 0 ||
        (master->weight_dtype != OPTSTATE_BF16 && master->weight_dtype != OPTSTATE_F16)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "a master is read in whole elements, beside a bf16 or fp16 weight");
    }
    if (!master->data) {
        OST_TRY(master->stream.read(master->stream.context, offset, data, size, error));
    }
    for (size_t done = 0; done < size; done += COPY_BYTES) {
        const size_t first = (offset + done) / sizeof(float);
        const ost_update_run run = {.elems = OST_MIN(size - done, COPY_BYTES) / sizeof(float),
                                    .weight = (uint16_t *)master->weight + first,
                                    .master = (float *)data + done / sizeof(float),
                                    .weight_dtype = master->weight_dtype};
        if (master->data) {
            memcpy((char *)data + done, master->data + first, run.elems * sizeof(float));
        }
        OST_ISA_PICK(ost_updates)->sync_master(&run);
    }
    return OPTSTATE_OK;
}

optstate_stream optstate_optim_master_stream(const optstate_optim_master *master) {
    return (optstate_stream){
        .read = master ? read_master : NULL, .context = (void *)master, .in_memory = master && master->data};
}
