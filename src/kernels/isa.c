#include "kernels/isa.h"

#include <pthread.h>
#include <stdlib.h>
#include <strings.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "optstate/runtime.h"

static pthread_once_t chosen = PTHREAD_ONCE_INIT;
static ost_isa current;
static bool disobeyed;

#if defined(__x86_64__)
static bool has_fma_and_f16c(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_FMA) && (ecx & bit_F16C);
}
#endif

static bool available(ost_isa isa) {
    switch (isa) {
#if defined(__x86_64__)
    case OST_ISA_AVX2:
        return __builtin_cpu_supports("avx2") && has_fma_and_f16c();
    case OST_ISA_AVX512:
        return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") && has_fma_and_f16c();
#elif defined(__aarch64__)
    case OST_ISA_NEON:
#endif
    case OST_ISA_PORTABLE:
        return true;
    default:
        return false;
    }
}

static void choose(void) {
    const char *wanted = getenv("OPTSTATE_ISA");
    for (ost_isa isa = 0; isa < OST_ISA_COUNT; isa++) {
        if (available(isa)) {
            current = isa;
            if (wanted && strcasecmp(wanted, ost_isa_name(isa)) == 0) {
                return;
            }
        }
    }
    disobeyed = wanted && *wanted;
}

ost_isa ost_isa_current(void) {
    pthread_once(&chosen, choose);
    return current;
}

const char *ost_isa_name(ost_isa isa) {
    static const char *const names[OST_ISA_COUNT] = {"portable", "neon", "avx2", "avx512"};
    return names[isa];
}

optstate_status ost_isa_check(optstate_error *error) {
    pthread_once(&chosen, choose);
    if (!disobeyed) {
        return OPTSTATE_OK;
    }
    ost_error_set(error, OPTSTATE_BAD_ARGUMENT,
                  "OPTSTATE_ISA names no instruction set of this CPU. Unset it, or set it to one of:");
    for (ost_isa isa = 0; isa < OST_ISA_COUNT; isa++) {
        if (available(isa)) {
            ost_error_append(error, " %s", ost_isa_name(isa));
        }
    }
    return OPTSTATE_BAD_ARGUMENT;
}

bool ost_isa_force(ost_isa isa) {
    pthread_once(&chosen, choose);
    if (!available(isa)) {
        return false;
    }
    current = isa;
    return true;
}

const char *optstate_isa(void) {
    return ost_isa_name(ost_isa_current());
}
