/* The two forms of a torch.save file: where its pickle is, and where its storages are. */
#include <inttypes.h>
#include <string.h>

#include "base/alloc.h"
#include "base/pool.h"
#include "base/text.h"
#include "codecs/json.h"
#include "codecs/pickle_opcodes.h"
#include "codecs/torch_shards.h"
#include "codecs/torch_tensors.h"
#include "codecs/zip.h"

#define PICKLE_ENTRY "data.pkl"
#define MAX_CHECKED_PICKLE_BYTES (16 * OST_MIB)
/* A deflated pickle may take this much memory for each byte that it has in the file. */
#define MAX_MEMORY_PER_STORED_BYTE 1000

/* The number that the older form starts with, as a pickle has it. */
static const uint8_t legacy_magic[] = {PICKLE_LONG1, 10, 0x6c, 0xfc, 0x9c, 0x46, 0xf9, 0x20, 0x6a, 0xa8, 0x50, 0x19};
#define LEGACY_HEAD_BYTES (2 + 9 + sizeof legacy_magic) /* with the protocol and a frame */

static bool is_zip(const uint8_t *head, size_t size) {
    return size >= 4 && memcmp(head, "PK\3\4", 4) == 0;
}

static bool is_legacy(const uint8_t *head, size_t size) {
    return ost_pickle_has_magic(head, size) &&
           memmem(head, OST_MIN(size, LEGACY_HEAD_BYTES), legacy_magic, sizeof legacy_magic);
}

bool ost_torch_has_magic(const uint8_t *head, size_t size) {
    return is_zip(head, size) || is_legacy(head, size);
}

typedef struct reading {
    ost_arena *lasting;
    ost_arena *scratch;
    ost_pickle_graph graph;
    ost_torch_storages listed;
    ost_torch_file *file;
    ost_read_ahead ahead;
} reading;

#define FAIL(r, error, status, ...) OST_PICKLE_FAIL(&(r)->graph, error, status, __VA_ARGS__)
#define BIG_ENDIAN_FILE(r, error)        \
    FAIL(r, error, OPTSTATE_UNSUPPORTED, \
         "it was saved on a big-endian machine. Load it with PyTorch here, and save it again")

/* The folder is named after the file as it was saved, so the pickle is found by its own name: the outermost one. */
static const ost_zip_entry *find_pickle(const ost_zip *zip) {
    const ost_zip_entry *found = NULL;
    for (const ost_zip_entry *entry = zip->entries; entry < zip->entries + zip->count; entry++) {
        if ((ost_ends_with(entry->name, "/" PICKLE_ENTRY) || strcmp(entry->name, PICKLE_ENTRY) == 0) &&
            (!found || strlen(entry->name) < strlen(found->name))) {
            found = entry;
        }
    }
    return found;
}

static optstate_status check_byte_order(reading *r, const ost_zip *zip, const char *folder, optstate_error *error) {
    const char *name = ost_arena_printf(zip->arena, "%sbyteorder", folder);
    OST_NEED(name, error);
    const ost_zip_entry *entry = ost_zip_find(zip, name);
    /* It says "little" or "big". */
    return entry && entry->bytes == strlen("big") ? BIG_ENDIAN_FILE(r, error) : OPTSTATE_OK;
}

static optstate_status locate_entries(reading *r, const ost_zip *zip, const char *folder, optstate_error *error) {
    for (size_t i = 0; i < r->listed.keys->count; i++) {
        ost_torch_storage *storage = &r->listed.storages[i];
        storage->source = zip->source;
        if (!storage->bytes) {
            continue;
        }
        const char *name = ost_arena_printf(zip->arena, "%sdata/%s", folder, r->listed.keys->keys[i]->text);
        OST_NEED(name, error);
        const ost_zip_entry *entry = ost_zip_find(zip, name);
        if (!entry) {
            return FAIL(r, error, OPTSTATE_CORRUPT, "the zip lacks the entry %s, which holds a tensor", name);
        }
        if (entry->bytes != storage->bytes) {
            return FAIL(r, error, OPTSTATE_CORRUPT, "the entry %s has %" PRIu64 " bytes, and its tensor needs %" PRIu64,
                        name, entry->bytes, storage->bytes);
        }
        OST_TRY(ost_zip_locate(zip, r->lasting, entry, &storage->source, &storage->byte_offset, error));
    }
    return OPTSTATE_OK;
}

