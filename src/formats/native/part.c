#include "formats/native/part.h"

#include <stdio.h>

#include "base/alloc.h"
#include "base/checked.h"
#include "base/hash.h"
#include "base/text.h"
#include "codecs/safetensors.h"
#include "formats/native/files.h"
#include "formats/native/tree.h"
#include "state/storage.h"
#include "state/view.h"

#define BLOCK_BYTES (64 * OST_KIB)
#define HEADER_ALIGNMENT (4 * OST_KIB)
#define DEFAULT_TIMEOUT_SECONDS 1800
/* A rank's threads each write a shard of their own, since writes to one file wait for each other. */
#define SMALLEST_SHARD_BYTES (64 * OST_MIB)
#define MOST_PARALLEL_SHARDS 8
/* A shard's checksums are in memory while it is written. Only one larger share makes a larger shard. */
#define LARGEST_SHARD_BYTES (16 * OST_GIB)
/* Keeps a shard's header below what safetensors allows. */
#define MOST_SHARES_IN_SHARD 200000

optstate_status ost_save_options_settle(const char *path, const optstate_save_options *options, bool may_draw_id,
                                        optstate_save_options *settled, optstate_error *error) {
    *settled = options ? *options : (optstate_save_options){0};
    settled->ranks = settled->ranks ? settled->ranks : 1;
    settled->timeout_seconds = settled->timeout_seconds > 0 ? settled->timeout_seconds : DEFAULT_TIMEOUT_SECONDS;
    if (!path || !*path) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "a save needs the path of a folder");
    }
    OST_TRY(optstate_path_check(path, error));
    if (settled->rank < 0 || settled->rank >= settled->ranks) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s: there is no rank %d among %d", path, settled->rank,
                        settled->ranks);
    }
    if (!ost_same_id(&settled->id, &(optstate_save_id){0})) {
        return OPTSTATE_OK;
    }
    if (may_draw_id && settled->ranks == 1) {
        return optstate_save_id_create(&settled->id, error);
    }
    return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                    "%s: the save has no id; make one with optstate_save_id_create and give it to every rank", path);
}

static uint64_t blocks_of(const ost_share *share) {
    return OST_DIV_UP(ost_tensor_bytes(share->view), BLOCK_BYTES);
}

/* Lays out a shard of the shares whose record names it: their bytes, then the digests of their blocks. */
static optstate_status plan_shard(ost_part *part, ost_arena *scratch, ost_output *output, uint64_t number, size_t count,
                                  ost_shard *shard, optstate_error *error) {
    ost_arena *arena = &part->arena;
    ost_value *tensors = ost_value_new(scratch, OPTSTATE_MAP);
    ost_share **members = OST_NEW(scratch, ost_share *, count);
    OST_NEED(ost_value_reserve(scratch, tensors, count + 1) && members, error);
    uint64_t blocks = 0;
    for (ost_share *share = part->shares; share < part->shares + part->share_count; share++) {
        if (share->twin < 0 && share->shard == number) {
            members[tensors->count] = share;
            char key[16];
            snprintf(key, sizeof key, "%u", tensors->count);
            OST_NEED(ost_map_set(scratch, tensors, key, ost_value_tensor(scratch, share->view)), error);
            blocks += blocks_of(share);
        }
    }
    const int64_t digest_bytes = (int64_t)(blocks * sizeof(uint64_t));
    ost_extent **extents = OST_NEW(scratch, ost_extent *, count + 1);
    ost_tensor *table;
    shard->name = ost_shard_name(arena, &part->options.id, part->options.rank, (int)number);
    OST_NEED(extents && shard->name, error);
    OST_TRY(ost_tensor_create(arena, OPTSTATE_U8, 1, &digest_bytes, &table, error));
    OST_TRY(ost_view_paste_zeros(arena, table, NULL, error));
    OST_NEED(ost_map_set(scratch, tensors, "checksums", ost_value_tensor(scratch, table)), error);
    ost_output_file *file;
    OST_TRY(ost_output_add_file(output, shard->name, &file, error));
    OST_TRY(ost_safetensors_write(file, tensors, &(ost_safetensors_options){NULL, HEADER_ALIGNMENT, extents}, error));

    shard->rank = part->options.rank;
    shard->header_bytes = file->first->size;
    shard->header_digest = ost_hash(file->first->bytes, file->first->size, 0);
    shard->source = (ost_source){
        .size = file->size, .block_bytes = BLOCK_BYTES, .checksum_seed = ost_hash(shard->name, strlen(shard->name), 0)};
    file->digests = extents[count];
    file->block_bytes = BLOCK_BYTES;
    file->checksum_seed = shard->source.checksum_seed;
    blocks = 0;
    for (size_t i = 0; i < count; i++) {
        members[i]->extent = extents[i];
        members[i]->digests_offset = extents[count]->offset + blocks * sizeof(uint64_t);
        extents[i]->is_digested = true;
        extents[i]->refused = members[i]->refused;
        extents[i]->first_digest = blocks;
        blocks += blocks_of(members[i]);
    }
    return OPTSTATE_OK;
}

