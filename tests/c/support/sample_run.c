#include "support/sample_run.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "io/new_file.h"
#include "kernels/cast.h"
#include "support/testing.h"

static const int64_t MATRIX[] = {SAMPLE_ROWS, SAMPLE_COLUMNS};
static const int64_t VECTOR[] = {SAMPLE_BIAS};
#define MATRIX_ELEMS (SAMPLE_ROWS * SAMPLE_COLUMNS)

struct sample_settings sample_settings;

static void skip_uring(UNUSED void **state) {
    skip();
}

int test_on_each_write_path(const struct CMUnitTest *tests, size_t count) {
    int failures = _cmocka_run_group_tests("buffered", tests, count, NULL, NULL);
    ost_new_file_force_direct(true);
    ost_queue_force(OST_BACKEND_THREADS);
    test_clear_scratch();
    failures += _cmocka_run_group_tests("direct, on threads", tests, count, NULL, NULL);
    const struct CMUnitTest absent[] = {cmocka_unit_test(skip_uring)};
    const bool has_uring = ost_queue_force(OST_BACKEND_URING);
    test_clear_scratch();
    return failures + _cmocka_run_group_tests("direct, on io_uring", has_uring ? tests : absent, has_uring ? count : 1,
                                              NULL, NULL);
}

void test_prefer_ram(void) {
    if (access("/dev/shm", W_OK) == 0) {
        setenv("TMPDIR", "/dev/shm", 0);
    }
}

int test_repeats(int quick, int full) {
    return getenv("OPTSTATE_TEST_FULL") ? full : quick;
}

void sample_fill(sample *data, int step) {
    for (int i = 0; i < MATRIX_ELEMS; i++) {
        data->weight[i] = step * 100000 + i;
        data->moment[i] = -data->weight[i];
        data->bias[i % SAMPLE_BIAS] = step + i;
        data->master[i] = (float)(i * 7919 % 2001 - 1000) / 777;
    }
    ost_cast(data->rounded, OPTSTATE_BF16, data->master, OPTSTATE_F32, (size_t)MATRIX_ELEMS);
}

static optstate_status put_tensor(optstate_state *state, const char *name, const int64_t *shape,
                                  const optstate_piece *piece, const char *tied_to, optstate_error *error) {
    optstate_tensor *tensor;
    OST_TRY(optstate_tensor_create(state, OPTSTATE_I32, shape == MATRIX ? 2 : 1, shape, &tensor, error));
    OST_TRY(optstate_tensor_add_piece(state, tensor, piece, error));
    if (tied_to) {
        OST_TRY(
            optstate_tensor_set_attribute(state, tensor, "alias_of", optstate_value_new_string(state, tied_to), error));
    }
    return optstate_state_put(state, name, optstate_value_new_tensor(state, tensor), error);
}

static optstate_status put_floats(optstate_state *state, const char *name, optstate_dtype dtype, optstate_piece rows,
                                  void *whole, optstate_error *error) {
    optstate_tensor *tensor;
    rows.data = (char *)whole + (size_t)rows.offset[0] * SAMPLE_COLUMNS * optstate_dtype_bytes(dtype);
    OST_TRY(optstate_tensor_create(state, dtype, 2, MATRIX, &tensor, error));
    OST_TRY(optstate_tensor_add_piece(state, tensor, &rows, error));
    return optstate_state_put(state, name, optstate_value_new_tensor(state, tensor), error);
}

