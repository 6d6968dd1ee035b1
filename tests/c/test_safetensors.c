#include <string.h>

#include "codecs/safetensors.h"
#include "state/transfer.h"
#include "support/testing.h"

#define ENTRY(name, shape, offsets) "\"" name "\":{\"dtype\":\"U8\",\"shape\":" shape ",\"data_offsets\":" offsets "}"

static optstate_status parse(ost_arena *arena, const char *header, size_t data_bytes, size_t cut,
                             ost_safetensors *file) {
    ost_buffer bytes = {0};
    ost_buffer_uint(&bytes, strlen(header), 8);
    ost_buffer_text(&bytes, header);
    ost_buffer_fill(&bytes, 7, data_bytes);
    const size_t size = bytes.size - cut;
    const ost_source *source = ost_source_memory(arena, "a.safetensors", ost_arena_copy(arena, bytes.data, size), size);
    ost_buffer_release(&bytes);
    return ost_safetensors_parse(arena, source, file, &test_error);
}

static void a_loose_header_is_read_and_every_truncation_refused(UNUSED void **unused) {
    const char *header =
        " { \"b\\u00e9\" : {\"shape\": [ 2 , 1 ], \"later\": {\"x\": [\"}\"]}, \"data_offsets\": [1, 5],\n"
        "\"dtype\": \"BF16\"}, \"__metadata__\": {\"k\": \"v\"}," ENTRY("a", "[]", "[0,1]") "," ENTRY("none", "[0]",
                                                                                                      "[1,1]") "}  ";
    ost_arena arena = {0};
    ost_safetensors file;
    assert_ok(parse(&arena, header, 5, 0, &file));
    assert_int_equal(ost_value_count(file.tensors), 3);
    assert_true(ost_tensor_has_shape(ost_map_get(file.tensors, "b\xc3\xa9")->tensor, 2, (int64_t[]){2, 1}));
    assert_true(ost_value_is_string(ost_map_get(file.metadata, "k"), "v"));
    for (size_t cut = 1; cut <= 8 + strlen(header) + 5; cut++) {
        assert_fails(parse(&arena, header, 5, cut, &file), OPTSTATE_CORRUPT, "truncated");
    }
    for (size_t length = 0; length < strlen(header) - 2; length++) {
        assert_fails(parse(&arena, ost_arena_copy(&arena, header, length), 5, 0, &file), OPTSTATE_CORRUPT,
                     "a.safetensors");
    }
    ost_arena_release(&arena);
}

static void bad_headers_are_refused(UNUSED void **unused) {
    static const char *const CASES[][2] = {
        {"{" ENTRY("a", "[2]", "[0,2]") "," ENTRY("a", "[2]", "[2,4]") "}", "twice"},
        {"{" ENTRY("a", "[3]", "[0,3]") "," ENTRY("b", "[2]", "[2,4]") "}", "overlaps"},
        {"{" ENTRY("a", "[3]", "[1,4]") "}", "gap"},
        {"{" ENTRY("a", "[3]", "[0,3]") "}", "1 bytes follow"},
        {"{" ENTRY("a", "[3]", "[0,4]") "}", "offsets span 4"},
        {"{" ENTRY("a", "[-4]", "[0,4]") "}", "whole number"},
        {"{" ENTRY("a", "[4]", "[4,0]") "}", "rising"},
        {"{" ENTRY("a", "[4]", "[0,99999999999999999999]") "}", "smaller number"},
        {"{" ENTRY("a", "[4294967296,4294967296]", "[0,4]") "}", "tensor a"},
        {"{" ENTRY("a", "[4]", "[0,4]") "} x", "header's end"},
        {"{\"__metadata__\":{\"a\":1}}", "expected '\"'"},
    };
    ost_arena arena = {0};
    ost_safetensors file;
    for (size_t i = 0; i < OST_COUNT_OF(CASES); i++) {
        assert_fails(parse(&arena, CASES[i][0], 4, 0, &file), OPTSTATE_CORRUPT, CASES[i][1]);
    }
    ost_arena_release(&arena);
}

static void the_writer_aligns_every_tensor(UNUSED void **unused) {
    static const optstate_dtype DTYPES[] = {OPTSTATE_U8, OPTSTATE_F64, OPTSTATE_BF16, OPTSTATE_F32, OPTSTATE_U8};
    static const uint64_t OFFSETS[] = {42, 0, 36, 24, 45};
    ost_arena arena = {0};
    ost_value *tensors = ost_value_new(&arena, OPTSTATE_MAP);
    uint8_t data[OST_COUNT_OF(DTYPES)][24];
    for (size_t i = 0; i < OST_COUNT_OF(DTYPES); i++) {
        ost_tensor *tensor = NULL;
        assert_ok(ost_tensor_literal(&arena, DTYPES[i], 1, (int64_t[]){3}, memset(data[i], (int)i + 1, 24), &tensor,
                                     &test_error));
        assert_true(
            ost_map_set(&arena, tensors, ost_arena_printf(&arena, "t%zu", i), ost_value_tensor(&arena, tensor)));
    }
    ost_output output = {.arena = &arena};
    ost_output_file *file = NULL;
    ost_extent *extents[OST_COUNT_OF(DTYPES)];
    assert_ok(ost_output_add_file(&output, "", &file, &test_error));
    assert_ok(ost_safetensors_write(file, tensors, &(ost_safetensors_options){.alignment = 4096, .extents = extents},
                                    &test_error));
    assert_ok(ost_output_write(&output, test_path("a.safetensors"), NULL, &test_error));

    ost_safetensors back;
    assert_ok(ost_safetensors_read(&arena, test_path("a.safetensors"), &back, &test_error));
    for (size_t i = 0; i < OST_COUNT_OF(DTYPES); i++) {
        uint64_t found[3];
        assert_int_equal(extents[i]->offset, 4096 + OFFSETS[i]);
        assert_ok(ost_tensor_peek(&arena, back.tensors->items[i]->tensor, 0, 3, DTYPES[i], found, &test_error));
        assert_memory_equal(found, data[i], 3 * optstate_dtype_bytes(DTYPES[i]));
    }
    ost_arena_release(&arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_loose_header_is_read_and_every_truncation_refused),
        cmocka_unit_test(bad_headers_are_refused),
        cmocka_unit_test(the_writer_aligns_every_tensor),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
