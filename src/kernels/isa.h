/* The run-time choice of an instruction set.
 *
 * A kernel body (*.simd.c) is compiled once for each set, and defines a table of its functions:
 *     const my_kernels OST_ISA_NAME(my_table) = {...};
 * Its header says `OST_ISA_DECLARE(my_kernels, my_table);` and callers use `OST_ISA_PICK(my_table)->function(...)`.
 */
#ifndef OST_KERNELS_ISA_H
#define OST_KERNELS_ISA_H

#include "base/error.h"

/* Among the sets that one CPU has, the later is the faster. */
typedef enum ost_isa {
    OST_ISA_PORTABLE,
    OST_ISA_NEON,
    OST_ISA_AVX2,
    OST_ISA_AVX512,
    OST_ISA_COUNT,
} ost_isa;

ost_isa ost_isa_current(void);
const char *ost_isa_name(ost_isa isa);
/* Fails if OPTSTATE_ISA could not be obeyed. The best set is then in use. */
OST_FALLIBLE ost_isa_check(optstate_error *error);
/* For tests, while no kernel runs. Returns false, and changes nothing, if the CPU lacks the set. */
bool ost_isa_force(ost_isa isa);

#if defined(__x86_64__)
#define OST_ISA_DECLARE(type, table) extern const type table##_portable, table##_avx2, table##_avx512
#define OST_ISA_PICK(table)                                \
    (ost_isa_current() == OST_ISA_AVX512 ? &table##_avx512 \
     : ost_isa_current() == OST_ISA_AVX2 ? &table##_avx2   \
                                         : &table##_portable)
#elif defined(__aarch64__)
#define OST_ISA_DECLARE(type, table) extern const type table##_portable, table##_neon
#define OST_ISA_PICK(table) (ost_isa_current() == OST_ISA_NEON ? &table##_neon : &table##_portable)
#else
#define OST_ISA_DECLARE(type, table) extern const type table##_portable
#define OST_ISA_PICK(table) (&table##_portable)
#endif

#endif
