/* What the Python tests of torch.save files cannot reach: sweeps, failing allocations and the codec's own calls. */
#include <string.h>
#include <zlib.h>

#include "base/alloc.h"
#include "base/pool.h"
#include "codecs/torch_file.h"
#include "codecs/zip.h"
#include "optstate/convert.h"
#include "support/testing.h"

#define CORPUS OST_SOURCE_DIR "/tests/corpus/"
#define ZIPPED CORPUS "torch-save-adamw/checkpoint/state.pt"
#define LEGACY CORPUS "torch-save-legacy/checkpoint/state.pt"

static ost_arena arena;

static int release_arena(void **state UNUSED) {
    ost_arena_release(&arena);
    return 0;
}

static ost_source *slurp(const char *path) {
    const char *data = NULL;
    size_t size = 0;
    assert_ok(ost_file_slurp(&arena, path, OST_GIB, &data, &size, &test_error));
    return ost_source_memory(&arena, "x.pt", data, size);
}

static void every_truncation_is_damage(void **state UNUSED) {
    const char *const paths[] = {ZIPPED, LEGACY};
    for (size_t i = 0; i < OST_COUNT_OF(paths); i++) {
        const ost_source *source = slurp(paths[i]);
        for (uint64_t size = 0; size < source->size; size += size < 200 || source->size - size < 200 ? 1 : 29) {
            ost_arena scratch = {0};
            ost_torch_file file;
            assert_fails(ost_torch_read(&scratch, &scratch, source, 0, size, &file, &test_error), OPTSTATE_CORRUPT,
                         size ? "truncated" : "empty");
            assert_non_null(strstr(test_error.message, "x.pt"));
            ost_arena_release(&scratch);
        }
    }
}

static void views_tell_their_storage(void **state UNUSED) {
    const ost_source *source = slurp(LEGACY);
    ost_torch_file file;
    ost_tensor *whole = NULL;
    assert_ok(ost_torch_read(&arena, &arena, source, 0, source->size, &file, &test_error));
    const ost_value *model = ost_map_get(file.root, "model");
    const ost_torch_view *embed = ost_torch_view_of(&file, ost_map_get(model, "embed.weight")->tensor);
    const ost_torch_view *head = ost_torch_view_of(&file, ost_map_get(model, "head.weight")->tensor);
    const ost_torch_view *bias = ost_torch_view_of(&file, ost_map_get(model, "head.bias")->tensor);
    assert_ptr_not_equal(embed->tensor, head->tensor);
    assert_true(ost_torch_views_are_tied(embed, head));
    assert_false(ost_torch_views_are_tied(embed, bias));
    assert_ok(ost_torch_whole_storage(&arena, embed, &whole, &test_error));
    assert_int_equal(whole->elems, embed->tensor->elems);
    assert_null(ost_torch_view_of(&file, whole));
}

static void python_attributes_are_kept(void **state UNUSED) {
    const ost_source *source =
        slurp(CORPUS "deepspeed-zero3-bf16-dp4/checkpoint/global_step3/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt");
    ost_torch_file file;
    assert_ok(ost_torch_read(&arena, &arena, source, 0, source->size, &file, &test_error));
    const ost_value *masters = ost_map_get(ost_map_get(file.root, "optimizer_state_dict"), "fp32_flat_groups");
    const ost_torch_view *view = ost_torch_view_of(&file, ost_value_as_tensor(ost_value_item(masters, 0)));
    assert_non_null(ost_value_as_string(ost_map_get(view->attributes, "ds_id")));
}

static void an_archive_of_many_entries_is_zip64(void **state UNUSED) {
    enum {
        ENTRIES = 66000,
        START = 13
    };
    ost_output output = {.arena = &arena};
    ost_output_file *file = NULL;
    assert_ok(ost_output_add_file(&output, "", &file, &test_error));
    assert_ok(ost_output_bytes(file, "other content", START, &test_error));
    ost_zip_writer writer = ost_zip_writer_start(&arena, file);
    for (int i = 0; i < ENTRIES; i++) {
        assert_ok(ost_zip_add_bytes(&writer, ost_arena_printf(&arena, "%d", i), &i, sizeof i, &test_error));
    }
    assert_ok(ost_zip_finish(&writer, &test_error));
    assert_ok(ost_output_write(&output, test_path("many.zip"), NULL, &test_error));

    ost_source_reader reader = {0};
    const ost_source *source = slurp(test_path("many.zip"));
    ost_zip zip = {&arena, &reader, source, START, source->size - START};
    uint64_t offset = 0;
    assert_ok(ost_zip_open(&zip, &test_error));
    assert_int_equal(zip.count, ENTRIES);
    assert_ok(ost_zip_check_entry(&zip, ost_zip_find(&zip, "65999"), NULL, &test_error));
    assert_ok(ost_zip_locate(&zip, &arena, ost_zip_find(&zip, "65999"), &source, &offset, &test_error));
    assert_int_equal(offset % 64, 0);
    assert_memory_equal((const char *)source->memory + offset, &(int){65999}, sizeof(int));
}

