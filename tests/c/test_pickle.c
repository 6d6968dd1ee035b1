#include <string.h>

#include "codecs/pickle_bytes.h"
#include "codecs/pickle_graph.h"
#include "codecs/pickle_writer.h"
#include "state/transfer.h"
#include "support/testing.h"

static ost_arena arena;
static ost_value *root;

static int release_arena(void **state UNUSED) {
    ost_arena_release(&arena);
    return 0;
}

static optstate_status parse(const void *data, size_t size) {
    return ost_pickle_read(&arena, ost_source_memory(&arena, "x.pkl", data, size), &root, &test_error);
}
#define PARSE(literal) parse(literal, sizeof(literal) - 1)

static optstate_status parse_buffer(ost_buffer *buffer) {
    const size_t size = buffer->size;
    const void *data = ost_arena_copy(&arena, buffer->data, size);
    ost_buffer_release(buffer);
    return parse(data, size);
}

static void assert_prints(const ost_value *value, const char *expected) {
    char text[512];
    optstate_value_format(value, text, sizeof text);
    assert_string_equal(text, expected);
}

/* {'a': [None, True, -2, 2**40, -2**64, 0.5], 'b': (b'\xff', {3}), 'c': OrderedDict(k=Size([4])), 'd': m.C(7)} */
static const char sample[] =
    "\x80\2}q\0(X\1\0\0\0a](N\x88J\xfe\xff\xff\xff\x8a\6\0\0\0\0\0\1\x8a\x09\0\0\0\0\0\0\0\0\xffG?\xe0\0\0\0\0\0\0e"
    "X\1\0\0\0bc_codecs\nencode\nX\2\0\0\0\xc3\xbfX\6\0\0\0latin1\x86Rc__builtin__\nset\n]K\3a\x85R\x86"
    "X\1\0\0\0cccollections\nOrderedDict\n)RX\1\0\0\0kctorch\nSize\nK\4\x85\x85Rs"
    "X\1\0\0\0dcm\nC\n)\x81}X\1\0\0\0xK\7sbu.";

static void standard_classes_become_plain_values(void **state UNUSED) {
    assert_ok(PARSE(sample));
    const ost_value *numbers = ost_map_get(root, "a");
    assert_int_equal(ost_value_item(numbers, 2)->integer, -2);
    assert_int_equal(ost_value_item(numbers, 3)->integer, (int64_t)1 << 40);
    assert_int_equal(ost_value_item(numbers, 4)->kind, OPTSTATE_BIG_INT);
    assert_true(ost_value_item(numbers, 5)->real == 0.5);
    assert_prints(ost_map_get(root, "b"), "(b'\\xff', {3})");
    assert_prints(ost_map_get(root, "c"), "{'k': (4,)}");
    assert_true(ost_object_is(ost_map_get(root, "d"), "m", "C"));
    assert_int_equal(ost_value_int_or(ost_object_field(ost_map_get(root, "d"), "x"), 0), 7);
}

static bool keeps_none(const ost_value *object UNUSED) {
    return false;
}

static void what_is_written_reads_back(void **state UNUSED) {
    assert_ok(PARSE(sample));
    const ost_value *original = root;
    ost_pickler picklers[] = {{.protocol = 2}, {.protocol = 4}, {.protocol = 2, .keeps_object = keeps_none}};
    for (size_t i = 0; i < OST_COUNT_OF(picklers); i++) {
        assert_ok(ost_pickler_dump(&picklers[i], original, &test_error));
        const bool names_class = memmem(picklers[i].out.data, picklers[i].out.size, "cm\nC\n", 5) != NULL;
        assert_int_equal(names_class, !picklers[i].keeps_object);
        assert_ok(parse_buffer(&picklers[i].out));
        assert_true(ost_value_equal(root, original));
        ost_pickler_release(&picklers[i]);
    }
}

static void a_name_cannot_smuggle_opcodes(void **state UNUSED) {
    const ost_value *object = ost_value_object(&arena, "os", "system\nN.", "global");
    ost_pickler pickler = {.protocol = 2};
    assert_fails(ost_pickler_dump(&pickler, object, &test_error), OPTSTATE_UNSUPPORTED, "malformed");
    assert_null(memmem(pickler.out.data, pickler.out.size, "cos\n", 4));
    ost_pickler_release(&pickler);
}

static void every_truncation_is_named(void **state UNUSED) {
    for (size_t size = 0; size < sizeof sample - 1; size++) {
        assert_fails(parse(sample, size), OPTSTATE_CORRUPT, "x.pkl: its pickle is truncated");
    }
}

