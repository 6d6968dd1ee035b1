/* The config's C API, and its parsers' limits. */
#include <string.h>

#include "base/alloc.h"
#include "base/buffer.h"
#include "optstate/config.h"
#include "support/testing.h"

static const struct {
    const char *name;
    const char *text;
} samples[] = {
    {"ds.json",
     "{optimizer: {type: 'Adam', params: {lr: 2e-3, betas: [0.5, 0.9], epz: 1}} /* a */ note: '''\n x\n '''\n"
     "\"\\ud83d\\ude00\": null // b\nzero_optimization: {stage: 3, offload_optimizer: {device: \"nvme\"}}}"},
    {"run.yaml",
     "base: &base {lr: 2e-3}\noptimizer:\n\t<<: *base\n\tbetas: [0.5, 0.9]\n"
     "deepspeed:\n\tcpu_offload: on\n\tzero_optimization: {cpu_offload: yes}"},
};

static optstate_status read_sample(size_t sample, size_t size) {
    optstate_config *config = NULL;
    OST_TRY(optstate_config_parse(samples[sample].name, samples[sample].text, size, &config, &test_error));
    const optstate_value *choice = optstate_config_choice(config);
    if (!samples[sample].text[size]) {
        assert_string_equal(optstate_value_bytes(optstate_value_get(choice, "implementation"), NULL), "cpu");
        assert_true(optstate_value_float(optstate_value_get(choice, "lr")) == 2e-3);
        assert_int_equal(optstate_value_count(optstate_value_get(choice, "warnings")), 2);
    }
    optstate_config_close(config);
    return OPTSTATE_OK;
}

static void every_truncation_is_read_or_refused_by_name(UNUSED void **unused) {
    for (size_t sample = 0; sample < OST_COUNT_OF(samples); sample++) {
        for (size_t size = 0; size < strlen(samples[sample].text); size++) {
            const optstate_status status = read_sample(sample, size);
            /* JSON in braces can always tell that it was cut. */
            if (status != OPTSTATE_OK || sample == 0) {
                assert_fails(status, OPTSTATE_BAD_ARGUMENT, samples[sample].name);
            }
        }
    }
}

static long countdown;

static bool refuse(void) {
    return countdown-- == 0;
}

static void every_allocation_may_fail(UNUSED void **unused) {
    for (size_t sample = 0; sample < OST_COUNT_OF(samples); sample++) {
        countdown = -1;
        for (long nth = 0; countdown < 0; nth++) {
            countdown = nth;
            ost_alloc_set_hook(refuse);
            const optstate_status status = read_sample(sample, strlen(samples[sample].text));
            ost_alloc_set_hook(NULL);
            assert_true(status == OPTSTATE_OK || (countdown < 0 && status == OPTSTATE_NO_MEMORY));
        }
    }
}

static void assert_refused(const char *name, ost_buffer *text, const char *words) {
    optstate_config *config = NULL;
    assert_fails(optstate_config_parse(name, text->data, text->size, &config, &test_error), OPTSTATE_BAD_ARGUMENT,
                 words);
    assert_null(config);
    ost_buffer_truncate(text, 0);
}

static void depth_and_expansion_are_limited(UNUSED void **unused) {
    ost_buffer text = {0};
    ost_buffer_fill(&text, '[', 5000);
    assert_refused("a.json", &text, "nested deeper");
    ost_buffer_fill(&text, '[', 5000);
    assert_refused("a.yaml", &text, "nested deeper");
    for (int copies = 1; copies <= 2; copies++) {
        ost_buffer_text(&text, "a0: &a0 x\n");
        for (int level = 1; level < 200; level++) {
            ost_buffer_printf(&text, "a%d: &a%d [*a%d, *a%d]\n", level, level, level - 1, copies == 2 ? level - 1 : 0);
        }
        assert_refused("a.yaml", &text, "with its aliases");
    }
    ost_buffer_text(&text, "a: &a [*a]");
    assert_refused("a.yaml", &text, "no complete anchor");
    ost_buffer_release(&text);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_truncation_is_read_or_refused_by_name),
        cmocka_unit_test(every_allocation_may_fail),
        cmocka_unit_test(depth_and_expansion_are_limited),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
