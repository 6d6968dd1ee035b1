#include "support/testing.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <string.h>

#include "io/hook.h"
#include "io/queue.h"

#define REQUESTS 40
#define REQUEST_BYTES (3 * OST_DIRECT_ALIGNMENT)

static _Alignas(OST_DIRECT_ALIGNMENT) unsigned char written[REQUESTS][REQUEST_BYTES], loaded[REQUESTS][REQUEST_BYTES];
static ost_io_request requests[REQUESTS];
static ost_file file;
static ost_queue *queue;
static atomic_int calls;
static int failing_call;

static void start(void **state) {
    static int number;
    if (!ost_queue_force(*(const ost_io_backend *)*state)) {
        print_message("io_uring is not available\n");
        skip();
    }
    uint64_t seed = (uint64_t)++number;
    for (size_t i = 0; i < sizeof written; i++) {
        written[i / REQUEST_BYTES][i % REQUEST_BYTES] = (unsigned char)test_random(&seed);
    }
    calls = 0;
    assert_ok(ost_file_open(test_path("queue-%d", number), O_RDWR | O_CREAT, &file, &test_error));
    assert_ok(ost_queue_create(4, &queue, &test_error));
}

static int stop(UNUSED void **state) {
    ost_io_set_hook(NULL);
    ost_queue_destroy(queue);
    queue = NULL;
    ost_file_close(&file);
    return 0;
}

static void submit_all(bool write, uint64_t shift) {
    for (size_t i = 0; i < REQUESTS; i++) {
        requests[i] =
            (ost_io_request){&file, i * REQUEST_BYTES + shift, write ? written[i] : loaded[i], REQUEST_BYTES, write};
        ost_queue_submit(queue, &requests[i]);
    }
}

static void round_trip(uint64_t shift) {
    submit_all(true, shift);
    assert_ok(ost_queue_wait(queue, NULL, &test_error));
    submit_all(false, shift);
    for (size_t i = 0; i < REQUESTS; i++) {
        assert_ok(ost_queue_wait(queue, &requests[i], &test_error));
        assert_memory_equal(loaded[i], written[i], REQUEST_BYTES);
    }
}

static void moves_more_requests_than_its_depth(void **state) {
    start(state);
    ost_file_set_direct(&file, true);
    round_trip(0);
}

static void falls_back_from_direct_io_for_misaligned_requests(void **state) {
    start(state);
    ost_file_set_direct(&file, true);
    round_trip(3);
}

static int shorten_or_interrupt(ost_io_call *call) {
    call->size = call->size > 5000 ? 5000 : call->size;
    return calls++ % 3 == 0 ? EINTR : 0;
}

static void resubmits_short_and_interrupted_transfers(void **state) {
    start(state);
    ost_io_set_hook(shorten_or_interrupt);
    round_trip(0);
    assert_true(calls >= 2 * 3 * REQUESTS);
}

static int fail_one(UNUSED ost_io_call *call) {
    return calls++ == failing_call ? ENOSPC : 0;
}

static void keeps_the_first_failure_and_starts_nothing_after_it(void **state) {
    start(state);
    failing_call = 7;
    ost_io_set_hook(fail_one);
    submit_all(true, 0);
    assert_fails(ost_queue_wait(queue, &requests[0], &test_error), OPTSTATE_IO, strerror(ENOSPC));
    assert_fails(ost_queue_wait(queue, NULL, &test_error), OPTSTATE_IO, file.path);
    assert_int_equal(calls, failing_call + 1);
}

static void reports_a_file_that_ends_early(void **state) {
    start(state);
    assert_ok(ost_file_write(&file, 0, written, 100, &test_error));
    submit_all(false, 0);
    assert_fails(ost_queue_wait(queue, NULL, &test_error), OPTSTATE_CORRUPT, "truncated");
}

static void reports_the_kernels_own_errors(void **state) {
    start(state);
    const char *path = file.path;
    ost_file_close(&file);
    assert_ok(ost_file_open(path, O_RDONLY, &file, &test_error));
    submit_all(true, 0);
    assert_fails(ost_queue_wait(queue, NULL, &test_error), OPTSTATE_IO, strerror(EBADF));
}

int main(void) {
    int failures = 0;
    for (ost_io_backend backend = OST_BACKEND_THREADS; backend <= OST_BACKEND_URING; backend++) {
#define QUEUE_TEST(test) cmocka_unit_test_prestate_setup_teardown(test, NULL, stop, &backend)
        const struct CMUnitTest tests[] = {
            QUEUE_TEST(moves_more_requests_than_its_depth),
            QUEUE_TEST(falls_back_from_direct_io_for_misaligned_requests),
            QUEUE_TEST(resubmits_short_and_interrupted_transfers),
            QUEUE_TEST(keeps_the_first_failure_and_starts_nothing_after_it),
            QUEUE_TEST(reports_a_file_that_ends_early),
            QUEUE_TEST(reports_the_kernels_own_errors),
        };
        failures += cmocka_run_group_tests(tests, NULL, NULL);
    }
    return failures;
}