optstate_status sample_state(sample *data, int step, int rank, int ranks, optstate_state **made,
                             optstate_error *error) {
    OST_TRY(optstate_state_create(made, error));
    optstate_state *state = *made;
    const int64_t row = SAMPLE_ROWS * rank / ranks;
    const optstate_piece rows = {(int64_t[]){row, 0},
                                 (int64_t[]){SAMPLE_ROWS * (rank + 1) / ranks - row, SAMPLE_COLUMNS},
                                 .data = data->weight + row * SAMPLE_COLUMNS};
    const int64_t begin = (int64_t)MATRIX_ELEMS * rank / ranks;
    const optstate_piece range = {.flat = true,
                                  .begin = begin,
                                  .end = (int64_t)MATRIX_ELEMS * (rank + 1) / ranks,
                                  .data = data->moment + begin,
                                  .lazy = true};
    const optstate_piece replica = {.data = data->bias, .holder = rank, .holders = ranks};
    OST_TRY(put_tensor(state, "model/weight", MATRIX, &rows, NULL, error));
    OST_TRY(put_tensor(state, "model/tied", MATRIX, &rows, "model/weight", error));
    OST_TRY(put_tensor(state, "model/bias", VECTOR, &replica, NULL, error));
    OST_TRY(put_tensor(state, "moment", MATRIX, &range, NULL, error));
    if (sample_settings.has_floats) {
        OST_TRY(put_floats(state, "frozen/master", OPTSTATE_F32, rows, data->master, error));
        OST_TRY(put_floats(state, "frozen/rounded", OPTSTATE_BF16, rows, data->rounded, error));
    }
    OST_TRY(optstate_state_put(state, "step", optstate_value_new_int(state, step), error));
    return optstate_state_put(
        state, "seed", optstate_value_new_per_rank(state, rank, optstate_value_new_int(state, step + rank)), error);
}

typedef optstate_status (*save_fn)(optstate_state *, const char *, const optstate_save_options *, optstate_error *);

static optstate_status save_with(save_fn save, const char *path, int step, const optstate_save_options *options,
                                 optstate_error *error) {
    sample data;
    sample_fill(&data, step);
    optstate_state *state = NULL;
    optstate_status status = sample_state(&data, step, options->rank, options->ranks, &state, error);
    status = status == OPTSTATE_OK ? save(state, path, options, error) : status;
    optstate_state_close(state);
    return status;
}

optstate_status sample_save_rank(const char *path, int step, const optstate_save_options *options,
                                 optstate_error *error) {
    return save_with(optstate_save, path, step, options, error);
}

optstate_status sample_save(const char *path, int step, int ranks, optstate_error *error) {
    optstate_save_options options = {
        .ranks = ranks, .work.threads = 1, .compress = sample_settings.compress, .reuse = sample_settings.reuse};
    OST_TRY(optstate_save_id_create(&options.id, error));
    for (int rank = 0; rank < ranks; rank++) {
        options.rank = rank;
        OST_TRY(save_with(optstate_save_part, path, step, &options, error));
    }
    options.rank = 0;
    return optstate_save_commit(path, &options, error);
}

static optstate_read whole(const optstate_state *state, const char *name, void *data) {
    return (optstate_read){optstate_value_tensor(optstate_state_find(state, name)), {.data = data}};
}

optstate_status sample_load(const char *path, int *step, optstate_error *error) {
    optstate_state *state;
    OST_TRY(optstate_state_open(path, NULL, &state, error));
    sample found;
    sample expected;
    const optstate_read reads[] = {whole(state, "model/tied", found.weight), whole(state, "moment", found.moment),
                                   whole(state, "model/bias", found.bias), whole(state, "frozen/master", found.master),
                                   whole(state, "frozen/rounded", found.rounded)};
    const size_t count = OST_COUNT_OF(reads) - (sample_settings.has_floats ? 0 : 2);
    const size_t size = sample_settings.has_floats ? sizeof found : offsetof(sample, master);
    const optstate_status status = optstate_tensors_read(reads, count, NULL, error);
    *step = (int)optstate_value_int(optstate_state_find(state, "step"));
    sample_fill(&expected, *step);
    const optstate_value *seeds = optstate_state_find(state, "seed");
    const size_t ranks = (size_t)optstate_state_layout(state).ranks;
    if (status != OPTSTATE_OK || memcmp(&found, &expected, size) != 0 || !optstate_value_is_per_rank(seeds) ||
        optstate_value_int(optstate_value_item(seeds, ranks - 1)) != *step + (int64_t)ranks - 1) {
        *step = -1;
    }
    optstate_state_close(state);
    return status;
}
