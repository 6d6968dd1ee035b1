#include "formats/native/sections.h"

#include <inttypes.h>

#include "base/checked.h"
#include "base/hash.h"

#define MUST_UNDERSTAND 1
#define WAY_OUT "restore it from a copy, or use an earlier checkpoint"

typedef struct preamble {
    char magic[8];
    uint32_t version;
    uint32_t section_count;
    optstate_save_id id;
} preamble;

_Static_assert(sizeof(preamble) == 32 && sizeof(ost_section) == 32, "these are stored as they are");

static const char *const TAGS[OST_SECTION_COUNT] = {"INFO", "FILE", "TREE", "INDX", "PIEC"};

static uint64_t header_bytes(uint64_t section_count) {
    return sizeof(preamble) + section_count * sizeof(ost_section) + sizeof(uint64_t);
}

void ost_sections_write(ost_buffer *out, const optstate_save_id *id, uint32_t version, const ost_buffer *contents) {
    preamble start = {.version = version, .section_count = OST_SECTION_COUNT, .id = *id};
    memcpy(start.magic, OST_NATIVE_MAGIC, sizeof start.magic);
    ost_buffer_append(out, &start, sizeof start);
    uint64_t offset = header_bytes(OST_SECTION_COUNT);
    for (int i = 0; i < OST_SECTION_COUNT; i++) {
        ost_section section = {
            .flags = MUST_UNDERSTAND, offset, contents[i].size, ost_hash(contents[i].data, contents[i].size, 0)};
        memcpy(section.tag, TAGS[i], sizeof section.tag);
        ost_buffer_append(out, &section, sizeof section);
        offset += section.size;
        out->failed |= contents[i].failed;
    }
    ost_buffer_uint(out, ost_hash(out->data, out->size, 0), sizeof(uint64_t));
    for (int i = 0; i < OST_SECTION_COUNT; i++) {
        ost_buffer_append(out, contents[i].data, contents[i].size);
    }
}

static optstate_status compare_digests(const char *path, uint64_t found, uint64_t expected, optstate_error *error) {
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
    expected = found; /* or a fuzzer would never get past the first checksum */
#endif
    if (found != expected) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: damaged: its metadata does not match its checksum; " WAY_OUT,
                        path);
    }
    return OPTSTATE_OK;
}

optstate_status ost_check_digest(const char *path, const void *data, size_t size, uint64_t digest,
                                 optstate_error *error) {
    return compare_digests(path, ost_hash(data, size, 0), digest, error);
}

static optstate_status read_part(const void *file, uint64_t offset, void *data, size_t size, optstate_error *error) {
    return ost_file_read(file, offset, data, size, error);
}

optstate_status ost_check_head(const char *path, const ost_file *file, uint64_t size, uint64_t digest,
                               optstate_error *error) {
    uint64_t found = 0;
    OST_TRY(ost_hash_parts(read_part, file, size, &found, error));
    return compare_digests(path, found, digest, error);
}

static optstate_status check_table(ost_sections *sections, uint64_t file_bytes, optstate_error *error) {
    const char *path = sections->file.path;
    uint64_t end = header_bytes(sections->count);
    for (uint32_t i = 0; i < sections->count; i++) {
        const ost_section *section = &sections->table[i];
        if (section->offset != end || !OST_CHECKED_ADD(end, section->size, &end)) {
            return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: damaged: its sections do not follow each other; " WAY_OUT,
                            path);
        }
        int known = 0;
        while (known < OST_SECTION_COUNT && memcmp(section->tag, TAGS[known], sizeof section->tag) != 0) {
            known++;
        }
        if (known < OST_SECTION_COUNT) {
            sections->known[known] = section;
        } else if (section->flags & MUST_UNDERSTAND) {
            return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                            "%s: it needs the feature '%.4s', which optstate " OPTSTATE_VERSION
                            " lacks; upgrade optstate",
                            path, section->tag);
        }
    }
    if (end != file_bytes) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: %s: it has %" PRIu64 " bytes, not %" PRIu64 "; " WAY_OUT, path,
                        file_bytes < end ? "truncated" : "damaged", file_bytes, end);
    }
    for (int known = 0; known < OST_SECTION_COUNT; known++) {
        if (!sections->known[known]) {
            return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: damaged: it has no section %s; " WAY_OUT, path, TAGS[known]);
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_sections_open(const char *path, ost_sections *sections, optstate_error *error) {
    *sections = (ost_sections){0};
    ost_file_info info = {0};
    OST_TRY(ost_file_open_read(path, &sections->file, &info, error));
    uint8_t header[sizeof(preamble) + sizeof sections->table + sizeof(uint64_t)];
    preamble start;
    OST_TRY(ost_file_read(&sections->file, 0, header, sizeof start, error));
    memcpy(&start, header, sizeof start);
    if (memcmp(start.magic, OST_NATIVE_MAGIC, sizeof start.magic) != 0 || start.section_count > OST_MOST_SECTIONS) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: damaged: it does not start as a manifest does; " WAY_OUT, path);
    }
    const size_t table_bytes = start.section_count * sizeof(ost_section);
    uint64_t digest;
    OST_TRY(ost_file_read(&sections->file, sizeof start, header + sizeof start, table_bytes + sizeof digest, error));
    memcpy(&digest, header + sizeof start + table_bytes, sizeof digest);
    OST_TRY(ost_check_digest(path, header, sizeof start + table_bytes, digest, error));
    if (start.version != OST_PLAIN_VERSION && start.version != OST_COMPRESSED_VERSION) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "%s: it has format version %" PRIu32 ", and optstate " OPTSTATE_VERSION
                        " reads up to version %d; upgrade optstate",
                        path, start.version, OST_COMPRESSED_VERSION);
    }
    sections->id = start.id;
    sections->version = start.version;
    sections->count = start.section_count;
    memcpy(sections->table, header + sizeof start, table_bytes);
    return check_table(sections, info.size, error);
}

optstate_status ost_section_read(ost_arena *arena, const ost_sections *sections, const ost_section *section,
                                 ost_cursor *contents, optstate_error *error) {
    void *data = ost_arena_alloc(arena, section->size, 1);
    OST_NEED(data, error);
    OST_TRY(ost_file_read(&sections->file, section->offset, data, section->size, error));
    *contents = ost_cursor_over(data, section->size);
    return ost_check_digest(sections->file.path, data, section->size, section->digest, error);
}
