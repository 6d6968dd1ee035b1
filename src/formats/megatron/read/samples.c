/* Masters against their weights. Megatron rounds a master to get the weight, so one that lies in the wrong place shows.
 */
#include <string.h>

#include "base/hash.h"
#include "formats/megatron/read/modules.h"
#include "training/attributes.h"
#include "training/rounding.h"

/* A matrix's elements all differ from another's. A norm's may all be 1 but for a few, so it gets the largest sample. */
#define MATRIX_SAMPLE_ELEMS 64

int64_t ost_mgr_sample_elems(const char *key, const ost_tensor *weight, int64_t elems) {
    return OST_MIN(elems, weight->ndim - ost_mgr_stacked_axes(key) > 1 ? MATRIX_SAMPLE_ELEMS : OST_MGR_SAMPLE_ELEMS);
}

static bool is_wide_float(optstate_dtype dtype) {
    return dtype == OPTSTATE_F32 || dtype == OPTSTATE_BF16 || dtype == OPTSTATE_F16;
}

bool ost_mgr_rounds_from(const ost_tensor *weight, optstate_dtype master) {
    return is_wide_float(weight->dtype) && is_wide_float(master) && !ost_attribute(weight, OST_ATTR_LEAVES_MASTER);
}

optstate_status ost_mgr_sample_span(ost_mgr_reader *reader, ost_mgr_span weight, ost_mgr_span master, int64_t count,
                                    ost_mgr_sample *sample, optstate_error *error) {
    const optstate_dtype dtype = weight.tensor->dtype;
    const size_t bytes = (size_t)count * optstate_dtype_bytes(dtype);
    float stored[OST_MGR_SAMPLE_ELEMS];
    float rounded[OST_MGR_SAMPLE_ELEMS];
    OST_TRY(ost_gather_range(&reader->gatherer, weight.tensor, weight.box, weight.begin, weight.begin + count, dtype,
                             stored, error));
    OST_TRY(ost_gather_range(&reader->gatherer, master.tensor, master.box, master.begin, master.begin + count, dtype,
                             rounded, error));
    sample->digest = ost_hash(stored, bytes, sample->digest);
    sample->is_inexact |= memcmp(stored, rounded, bytes) != 0;
    sample->disagrees |= ost_count_off_master(stored, rounded, dtype, (size_t)count) > 0;
    return OPTSTATE_OK;
}