static optstate_status read_record(reading *r, const ost_zip *zip, const char *folder, optstate_error *error) {
    const char *name = ost_arena_printf(zip->arena, "%s" OST_TORCH_RECORD_ENTRY, folder);
    OST_NEED(name, error);
    const ost_zip_entry *entry = ost_zip_find(zip, name);
    if (!entry) {
        return OPTSTATE_OK;
    }
    if (entry->bytes > OST_JSON_MAX_BYTES) {
        return FAIL(r, error, OPTSTATE_CORRUPT, "the entry %s is larger than any that optstate writes", name);
    }
    const ost_source *source = NULL;
    uint64_t start = 0;
    OST_TRY(zip->has_crcs ? ost_zip_check_entry(zip, entry, NULL, error) : OPTSTATE_OK);
    OST_TRY(ost_zip_locate(zip, r->lasting, entry, &source, &start, error));
    char *text = OST_NEW(zip->arena, char, entry->bytes + 1);
    OST_NEED(text, error);
    OST_TRY(ost_source_read(zip->reader, source, start, text, entry->bytes, error));
    const optstate_status status = ost_json_parse(r->lasting, text, entry->bytes, &r->file->record, error);
    if (status != OPTSTATE_OK) {
        ost_error_prefix(error, "%s: %s", zip->source->path, name);
    }
    return status;
}

static optstate_status read_zip(reading *r, uint64_t offset, uint64_t size, optstate_error *error) {
    ost_zip zip = {r->graph.arena, r->graph.reader, r->graph.source, offset, size};
    OST_TRY(ost_zip_open(&zip, error));
    const ost_zip_entry *pickle = find_pickle(&zip);
    if (!pickle) {
        return FAIL(r, error, OPTSTATE_CORRUPT,
                    "this zip has no " PICKLE_ENTRY
                    ", so it is damaged or not from torch.save. If it holds a checkpoint's files, unpack it");
    }
    const char *folder = ost_arena_copy(zip.arena, pickle->name, strlen(pickle->name) - strlen(PICKLE_ENTRY));
    OST_NEED(folder, error);
    OST_TRY(check_byte_order(r, &zip, folder, error));
    OST_TRY(read_record(r, &zip, folder, error));
    /* A flipped bit here would change a shape or a learning rate, and the check costs little. */
    if (zip.has_crcs && pickle->bytes <= MAX_CHECKED_PICKLE_BYTES) {
        OST_TRY(ost_zip_check_entry(&zip, pickle, NULL, error));
    }
    uint64_t start = 0;
    OST_TRY(ost_zip_locate(&zip, r->lasting, pickle, &r->graph.source, &start, error));
    r->graph.max_bytes = OST_PICKLE_FREE_BYTES + MAX_MEMORY_PER_STORED_BYTE * pickle->stored_bytes;
    OST_TRY(ost_pickle_parse(&r->graph, start, start + pickle->bytes, error));
    OST_TRY(ost_torch_list_storages(&r->graph, r->scratch, &r->listed, error));
    OST_TRY(locate_entries(r, &zip, folder, error));
    return ost_zip_checks(&zip, r->lasting, &r->file->checks, error);
}

/* Each listed storage follows in turn: its count of elements, then its bytes. */
static optstate_status locate_runs(reading *r, const ost_node *keys, uint64_t at, uint64_t end, optstate_error *error) {
    const ost_source *source = r->graph.source;
    const ost_value *named = r->listed.keys;
    if (ost_node_count(keys) != named->count) {
        return FAIL(r, error, OPTSTATE_CORRUPT, "it lists %zu storages, and its tensors need %u", ost_node_count(keys),
                    named->count);
    }
    for (size_t i = 0; i < named->count; i++) {
        const char *key = ost_node_text(keys->items[i]);
        const int64_t index =
            ost_map_index(named, &(ost_value){.kind = OPTSTATE_STRING, .text = key, .size = strlen(key)});
        if (index < 0 || r->listed.storages[index].source) {
            return FAIL(r, error, OPTSTATE_CORRUPT, "its list of storages is damaged at \"%s\"", key);
        }
        ost_torch_storage *storage = &r->listed.storages[index];
        uint64_t elems = 0;
        if (!ost_range_fits(at, sizeof elems + storage->bytes, end)) {
            return FAIL(r, error, OPTSTATE_CORRUPT,
                        "it is truncated: it ends at byte %" PRIu64
                        ", inside its tensors. A save, copy or download was cut off",
                        end);
        }
        OST_TRY(ost_source_read(r->graph.reader, source, at, &elems, sizeof elems, error));
        if (elems != storage->bytes / (uint64_t)named->items[index]->integer) {
            return FAIL(r, error, OPTSTATE_CORRUPT,
                        "it is damaged: the storage at byte %" PRIu64 " has another size than its tensor needs", at);
        }
        storage->source = source;
        storage->byte_offset = at + sizeof elems;
        at = storage->byte_offset + storage->bytes;
    }
    return OPTSTATE_OK;
}

