#include <inttypes.h>
#include <libdeflate.h>
#include <stdlib.h>
#include <zlib.h>

#include "base/alloc.h"
#include "base/cursor.h"
#include "codecs/zip.h"
#include "state/read_log.h"

#define FIRST_TAIL_BYTES (4 * OST_KIB)
#define LONGEST_TAIL_BYTES (OST_ZIP_END64_BYTES + OST_ZIP_LOCATOR_BYTES + OST_ZIP_END_BYTES + UINT16_MAX)
#define MAX_NAME_BYTES 4096
#define CHECK_BUFFER_BYTES (256 * OST_KIB)
#define BYTES_PER_CHECK (256 * OST_MIB)
/* Each check reads the whole directory, so a long one gets fewer checks. */
#define CHECKED_BYTES_PER_ENTRY (16 * OST_KIB)
#define MAX_DEFLATE_RATIO 1032

enum {
    METHOD_STORED = 0,
    METHOD_DEFLATED = 8,
    FLAG_ENCRYPTED = 1
};

#define ZIP_FAIL(zip, error, status, ...) \
    (ost_error_set(error, status, __VA_ARGS__), ost_error_prefix(error, "%s", (zip)->source->path), status)
#define DAMAGED(zip, error, ...) ZIP_FAIL(zip, error, OPTSTATE_CORRUPT, "the zip is damaged: " __VA_ARGS__)

static optstate_status read_at(const ost_zip *zip, uint64_t offset, void *data, size_t size, optstate_error *error) {
    if (!ost_range_fits(offset, size, zip->size)) {
        return DAMAGED(zip, error, "it points past its own end");
    }
    const uint64_t tail_offset = zip->size - zip->tail_bytes;
    if (zip->tail && offset >= tail_offset) {
        memcpy(data, zip->tail + (offset - tail_offset), size);
        return OPTSTATE_OK;
    }
    return ost_source_read(zip->reader, zip->source, zip->offset + offset, data, size, error);
}

static uint64_t field(const uint8_t *record, size_t offset, size_t width) {
    uint64_t number = 0;
    memcpy(&number, record + offset, width);
    return number;
}

/* Sets `end` to the end record if it lies within the last `wanted` bytes. */
static optstate_status search_tail(ost_zip *zip, size_t wanted, const uint8_t **end, optstate_error *error) {
    const size_t size = OST_MIN(wanted, zip->size);
    uint8_t *tail = OST_NEW(zip->arena, uint8_t, size);
    OST_NEED(tail, error);
    OST_TRY(read_at(zip, zip->size - size, tail, size, error));
    zip->tail = tail;
    zip->tail_bytes = size;
    for (size_t back = OST_ZIP_END_BYTES; back <= size && !*end; back++) {
        const uint8_t *record = tail + size - back;
        if (field(record, 0, 4) == OST_ZIP_END_SIGNATURE && field(record, 20, 2) <= back - OST_ZIP_END_BYTES) {
            *end = record;
        }
    }
    return OPTSTATE_OK;
}

static optstate_status find_directory(ost_zip *zip, uint64_t *bytes, uint64_t *count, optstate_error *error) {
    const uint8_t *end = NULL;
    OST_TRY(search_tail(zip, FIRST_TAIL_BYTES, &end, error));
    if (!end) {
        OST_TRY(search_tail(zip, LONGEST_TAIL_BYTES, &end, error));
    }
    if (!end) {
        return ZIP_FAIL(zip, error, OPTSTATE_CORRUPT,
                        "the zip is truncated: its %" PRIu64
                        " bytes do not end in a directory. A save, copy or "
                        "download was cut off",
                        zip->size);
    }
    *count = field(end, 10, 2);
    *bytes = field(end, 12, 4);
    zip->directory_offset = field(end, 16, 4);

    const uint64_t end_offset = zip->size - zip->tail_bytes + (uint64_t)(end - zip->tail);
    uint8_t record[OST_ZIP_END64_BYTES] = {0};
    if (end_offset >= OST_ZIP_LOCATOR_BYTES) {
        OST_TRY(read_at(zip, end_offset - OST_ZIP_LOCATOR_BYTES, record, OST_ZIP_LOCATOR_BYTES, error));
    }
    if (field(record, 0, 4) == OST_ZIP_LOCATOR_SIGNATURE) {
        OST_TRY(read_at(zip, field(record, 8, 8), record, OST_ZIP_END64_BYTES, error));
        if (field(record, 0, 4) != OST_ZIP_END64_SIGNATURE) {
            return DAMAGED(zip, error, "its ZIP64 end record is not where it should be");
        }
        *count = field(record, 32, 8);
        *bytes = field(record, 40, 8);
        zip->directory_offset = field(record, 48, 8);
    }
    if (!ost_range_fits(zip->directory_offset, *bytes, end_offset) || *count > *bytes / OST_ZIP_CENTRAL_BYTES) {
        return DAMAGED(zip, error, "its directory does not fit in it");
    }
    if (*bytes > OST_ZIP_MAX_DIRECTORY_BYTES) {
        return ZIP_FAIL(zip, error, OPTSTATE_UNSUPPORTED, "the zip's directory passes the limit of %" PRIu64 " MiB",
                        OST_ZIP_MAX_DIRECTORY_BYTES / OST_MIB);
    }
    return OPTSTATE_OK;
}

