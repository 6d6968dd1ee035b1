/* The CRC-32 of what has been read from a file, kept run by run. With it a zip entry is checked after a transfer
 * without being read again, in whatever order and on whichever threads its parts went by. */
#ifndef OST_STATE_READ_LOG_H
#define OST_STATE_READ_LOG_H

#include <stdatomic.h>

#include "base/arena.h"
#include "base/buffer.h"

#define OST_ALL_READ 16

typedef struct ost_read_log ost_read_log;

typedef struct ost_read_run {
    uint64_t begin;
    uint64_t end;
    uint32_t crc32;
    uint64_t reach; /* the furthest end of this run and those that begin before it */
} ost_read_run;

/* Logs that share `runs_left` keep no more runs than that between them. NULL when memory runs out. */
ost_read_log *ost_read_log_create(ost_arena *arena, atomic_long *runs_left);
/* From any thread. */
void ost_read_log_add(ost_read_log *log, uint64_t offset, const void *data, size_t size);
/* What another process has read. A run that is empty stands for some that it did not keep. */
void ost_read_log_adopt(ost_read_log *log, ost_read_run run);
/* Each run as three varints, and then such an empty one if it is due. `tag` goes before each. */
void ost_read_log_encode(const ost_read_log *log, uint64_t tag, ost_buffer *out);
/* Ends the logging, and allows the look-ups. */
void ost_read_log_close(ost_read_log *log);

/* How much of [begin, end) was read, in coarse steps: 0 only if surely none, OST_ALL_READ only if surely all. */
int ost_read_log_share(const ost_read_log *log, uint64_t begin, uint64_t end);
/* The first run inside [begin, end), or an empty one at `end`. `log` may be NULL. */
ost_read_run ost_read_log_next(const ost_read_log *log, uint64_t begin, uint64_t end);

#endif
