#include <math.h>
#include <string.h>

#include "base/utf8.h"
#include "codecs/json.h"
#include "optstate/json.h"
#include "support/testing.h"

static void assert_rewritten(const char *text, int indent, const char *expected) {
    ost_arena arena = {0};
    ost_buffer out = {0};
    ost_value *value = NULL;
    assert_ok(ost_json_parse(&arena, text, strlen(text), &value, &test_error));
    ost_json_write(&out, value, indent);
    assert_string_equal(ost_buffer_string(&out), expected);
    ost_buffer_release(&out);
    ost_arena_release(&arena);
}

static void values_survive(UNUSED void **unused) {
    static const char *const TEXTS[] = {
        "7",
        "null",
        "[NaN,Infinity,-Infinity,-0.0,1.0,1e-08,0.1,5e-324]",
        "[9223372036854775807,-9223372036854775808,18446744073709551615]",
        "{\"b\":[],\"a\":{},\"\":true}",
        "\"a\\u0000b\\n\\\"\\\\\\u001b\\u009b \xc3\xa9 99999999999999999999999 '\"",
    };
    for (size_t i = 0; i < OST_COUNT_OF(TEXTS); i++) {
        assert_rewritten(TEXTS[i], 0, TEXTS[i]);
    }
    assert_rewritten("\xef\xbb\xbf \"\\ud83d\\ude00\" \n", 0, "\"\xf0\x9f\x98\x80\"");
    assert_rewritten("100000000000000000000000.0", 0, "1e+23");
    assert_rewritten("{\"a\":[1,{}]}", 2, "{\n  \"a\": [\n    1,\n    {}\n  ]\n}");
}

static void bad_and_inexact_text_is_refused(UNUSED void **unused) {
    static const char *const CASES[][2] = {
        {"", "line 1"},
        {"[1,\n 2,]", "line 2"},
        {"{'a': 1}", "double quotes"},
        {"[1] 2", "column"},
        {"\"open\\", "line 1"},
        {"18446744073709551616", "64 bits"},
        {"[-9223372036854775809]", "64 bits"},
        {"{\"a\\u0000b\" : 1}", "zero byte"},
    };
    ost_arena arena = {0};
    ost_value *value = NULL;
    for (size_t i = 0; i < OST_COUNT_OF(CASES); i++) {
        assert_fails(ost_json_parse(&arena, CASES[i][0], strlen(CASES[i][0]), &value, &test_error), OPTSTATE_CORRUPT,
                     CASES[i][1]);
    }
    assert_fails(ost_json_parse(&arena, "1\0 2", 4, &value, &test_error), OPTSTATE_CORRUPT, "line 1");
    char nested[4096];
    memset(nested, '[', sizeof nested);
    assert_fails(ost_json_parse(&arena, nested, sizeof nested, &value, &test_error), OPTSTATE_CORRUPT, "deep");
    ost_arena_release(&arena);
}

static void bytes_that_are_not_text_become_valid_json(UNUSED void **unused) {
    static const char *const CASES[][2] = {
        {"\xff", "\"\\\\xff\""},
        {"a\xc3", "\"a\\\\xc3\""},
        {"\xc0\x80", "\"\\\\xc0\\\\x80\""},
        {"\xed\xa0\x80", "\"\\\\ud800\""},
        {"\xf4\x90\x80\x80", "\"\\\\xf4\\\\x90\\\\x80\\\\x80\""},
    };
    for (size_t i = 0; i < OST_COUNT_OF(CASES); i++) {
        ost_buffer out = {0};
        ost_json_write_string(&out, CASES[i][0], strlen(CASES[i][0]));
        assert_false(ost_is_utf8(CASES[i][0], strlen(CASES[i][0])));
        assert_string_equal(out.data, CASES[i][1]);
        ost_buffer_release(&out);
    }
}

static void append(void *buffer, const char *text, size_t size) {
    ost_buffer_append(buffer, text, size);
}