/* The ZIP64 field holds only the numbers that overflowed, in this order. */
static bool widen(ost_zip_entry *entry, ost_cursor extra) {
    while (ost_cursor_left(&extra) >= 4 && !extra.failed) {
        const uint64_t id = ost_cursor_uint(&extra, 2);
        const size_t size = ost_cursor_uint(&extra, 2);
        ost_cursor body = ost_cursor_over(ost_cursor_take(&extra, size), size);
        if (id == OST_ZIP_FIELD_ZIP64) {
            uint64_t *const numbers[] = {&entry->bytes, &entry->stored_bytes, &entry->header_offset};
            for (size_t i = 0; i < OST_COUNT_OF(numbers); i++) {
                *numbers[i] = *numbers[i] == UINT32_MAX ? ost_cursor_uint(&body, 8) : *numbers[i];
            }
            return !body.failed;
        }
    }
    return true;
}

static optstate_status parse_entry(ost_zip *zip, ost_cursor *directory, ost_zip_entry *entry, optstate_error *error) {
    const uint8_t *record = ost_cursor_take(directory, OST_ZIP_CENTRAL_BYTES);
    if (!record || field(record, 0, 4) != OST_ZIP_CENTRAL_SIGNATURE) {
        return DAMAGED(zip, error, "its directory has fewer entries than it says");
    }
    *entry = (ost_zip_entry){
        .flags = (uint16_t)field(record, 8, 2),
        .method = (uint16_t)field(record, 10, 2),
        .crc = (uint32_t)field(record, 16, 4),
        .stored_bytes = field(record, 20, 4),
        .bytes = field(record, 24, 4),
        .header_offset = field(record, 42, 4),
    };
    const size_t name_bytes = field(record, 28, 2);
    const size_t extra_bytes = field(record, 30, 2);
    const uint8_t *name = ost_cursor_take(directory, name_bytes + extra_bytes + field(record, 32, 2));
    if (!name || name_bytes > MAX_NAME_BYTES || memchr(name, 0, name_bytes) ||
        !widen(entry, ost_cursor_over(name + name_bytes, extra_bytes))) {
        return DAMAGED(zip, error, "an entry of its directory cannot be read");
    }
    OST_NEED(entry->name = ost_arena_copy(zip->arena, name, name_bytes), error);
    return OPTSTATE_OK;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const ost_zip_entry *)a)->name, ((const ost_zip_entry *)b)->name);
}

static int compare_pointees(const void *a, const void *b) {
    return compare_names(*(const void *const *)a, *(const void *const *)b);
}

/* qsort moves large items in the order of the permutation's cycles, which touches a new page for each. */
static bool sort_entries(ost_zip *zip) {
    const ost_zip_entry **order = OST_NEW(zip->arena, const ost_zip_entry *, zip->count);
    ost_zip_entry *sorted = OST_NEW(zip->arena, ost_zip_entry, zip->count);
    if (!order || !sorted) {
        return false;
    }
    for (size_t i = 0; i < zip->count; i++) {
        order[i] = &zip->entries[i];
    }
    qsort((void *)order, zip->count, sizeof *order, compare_pointees);
    for (size_t i = 0; i < zip->count; i++) {
        sorted[i] = *order[i];
    }
    zip->entries = sorted;
    return true;
}

