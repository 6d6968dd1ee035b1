/* Reads and writes that run while the caller computes: on io_uring, or on threads where that is missing or refused.
 *
 * One thread at a time uses a queue, and none uses it across a fork. Requests run in any order. Short transfers and
 * EINTR are retried. The first failure is kept: no request starts after it, and every wait reports it, once nothing is
 * in flight any more.
 */
#ifndef OST_IO_QUEUE_H
#define OST_IO_QUEUE_H

#include "io/file.h"

/* Direct I/O needs addresses, offsets and sizes to be multiples of this. */
#define OST_DIRECT_ALIGNMENT 4096

typedef enum ost_io_backend {
    OST_BACKEND_THREADS,
    OST_BACKEND_URING,
} ost_io_backend;

/* The caller's, and borrowed with its file and data from ost_queue_submit until a wait for it returns. */
typedef struct ost_io_request {
    const ost_file *file;
    uint64_t offset;
    void *data;
    size_t size;
    bool write;
    /* The rest is the queue's, and starts as zero. */
    bool pending;
    bool left_direct;
    size_t done_bytes;
    struct ost_io_request *next;
} ost_io_request;

typedef struct ost_queue ost_queue;

/* At most `depth` requests are in flight at once. */
OST_FALLIBLE ost_queue_create(int depth, ost_queue **queue, optstate_error *error);
/* Waits for what was submitted. */
void ost_queue_destroy(ost_queue *queue);
/* May wait for room. Errors are left for the waits. */
void ost_queue_submit(ost_queue *queue, ost_io_request *request);
/* Waits for one request, which need not have been submitted, or with NULL for all. A file that ends before a read does
 * is OPTSTATE_CORRUPT. */
OST_FALLIBLE ost_queue_wait(ost_queue *queue, const ost_io_request *request, optstate_error *error);

/* Makes the file's transfers bypass the page cache, or use it again. False where the file system refuses. If it refuses
 * only a request, such as a misaligned one, the queue turns direct I/O off for that file and goes on. */
bool ost_file_set_direct(const ost_file *file, bool direct);

/* For tests. Returns false, and changes nothing, if this machine lacks the backend. */
bool ost_queue_force(ost_io_backend backend);

#endif