/* Five pickles: the magic number, a version, facts about the machine, the object and the keys of its storages. */
static optstate_status read_legacy(reading *r, uint64_t offset, uint64_t end, optstate_error *error) {
    ost_pickle_graph side = r->graph;
    side.end = offset;
    for (int i = 0; i < 3; i++) {
        OST_TRY(ost_pickle_parse(&side, side.end, end, error));
    }
    const ost_node *is_little = ost_node_get(side.root, "little_endian");
    if (ost_node_is(is_little, OST_NODE_BOOLEAN) && !is_little->integer) {
        return BIG_ENDIAN_FILE(r, error);
    }
    OST_TRY(ost_pickle_parse(&r->graph, side.end, end, error));
    OST_TRY(ost_pickle_parse(&side, r->graph.end, end, error));
    OST_TRY(ost_torch_list_storages(&r->graph, r->scratch, &r->listed, error));
    return locate_runs(r, side.root, side.end, end, error);
}

static optstate_status read_either(reading *r, uint64_t offset, uint64_t size, optstate_error *error) {
    const ost_source *source = r->graph.source;
    if (!ost_range_fits(offset, size, source->size)) {
        return FAIL(r, error, OPTSTATE_CORRUPT,
                    "it is truncated: it has %" PRIu64 " bytes, and %" PRIu64 " are needed from byte %" PRIu64,
                    source->size, size, offset);
    }
    OST_TRY(ost_source_read_ahead(r->graph.reader, source, offset, size, &r->ahead, error));
    uint8_t head[LEGACY_HEAD_BYTES];
    const size_t head_bytes = OST_MIN(size, sizeof head);
    OST_TRY(ost_source_read(r->graph.reader, source, offset, head, head_bytes, error));
    if (is_zip(head, head_bytes)) {
        OST_TRY(read_zip(r, offset, size, error));
    } else if (is_legacy(head, head_bytes)) {
        OST_TRY(read_legacy(r, offset, offset + size, error));
    } else if (size < sizeof head) {
        return FAIL(r, error, OPTSTATE_CORRUPT, "it is %s. A save, copy or download was cut off",
                    size ? "truncated" : "empty");
    } else {
        return FAIL(r, error, OPTSTATE_CORRUPT,
                    "what starts at byte %" PRIu64 " is damaged, or was not written by torch.save", offset);
    }
    return ost_torch_build(&r->graph, r->lasting, r->scratch, r->file, error);
}

static optstate_status read_range(ost_arena *lasting, ost_arena *scratch, ost_source_reader *reader,
                                  const ost_torch_range *range, bool joins_shards, ost_torch_file *file,
                                  optstate_error *error) {
    const ost_source *source = range->source;
    ost_arena nodes = {0};
    reading r = {lasting, scratch, {.arena = &nodes, .reader = reader, .source = source}, .file = file};
    *file = (ost_torch_file){.path = source->path, .joins_shards = joins_shards};
    const optstate_status status = read_either(&r, range->offset, range->size, error);
    if (status != OPTSTATE_OK) {
        *file = (ost_torch_file){.path = source->path};
    }
    reader->ahead = NULL;
    ost_arena_release(&nodes);
    return status;
}

