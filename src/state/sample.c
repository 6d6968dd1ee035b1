#include "state/sample.h"

#include <string.h>

#include "base/checked.h"
#include "state/transfer.h"

#define SAMPLE_BYTES 1024

optstate_status ost_tensors_look_alike(ost_arena *arena, ost_tensor *a, ost_tensor *b, bool *alike,
                                       optstate_error *error) {
    const int64_t count = OST_MIN(a->elems, SAMPLE_BYTES / (int64_t)optstate_dtype_bytes(a->dtype));
    const int64_t places = count == a->elems ? 1 : 3;
    *alike = a->dtype == b->dtype && ost_tensor_has_shape(a, b->ndim, b->shape);
    for (int64_t place = 0; *alike && count > 0 && place < places; place++) {
        const int64_t begin = (a->elems - count) * place / 2;
        uint64_t samples[2][SAMPLE_BYTES / sizeof(uint64_t)] = {0};
        OST_TRY(ost_tensor_peek(arena, a, begin, begin + count, a->dtype, samples[0], error));
        OST_TRY(ost_tensor_peek(arena, b, begin, begin + count, a->dtype, samples[1], error));
        *alike = memcmp(samples[0], samples[1], sizeof samples[0]) == 0;
    }
    return OPTSTATE_OK;
}