enum {
    COUNTED = 1 << 19,
    RUN = 3000
};

static optstate_status read_run(void *context, size_t task, int worker UNUSED, optstate_error *error) {
    uint64_t seed = task;
    const int64_t first = task % 8 ? test_random_below(&seed, COUNTED - RUN) : COUNTED - RUN;
    uint32_t numbers[RUN];
    ost_source_reader reader = {0};
    OST_TRY(ost_source_read(&reader, context, (uint64_t)first * sizeof *numbers, numbers, sizeof numbers, error));
    for (int64_t i = 0; i < RUN; i++) {
        if (numbers[i] != first + i) {
            return OST_FAIL(error, OPTSTATE_IO, "a wrong number was read");
        }
    }
    return OPTSTATE_OK;
}

static void a_deflated_entry_reads_in_any_order(void **state UNUSED) {
    uint32_t *numbers = OST_NEW(&arena, uint32_t, COUNTED);
    for (uint32_t i = 0; i < COUNTED; i++) {
        numbers[i] = i;
    }
    const size_t size = COUNTED * sizeof *numbers;
    uLongf packed_size = compressBound(size);
    Bytef *packed = OST_NEW(&arena, Bytef, packed_size);
    assert_int_equal(compress2(packed, &packed_size, (const Bytef *)numbers, size, 1), Z_OK);
    const ost_source *wrapped = ost_source_memory(&arena, "x.pt", packed, packed_size);
    /* zlib puts two bytes before the deflated data, and four after it. */
    assert_ok(
        ost_pool_run(4, 80, read_run, ost_inflate_source(&arena, wrapped, 2, packed_size - 6, size), &test_error));
    assert_fails(read_run(ost_inflate_source(&arena, wrapped, 2, packed_size / 2, size), 0, 0, &test_error),
                 OPTSTATE_CORRUPT, "cannot be unpacked");
}

static _Atomic int64_t allocations_left;

static bool refuse_one(void) {
    return allocations_left-- == 0;
}

static optstate_status open_and_convert(const char *path, const char *format, const char *destination) {
    const optstate_convert_options options = {.format = format, .force = true, .work.threads = 1};
    optstate_state *state = NULL;
    OST_TRY(optstate_state_open(path, NULL, &state, &test_error));
    const optstate_status status = optstate_convert(state, destination, &options, NULL, &test_error);
    optstate_state_close(state);
    return status;
}

static void any_allocation_may_fail(void **state UNUSED) {
    const char *const jobs[][2] = {{LEGACY, "dcp"}, {ZIPPED, "torch"}, {CORPUS "dcp-torch2.1-dp2/checkpoint", "torch"}};
    for (size_t i = 0; i < OST_COUNT_OF(jobs); i++) {
        const char *destination = test_path("converted%zu", i);
        for (int64_t nth = 0; nth == 0 || allocations_left < 0; nth += 1 + nth / 100) {
            allocations_left = nth;
            ost_alloc_set_hook(refuse_one);
            const optstate_status status = open_and_convert(jobs[i][0], jobs[i][1], destination);
            ost_alloc_set_hook(NULL);
            if (status != OPTSTATE_NO_MEMORY || allocations_left >= 0) {
                assert_ok(status);
            }
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(every_truncation_is_damage, release_arena),
        cmocka_unit_test_teardown(views_tell_their_storage, release_arena),
        cmocka_unit_test_teardown(python_attributes_are_kept, release_arena),
        cmocka_unit_test_teardown(an_archive_of_many_entries_is_zip64, release_arena),
        cmocka_unit_test_teardown(a_deflated_entry_reads_in_any_order, release_arena),
        cmocka_unit_test_teardown(any_allocation_may_fail, release_arena),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
