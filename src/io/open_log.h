/* Which files of a folder a thread has opened for reading. It keeps a hash of each path, not the path. */
#ifndef OST_IO_OPEN_LOG_H
#define OST_IO_OPEN_LOG_H

#include "base/arena.h"

/* Start from {arena, folder}. */
typedef struct ost_open_log {
    ost_arena *arena;
    const char *folder;   /* only paths that start with this text are logged */
    const char *location; /* the same as an absolute path, for whoever lists it later; may be NULL */
    uint64_t *hashes;     /* an open-addressed set: of each path inside the folder, and of the folders on its way */
    size_t count;
    size_t capacity;
    bool failed; /* memory ran out */
} ost_open_log;

/* From now on this thread's opens go to `log`, or nowhere for NULL. Returns the log that it had, to be put back. */
ost_open_log *ost_open_log_swap(ost_open_log *log);
/* ost_file_open_read calls this. So does a reader, for a file that it will open later. */
void ost_open_log_note(const char *path);
/* Whether the file at `relative`, or anything under the folder there, was opened. */
bool ost_open_log_has(const ost_open_log *log, const char *relative);

#endif