optstate_status ost_zip_open(ost_zip *zip, optstate_error *error) {
    uint64_t bytes = 0;
    uint64_t count = 0;
    OST_TRY(find_directory(zip, &bytes, &count, error));
    uint8_t *data = OST_NEW(zip->arena, uint8_t, bytes);
    zip->entries = OST_NEW(zip->arena, ost_zip_entry, count);
    OST_NEED(data && zip->entries, error);
    OST_TRY(read_at(zip, zip->directory_offset, data, bytes, error));
    ost_cursor directory = ost_cursor_over(data, bytes);
    uint64_t stored_bytes = 0;
    for (zip->count = 0; zip->count < count; zip->count++) {
        ost_zip_entry *entry = &zip->entries[zip->count];
        OST_TRY(parse_entry(zip, &directory, entry, error));
        if (!ost_range_fits(stored_bytes, entry->stored_bytes, zip->directory_offset)) {
            return DAMAGED(zip, error, "its entries are larger than it is");
        }
        stored_bytes += entry->stored_bytes;
        zip->has_crcs |= entry->crc != 0;
    }
    OST_NEED(sort_entries(zip), error);
    for (size_t i = 1; i < zip->count; i++) {
        if (compare_names(&zip->entries[i - 1], &zip->entries[i]) == 0) {
            return DAMAGED(zip, error, "it has two entries named %s", zip->entries[i].name);
        }
    }
    return OPTSTATE_OK;
}

const ost_zip_entry *ost_zip_find(const ost_zip *zip, const char *name) {
    return bsearch(&(ost_zip_entry){.name = name}, zip->entries, zip->count, sizeof *zip->entries, compare_names);
}

/* Only the local header knows the padding before the data. */
optstate_status ost_zip_find_data(const ost_zip *zip, const ost_zip_entry *entry, uint64_t *offset,
                                  optstate_error *error) {
    uint8_t header[OST_ZIP_LOCAL_BYTES + MAX_NAME_BYTES];
    const size_t name_bytes = strlen(entry->name);
    OST_TRY(read_at(zip, entry->header_offset, header, OST_ZIP_LOCAL_BYTES + name_bytes, error));
    *offset = entry->header_offset + OST_ZIP_LOCAL_BYTES + name_bytes + field(header, 28, 2);
    if (field(header, 0, 4) != OST_ZIP_LOCAL_SIGNATURE || field(header, 26, 2) != name_bytes ||
        memcmp(header + OST_ZIP_LOCAL_BYTES, entry->name, name_bytes) != 0 ||
        !ost_range_fits(*offset, entry->stored_bytes, zip->directory_offset)) {
        return DAMAGED(zip, error, "the entry %s is not where its directory says", entry->name);
    }
    *offset += zip->offset;
    return OPTSTATE_OK;
}

optstate_status ost_zip_locate(const ost_zip *zip, ost_arena *lasting, const ost_zip_entry *entry,
                               const ost_source **source, uint64_t *offset, optstate_error *error) {
    if (entry->flags & FLAG_ENCRYPTED || (entry->method != METHOD_STORED && entry->method != METHOD_DEFLATED)) {
        return ZIP_FAIL(zip, error, OPTSTATE_UNSUPPORTED,
                        "the entry %s is encrypted, or compressed by another method than deflate. Unpack the zip, and "
                        "pack it again with `zip -0`",
                        entry->name);
    }
    if (entry->method == METHOD_STORED ? entry->bytes != entry->stored_bytes
                                       : entry->bytes / MAX_DEFLATE_RATIO > entry->stored_bytes) {
        return DAMAGED(zip, error, "the two sizes of the entry %s do not agree", entry->name);
    }
    *source = zip->source;
    OST_TRY(ost_zip_find_data(zip, entry, offset, error));
    if (entry->method == METHOD_DEFLATED) {
        OST_NEED(*source = ost_inflate_source(lasting, zip->source, *offset, entry->stored_bytes, entry->bytes), error);
        *offset = 0;
    }
    return OPTSTATE_OK;
}

/* The CRC of the bytes [at, end), of which only those are read that the source's log does not have. */
static optstate_status crc_of(const ost_zip *zip, const ost_source *source, uint64_t at, uint64_t end,
                              ost_progress *progress, uint32_t *crc, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    void *buffer = ost_malloc(OST_MIN(end - at, CHECK_BUFFER_BYTES));
    OST_NEED(buffer, error);
    while (at < end) {
        const ost_read_run known = ost_read_log_next(source->log, at, end);
        for (size_t size; at < known.begin; at += size) {
            size = OST_MIN(known.begin - at, CHECK_BUFFER_BYTES);
            OST_TRY_CLEANUP(ost_source_read(zip->reader, source, at, buffer, size, error));
            *crc = libdeflate_crc32(*crc, buffer, size);
            OST_TRY_CLEANUP(ost_progress_add(progress, size, error));
        }
        *crc = (uint32_t)crc32_combine(*crc, known.crc32, (z_off_t)(known.end - known.begin));
        at = known.end;
    }
cleanup:
    ost_free(buffer);
    return status;
}

