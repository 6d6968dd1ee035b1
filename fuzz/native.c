/* A save of two ranks, with its manifest, a part record or a shard replaced. Fuzzing builds ignore the checksums of
 * the first two. */
#include <stdlib.h>

#include "base/checked.h"
#include "codecs/json.h"
#include "formats/native/files.h"
#include "targets.h"

#define FOLDER "native"
#define ROWS 80 /* each is a piece, and they fill more than one page of the manifest */

static const optstate_save_id id = {{1}};
static bool compresses; /* and has shards that a later save may reuse */
static optstate_error error;

static void add_tensors(ost_state *state, int rank) {
    static float numbers[ROWS * 2] = {[12] = 1.5f, -2, 3};
    ost_tensor *rows = NULL;
    ost_tensor *copied = NULL;
    fuzz_require(optstate_tensor_create(state, OPTSTATE_F32, 2, (int64_t[]){ROWS, 2}, &rows, &error), &error);
    for (int64_t row = rank; row < ROWS; row += 2) {
        const optstate_piece piece = {
            .offset = (int64_t[]){row, 0}, .extent = (int64_t[]){1, 2}, .data = numbers + 2 * row};
        fuzz_require(optstate_tensor_add_piece(state, rows, &piece, &error), &error);
    }
    fuzz_require(
        optstate_tensor_set_attribute(state, rows, "role", optstate_value_new_string(state, "parameter"), &error),
        &error);
    fuzz_require(optstate_tensor_create(state, OPTSTATE_BF16, 1, (int64_t[]){6}, &copied, &error), &error);
    const optstate_piece replica = {.data = numbers, .holder = rank, .holders = 2};
    fuzz_require(optstate_tensor_add_piece(state, copied, &replica, &error), &error);
    if (compresses) { /* the master of which `copied` is the rounding */
        ost_tensor *master = NULL;
        fuzz_require(optstate_tensor_create(state, OPTSTATE_F32, 1, (int64_t[]){6}, &master, &error), &error);
        fuzz_require(optstate_tensor_add_piece(state, master, &replica, &error), &error);
        fuzz_require(optstate_state_put(state, "master", optstate_value_new_tensor(state, master), &error), &error);
    }
    fuzz_require(optstate_state_put(state, "model/rows", optstate_value_new_tensor(state, rows), &error), &error);
    fuzz_require(optstate_state_put(state, "model/copied", optstate_value_new_tensor(state, copied), &error), &error);
}

static void save_part(const char *folder, int rank, const char *earlier) {
    static const char values[] =
        "{\"groups\": [{\"lr\": 0.1, \"params\": [\"rows\"], \"fused\": null}], \"done\": true}";
    const optstate_save_options options = {.id = id,
                                           .rank = rank,
                                           .ranks = 2,
                                           .work.threads = 1,
                                           .compress = compresses,
                                           .reuse = {compresses, earlier, earlier}};
    ost_state *state = NULL;
    fuzz_require(optstate_state_create(&state, &error), &error);
    fuzz_require(ost_json_parse(&state->arena, values, sizeof values - 1, &state->root, &error), &error);
    ost_value *position = optstate_value_new_per_rank(state, rank, optstate_value_new_int(state, rank));
    fuzz_require(optstate_state_put(state, "position", position, &error), &error);
    add_tensors(state, rank);
    fuzz_require(optstate_save_part(state, folder, &options, &error), &error);
    optstate_state_close(state);
}

/* An empty input changes nothing. It leaves each file as a seed in the folder FUZZ_SEEDS, if that is set. */
static void replace(ost_arena *arena, const char *path, uint8_t kind, const uint8_t *data, size_t size) {
    const char *seeds = getenv("FUZZ_SEEDS");
    if (size && data[0] == kind) {
        fuzz_require(ost_file_store(path, data + 1, size - 1, &error), &error);
    } else if (!size && seeds) {
        const char *bytes = NULL;
        ost_buffer seed = {0};
        fuzz_require(ost_file_slurp(arena, path, OST_MIB, &bytes, &size, &error), &error);
        ost_buffer_append(&seed, &kind, 1);
        ost_buffer_append(&seed, bytes, size);
        fuzz_require(ost_file_store(ost_arena_printf(arena, "%s/%c", seeds, kind), seed.data, seed.size, &error),
                     &error);
        ost_buffer_release(&seed);
    }
}

static void fuzz_save(const uint8_t *data, size_t size) {
    const optstate_save_options options = {.id = id, .ranks = 2, .work.threads = 1};
    ost_arena arena = {0};
    const char *folder = ost_path_join(&arena, fuzz_scratch(), FOLDER);
    fuzz_require(ost_path_remove_tree(folder, &error), &error);
    save_part(folder, 0, NULL);
    save_part(folder, 1, NULL);
    replace(&arena, ost_path_join(&arena, folder, ost_part_name(&arena, &id, 1)), 'P', data, size);
    if (fuzz_worked(optstate_save_commit(folder, &options, &error), &error)) {
        replace(&arena, ost_path_join(&arena, folder, OST_MANIFEST_NAME), 'M', data, size);
        replace(&arena, ost_path_join(&arena, folder, ost_shard_name(&arena, &id, 1, 0, compresses)), 'S', data, size);
        fuzz_open(folder, NULL);
    }
    if (compresses && size && data[0] == 'S') {
        save_part(ost_path_join(&arena, folder, "later"), 1, folder);
    }
    ost_arena_release(&arena);
}

void fuzz_native(const uint8_t *data, size_t size) {
    compresses = false;
    fuzz_save(data, size);
}

void fuzz_compressed(const uint8_t *data, size_t size) {
    compresses = true;
    fuzz_save(data, size);
}
