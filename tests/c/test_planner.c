/* Properties of the planner, views and transfer on seeded random shapes and layouts. Each element of a tensor holds its
 * own row-major position, so a misplaced one shows. */
#include <libdeflate.h>
#include <string.h>

#include "io/folder.h"
#include "state/output.h"
#include "state/planner.h"
#include "state/transfer.h"
#include "state/view.h"
#include "support/sample_run.h"
#include "support/testing.h"

#define ROUNDS 400
#define MOST_BOXES 256

typedef struct layout {
    ost_box boxes[MOST_BOXES];
    size_t count;
} layout;

static ost_arena arena;
static uint64_t seed = 1;

static int64_t below(int64_t bound) {
    return test_random_below(&seed, bound);
}

static ost_box random_shape(void) {
    static const int64_t LONGEST[] = {1, 200000, 400, 40, 12};
    ost_box whole = {(int)below(5)};
    const bool small = below(4) > 0;
    for (int axis = 0; axis < whole.ndim; axis++) {
        whole.extent[axis] = below(30) == 0 ? 0 : 1 + below(small ? 9 : LONGEST[whole.ndim]);
    }
    return whole;
}

/* Cuts on axes, which need not make a grid and may leave empty boxes, and into flat ranges, as ZeRO does. */
static void cut(const ost_box *box, int depth, layout *out) {
    const int64_t elems = ost_box_elems(box);
    if (depth > 0 && box->ndim > 0 && below(5) > 0) {
        const int axis = (int)below(box->ndim);
        ost_box half = *box;
        half.extent[axis] = below(box->extent[axis] + 1);
        cut(&half, depth - 1, out);
        half.offset[axis] += half.extent[axis];
        half.extent[axis] = box->extent[axis] - half.extent[axis];
        cut(&half, depth - 1, out);
    } else if (elems > 0 && below(2)) {
        const int64_t a = below(elems + 1);
        const int64_t ends[] = {a, a + below(elems - a + 1), elems};
        for (int64_t begin = 0, range = 0; range < 3; range++) {
            const size_t before = out->count;
            while (ost_box_next_part(box, &begin, ends[range], &out->boxes[out->count])) {
                out->count++;
            }
            assert_true((int)(out->count - before) <= OST_MAX(2 * box->ndim - 1, 1));
        }
    } else {
        out->boxes[out->count++] = *box;
    }
}

/* For the `n`th element of `box`: its row-major position in `whole`, and its place under `strides`. */
static int64_t locate(const ost_box *whole, const ost_box *box, int64_t n, const int64_t *strides, int64_t *place) {
    int64_t position = 0;
    *place = 0;
    for (int64_t axis = box->ndim - 1, scale = 1; axis >= 0; scale *= whole->extent[axis--]) {
        const int64_t index = n % box->extent[axis];
        n /= box->extent[axis];
        position += (box->offset[axis] + index) * scale;
        *place += strides ? index * strides[axis] : 0;
    }
    return position;
}

/* In any order of axes, with gaps. Returns the elements spanned. */
static int64_t random_strides(const ost_box *box, int64_t *strides) {
    int64_t span = 1;
    const int64_t first = below(2) ? 0 : below(4);
    for (int i = box->ndim - 1; i >= 0; i--) {
        const int axis = (int)((i + first) % box->ndim);
        const int64_t gap = i == box->ndim - 2 && box->extent[axis] < 10 && below(4) == 0 ? 1500 : below(4) == 0;
        strides[axis] = span + gap;
        span = strides[axis] * OST_MAX(box->extent[axis], 1);
    }
    return span;
}

static optstate_status read_memory(void *memory, uint64_t offset, void *data, size_t size,
                                   UNUSED optstate_error *error) {
    memcpy(data, (const char *)memory + offset, size);
    return OPTSTATE_OK;
}

/* A stream takes the path that files take. `bias` makes a replica that must never be seen. */
static void add_box(ost_tensor *tensor, const ost_box *box, int rank, int32_t bias) {
    const ost_box whole = ost_tensor_box(tensor);
    ost_piece piece = {*box, .dtype = OPTSTATE_I32, .rank = rank};
    const size_t span = (size_t)random_strides(box, piece.strides);
    int32_t *data = OST_NEW(&arena, int32_t, span);
    for (int64_t n = 0, place; n < ost_box_elems(box); n++) {
        const int64_t position = locate(&whole, box, n, piece.strides, &place);
        data[place] = (int32_t)position + bias;
    }
    piece.source = below(2) ? ost_source_memory(&arena, "memory", data, span * sizeof *data)
                            : ost_source_stream(&arena, "stream", &(optstate_stream){read_memory, .context = data},
                                                span * sizeof *data);
    assert_ok(ost_tensor_add(&arena, tensor, &piece, &test_error));
}

