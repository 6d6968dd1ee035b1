#include "io/queue.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#ifdef OST_HAVE_LIBURING
#include <liburing.h>
#endif

#include "base/alloc.h"
#include "base/checked.h"
#include "base/pool.h"
#include "io/hook.h"
#include "kernels/isa.h"
#include "optstate/runtime.h"

#define MAX_THREADS 16
#define MAX_TRANSFER_BYTES OST_GIB

struct ost_queue {
    pthread_mutex_t lock; /* over all that follows, and the private fields of pending requests */
    int depth;
    int pending;
    optstate_error failure;

    pthread_cond_t work_added;
    pthread_cond_t work_done;
    ost_io_request *first_waiting;
    ost_io_request *last_waiting;
    pthread_t threads[MAX_THREADS];
    int thread_count;
    bool closing;

    bool has_ring;
#ifdef OST_HAVE_LIBURING
    struct io_uring ring;
#endif
};

/* What both backends do around each transfer. The lock is held. */

static void finish(ost_queue *queue, ost_io_request *request) {
    request->pending = false;
    queue->pending--;
}

static void record_failure(ost_queue *queue, const ost_io_request *request, int code) {
    const uint64_t at = request->offset + request->done_bytes;
    if (queue->failure.status != OPTSTATE_OK) {
        return;
    }
    if (code == 0 && !request->write) {
        ost_error_set(&queue->failure, OPTSTATE_CORRUPT,
                      "%s is truncated: it ends before byte %" PRIu64 ", and %" PRIu64 " are needed",
                      request->file->path, at + 1, request->offset + request->size);
    } else {
        ost_error_set_errno(&queue->failure, code ? code : ENOSPC, "cannot %s %s at byte %" PRIu64,
                            request->write ? "write" : "read", request->file->path, at);
    }
}

/* Takes in a transfer's result: a count of bytes, or a negated errno. */
static void settle(ost_queue *queue, ost_io_request *request, int64_t result) {
    if (result > 0) {
        request->done_bytes += (size_t)result;
    } else if (result == -EINVAL && !request->left_direct && ost_file_set_direct(request->file, false)) {
        request->left_direct = true;
    } else if (result != -EINTR && result != -EAGAIN) {
        record_failure(queue, request, (int)-result);
    }
}

/* The size of the request's next transfer, or 0 once it is finished. */
static size_t next_transfer(ost_queue *queue, ost_io_request *request) {
    while (request->done_bytes < request->size && queue->failure.status == OPTSTATE_OK) {
        ost_io_call call = {.op = request->write ? OST_IO_WRITE : OST_IO_READ,
                            .path = request->file->path,
                            .offset = request->offset + request->done_bytes,
                            .size = OST_MIN(request->size - request->done_bytes, MAX_TRANSFER_BYTES)};
        const int code = ost_io_intercept(&call);
        if (code == 0 && call.size > 0) {
            return call.size;
        }
        settle(queue, request, -code);
    }
    finish(queue, request);
    return 0;
}

/* Threads. */

static void run_request(ost_queue *queue, ost_io_request *request) {
    for (size_t size; (size = next_transfer(queue, request)) > 0;) {
        char *data = (char *)request->data + request->done_bytes;
        const off_t offset = (off_t)(request->offset + request->done_bytes);
        const int fd = request->file->fd;
        pthread_mutex_unlock(&queue->lock);
        const ssize_t moved = request->write ? pwrite(fd, data, size, offset) : pread(fd, data, size, offset);
        const int64_t result = moved < 0 ? -errno : moved;
        pthread_mutex_lock(&queue->lock);
        settle(queue, request, result);
    }
}

static void *serve(void *context) {
    ost_queue *queue = context;
    pthread_mutex_lock(&queue->lock);
    while (!queue->closing) {
        ost_io_request *request = queue->first_waiting;
        if (request) {
            queue->first_waiting = request->next;
            run_request(queue, request);
            pthread_cond_signal(&queue->work_done);
        } else {
            pthread_cond_wait(&queue->work_added, &queue->lock);
        }
    }
    pthread_mutex_unlock(&queue->lock);
    return NULL;
}

static void start_on_thread(ost_queue *queue, ost_io_request *request) {
    if (queue->thread_count < OST_MIN(queue->pending, MAX_THREADS)) {
        queue->thread_count += ost_thread_start(&queue->threads[queue->thread_count], serve, queue) == 0;
    }
    if (queue->thread_count == 0) {
        run_request(queue, request);
        return;
    }
    *(queue->first_waiting ? &queue->last_waiting->next : &queue->first_waiting) = request;
    queue->last_waiting = request;
    pthread_cond_signal(&queue->work_added);
}

/* io_uring. */

#ifdef OST_HAVE_LIBURING
/* liburing maps its rings unseen by ThreadSanitizer. This orders a ring after an earlier one at the same address. */
static atomic_uint ring_changes;

static bool open_ring(ost_queue *queue) {
    const bool opened = io_uring_queue_init((unsigned)queue->depth, &queue->ring, 0) == 0;
    ring_changes++;
    return opened;
}

static void close_ring(ost_queue *queue) {
    ring_changes++;
    io_uring_queue_exit(&queue->ring);
}

static bool kernel_allows_uring(void) {
    struct io_uring_probe *probe = io_uring_get_probe();
    const bool allowed =
        probe && io_uring_opcode_supported(probe, IORING_OP_READ) && io_uring_opcode_supported(probe, IORING_OP_WRITE);
    io_uring_free_probe(probe);
    return allowed;
}