optstate_status ost_zip_check_entry(const ost_zip *zip, const ost_zip_entry *entry, ost_progress *progress,
                                    optstate_error *error) {
    ost_arena scratch = {0};
    const ost_source *source = NULL;
    uint64_t offset = 0;
    uint32_t crc = 0;
    optstate_status status = OPTSTATE_OK;
    OST_TRY_CLEANUP(ost_zip_locate(zip, &scratch, entry, &source, &offset, error));
    OST_TRY_CLEANUP(crc_of(zip, source, offset, offset + entry->bytes, progress, &crc, error));
    if (zip->has_crcs && crc != entry->crc) {
        status = DAMAGED(zip, error, "the entry %s, at byte %" PRIu64 ", has the CRC %08x, and its checksum says %08x",
                         entry->name, zip->offset + entry->header_offset, crc, entry->crc);
    }
cleanup:
    ost_arena_release(&scratch);
    return status;
}

/* A check reads the directory anew, so that thousands of open archives cost no memory for their entries. */
typedef struct crc_check {
    ost_crc_group group;
    ost_check check;
    uint64_t offset;
    uint64_t size;
    size_t first;
} crc_check;

/* What to do with a check's entries: weigh them if there is a place for the shares, or else test them. */
typedef struct entry_work {
    int64_t *shares;
    const int64_t *chosen; /* NULL for all */
    ost_progress *progress;
} entry_work;

static optstate_status visit_entries(const crc_check *check, ost_source_reader *reader, entry_work work,
                                     optstate_error *error) {
    ost_arena arena = {0};
    ost_zip zip = {&arena, reader, check->group.source, check->offset, check->size};
    ost_read_ahead ahead;
    optstate_status status;
    OST_TRY_CLEANUP(ost_source_read_ahead(reader, zip.source, zip.offset, zip.size, &ahead, error));
    OST_TRY_CLEANUP(ost_zip_open(&zip, error));
    for (size_t i = 0; i < check->group.count && check->first + i < zip.count; i++) {
        const ost_zip_entry *entry = &zip.entries[check->first + i];
        if (work.shares) {
            uint64_t offset;
            OST_TRY_CLEANUP(ost_zip_find_data(&zip, entry, &offset, error));
            work.shares[i] = ost_read_log_share(zip.source->log, offset, offset + entry->stored_bytes);
        } else if (!work.chosen || work.chosen[i]) {
            OST_TRY_CLEANUP(ost_zip_check_entry(&zip, entry, work.progress, error));
        }
    }
cleanup:
    reader->ahead = NULL;
    ost_arena_release(&arena);
    return status;
}

static optstate_status test_all(const void *context, ost_progress *progress, optstate_error *error) {
    ost_source_reader reader = {0};
    const optstate_status status = visit_entries(context, &reader, (entry_work){.progress = progress}, error);
    ost_source_reader_close(&reader);
    return status;
}

static optstate_status test_chosen(const ost_crc_group *group, ost_source_reader *reader, const int64_t *chosen,
                                   optstate_error *error) {
    return visit_entries((const crc_check *)group, reader, (entry_work){.chosen = chosen}, error);
}

static optstate_status weigh(const ost_crc_group *group, ost_source_reader *reader, int64_t *shares,
                             optstate_error *error) {
    const crc_check *check = (const crc_check *)group;
    const bool was_read = ost_read_log_share(group->source->log, check->offset, check->offset + check->size) > 0;
    return was_read ? visit_entries(check, reader, (entry_work){.shares = shares}, error) : OPTSTATE_OK;
}

bool ost_zip_starts_with(const ost_crc_group *group, uint64_t *offset, uint64_t *size) {
    const crc_check *check = (const crc_check *)group;
    *offset = check->offset;
    *size = check->size;
    return check->first == 0;
}

optstate_status ost_zip_checks(const ost_zip *zip, ost_arena *lasting, ost_check **checks, optstate_error *error) {
    const uint64_t bytes_per_check = OST_MAX(BYTES_PER_CHECK, zip->count * CHECKED_BYTES_PER_ENTRY);
    *checks = NULL;
    for (size_t next = 0; zip->has_crcs && next < zip->count;) {
        crc_check *check = OST_NEW(lasting, crc_check, 1);
        OST_NEED(check, error);
        const uint64_t position = zip->offset + zip->entries[next].header_offset;
        *check = (crc_check){{(ost_source *)zip->source, position, 0, weigh, test_chosen},
                             {.run = test_all, .context = check, .next = *checks, .crcs = &check->group},
                             zip->offset,
                             zip->size,
                             next};
        for (; next < zip->count && check->check.bytes < bytes_per_check; next++, check->group.count++) {
            const ost_zip_entry *entry = &zip->entries[next];
            check->check.bytes += OST_MIN(entry->bytes, entry->stored_bytes * MAX_DEFLATE_RATIO);
        }
        *checks = &check->check;
    }
    return OPTSTATE_OK;
}
