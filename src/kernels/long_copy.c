#include "kernels/long_copy.h"

#include <stdint.h>
#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>

#define LINE_BYTES 64
#define LEAST_BYTES 4096
#define PREFETCH_BYTES 1024

void ost_long_copy(void *to, const void *from, size_t size) {
    char *out = to;
    const char *in = from;
    size_t at = size < LEAST_BYTES ? size : -(uintptr_t)to % LINE_BYTES;
    memcpy(out, in, at);
    for (; at + LINE_BYTES <= size; at += LINE_BYTES) {
        __builtin_prefetch((const void *)((uintptr_t)in + at + PREFETCH_BYTES));
#pragma GCC unroll 4
        for (size_t part = 0; part < LINE_BYTES; part += sizeof(__m128i)) {
            _mm_stream_si128((__m128i *)(out + at + part), _mm_loadu_si128((const __m128i *)(in + at + part)));
        }
    }
    memcpy(out + at, in + at, size - at);
    _mm_sfence();
}
#else
void ost_long_copy(void *to, const void *from, size_t size) {
    memcpy(to, from, size);
}
#endif
