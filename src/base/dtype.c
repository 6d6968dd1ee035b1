#include <string.h>
#include <strings.h>

#include "base/error.h"

static const struct dtype_facts {
    const char *name;
    const char *torch_name;
    size_t bytes;
    bool is_float;
} DTYPES[] = {
    [OPTSTATE_F32] = {"F32", "float32", 4, true},
    [OPTSTATE_BF16] = {"BF16", "bfloat16", 2, true},
    [OPTSTATE_F16] = {"F16", "float16", 2, true},
    [OPTSTATE_F64] = {"F64", "float64", 8, true},
    [OPTSTATE_I8] = {"I8", "int8", 1, false},
    [OPTSTATE_I16] = {"I16", "int16", 2, false},
    [OPTSTATE_I32] = {"I32", "int32", 4, false},
    [OPTSTATE_I64] = {"I64", "int64", 8, false},
    [OPTSTATE_U8] = {"U8", "uint8", 1, false},
    [OPTSTATE_U16] = {"U16", "uint16", 2, false},
    [OPTSTATE_U32] = {"U32", "uint32", 4, false},
    [OPTSTATE_U64] = {"U64", "uint64", 8, false},
    [OPTSTATE_BOOL] = {"BOOL", "bool", 1, false},
    [OPTSTATE_F8_E4M3] = {"F8_E4M3", "float8_e4m3fn", 1, true},
    [OPTSTATE_F8_E5M2] = {"F8_E5M2", "float8_e5m2", 1, true},
    [OPTSTATE_F8_E4M3FNUZ] = {"F8_E4M3FNUZ", "float8_e4m3fnuz", 1, true},
    [OPTSTATE_F8_E5M2FNUZ] = {"F8_E5M2FNUZ", "float8_e5m2fnuz", 1, true},
    [OPTSTATE_F8_E8M0] = {"F8_E8M0", "float8_e8m0fnu", 1, true},
    [OPTSTATE_F4_E2M1X2] = {"F4_E2M1X2", "float4_e2m1fn_x2", 1, false},
    [OPTSTATE_C32] = {"C32", "complex32", 4, false},
    [OPTSTATE_C64] = {"C64", "complex64", 8, false},
    [OPTSTATE_C128] = {"C128", "complex128", 16, false},
};

static const struct {
    const char *name;
    optstate_dtype dtype;
} NICKNAMES[] = {
    {"fp32", OPTSTATE_F32}, {"float", OPTSTATE_F32}, {"fp16", OPTSTATE_F16},
    {"half", OPTSTATE_F16}, {"fp64", OPTSTATE_F64},  {"double", OPTSTATE_F64},
};

static const struct dtype_facts *facts_of(optstate_dtype dtype) {
    return &DTYPES[(size_t)dtype < OST_COUNT_OF(DTYPES) ? dtype : OPTSTATE_DTYPE_NONE];
}

size_t optstate_dtype_bytes(optstate_dtype dtype) {
    return facts_of(dtype)->bytes;
}

const char *optstate_dtype_name(optstate_dtype dtype) {
    return facts_of(dtype)->name;
}

const char *optstate_dtype_torch_name(optstate_dtype dtype) {
    return facts_of(dtype)->torch_name;
}

bool optstate_dtype_is_float(optstate_dtype dtype) {
    return facts_of(dtype)->is_float;
}

optstate_dtype optstate_dtype_parse(const char *name) {
    for (size_t i = 1; name && i < OST_COUNT_OF(DTYPES); i++) {
        if (strcasecmp(name, DTYPES[i].name) == 0 || strcasecmp(name, DTYPES[i].torch_name) == 0) {
            return (optstate_dtype)i;
        }
    }
    for (size_t i = 0; name && i < OST_COUNT_OF(NICKNAMES); i++) {
        if (strcasecmp(name, NICKNAMES[i].name) == 0) {
            return NICKNAMES[i].dtype;
        }
    }
    return OPTSTATE_DTYPE_NONE;
}