optstate_status ost_torch_read(ost_arena *lasting, ost_arena *scratch, const ost_source *source, uint64_t offset,
                               uint64_t size, ost_torch_file *file, optstate_error *error) {
    ost_source_reader reader = {0};
    const ost_torch_range range = {source, offset, size};
    const optstate_status status = read_range(lasting, scratch, &reader, &range, false, file, error);
    ost_source_reader_close(&reader);
    return status;
}

optstate_status ost_torch_register(ost_state *state, const ost_torch_file *file, optstate_error *error) {
    state->rank_file = file->is_part && !state->rank_file ? file->path : state->rank_file;
    for (const ost_check *check = file->checks; check; check = check->next) {
        OST_TRY(ost_state_add_check(state, check, error));
    }
    return file->warning ? ost_state_warn(state, error, "%s", file->warning) : OPTSTATE_OK;
}

/* A distributed checkpoint has thousands of ranges in a few files, so a thread keeps its reader for all of them. */
typedef struct worker {
    ost_arena lasting;
    ost_arena scratch;
    ost_source_reader reader;
} worker;

typedef struct loading {
    const ost_torch_range *ranges;
    ost_torch_file *files;
    bool joins_shards;
    worker *workers;
} loading;

static optstate_status load_task(void *context, size_t task, int thread, optstate_error *error) {
    const loading *job = context;
    worker *own = &job->workers[thread];
    return read_range(&own->lasting, &own->scratch, &own->reader, &job->ranges[task], job->joins_shards,
                      &job->files[task], error);
}

static optstate_status load_ranges(ost_state *state, ost_arena *scratch, const ost_torch_range *ranges, size_t count,
                                   bool joins_shards, ost_torch_file *files, optstate_error *error) {
    /* Each thread holds files open, and a process may be allowed few. */
    const int threads = count && ranges->source->store ? OST_REQUESTS_AT_ONCE : OST_MIN(ost_pool_threads(0), 32);
    loading job = {ranges, files, joins_shards, ost_calloc((size_t)threads, sizeof *job.workers)};
    OST_NEED(job.workers, error);
    optstate_status status = ost_pool_run(threads, count, load_task, &job, error);
    for (worker *own = job.workers; own < job.workers + threads; own++) {
        ost_source_reader_close(&own->reader);
        ost_arena_adopt(&state->arena, &own->lasting);
        ost_arena_adopt(scratch, &own->scratch);
    }
    ost_free(job.workers);
    for (size_t i = 0; i < count && status == OPTSTATE_OK; i++) {
        status = ost_torch_register(state, &files[i], error);
    }
    return status;
}

optstate_status ost_torch_load_ranges(ost_state *state, ost_arena *scratch, const ost_torch_range *ranges, size_t count,
                                      ost_torch_file *files, optstate_error *error) {
    return load_ranges(state, scratch, ranges, count, false, files, error);
}

static optstate_status load_paths(ost_state *state, ost_arena *scratch, const char *const *paths, size_t count,
                                  bool joins_shards, ost_torch_file *files, optstate_error *error) {
    ost_torch_range *ranges = OST_NEW(scratch, ost_torch_range, count);
    OST_NEED(ranges, error);
    for (size_t i = 0; i < count; i++) {
        ost_source *source = NULL;
        OST_NEED(paths[i], error);
        OST_TRY(ost_source_file(&state->arena, paths[i], &source, error));
        ranges[i] = (ost_torch_range){source, 0, source->size};
    }
    return load_ranges(state, scratch, ranges, count, joins_shards, files, error);
}

optstate_status ost_torch_load_many(ost_state *state, ost_arena *scratch, const char *const *paths, size_t count,
                                    ost_torch_file *files, optstate_error *error) {
    return load_paths(state, scratch, paths, count, false, files, error);
}

optstate_status ost_torch_load_shards(ost_state *state, ost_arena *scratch, const char *const *paths, size_t count,
                                      ost_torch_file *files, optstate_error *error) {
    return load_paths(state, scratch, paths, count, true, files, error);
}

optstate_status ost_torch_load(ost_state *state, const char *path, ost_torch_file *file, optstate_error *error) {
    ost_source *source = NULL;
    OST_NEED(path, error);
    OST_TRY(ost_source_file(&state->arena, path, &source, error));
    OST_TRY(ost_torch_read(&state->arena, &state->arena, source, 0, source->size, file, error));
    return ost_torch_register(state, file, error);
}