static ost_tensor *random_tensor(const ost_box *whole) {
    ost_tensor *tensor;
    assert_ok(ost_tensor_create(&arena, OPTSTATE_I32, whole->ndim, whole->extent, &tensor, &test_error));
    for (int rank = (int)below(2); rank >= 0; rank--) {
        layout *stored = OST_NEW(&arena, layout, 1);
        cut(whole, 3, stored);
        for (size_t i = 0; i < stored->count; i++) {
            add_box(tensor, &stored->boxes[i], rank, rank * 1000000);
        }
    }
    assert_ok(ost_tensor_seal(&arena, tensor, &test_error));
    assert_ok(ost_tensor_check_coverage(tensor, &test_error));
    return tensor;
}

typedef struct tally {
    const ost_box *whole;
    uint8_t *writes;
} tally;

static optstate_status count_writes(void *context, const ost_piece *piece, UNUSED optstate_error *error) {
    const tally *counts = context;
    for (int64_t n = 0, place; n < ost_box_elems(&piece->box); n++) {
        counts->writes[locate(counts->whole, &piece->box, n, NULL, &place)]++;
    }
    return OPTSTATE_OK;
}

static void check_wanted_box(const ost_tensor *tensor, const ost_box *whole, const ost_box *box) {
    int64_t strides[OPTSTATE_MAX_DIMS];
    const int64_t span = random_strides(box, strides);
    int64_t *out = OST_NEW(&arena, int64_t, (size_t)span);
    memset(out, 0xff, (size_t)span * sizeof *out);
    const bool widen = below(2);
    const optstate_read read = {
        tensor,
        {box->offset, box->extent, .dtype = widen ? OPTSTATE_I64 : OPTSTATE_I32, .data = out, .strides = strides}};
    assert_ok(optstate_tensors_read(&read, 1, NULL, &test_error));
    int64_t unwritten = span - ost_box_elems(box);
    for (int64_t n = 0, place; n < ost_box_elems(box); n++) {
        const int64_t position = locate(whole, box, n, strides, &place);
        assert_true((widen ? out[place] : ((int32_t *)out)[place]) == position);
    }
    for (int64_t place = 0; place < span; place++) {
        unwritten -= (widen ? out[place] : ((int32_t *)out)[place]) == -1;
    }
    assert_int_equal(unwritten, 0);
}

static void each_wanted_element_is_written_once_and_right(UNUSED void **state) {
    for (int round = 0; round < ROUNDS; round++) {
        const ost_box whole = random_shape();
        const ost_tensor *tensor = random_tensor(&whole);
        layout *wanted = OST_NEW(&arena, layout, 1);
        cut(&whole, 3, wanted);
        tally counts = {&whole, OST_NEW(&arena, uint8_t, (size_t)tensor->elems)};
        for (size_t i = 0; i < wanted->count; i++) {
            assert_ok(ost_plan_overlaps(tensor, &wanted->boxes[i], count_writes, &counts, &test_error));
            check_wanted_box(tensor, &whole, &wanted->boxes[i]);
        }
        for (int64_t i = 0; i < tensor->elems; i++) {
            assert_true(counts.writes[i] == 1);
        }
        ost_arena_release(&arena);
    }
}

static void assert_counts_up(ost_tensor *tensor) {
    int32_t *out = OST_NEW(&arena, int32_t, (size_t)tensor->elems);
    assert_ok(ost_tensor_peek(&arena, tensor, 0, tensor->elems, OPTSTATE_I32, out, &test_error));
    for (int64_t i = 0; i < tensor->elems; i++) {
        assert_true(out[i] == i);
    }
}

