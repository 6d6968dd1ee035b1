/* The kernels that work on whole tensors: planes, sums and low-rank products. */
#include <math.h>
#include <string.h>

#include "kernels/combine.h"
#include "kernels/distance.h"
#include "kernels/planes.h"
#include "support/kernel_checks.h"

#define MAX_ELEMS 150 /* past two of the widest runs */
#define ROWS 3
#define RANK 5

static float numbers[4 * ROWS * MAX_ELEMS];

static const char *check_planes(ost_plane_shape shape) {
    uint8_t top[MAX_ELEMS], rest[3 * MAX_ELEMS], back[4 * MAX_ELEMS + 1] = {0};
    const uint8_t *data = (const uint8_t *)numbers + 1;
    OST_ISA_PICK(ost_planes)->split(data, shape, top, rest);
    for (size_t i = 0; i < shape.elems; i++) {
        const uint8_t *high = data + (i + 1) * shape.elem_bytes - 1;
        if (top[i] != (uint8_t)(shape.rotates ? high[0] << 1 | high[-1] >> 7 : high[0])) {
            return "a plane has the wrong byte";
        }
    }
    const size_t size = shape.elems * shape.elem_bytes;
    OST_ISA_PICK(ost_planes)->join(back, shape, top, rest);
    return memcmp(back, data, size) != 0 || back[size] ? "planes do not join to what was split" : NULL;
}

static const char *check_mean(size_t count) {
    double sums[MAX_ELEMS + 16], squares = 0;
    float mean[MAX_ELEMS + 1] = {0};
    const float *a = numbers, *b = numbers + MAX_ELEMS;
    OST_ISA_PICK(ost_combines)->add_terms(sums, a, OPTSTATE_F32, count, 0.3, true);
    OST_ISA_PICK(ost_combines)->add_terms(sums, b, OPTSTATE_F32, count, 1.1, false);
    OST_ISA_PICK(ost_combines)->divide(mean, sums, count, 1.4);
    for (size_t i = 0; i <= count; i++) {
        if (mean[i] != (i < count ? (float)((0.3 * a[i] + 1.1 * b[i]) / 1.4) : 0)) {
            return "a mean is wrong";
        }
        squares += i < count ? pow((double)a[i] - b[i], 2) : 0;
    }
    const double found = OST_ISA_PICK(ost_distances)->measure(a, b, OPTSTATE_F32, count).squares_apart;
    return fabs(found - squares) > 1e-12 * squares ? "a distance is wrong" : NULL;
}

static const char *check_product(size_t columns) {
    float out[ROWS * MAX_ELEMS];
    const float *left = numbers + 7, *right = numbers + 100;
    memcpy(out, numbers, sizeof out);
    const ost_product product = {out, left, right, ROWS, columns, RANK, MAX_ELEMS, 0.7f, OPTSTATE_F32};
    OST_ISA_PICK(ost_combines)->add_product(&product);
    for (size_t at = 0; at < OST_COUNT_OF(out); at++) {
        float sum = 0;
        for (size_t k = 0; at % MAX_ELEMS < columns && k < RANK; k++) {
            sum = fmaf(left[at / MAX_ELEMS * RANK + k], right[k * MAX_ELEMS + at % MAX_ELEMS], sum);
        }
        if (out[at] != numbers[at] + sum * product.scale) {
            return "a low-rank product is wrong";
        }
    }
    return NULL;
}

const char *check_tensor_kernels(void) {
    const char *fault = NULL;
    for (size_t i = 0; i < OST_COUNT_OF(numbers); i++) {
        numbers[i] = (float)((int)(i * 7919 % 2001) - 1000) / 777;
    }
    for (size_t count = 1; count <= MAX_ELEMS && !fault; count++) {
        fault = check_mean(count);
        fault = fault ? fault : check_product(count);
        for (size_t kind = 0; kind < 4 && !fault; kind++) {
            fault = check_planes((ost_plane_shape){count, kind / 2 ? 4 : 2, kind % 2});
        }
    }
    return fault;
}
