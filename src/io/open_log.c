#include "io/open_log.h"

#include <string.h>

#include "base/hash.h"
#include "base/text.h"

static _Thread_local ost_open_log *current;

ost_open_log *ost_open_log_swap(ost_open_log *log) {
    ost_open_log *previous = current;
    current = log;
    return previous;
}

/* Takes the next component of `path` into `hash`, which is never 0 after that. False at the path's end. */
static bool hash_component(const char **path, uint64_t *hash) {
    while (**path == '/' || ost_starts_with(*path, "./")) {
        ++*path;
    }
    const size_t size = strcspn(*path, "/");
    *hash = size ? ost_hash(*path, size, *hash) | 1 : *hash;
    *path += size;
    return size > 0;
}

static uint64_t *slot_of(const ost_open_log *log, uint64_t hash) {
    size_t at = (hash >> 1) % log->capacity;
    while (log->hashes[at] && log->hashes[at] != hash) {
        at = (at + 1) % log->capacity;
    }
    return &log->hashes[at];
}

static bool make_room(ost_open_log *log) {
    if (4 * log->count < 3 * log->capacity) {
        return true;
    }
    ost_open_log larger = *log;
    larger.capacity = log->capacity ? 2 * log->capacity : 64;
    larger.hashes = OST_NEW(log->arena, uint64_t, larger.capacity);
    if (!larger.hashes) {
        return false;
    }
    for (size_t i = 0; i < log->capacity; i++) {
        *slot_of(&larger, log->hashes[i]) = log->hashes[i];
    }
    *log = larger;
    return true;
}

void ost_open_log_note(const char *path) {
    ost_open_log *log = current;
    if (!log || !ost_starts_with(path, log->folder)) {
        return;
    }
    path += strlen(log->folder);
    for (uint64_t hash = 0; !log->failed && hash_component(&path, &hash);) {
        log->failed = !make_room(log);
        if (!log->failed && !*slot_of(log, hash)) {
            *slot_of(log, hash) = hash;
            log->count++;
        }
    }
}

bool ost_open_log_has(const ost_open_log *log, const char *relative) {
    uint64_t hash = 0;
    while (hash_component(&relative, &hash)) {
    }
    return log->count && *slot_of(log, hash);
}