static void malformed_pickles_are_refused(void **state UNUSED) {
    assert_fails(PARSE("\x80\6N."), OPTSTATE_UNSUPPORTED, "protocol 6");
    assert_fails(PARSE("\x80\2h\0."), OPTSTATE_CORRUPT, "memo entry");
    assert_fails(PARSE("\x80\2Nr\xff\xff\xff\x7f."), OPTSTATE_CORRUPT, "memo index");
    assert_fails(PARSE("\x80\4\x8e\xff\xff\xff\xff\xff\xff\xff\xff."), OPTSTATE_CORRUPT, "truncated");
    assert_fails(PARSE("\x80\2NNa."), OPTSTATE_CORRUPT, "cannot hold");
    assert_fails(PARSE("\x80\2}(Nu."), OPTSTATE_CORRUPT, "no item");
    assert_fails(PARSE("\x80\2}(K\1NK\1Nu."), OPTSTATE_CORRUPT, "same key twice");
    assert_fails(PARSE("\x80\2X\1\0\0\0\xff."), OPTSTATE_CORRUPT, "UTF-8");
    assert_fails(PARSE("\x80\2NN."), OPTSTATE_CORRUPT, "left over");
    assert_fails(PARSE("\x80\2NQ."), OPTSTATE_UNSUPPORTED, "outside");
}

static void a_container_may_not_hold_itself(void **state UNUSED) {
    assert_fails(PARSE("\x80\2]q\0h\0a."), OPTSTATE_UNSUPPORTED, "cycle");
    assert_fails(PARSE("\x80\2}q\0h\0Ns."), OPTSTATE_UNSUPPORTED, "cycle");
}

static optstate_status parse_nested(size_t depth) {
    ost_buffer pickle = {0};
    ost_buffer_text(&pickle, "\x80\2N");
    ost_buffer_fill(&pickle, 0x85, depth);
    ost_buffer_text(&pickle, ".");
    return parse_buffer(&pickle);
}

static void nesting_has_a_limit(void **state UNUSED) {
    assert_ok(parse_nested(OST_PICKLE_MAX_DEPTH));
    assert_fails(parse_nested(OST_PICKLE_MAX_DEPTH + 1), OPTSTATE_UNSUPPORTED, "nests deeper");
    assert_fails(parse_nested(100000), OPTSTATE_UNSUPPORTED, "nests deeper");
}

static void expansion_has_a_limit(void **state UNUSED) {
    ost_buffer pickle = {0};
    ost_buffer_text(&pickle, "\x80\2N");
    for (int level = 0; level < 60; level++) {
        ost_buffer_text(&pickle, "q\1h\1\x86");
    }
    ost_buffer_text(&pickle, ".");
    assert_fails(parse_buffer(&pickle), OPTSTATE_UNSUPPORTED, "expands past");
    assert_true(arena.total_bytes < 2 * OST_PICKLE_FREE_BYTES);

    ost_buffer_text(&pickle, "\x80\2(X");
    ost_buffer_uint(&pickle, OST_MIB, 4);
    ost_buffer_fill(&pickle, 'a', OST_MIB);
    ost_buffer_fill(&pickle, '2', 1000);
    ost_buffer_text(&pickle, "t.");
    assert_fails(parse_buffer(&pickle), OPTSTATE_UNSUPPORTED, "expands past");
}

/* Forty objects that each hold all the others have more paths than could ever be walked. */
static void objects_that_refer_back_are_kept(void **state UNUSED) {
    enum {
        OBJECTS = 40
    };
    ost_buffer pickle = {0};
    ost_buffer_text(&pickle, "\x80\2(");
    for (int i = 1; i <= OBJECTS; i++) {
        ost_buffer_printf(&pickle, "cm\nC\n)\x81q%c", i);
    }
    for (int i = 1; i <= OBJECTS; i++) {
        ost_buffer_printf(&pickle, "h%c(", i);
        for (int other = 1; other <= OBJECTS; other++) {
            ost_buffer_printf(&pickle, "h%c", other);
        }
        ost_buffer_text(&pickle, "tb0");
    }
    ost_buffer_text(&pickle, "K\7t.");
    assert_ok(parse_buffer(&pickle));
    const ost_value *held = ost_map_get(ost_value_item(root, 0), "state");
    assert_true(ost_object_is(ost_value_item(held, 0), "optstate", "BackReference"));
    assert_true(ost_object_is(ost_value_item(held, 1), "m", "C"));
    assert_int_equal(ost_value_int_or(ost_value_item(root, OBJECTS), 0), 7);
}

