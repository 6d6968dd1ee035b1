#include <float.h>
#include <math.h>

#include "optstate/paddle.h"
#include "support/testing.h"

/* Paddle's own arithmetic: each power starts at its beta and is multiplied by it, in fp32, after each step. */
static void the_count_is_recovered_until_both_powers_underflow(UNUSED void **unused) {
    static const double BETAS[][2] = {{0.9, 0.999}, {0.9, 0.95}, {0, 0.99}, {0.99, 0.5}, {0.9, 0.9999}};
    for (size_t i = 0; i < sizeof BETAS / sizeof *BETAS; i++) {
        const double *betas = BETAS[i];
        float first = (float)betas[0];
        float second = (float)betas[1];
        int64_t found = -1;
        for (int64_t step = 0; first >= FLT_MIN || second >= FLT_MIN; step++) {
            if (step < 3000 || step % 9973 == 0) {
                assert_ok(optstate_paddle_step(betas[0], betas[1], first, second, &found, &test_error));
                assert_int_equal(found, step);
            }
            first *= (float)betas[0];
            second *= (float)betas[1];
        }
        assert_fails(optstate_paddle_step(betas[0], betas[1], first, second, &found, &test_error), OPTSTATE_UNSUPPORTED,
                     "underflowed");
    }
}

static void fp64_powers_give_the_count_too(UNUSED void **unused) {
    int64_t step = 0;
    assert_ok(optstate_paddle_step(0.9, 0.999, 0, pow(0.999, 80001), &step, &test_error));
    assert_int_equal(step, 80000);
}

static void other_betas_are_noticed(UNUSED void **unused) {
    int64_t step = 0;
    assert_ok(optstate_paddle_step(0.9, 0.95, 0.81, 0.9025, &step, &test_error));
    assert_fails(optstate_paddle_step(0.9, 0.999, 0.81, 0.9025, &step, &test_error), OPTSTATE_BAD_ARGUMENT,
                 "other betas");
    assert_fails(optstate_paddle_step(0.9, 0.95, 0, 0.9025, &step, &test_error), OPTSTATE_BAD_ARGUMENT, "other betas");
    assert_fails(optstate_paddle_step(0.9, 0.95, 1, 1, &step, &test_error), OPTSTATE_BAD_ARGUMENT, "other betas");
    assert_fails(optstate_paddle_step(0.9, 1, 0.81, 1, &step, &test_error), OPTSTATE_BAD_ARGUMENT, "[0, 1)");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_count_is_recovered_until_both_powers_underflow),
        cmocka_unit_test(fp64_powers_give_the_count_too),
        cmocka_unit_test(other_betas_are_noticed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
