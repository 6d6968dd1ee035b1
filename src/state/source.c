#include "state/source.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <string.h>

#include "base/alloc.h"
#include "base/checked.h"
#include "io/folder.h"
#include "state/read_log.h"

/* Joining column shards reads from each of their files in turn, so a reader may keep many open. Beyond its own it
 * borrows from a stock that all readers share, which keeps 32 threads well below a limit of 256 files. */
#define OWN_SLOTS 2
static atomic_int spare_slots = 64;

static ost_source *keep(ost_arena *arena, ost_source contents) {
    ost_source *source = OST_NEW(arena, ost_source, 1);
    if (source) {
        *source = contents;
    }
    return source;
}

optstate_status ost_source_file(ost_arena *arena, const char *path, ost_source **source, optstate_error *error) {
    const char *copy = ost_arena_strdup(arena, path);
    OST_NEED(copy, error);
    ost_file file;
    ost_file_info info = {0};
    OST_TRY(ost_file_open_read(copy, &file, &info, error));
    const optstate_store *store = file.store;
    ost_file_close(&file);
    const char *location = NULL;
    OST_TRY(ost_path_absolute(arena, copy, &location, error));
    *source = keep(arena, (ost_source){OST_SOURCE_FILE, copy, info.size, location, .seen = info, .store = store});
    OST_NEED(*source, error);
    return OPTSTATE_OK;
}

ost_source *ost_source_memory(ost_arena *arena, const char *label, const void *memory, uint64_t size) {
    return keep(arena, (ost_source){OST_SOURCE_MEMORY, label, size, .memory = memory});
}

ost_source *ost_source_stream(ost_arena *arena, const char *label, const optstate_stream *stream, uint64_t size) {
    return keep(arena, (ost_source){OST_SOURCE_STREAM, label, size, .stream = *stream});
}

static optstate_status open_file(const ost_source *source, ost_file *file, optstate_error *error) {
    ost_file_info now = {0};
    optstate_status status = ost_file_open_read(source->location ? source->location : source->path, file, &now, error);
    file->path = source->path;
    if (source->check_opened && (status == OPTSTATE_OK || status == OPTSTATE_CORRUPT)) {
        const optstate_status verdict = source->check_opened(source, status == OPTSTATE_OK ? file : NULL, error);
        status = verdict == OPTSTATE_OK ? status : verdict;
    }
    /* Inode numbers are left out: FUSE mounts of object stores do not keep them. */
    if (status == OPTSTATE_OK && source->seen.exists &&
        (now.size != source->seen.size || now.stamp != source->seen.stamp)) {
        status = OST_FAIL(error, OPTSTATE_IO,
                          "%s: the file changed after the checkpoint was opened; wait for its writer and open it again",
                          source->path);
    }
    if (status != OPTSTATE_OK) {
        ost_file_close(file);
    }
    return status;
}

static unsigned choose_slot(ost_source_reader *reader) {
    const unsigned slots = OWN_SLOTS + reader->borrowed_slots;
    if (reader->next == slots && slots < OST_OPEN_FILES) {
        if (spare_slots-- > 0) {
            reader->borrowed_slots++;
            return reader->next++;
        }
        spare_slots++;
    }
    reader->next %= slots;
    return reader->next++;
}

ost_window *ost_source_window(ost_source_reader *reader) {
    return reader->window = reader->window ? reader->window : ost_calloc(1, sizeof *reader->window);
}

static optstate_status read_url(ost_source_reader *reader, const ost_source *source, uint64_t offset, void *data,
                                size_t size, optstate_error *error) {
    const ost_file file = ost_source_url(source);
    OST_NEED(ost_source_window(reader), error);
    const optstate_status status = ost_window_read(reader->window, &file, offset, data, size, error);
    return status == OPTSTATE_CORRUPT && source->check_opened ? source->check_opened(source, NULL, error) : status;
}

static optstate_status read_local(ost_source_reader *reader, const ost_source *source, uint64_t offset, void *data,
                                  size_t size, optstate_error *error) {
    unsigned slot = 0;
    while (slot < OST_OPEN_FILES && reader->sources[slot] != source) {
        slot++;
    }
    if (slot == OST_OPEN_FILES) {
        slot = choose_slot(reader);
        reader->sources[slot] = NULL;
        ost_file_close(&reader->files[slot]);
        OST_TRY(open_file(source, &reader->files[slot], error));
        ost_file_expect_long_reads(&reader->files[slot]);
        reader->sources[slot] = source;
    }
    return ost_file_read(&reader->files[slot], offset, data, size, error);
}

static optstate_status read_file(ost_source_reader *reader, const ost_source *source, uint64_t offset, void *data,
                                 size_t size, optstate_error *error) {
    OST_TRY(source->guard ? source->guard->admit(source->guard, reader, offset, offset + size, error) : OPTSTATE_OK);
    OST_TRY((source->store ? read_url : read_local)(reader, source, offset, data, size, error));
    if (source->log) {
        ost_read_log_add(source->log, offset, data, size);
    }
    return OPTSTATE_OK;
}

optstate_status ost_source_read(ost_source_reader *reader, const ost_source *source, uint64_t offset, void *data,
                                size_t size, optstate_error *error) {
    if (!ost_range_fits(offset, size, source->size)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s: truncated or damaged: %zu bytes at offset %" PRIu64 " are wanted, but it has %" PRIu64
                        "; restore it or copy it again",
                        source->path, size, offset, source->size);
    }
    if (size == 0) {
        return OPTSTATE_OK;
    }
    const ost_read_ahead *ahead = reader ? reader->ahead : NULL;
    if (ahead && ahead->source == source && offset >= ahead->offset &&
        ost_range_fits(offset - ahead->offset, size, ahead->size)) {
        memcpy(data, ahead->bytes + (offset - ahead->offset), size);
        return OPTSTATE_OK;
    }
    switch (source->kind) {
    case OST_SOURCE_FILE:
        return read_file(reader, source, offset, data, size, error);
    case OST_SOURCE_MEMORY:
        memcpy(data, (const char *)source->memory + offset, size);
        return OPTSTATE_OK;
    case OST_SOURCE_STREAM:
        return source->stream.read(source->stream.context, offset, data, size, error);
    case OST_SOURCE_ZEROS:
        memset(data, 0, size);
        return OPTSTATE_OK;
    case OST_SOURCE_TENSOR:
    case OST_SOURCE_COMPUTED:
        break;
    }
    return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s: a view can only be read as a tensor", source->path);
}

optstate_status ost_source_read_ahead(ost_source_reader *reader, const ost_source *source, uint64_t offset,
                                      uint64_t size, ost_read_ahead *ahead, optstate_error *error) {
    reader->ahead = NULL;
    ahead->source = source;
    ahead->offset = offset;
    ahead->size = OST_MIN(size, sizeof ahead->bytes);
    OST_TRY(ost_source_read(reader, source, offset, ahead->bytes, ahead->size, error));
    reader->ahead = ahead;
    return OPTSTATE_OK;
}

void ost_source_reader_close(ost_source_reader *reader) {
    for (unsigned slot = 0; slot < OST_OPEN_FILES; slot++) {
        ost_file_close(&reader->files[slot]);
    }
    if (reader->window) {
        ost_window_release(reader->window);
        ost_free(reader->window);
    }
    spare_slots += (int)reader->borrowed_slots;
    *reader = (ost_source_reader){0};
}