static void views_there_and_back_give_the_same_tensor(UNUSED void **state) {
    for (int round = 0; round < ROUNDS; round++) {
        const ost_box whole = random_shape();
        ost_tensor *tensor = random_tensor(&whole);
        const int axes[] = {(int)below(OST_MAX(whole.ndim, 1)), (int)below(OST_MAX(whole.ndim, 1))};
        if (whole.ndim > 0) {
            assert_ok(ost_view_transpose(&arena, tensor, axes[0], axes[1], &tensor, &test_error));
        }
        ost_tensor *partitions[3];
        for (int64_t rank = 0, begin = 0; rank < 3; rank++) {
            const int64_t length = rank == 2 ? tensor->elems - begin : below(tensor->elems - begin + 1);
            assert_ok(ost_view_reshape(&arena, tensor, begin, 1, &length, &partitions[rank], &test_error));
            begin += length;
        }
        assert_ok(ost_view_concat(&arena, partitions, 3, 0, &partitions[0], &test_error));
        assert_ok(ost_view_reshape(&arena, partitions[0], 0, tensor->ndim, tensor->shape, &tensor, &test_error));
        if (whole.ndim > 0) {
            assert_ok(ost_view_transpose(&arena, tensor, axes[0], axes[1], &tensor, &test_error));
        }
        assert_counts_up(tensor);
        ost_arena_release(&arena);
    }
}

static void a_gap_is_found_and_located(UNUSED void **state) {
    ost_tensor *tensor;
    assert_ok(ost_tensor_create(&arena, OPTSTATE_I32, 2, (int64_t[]){6, 8}, &tensor, &test_error));
    add_box(tensor, &(ost_box){2, {0, 0}, {6, 5}}, 0, 0);
    add_box(tensor, &(ost_box){2, {0, 2}, {4, 6}}, 1, 0);
    assert_ok(ost_tensor_seal(&arena, tensor, &test_error));
    assert_fails(ost_tensor_check_coverage(tensor, &test_error), OPTSTATE_CORRUPT,
                 "6 of its 48 elements (shape [6, 8]) are in no piece, starting at [4, 5]");
    int32_t out[48];
    assert_fails(ost_tensor_peek(&arena, tensor, 0, 48, OPTSTATE_I32, out, &test_error), OPTSTATE_CORRUPT,
                 "42 elements");
    ost_arena_release(&arena);
}

static void a_weight_stored_as_its_master_stays_rounded(UNUSED void **state) {
    ost_tensor *tensor;
    float direct;
    float viewed;
    assert_ok(ost_tensor_literal(&arena, OPTSTATE_F32, 0, NULL, &(float){1.001F}, &tensor, &test_error));
    assert_ok(ost_view_cast(&arena, tensor, OPTSTATE_BF16, &tensor, &test_error));
    assert_ok(ost_tensor_peek(&arena, tensor, 0, 1, OPTSTATE_F32, &direct, &test_error));
    assert_ok(ost_view_cast(&arena, tensor, OPTSTATE_F32, &tensor, &test_error));
    assert_ok(ost_tensor_peek(&arena, tensor, 0, 1, OPTSTATE_F32, &viewed, &test_error));
    assert_true(direct == 1 && viewed == 1);
    ost_arena_release(&arena);
}

static void a_file_written_on_threads_has_its_tensor_and_crc(UNUSED void **state) {
    ost_tensor *tensor = random_tensor(&(ost_box){2, .extent = {2100, 2300}});
    ost_output output = {&arena};
    ost_output_file *file;
    ost_extent *extent;
    assert_ok(ost_output_add_file(&output, "inner/file", &file, &test_error));
    assert_ok(ost_output_bytes(file, "CRC!odd", 7, &test_error));
    assert_ok(ost_output_tensor(file, tensor, &extent, &test_error));
    assert_ok(ost_output_crc32_at(file, extent, 0, &test_error));
    assert_ok(ost_output_write(&output, test_path("out"), &(optstate_work_options){.threads = 3}, &test_error));

    const char *bytes;
    size_t size;
    assert_ok(ost_file_slurp(&arena, test_path("out/inner/file"), UINT64_MAX, &bytes, &size, &test_error));
    assert_int_equal(size, 7 + ost_tensor_bytes(tensor));
    assert_memory_equal(bytes, &(uint32_t){libdeflate_crc32(0, bytes + 7, size - 7)}, 4);
    ost_source *source;
    assert_ok(ost_source_file(&arena, test_path("out/inner/file"), &source, &test_error));
    assert_ok(ost_tensor_stored(&arena, OPTSTATE_I32, 2, tensor->shape, NULL, source, 7, &tensor, &test_error));
    assert_counts_up(tensor);
    ost_arena_release(&arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_wanted_element_is_written_once_and_right),
        cmocka_unit_test(views_there_and_back_give_the_same_tensor),
        cmocka_unit_test(a_gap_is_found_and_located),
        cmocka_unit_test(a_weight_stored_as_its_master_stays_rounded),
    };
    const struct CMUnitTest writing[] = {cmocka_unit_test(a_file_written_on_threads_has_its_tensor_and_crc)};
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    return failures + test_on_each_write_path(writing, OST_COUNT_OF(writing));
}
