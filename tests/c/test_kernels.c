#include "support/testing.h"

#include <math.h>

#include "kernels/cast.h"
#include "kernels/isa.h"
#include "support/kernel_checks.h"

static void run_checks(ost_isa isa, uint64_t *digest) {
    assert_true(ost_isa_force(isa));
    const char *fault = check_casts(digest);
    fault = fault ? fault : check_updates(digest);
    fault = fault ? fault : check_tensor_kernels();
    fold_checksums(digest);
    if (fault) {
        fail_msg("%s: %s", ost_isa_name(isa), fault);
    }
}

static void matches_the_reference_and_the_portable_code(void **state) {
    static uint64_t portable;
    const ost_isa isa = *(const ost_isa *)*state;
    if (!ost_isa_force(isa)) {
        print_message("this CPU has no %s\n", ost_isa_name(isa));
        skip();
    }
    uint64_t digest = 0;
    run_checks(isa, &digest);
    portable = isa == OST_ISA_PORTABLE ? digest : portable;
    assert_int_equal(digest, portable);
}

static void every_fp8_code_survives_a_round_trip(UNUSED void **state) {
    static const float largest[] = {448, 57344, 240, 57344, 0x1p127f};
    for (optstate_dtype dtype = OPTSTATE_F8_E4M3; dtype <= OPTSTATE_F8_E8M0; dtype++) {
        float most = 0;
        for (int code = 0; code < 256; code++) {
            uint8_t narrow = (uint8_t)code, again;
            float wide;
            ost_cast(&wide, OPTSTATE_F32, &narrow, dtype, 1);
            ost_cast(&again, dtype, &wide, OPTSTATE_F32, 1);
            assert_true(isnan(wide) || again == narrow);
            most = isfinite(wide) ? fmaxf(most, wide) : most;
        }
        assert_true(most == largest[dtype - OPTSTATE_F8_E4M3]);
    }
}

static void integers_keep_their_sign_and_all_their_bits(UNUSED void **state) {
    const int8_t small[] = {-1, 0, 127};
    int64_t wide[3];
    ost_cast(wide, OPTSTATE_I64, small, OPTSTATE_I8, 3);
    assert_memory_equal(wide, ((int64_t[]){-1, 0, 127}), sizeof wide);
    const uint64_t large[] = {UINT64_MAX, 256, 0};
    double real[3];
    ost_cast(real, OPTSTATE_F64, large, OPTSTATE_U64, 3);
    assert_true(real[0] == 0x1p64 && real[1] == 256);
    uint8_t truth[3];
    ost_cast(truth, OPTSTATE_BOOL, large, OPTSTATE_U64, 3);
    assert_memory_equal(truth, ((uint8_t[]){1, 1, 0}), sizeof truth);
}

static void casts_that_drop_a_part_of_the_value_are_refused(UNUSED void **state) {
    assert_false(ost_cast_supported(OPTSTATE_I64, OPTSTATE_F32));
    assert_false(ost_cast_supported(OPTSTATE_F32, OPTSTATE_C64));
    assert_false(ost_cast_supported(OPTSTATE_F32, OPTSTATE_F4_E2M1X2));
    assert_true(ost_cast_supported(OPTSTATE_C128, OPTSTATE_C64));
    assert_true(ost_cast_supported(OPTSTATE_F4_E2M1X2, OPTSTATE_F4_E2M1X2));
}

#define ISA_TEST(isa)                                                                    \
    {                                                                                    \
#isa, matches_the_reference_and_the_portable_code, .initial_state = &(ost_isa) { \
            isa                                                                          \
        }                                                                                \
    }

int main(void) {
    const struct CMUnitTest tests[] = {
        ISA_TEST(OST_ISA_PORTABLE),
#if defined(__x86_64__)
        ISA_TEST(OST_ISA_AVX2),
        ISA_TEST(OST_ISA_AVX512),
#elif defined(__aarch64__)
        ISA_TEST(OST_ISA_NEON),
#endif
        cmocka_unit_test(every_fp8_code_survives_a_round_trip),
        cmocka_unit_test(integers_keep_their_sign_and_all_their_bits),
        cmocka_unit_test(casts_that_drop_a_part_of_the_value_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
