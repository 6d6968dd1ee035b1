#include "formats/native/scattered.h"

#include "formats/native/files.h"
#include "optstate/save.h"
#include "state/copies.h"

/* The first copy is read through the shard's own source, which its pieces name. */
static optstate_status attach_copy(ost_arena *arena, ost_shard *shard, const optstate_copy *given, ost_copy *copy,
                                   optstate_error *error) {
    ost_address address;
    OST_TRY(ost_address_of(given->path, &address, error));
    ost_copy **link = &shard->source.copy;
    ost_source *source = *link ? ost_arena_copy(arena, &shard->source, sizeof *source) : &shard->source;
    OST_NEED(source && (source->path = ost_arena_strdup(arena, given->path)), error);
    OST_TRY(ost_path_absolute(arena, source->path, &source->location, error));
    source->store = address.store == &ost_local_store ? NULL : address.store;
    while (*link) {
        link = &(*link)->next;
    }
    *link = copy;
    copy->source = source;
    OST_NEED(copy->place = ost_arena_strdup(arena, given->place), error);
    return OPTSTATE_OK;
}

optstate_status ost_attach_copies(ost_state *state, const ost_manifest *manifest, const optstate_copy *copies,
                                  size_t count, optstate_error *error) {
    ost_arena *arena = &state->arena;
    ost_value *numbers = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(state->copies = OST_NEW(arena, ost_copy, count), error);
    state->copy_count = 0;
    for (size_t i = 0; i < manifest->shard_count; i++) {
        OST_NEED(ost_map_set(arena, numbers, manifest->shards[i].name, ost_value_int(arena, (int64_t)i)), error);
    }
    for (const optstate_copy *given = copies; given < copies + count; given++) {
        OST_REQUIRE(given->path && given->place, "a path and a place for each copy", error);
        const char *slash = strrchr(given->path, '/');
        const ost_value *number = ost_map_get(numbers, slash ? slash + 1 : given->path);
        if (number) {
            OST_TRY(attach_copy(arena, &manifest->shards[number->integer], given, &state->copies[state->copy_count++],
                                error));
        }
    }
    for (const ost_shard *shard = manifest->shards; shard < manifest->shards + manifest->shard_count; shard++) {
        if (!shard->source.copy) {
            return OST_FAIL(error, OPTSTATE_CORRUPT,
                            "%s: no host has %s, with the pieces that rank %d wrote; use an earlier checkpoint",
                            manifest->path, shard->name, shard->rank);
        }
    }
    return OPTSTATE_OK;
}

optstate_status optstate_save_examine(const char *path, size_t *shard_count, optstate_health *health,
                                      optstate_error *error) {
    OST_REQUIRE(path && shard_count && health, "a folder, and places for the answers", error);
    optstate_status status = OPTSTATE_OK;
    ost_arena arena = {0};
    ost_manifest *manifest = NULL;
    const char *file = ost_path_join(&arena, path, OST_MANIFEST_NAME);
    OST_NEED_CLEANUP(file, error);
    OST_TRY_CLEANUP(ost_manifest_read(&arena, file, &manifest, error));
    OST_TRY_CLEANUP(ost_section_read(&arena, &manifest->sections, manifest->sections.known[OST_SECTION_PIECES],
                                     &(ost_cursor){0}, error));
    *shard_count = manifest->shard_count;
    *health = manifest->health;
cleanup:
    ost_arena_release(&arena);
    return status;
}
