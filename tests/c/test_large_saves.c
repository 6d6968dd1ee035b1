/* What a save or a read costs in memory, open files and bytes read, where there is much of it. */
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

#include "base/checked.h"
#include "formats/native/deal.h"
#include "io/hook.h"
#include "state/transfer.h"
#include "support/sample_run.h"
#include "support/testing.h"

#define RANKS 12
#define ROWS 1024
#define COLUMNS 100 /* of each rank */

static int32_t matrix[ROWS][RANKS * COLUMNS];
static atomic_int opens;
static atomic_size_t bytes_read;

static int count_calls(ost_io_call *call) {
    opens += call->op == OST_IO_OPEN;
    bytes_read += call->op == OST_IO_READ ? call->size : 0;
    return 0;
}

static optstate_tensor *put_tensor(optstate_state *state, const char *name, const int64_t *shape,
                                   const optstate_piece *piece) {
    optstate_tensor *tensor;
    assert_ok(optstate_tensor_create(state, OPTSTATE_I32, 2, shape, &tensor, &test_error));
    assert_ok(optstate_tensor_add_piece(state, tensor, piece, &test_error));
    assert_ok(optstate_state_put(state, name, optstate_value_new_tensor(state, tensor), &test_error));
    return tensor;
}

static optstate_state *open_column_shards(const char *path) {
    optstate_state *state;
    optstate_save_options options = {.ranks = RANKS};
    assert_ok(optstate_save_id_create(&options.id, &test_error));
    for (int i = 0; i < ROWS * RANKS * COLUMNS; i++) {
        matrix[i / (RANKS * COLUMNS)][i % (RANKS * COLUMNS)] = i;
    }
    for (options.rank = 0; options.rank < RANKS; options.rank++) {
        const int64_t first = options.rank * COLUMNS;
        assert_ok(optstate_state_create(&state, &test_error));
        put_tensor(state, "x", (int64_t[]){ROWS, RANKS * COLUMNS},
                   &(optstate_piece){(int64_t[]){0, first}, (int64_t[]){ROWS, COLUMNS}, .data = &matrix[0][first],
                                     .strides = (int64_t[]){RANKS * COLUMNS, 1}});
        assert_ok(optstate_save_part(state, path, &options, &test_error));
        optstate_state_close(state);
    }
    options.rank = 0;
    assert_ok(optstate_save_commit(path, &options, &test_error));
    assert_ok(optstate_state_open(path, NULL, &state, &test_error));
    return state;
}

static void assert_row(ost_gatherer *gatherer, const optstate_state *state, int64_t row) {
    int32_t found[RANKS * COLUMNS];
    assert_ok(ost_gather_range(gatherer, optstate_value_tensor(optstate_state_find(state, "x")), NULL,
                               row * RANKS * COLUMNS, (row + 1) * RANKS * COLUMNS, OPTSTATE_I32, found, &test_error));
    assert_int_equal(memcmp(found, matrix[row], sizeof found), 0);
}

static void joining_column_shards_opens_and_reads_each_once(UNUSED void **state) {
    optstate_state *opened = open_column_shards(test_path("columns"));
    ost_gatherer gatherer = {0};
    ost_io_set_hook(count_calls);
    for (int row = 0; row < ROWS; row++) {
        assert_row(&gatherer, opened, row);
    }
    ost_io_set_hook(NULL);
    ost_gatherer_release(&gatherer);
    optstate_state_close(opened);
    assert_int_equal(opens, RANKS);
    assert_in_range(bytes_read, sizeof matrix, sizeof matrix + RANKS * 8 * OST_KIB);
}

static void the_most_readers_fit_a_small_limit_of_open_files(UNUSED void **state) {
    optstate_state *opened = open_column_shards(test_path("limited"));
    static ost_gatherer gatherers[32];
    struct rlimit before;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &before), 0);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){160, before.rlim_max}), 0);
    for (size_t i = 0; i < OST_COUNT_OF(gatherers); i++) {
        assert_row(&gatherers[i], opened, 0);
    }
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &before), 0);
    for (size_t i = 0; i < OST_COUNT_OF(gatherers); i++) {
        ost_gatherer_release(&gatherers[i]);
    }
    optstate_state_close(opened);
}

static void the_plan_for_a_terabyte_holds_no_checksums(UNUSED void **state) {
    optstate_state *saved;
    ost_part part = {.options = {.ranks = 1}};
    assert_ok(optstate_state_create(&saved, &test_error));
    for (int i = 0; i < 1024; i++) {
        char name[16];
        snprintf(name, sizeof name, "%d", i);
        put_tensor(saved, name, (int64_t[]){16384, 16384},
                   &(optstate_piece){.data = matrix, .strides = (int64_t[2]){0}});
    }
    assert_ok(ost_part_plan(&part, saved, test_path("terabyte"), &test_error));
    ost_output shards = {.arena = &part.arena};
    assert_ok(ost_part_deal(&part, false, false, &shards, &test_error));
    assert_true(ost_output_size(&shards) > 1024 * OST_GIB);
    assert_true(part.arena.total_bytes < 8 * OST_MIB);
    for (const ost_output_file *file = shards.first; file; file = file->next) {
        assert_true(file->digests->size <= 2 * OST_MIB);
    }
    ost_part_release(&part);
    optstate_state_close(saved);
}

int main(void) {
    test_prefer_ram();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(joining_column_shards_opens_and_reads_each_once),
        cmocka_unit_test(the_most_readers_fit_a_small_limit_of_open_files),
        cmocka_unit_test(the_plan_for_a_terabyte_holds_no_checksums),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