/* Deals the stable or the unstable shares, in order, to shards of about one size. */
static optstate_status plan_shards(ost_part *part, ost_manifest *manifest, bool unstable, optstate_error *error) {
    uint64_t total_bytes = 0;
    for (size_t i = 0; i < part->share_count; i++) {
        const ost_share *share = &part->shares[i];
        if (share->twin < 0 && ost_tensor_is_unstable(share->view) == unstable &&
            !OST_CHECKED_ADD(total_bytes, ost_tensor_bytes(share->view), &total_bytes)) {
            return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "%s: no disk can hold these tensors", part->folder);
        }
    }
    /* The parts of one upload go side by side, and each further file costs its readers requests. */
    const int most = optstate_path_is_url(part->folder) ? 1 : MOST_PARALLEL_SHARDS;
    const uint64_t threads = (uint64_t)OST_MIN(ost_work_threads(&part->options.work, 0), most);
    const uint64_t shard_bytes = OST_MIN(OST_MAX(total_bytes / threads + 1, SMALLEST_SHARD_BYTES), LARGEST_SHARD_BYTES);
    uint64_t bytes = 0;
    size_t members = 0;
    for (size_t i = 0; i < part->share_count; i++) {
        ost_share *share = &part->shares[i];
        if (share->twin >= 0 || ost_tensor_is_unstable(share->view) != unstable) {
            continue;
        }
        share->shard = manifest->shard_count;
        bytes += ost_tensor_bytes(share->view);
        total_bytes -= ost_tensor_bytes(share->view);
        if (++members == MOST_SHARES_IN_SHARD || bytes >= shard_bytes || total_bytes == 0) {
            OST_NEED(OST_GROW(&part->arena, manifest->shards, part->shard_capacity, manifest->shard_count + 1), error);
            ost_arena scratch = {0};
            const optstate_status status =
                plan_shard(part, &scratch, unstable ? &part->unstable : &part->stable, manifest->shard_count, members,
                           &manifest->shards[manifest->shard_count], error);
            ost_arena_release(&scratch);
            OST_TRY(status);
            manifest->shard_count++;
            bytes = members = 0;
        }
    }
    return OPTSTATE_OK;
}

typedef struct share_walk {
    const ost_part *part;
    size_t next;
    ost_records records;
} share_walk;

/* The shares are in the order of their tensors. */
static ost_records *records_of(void *context, uint32_t tensor_number) {
    share_walk *walk = context;
    const ost_share *shares = walk->part->shares;
    walk->records.count = 0;
    for (; walk->next < walk->part->share_count && shares[walk->next].tensor_number == tensor_number; walk->next++) {
        const ost_share *share = &shares[walk->next];
        const ost_share *stored = share->twin < 0 ? share : &shares[share->twin];
        ost_record record = {ost_tensor_box(share->view), stored->shard, stored->extent->offset,
                             stored->digests_offset};
        for (int axis = 0; share->offset && axis < record.box.ndim; axis++) {
            record.box.offset[axis] = share->offset[axis];
        }
        if (!ost_records_add(&walk->records, &record)) {
            return NULL;
        }
    }
    return &walk->records;
}

