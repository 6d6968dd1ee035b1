/* Real checkpoints with one file replaced. Each is mirrored once, as folders of links, in a scratch folder. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "codecs/json.h"
#include "codecs/zip.h"
#include "io/folder.h"
#include "targets.h"

#define TESTS OST_SOURCE_DIR "/tests"
#define MAX_FILE_BYTES (16 * OST_MIB)

static ost_arena lasting;
static char scratch[4096];
static ost_value *checkpoints; /* from each mirrored file's name to the path that opens its checkpoint */
static optstate_error error;

static void require(optstate_status status) {
    fuzz_require(status, &error);
}

static void require_true(bool worked, const char *what) {
    require(worked ? OPTSTATE_OK : OST_FAIL(&error, OPTSTATE_IO, "%s", what));
}

static void remove_scratch(void) {
    require(ost_path_remove_tree(scratch, &error));
    ost_arena_release(&lasting);
}

const char *fuzz_scratch(void) {
    if (!scratch[0]) {
        const char *parent = getenv("TMPDIR");
        snprintf(scratch, sizeof scratch, "%s/optstate-fuzz-XXXXXX", parent ? parent : "/tmp");
        require_true(mkdtemp(scratch) && atexit(remove_scratch) == 0, scratch);
    }
    return scratch;
}

const char *fuzz_store(const char *name, const void *data, size_t size) {
    static char path[2 * sizeof scratch];
    snprintf(path, sizeof path, "%s/%s", fuzz_scratch(), name);
    require(ost_file_store(path, data, size, &error));
    return path;
}

/* `name` is relative to tests/. A folder with a case.json holds the checkpoint that it names. */
static void mirror(const char *name, ost_value *checkpoint) {
    const char *original = ost_path_join(&lasting, TESTS, name);
    const char *copy = ost_path_join(&lasting, fuzz_scratch(), name);
    ost_file_info info;
    ost_value *entries = NULL;
    require(ost_path_info(original, &info, &error));
    if (info.is_regular && checkpoint) {
        require_true(symlink(original, copy) == 0 && ost_map_set(&lasting, checkpoints, name, checkpoint), copy);
    }
    if (!info.is_folder) {
        return;
    }
    require(ost_folder_create(copy, &error));
    require(ost_folder_list(&lasting, original, &entries, &error));
    if (ost_map_get(entries, "case.json")) {
        ost_value *facts = NULL;
        require(ost_json_read(&lasting, ost_path_join(&lasting, original, "case.json"), &facts, &error));
        checkpoint =
            ost_value_string(&lasting, ost_path_join(&lasting, copy, ost_value_as_string(ost_map_get(facts, "path"))));
    }
    for (size_t i = 0; i < entries->count; i++) {
        mirror(ost_path_join(&lasting, name, entries->keys[i]->text), checkpoint);
    }
}

static void add_entries(const ost_zip *zip, const uint8_t *pickle, size_t size, ost_output_file *file) {
    ost_zip_writer writer = ost_zip_writer_start(zip->arena, file);
    for (const ost_zip_entry *entry = zip->entries; entry < zip->entries + zip->count; entry++) {
        const ost_source *source = NULL;
        uint64_t offset = 0;
        require(ost_zip_locate(zip, zip->arena, entry, &source, &offset, &error));
        const bool is_pickle = ost_ends_with(entry->name, "/data.pkl");
        require(ost_zip_add_bytes(&writer, entry->name,
                                  is_pickle ? pickle : (const uint8_t *)zip->source->memory + offset,
                                  is_pickle ? size : entry->bytes, &error));
    }
    require(ost_zip_finish(&writer, &error));
}

/* Writes the zip `original` anew with another pickle, so that mutations need not keep its sizes and CRCs right. */
static void repack(ost_arena *arena, const char *original, const uint8_t *pickle, size_t size, const char *path) {
    const char *bytes = NULL;
    ost_source_reader reader = {0};
    ost_zip zip = {.arena = arena, .reader = &reader};
    ost_output output = {.arena = arena};
    ost_output_file *file = NULL;
    require(ost_file_slurp(arena, original, MAX_FILE_BYTES, &bytes, &zip.size, &error));
    zip.source = ost_source_memory(arena, original, bytes, zip.size);
    require(ost_zip_open(&zip, &error));
    require(ost_output_add_file(&output, "", &file, &error));
    add_entries(&zip, pickle, size, file);
    require(ost_output_write(&output, path, &(optstate_work_options){.threads = 1}, &error));
}

static bool is_torch_zip(ost_arena *arena, const char *path) {
    const char *bytes = NULL;
    size_t size = 0;
    require(ost_file_slurp(arena, path, MAX_FILE_BYTES, &bytes, &size, &error));
    return ost_starts_with(bytes, "PK\3\4") && !ost_ends_with(path, ".distcp");
}

void fuzz_checkpoint(const uint8_t *data, size_t size) {
    if (!checkpoints) {
        checkpoints = ost_value_new(&lasting, OPTSTATE_MAP);
        mirror("corpus", NULL);
    }
    const uint8_t *line_end = size ? memchr(data, '\n', size) : NULL;
    const ost_value line = {
        .kind = OPTSTATE_STRING, .text = (const char *)data, .size = line_end ? (size_t)(line_end - data) : 0};
    const int64_t known = line_end ? ost_map_index(checkpoints, &line) : -1;
    if (known < 0) {
        return;
    }
    ost_arena arena = {0};
    const char *name = checkpoints->keys[known]->text;
    const char *original = ost_path_join(&arena, TESTS, name);
    const char *copy = ost_path_join(&arena, scratch, name);
    /* The link goes first, so that nothing is written through it. */
    require(ost_path_remove(copy, &error));
    if (is_torch_zip(&arena, original)) {
        repack(&arena, original, line_end + 1, size - line.size - 1, copy);
    } else {
        fuzz_store(name, line_end + 1, size - line.size - 1);
    }
    const optstate_open_options options = {.model_layout = size % 2 && strstr(name, "/megatron-") ? "hf" : NULL};
    fuzz_open(checkpoints->items[known]->text, &options);
    require(ost_path_remove(copy, &error));
    require_true(symlink(original, copy) == 0, copy);
    ost_arena_release(&arena);
}
