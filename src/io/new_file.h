/* Writing a new file in long ranges, from several threads.
 *
 * A large file on a disk bypasses the page cache, with several requests in flight: that is faster, and evicts nothing
 * of the training run's. Direct writes need whole pages, and not every file system lets them mix with buffered ones, so
 * the unaligned bytes at the ends of each range wait until all direct writes are done.
 */
#ifndef OST_IO_NEW_FILE_H
#define OST_IO_NEW_FILE_H

#include <pthread.h>

#include "base/checked.h"
#include "io/queue.h"

/* The most that ost_range_reserve gives at once. So much stays in a core's cache while it is filled and checksummed. */
#define OST_RANGE_STEP_BYTES (256 * OST_KIB)
#define OST_RANGE_SLOTS 4
#define OST_RANGE_MEMORY_BYTES (6 * OST_MIB)

/* Start from {path, size, PTHREAD_MUTEX_INITIALIZER}. The first range creates it; it must not exist. */
typedef struct ost_new_file {
    const char *path;
    uint64_t size;
    pthread_mutex_t lock;
    bool is_open_ended; /* `size` is only about right, and the last range ends the file */
    ost_file file;
    bool direct;
    struct ost_unaligned_tail *unaligned_tails;
} ost_new_file;

/* Call it once all ranges have ended. After it, `file` takes ordinary writes and the sync. */
OST_FALLIBLE ost_new_file_settle(ost_new_file *file, optstate_error *error);
/* Release the ranges first: they may still have requests in flight. */
void ost_new_file_close(ost_new_file *file);

/* One thread's buffers, for one range after another. Start from {0}. */
typedef struct ost_range {
    ost_new_file *target;
    uint64_t begin;
    uint64_t offset; /* in the file, of the current slot's first byte */
    size_t filled;
    char *slots;
    int slot;
    ost_queue *queue;
    ost_io_request requests[OST_RANGE_SLOTS];
} ost_range;

OST_FALLIBLE ost_range_begin(ost_range *range, ost_new_file *file, uint64_t offset, optstate_error *error);
/* Room for the range's next `size` bytes, which the caller fills before its next call. */
OST_FALLIBLE ost_range_reserve(ost_range *range, size_t size, char **room, optstate_error *error);
OST_FALLIBLE ost_range_append(ost_range *range, const void *data, size_t size, optstate_error *error);
OST_FALLIBLE ost_range_end(ost_range *range, optstate_error *error);
void ost_range_release(ost_range *range);

/* For tests: while set, every file is written as a large one on a disk is. */
void ost_new_file_force_direct(bool always);

#endif
