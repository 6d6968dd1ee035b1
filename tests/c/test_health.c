/* The note of a save that says whether its weights and optimizer state are finite. */
#include "support/testing.h"

#include <math.h>
#include <string.h>

#include "kernels/cast.h"
#include "kernels/finite.h"
#include "optstate/save.h"
#include "state/state.h"

#define ELEMS 600000 /* more than a step of the writer, and enough for two ranks to share */

static void check_code(optstate_dtype dtype, uint64_t code, size_t elems, size_t at) {
    const size_t bytes = optstate_dtype_bytes(dtype);
    char room[1 + 300 * sizeof code];
    memset(room, 0xff, sizeof room); /* a NaN in most dtypes, had it been read */
    char *data = memset(room + 1, 0, elems * bytes);
    memcpy(data + at * bytes, &code, bytes);
    double number;
    ost_cast(&number, OPTSTATE_F64, &code, dtype, 1);
    assert_int_equal(ost_has_refused_number(data, elems * bytes, dtype, OST_REFUSE_NAN), isnan(number) != 0);
    assert_int_equal(ost_has_refused_number(data, elems * bytes, dtype, OST_REFUSE_NOT_FINITE), !isfinite(number));
}

static void each_instruction_set_finds_what_the_c_library_does(UNUSED void **state) {
    static const optstate_dtype dtypes[] = {OPTSTATE_F64,         OPTSTATE_F32,         OPTSTATE_BF16,
                                            OPTSTATE_F16,         OPTSTATE_F8_E4M3,     OPTSTATE_F8_E5M2,
                                            OPTSTATE_F8_E4M3FNUZ, OPTSTATE_F8_E5M2FNUZ, OPTSTATE_F8_E8M0};
    for (ost_isa isa = 0; isa < OST_ISA_COUNT; isa++) {
        for (size_t d = 0; ost_isa_force(isa) && d < sizeof dtypes / sizeof *dtypes; d++) {
            const int bits = 8 * (int)optstate_dtype_bytes(dtypes[d]), top_bits = bits < 12 ? bits : 12;
            for (uint64_t top = 0; top < UINT64_C(1) << top_bits; top++) {
                for (uint64_t near = 0; near < 3; near++) {
                    const size_t elems = 1 + (top * 3 + near) % 299;
                    check_code(dtypes[d], (top << (bits - top_bits)) + near - 1, elems,
                               top % 2 ? elems - 1 : top % elems);
                }
            }
        }
    }
}

typedef struct health_case {
    const char *name;
    const char *key; /* of an attribute */
    const char *text;
    bool infinity_counts;
    bool nan_counts;
} health_case;

static void put(optstate_state *state, const health_case *about, float *data, int rank) {
    optstate_tensor *tensor;
    assert_ok(optstate_tensor_create(state, OPTSTATE_F32, 1, (int64_t[]){ELEMS}, &tensor, &test_error));
    assert_ok(optstate_tensor_add_piece(state, tensor, &(optstate_piece){.data = data, .holder = rank, .holders = 2},
                                        &test_error));
    if (about->key) {
        assert_ok(optstate_tensor_set_attribute(state, tensor, about->key, ost_value_string(&state->arena, about->text),
                                                &test_error));
    }
    assert_ok(optstate_state_put(state, about->name, optstate_value_new_tensor(state, tensor), &test_error));
}

static void check_save(const health_case *about, float number, size_t at, bool counts) {
    static float data[ELEMS], zeros[ELEMS];
    const char *path = test_path("health");
    optstate_save_options options = {.ranks = 2};
    assert_ok(optstate_save_id_create(&options.id, &test_error));
    data[at] = number;
    for (options.rank = 1; options.rank >= 0; options.rank--) {
        optstate_state *state;
        assert_ok(optstate_state_create(&state, &test_error));
        put(state, &(health_case){"model/fc.weight", "role", "parameter"}, zeros, options.rank);
        put(state, about, data, options.rank);
        assert_ok(optstate_save_part(state, path, &options, &test_error));
        optstate_state_close(state);
    }
    data[at] = 0;
    options.rank = 0;
    assert_ok(optstate_save_commit(path, &options, &test_error));
    optstate_state *opened;
    const char *blamed;
    assert_ok(optstate_state_open(path, NULL, &opened, &test_error));
    assert_int_equal(optstate_state_health(opened, &blamed),
                     counts ? OPTSTATE_HEALTH_NOT_FINITE : OPTSTATE_HEALTH_FINITE);
    assert_string_equal(blamed ? blamed : "", counts ? about->name : "");
    optstate_state_close(opened);
}

static void only_what_is_trained_counts_on_whichever_rank_writes_it(UNUSED void **state) {
    static const health_case cases[] = {
        {"model/out.weight", "role", "parameter", true, true},
        {"optimizer/state/fc.weight/exp_avg", NULL, NULL, true, true},
        {"table/weight", "table", "weight", true, true},
        {"model/frozen_mask", "role", "frozen", false, true},
        {"model/mask", "role", "buffer", false, false},
        {"best_losses", NULL, NULL, false, false},
        {"history/losses", NULL, NULL, false, false},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        check_save(&cases[i], -INFINITY, 0, cases[i].infinity_counts);
        check_save(&cases[i], NAN, ELEMS - 1, cases[i].nan_counts);
    }
    assert_int_equal(optstate_state_health(NULL, NULL), OPTSTATE_HEALTH_UNKNOWN);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_instruction_set_finds_what_the_c_library_does),
        cmocka_unit_test(only_what_is_trained_counts_on_whichever_rank_writes_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