/* The ring has an entry for each request in flight. One that the kernel does not take now goes with the next wait. */
static void start_on_ring(ost_queue *queue, ost_io_request *request) {
    const size_t size = next_transfer(queue, request);
    if (size > 0) {
        struct io_uring_sqe *entry = io_uring_get_sqe(&queue->ring);
        io_uring_prep_rw(request->write ? IORING_OP_WRITE : IORING_OP_READ, entry, request->file->fd,
                         (char *)request->data + request->done_bytes, (unsigned)size,
                         request->offset + request->done_bytes);
        io_uring_sqe_set_data(entry, request);
        io_uring_submit(&queue->ring);
    }
}

/* While the kernel may hold a buffer there is no giving up, so the caller repeats a wait that fails. */
static void await_ring(ost_queue *queue) {
    struct io_uring_cqe *completion;
    io_uring_submit_and_wait(&queue->ring, 1);
    while (io_uring_peek_cqe(&queue->ring, &completion) == 0) {
        ost_io_request *request = io_uring_cqe_get_data(completion);
        settle(queue, request, completion->res);
        io_uring_cqe_seen(&queue->ring, completion);
        start_on_ring(queue, request);
    }
}
#else
#define open_ring(queue) false
#define close_ring(queue) (void)0
#define kernel_allows_uring() false
#define start_on_ring(queue, request) (void)0
#define await_ring(queue) (void)0
#endif

/* The choice of a backend. */

static const char *const backend_names[] = {"threads", "uring"};
static pthread_once_t chosen = PTHREAD_ONCE_INIT;
static ost_io_backend current;
static bool disobeyed;

static void choose(void) {
    const char *wanted = getenv("OPTSTATE_IO");
    const bool wants_threads = wanted && strcasecmp(wanted, backend_names[OST_BACKEND_THREADS]) == 0;
    current = !wants_threads && kernel_allows_uring() ? OST_BACKEND_URING : OST_BACKEND_THREADS;
    disobeyed = wanted && *wanted && strcasecmp(wanted, backend_names[current]) != 0;
}

static optstate_status check_backend(optstate_error *error) {
    pthread_once(&chosen, choose);
    if (disobeyed) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "OPTSTATE_IO names no I/O backend that this build and kernel offer. Unset it, or set it to %s",
                        current == OST_BACKEND_URING ? "uring or threads" : "threads");
    }
    return OPTSTATE_OK;
}

bool ost_queue_force(ost_io_backend backend) {
    pthread_once(&chosen, choose);
    if (backend == OST_BACKEND_URING && !kernel_allows_uring()) {
        return false;
    }
    current = backend;
    return true;
}

const char *optstate_io_backend(void) {
    pthread_once(&chosen, choose);
    return backend_names[current];
}

optstate_status optstate_runtime_check(optstate_error *error) {
    OST_TRY(ost_isa_check(error));
    return check_backend(error);
}

/* The queue. */

optstate_status ost_queue_create(int depth, ost_queue **queue, optstate_error *error) {
    OST_TRY(check_backend(error));
    ost_queue *made = ost_calloc(1, sizeof *made);
    OST_NEED(made, error);
    pthread_mutex_init(&made->lock, NULL);
    pthread_cond_init(&made->work_added, NULL);
    pthread_cond_init(&made->work_done, NULL);
    made->depth = OST_MAX(depth, 1);
    made->has_ring = current == OST_BACKEND_URING && open_ring(made);
    *queue = made;
    return OPTSTATE_OK;
}

static void await_progress(ost_queue *queue) {
    if (queue->has_ring) {
        await_ring(queue);
    } else {
        pthread_cond_wait(&queue->work_done, &queue->lock);
    }
}

void ost_queue_destroy(ost_queue *queue) {
    if (!queue) {
        return;
    }
    pthread_mutex_lock(&queue->lock);
    while (queue->pending > 0) {
        await_progress(queue);
    }
    queue->closing = true;
    pthread_cond_broadcast(&queue->work_added);
    pthread_mutex_unlock(&queue->lock);
    for (int i = 0; i < queue->thread_count; i++) {
        pthread_join(queue->threads[i], NULL);
    }
    if (queue->has_ring) {
        close_ring(queue);
    }
    pthread_cond_destroy(&queue->work_done);
    pthread_cond_destroy(&queue->work_added);
    pthread_mutex_destroy(&queue->lock);
    ost_free(queue);
}

void ost_queue_submit(ost_queue *queue, ost_io_request *request) {
    pthread_mutex_lock(&queue->lock);
    while (queue->pending >= queue->depth) {
        await_progress(queue);
    }
    request->pending = true;
    request->left_direct = false;
    request->done_bytes = 0;
    request->next = NULL;
    queue->pending++;
    if (queue->has_ring) {
        start_on_ring(queue, request);
    } else {
        start_on_thread(queue, request);
    }
    pthread_mutex_unlock(&queue->lock);
}

optstate_status ost_queue_wait(ost_queue *queue, const ost_io_request *request, optstate_error *error) {
    pthread_mutex_lock(&queue->lock);
    while (queue->pending > 0 && (!request || request->pending || queue->failure.status != OPTSTATE_OK)) {
        await_progress(queue);
    }
    const optstate_status status = queue->failure.status;
    if (status != OPTSTATE_OK && error) {
        *error = queue->failure;
    }
    pthread_mutex_unlock(&queue->lock);
    return status;
}

bool ost_file_set_direct(const ost_file *file, bool direct) {
    const int flags = fcntl(file->fd, F_GETFL);
    return flags >= 0 && fcntl(file->fd, F_SETFL, direct ? flags | O_DIRECT : flags & ~O_DIRECT) == 0;
}
