/* Errors, element types and facts about the library.
 *
 * These conventions hold in every header:
 * - A call that can fail returns a status and takes a nullable error last. The library never prints or exits.
 * - Release functions accept NULL.
 * - Start every options struct from {0}: zero is each field's default, and later releases only append fields.
 */
#ifndef OPTSTATE_BASE_H
#define OPTSTATE_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define OPTSTATE_API extern "C" __attribute__((visibility("default")))
#else
#define OPTSTATE_API extern __attribute__((visibility("default")))
#endif
#define OPTSTATE_MUST_USE __attribute__((warn_unused_result))
#define OPTSTATE_FALLIBLE OPTSTATE_API OPTSTATE_MUST_USE optstate_status

#define OPTSTATE_VERSION "0.6.0"
#define OPTSTATE_MAX_DIMS 16

typedef enum optstate_status {
    OPTSTATE_OK = 0,
    OPTSTATE_BAD_ARGUMENT = 1, /* the request is wrong, or the path holds no checkpoint */
    OPTSTATE_CORRUPT = 2,      /* a checkpoint is damaged or incomplete */
    OPTSTATE_UNSUPPORTED = 3,  /* valid input that this build cannot handle */
    OPTSTATE_IO = 4,
    OPTSTATE_NO_MEMORY = 5,
    OPTSTATE_CANCELLED = 6,
} optstate_status;

typedef struct optstate_error {
    optstate_status status;
    char message[4096]; /* names the file, the cause and the way out; may span lines */
} optstate_error;

typedef enum optstate_dtype {
    OPTSTATE_DTYPE_NONE = 0, /* in options: keep the dtype as it is */
    OPTSTATE_F32 = 1,
    OPTSTATE_BF16 = 2,
    OPTSTATE_F16 = 3,
    OPTSTATE_F64 = 4,
    OPTSTATE_I8 = 5,
    OPTSTATE_I16 = 6,
    OPTSTATE_I32 = 7,
    OPTSTATE_I64 = 8,
    OPTSTATE_U8 = 9,
    OPTSTATE_U16 = 10,
    OPTSTATE_U32 = 11,
    OPTSTATE_U64 = 12,
    OPTSTATE_BOOL = 13,
    OPTSTATE_F8_E4M3 = 14,
    OPTSTATE_F8_E5M2 = 15,
    OPTSTATE_F8_E4M3FNUZ = 16,
    OPTSTATE_F8_E5M2FNUZ = 17,
    OPTSTATE_F8_E8M0 = 18,
    OPTSTATE_F4_E2M1X2 = 19, /* two 4-bit floats in one byte, counted as one element */
    OPTSTATE_C32 = 20,
    OPTSTATE_C64 = 21,
    OPTSTATE_C128 = 22,
} optstate_dtype;

OPTSTATE_API const char *optstate_version(void);

/* 0 for a number that is no dtype. */
OPTSTATE_API size_t optstate_dtype_bytes(optstate_dtype dtype);
/* safetensors' spelling ("BF16") and PyTorch's ("bfloat16"); NULL for a number that is no dtype. */
OPTSTATE_API const char *optstate_dtype_name(optstate_dtype dtype);
OPTSTATE_API const char *optstate_dtype_torch_name(optstate_dtype dtype);
/* Takes either spelling in any letter case, and fp32, fp16, fp64, half and float. OPTSTATE_DTYPE_NONE if unknown. */
OPTSTATE_API optstate_dtype optstate_dtype_parse(const char *name);
OPTSTATE_API bool optstate_dtype_is_float(optstate_dtype dtype);

/* What a thread count of 0 means: OPTSTATE_THREADS, or else the cores that this process may use. */
OPTSTATE_API int optstate_default_threads(void);

/* Reports on long work, from any of its threads but one at a time. Returning false cancels the work. */
typedef bool (*optstate_progress_fn)(void *context, uint64_t done_bytes, uint64_t total_bytes);

typedef struct optstate_work_options {
    int threads;
    uint64_t memory_bytes; /* for the buffers that data passes through; 64 MiB by default, and 128 MiB at a URL */
    optstate_progress_fn progress;
    void *progress_context;
} optstate_work_options;

#endif