static void what_is_shared_is_made_twice(void **state UNUSED) {
    assert_ok(PARSE("\x80\2}q\1h\1\x86."));
    assert_ptr_not_equal(ost_value_item(root, 0), ost_value_item(root, 1));
}

static void large_arrays_stay_in_the_file(void **state UNUSED) {
    enum {
        ELEMS = 1 << 18
    };
    int32_t *numbers = OST_NEW(&arena, int32_t, ELEMS);
    for (int i = 0; i < ELEMS; i++) {
        numbers[i] = i;
    }
    ost_tensor *tensor = NULL;
    ost_output output = {.arena = &arena};
    ost_output_file *file = NULL;
    ost_source *source = NULL;
    assert_ok(ost_tensor_literal(&arena, OPTSTATE_I32, 2, (int64_t[]){4, ELEMS / 4}, numbers, &tensor, &test_error));
    assert_ok(ost_output_add_file(&output, "", &file, &test_error));
    assert_ok(ost_pickle_write(file, ost_value_tensor(&arena, tensor), &test_error));
    assert_ok(ost_output_write(&output, test_path("array"), NULL, &test_error));
    ost_arena_release(&arena);

    int32_t last = 0;
    assert_ok(ost_source_file(&arena, test_path("array"), &source, &test_error));
    assert_ok(ost_pickle_read(&arena, source, &root, &test_error));
    assert_true(arena.total_bytes < 64 * OST_KIB);
    assert_true(ost_tensor_has_shape(root->tensor, 2, (int64_t[]){4, ELEMS / 4}));
    assert_ok(ost_tensor_peek(&arena, root->tensor, ELEMS - 1, ELEMS, OPTSTATE_I32, &last, &test_error));
    assert_int_equal(last, ELEMS - 1);
}

static void spelled_bytes_read_in_any_order(void **state UNUSED) {
    enum {
        SIZE = 100000
    };
    uint64_t seed = 1;
    uint8_t *bytes = OST_NEW(&arena, uint8_t, SIZE);
    uint8_t *found = OST_NEW(&arena, uint8_t, SIZE);
    for (size_t i = 0; i < SIZE; i++) {
        bytes[i] = (uint8_t)test_random(&seed);
    }
    ost_buffer text = {0};
    ost_pickle_bytes_encode(&text, bytes, SIZE);
    const ost_source *spelling = ost_source_memory(&arena, "x.pkl", text.data, text.size);
    const ost_source *source = ost_pickle_bytes_source(&arena, spelling, 0, text.size, SIZE);
    ost_source_reader reader = {0};
    for (int round = 0; round < 100; round++) {
        const int64_t offset = test_random_below(&seed, SIZE);
        const size_t size = (size_t)test_random_below(&seed, SIZE - offset + 1);
        assert_ok(ost_source_read(&reader, source, (uint64_t)offset, found, size, &test_error));
        assert_memory_equal(found, bytes + offset, size);
    }
    source = ost_pickle_bytes_source(&arena, spelling, 0, text.size, SIZE - 1);
    assert_fails(ost_source_read(&reader, source, 0, found, SIZE - 1, &test_error), OPTSTATE_CORRUPT, "do not fit");
    ost_buffer_release(&text);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(standard_classes_become_plain_values, release_arena),
        cmocka_unit_test_teardown(what_is_written_reads_back, release_arena),
        cmocka_unit_test_teardown(a_name_cannot_smuggle_opcodes, release_arena),
        cmocka_unit_test_teardown(every_truncation_is_named, release_arena),
        cmocka_unit_test_teardown(malformed_pickles_are_refused, release_arena),
        cmocka_unit_test_teardown(a_container_may_not_hold_itself, release_arena),
        cmocka_unit_test_teardown(nesting_has_a_limit, release_arena),
        cmocka_unit_test_teardown(expansion_has_a_limit, release_arena),
        cmocka_unit_test_teardown(objects_that_refer_back_are_kept, release_arena),
        cmocka_unit_test_teardown(what_is_shared_is_made_twice, release_arena),
        cmocka_unit_test_teardown(large_arrays_stay_in_the_file, release_arena),
        cmocka_unit_test_teardown(spelled_bytes_read_in_any_order, release_arena),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