static optstate_status note_health(ost_part *part, optstate_error *error) {
    const ost_share *share = part->shares, *end = part->shares + part->share_count;
    while (share < end && !(share->extent && share->extent->has_refused)) {
        share++;
    }
    part->manifest.health = share == end ? OPTSTATE_HEALTH_FINITE : OPTSTATE_HEALTH_NOT_FINITE;
    if (share == end) {
        return OPTSTATE_OK;
    }
    ost_value *leaves;
    OST_TRY(ost_tree_leaves(&part->arena, part->manifest.root, &leaves, error));
    for (uint32_t i = 0, number = 0; i < leaves->count; i++) {
        if (ost_value_as_tensor(leaves->items[i]) && number++ == share->tensor_number) {
            part->manifest.not_finite = leaves->keys[i]->text;
        }
    }
    return OPTSTATE_OK;
}

/* A guess or a loss that the source's reader warned of is in the converted checkpoint too. */
static optstate_status inherit_warnings(ost_arena *arena, const ost_state *state, ost_value **warnings,
                                        optstate_error *error) {
    *warnings = ost_value_new(arena, OPTSTATE_LIST);
    OST_NEED(*warnings, error);
    for (uint32_t i = 0; i < state->source_warnings; i++) {
        const char *text = state->warnings->items[i]->text;
        text += ost_starts_with(text, OST_INHERITED) ? strlen(OST_INHERITED) : 0;
        OST_NEED(ost_list_append(arena, *warnings, ost_value_string(arena, text)), error);
    }
    return OPTSTATE_OK;
}

optstate_status ost_part_plan(ost_part *part, ost_state *state, const char *folder, optstate_error *error) {
    OST_REQUIRE(state, "a state to save", error);
    ost_arena *arena = &part->arena;
    part->folder = ost_arena_strdup(arena, folder);
    part->unstable.arena = part->stable.arena = arena;
    ost_manifest *manifest = &part->manifest;
    *manifest = (ost_manifest){part->options.id,
                               state->layout,
                               state->optimizer,
                               .tensors = ost_value_new(arena, OPTSTATE_LIST),
                               .metadata = state->metadata,
                               .record = state->record,
                               .root = state->root};
    /* A converted state goes on saying how many ranks trained it. */
    manifest->layout.ranks = state->path ? state->layout.ranks : part->options.ranks;
    OST_NEED(part->folder && manifest->tensors, error);
    OST_TRY(inherit_warnings(arena, state, &manifest->warnings, error));
    OST_TRY(ost_tree_encode(arena, state->root, &part->tree, manifest->tensors, error));
    OST_TRY(ost_part_choose_shares(part, state, error));
    OST_TRY(plan_shards(part, manifest, true, error));
    return plan_shards(part, manifest, false, error);
}

optstate_status ost_part_write_shards(const ost_part *part, const ost_output *shards, const char *folder,
                                      optstate_error *error) {
    OST_TRY(ost_folder_create(folder, error));
    return shards->first ? ost_output_write(shards, folder, &part->options.work, error) : OPTSTATE_OK;
}

optstate_status ost_part_publish(ost_part *part, const char *folder, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    ost_arena *arena = &part->arena;
    share_walk walk = {part};
    ost_buffer record = {0};
    OST_TRY_CLEANUP(note_health(part, error));
    OST_TRY_CLEANUP(ost_manifest_encode(arena, &part->manifest, &part->tree, records_of, &walk, &record, error));
    const char *name = ost_part_name(arena, &part->options.id, part->options.rank);
    status = ost_publish_file(arena, folder, &part->options, name, &record, error);
cleanup:
    ost_buffer_release(&record);
    ost_free(walk.records.numbers);
    return status;
}

void ost_part_release(ost_part *part) {
    ost_arena_release(&part->arena);
    ost_buffer_release(&part->tree);
    ost_free(part->shares);
    *part = (ost_part){0};
}