static void the_public_call_is_strict(UNUSED void **unused) {
    ost_arena arena = {0};
    ost_value *keys[] = {ost_value_int(&arena, 1),         ost_value_string(&arena, "1"),
                         ost_value_string(&arena, "1 #0"), ost_value_float(&arena, INFINITY),
                         ost_value_string(&arena, "\xff"), ost_value_string(&arena, "\\xff")};
    const double numbers[] = {NAN, INFINITY, -INFINITY, 0.5, 1, 2};
    ost_value *map = ost_value_new(&arena, OPTSTATE_MAP);
    for (size_t i = 0; i < OST_COUNT_OF(keys); i++) {
        assert_true(ost_map_put(&arena, map, keys[i], ost_value_float(&arena, numbers[i])));
    }
    ost_buffer out = {0};
    assert_ok(optstate_value_write_json(map, append, &out, &test_error));
    assert_string_equal(out.data,
                        "{\"1 #0 #0\":\"NaN\",\"1\":\"Infinity\",\"1 #0\":\"-Infinity\",\"Infinity\":0.5,"
                        "\"\\\\xff #4\":1.0,\"\\\\xff\":2.0}");
    ost_buffer_release(&out);
    ost_arena_release(&arena);
}

/* json-c gets a long container a member at a time. `before` and `after` go around a long list. */
static const char *around_long_list(ost_arena *arena, const char *before, const char *after) {
    ost_buffer text = {0};
    ost_buffer_printf(&text, "%s[", before);
    for (int i = 0; i < 10000; i++) {
        ost_buffer_printf(&text, "%d,\"],\\\"\",{\"k\":[null,-1.5]},true,", i);
    }
    ost_buffer_text(&text, after);
    const char *whole = ost_arena_strdup(arena, text.data);
    ost_buffer_release(&text);
    return whole;
}

static void long_text_is_read_like_short(UNUSED void **unused) {
    static const char *const BAD_ENDS[] = {"]}",          "0 1]}", "0}}",   "0],}", "0],7:1}",
                                           "0],\"b\" 1}", "0]",    "0]} 1", "0x]}", ""};
    ost_arena arena = {0};
    const char *text = around_long_list(&arena, "{\"a\":1,\"b\":[", "7]],\"c\":{}}");
    assert_rewritten(text, 0, text);
    assert_rewritten(around_long_list(&arena, " { \"a\" :\n", " 7 ] , \"a\" : 2 } "), 0, "{\"a\":2}");
    ost_value *value = NULL;
    for (size_t i = 0; i < OST_COUNT_OF(BAD_ENDS); i++) {
        text = around_long_list(&arena, "{\"a\":\n", BAD_ENDS[i]);
        assert_fails(ost_json_parse(&arena, text, strlen(text), &value, &test_error), OPTSTATE_CORRUPT, "line 2");
    }
    char deep[OST_JSON_MAX_DEPTH + 1] = "";
    text = around_long_list(&arena, "", memset(deep, '[', OST_JSON_MAX_DEPTH));
    assert_fails(ost_json_parse(&arena, text, strlen(text), &value, &test_error), OPTSTATE_CORRUPT, "too deep");
    ost_arena_release(&arena);
}

static void a_long_string_is_cut_between_its_escapes(UNUSED void **unused) {
    static const char SPELLED[] = "\\\"\\\\\\ud83d\\ude00\xc3\xa9\\n";
    for (size_t shift = 0; shift < sizeof SPELLED; shift++) {
        ost_arena arena = {0};
        ost_buffer text = {0};
        ost_buffer expected = {0};
        ost_value *value = NULL;
        ost_buffer_text(&text, "\"");
        ost_buffer_fill(&text, ' ', shift);
        ost_buffer_fill(&expected, ' ', shift);
        for (int i = 0; i < 20000; i++) {
            ost_buffer_text(&text, SPELLED);
            ost_buffer_text(&expected, "\"\\\xf0\x9f\x98\x80\xc3\xa9\n");
        }
        assert_fails(ost_json_parse(&arena, text.data, text.size, &value, &test_error), OPTSTATE_CORRUPT, "string");
        ost_buffer_text(&text, "\"");
        assert_ok(ost_json_parse(&arena, text.data, text.size, &value, &test_error));
        assert_true(ost_value_is_string(value, expected.data));
        memcpy(text.data + text.size - 3, "\\x", 2);
        assert_fails(ost_json_parse(&arena, text.data, text.size, &value, &test_error), OPTSTATE_CORRUPT, "string");
        ost_buffer_release(&text);
        ost_buffer_release(&expected);
        ost_arena_release(&arena);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(values_survive),
        cmocka_unit_test(bad_and_inexact_text_is_refused),
        cmocka_unit_test(bytes_that_are_not_text_become_valid_json),
        cmocka_unit_test(long_text_is_read_like_short),
        cmocka_unit_test(a_long_string_is_cut_between_its_escapes),
        cmocka_unit_test(the_public_call_is_strict),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
