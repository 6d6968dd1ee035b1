#include "formats/native/part.h"

#include "base/alloc.h"
#include "base/checked.h"
#include "base/text.h"
#include "formats/native/deal.h"
#include "formats/native/files.h"
#include "formats/native/reuse.h"
#include "formats/native/roundings.h"
#include "formats/native/tree.h"
#include "state/blocks.h"

#define DEFAULT_TIMEOUT_SECONDS 1800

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

/* Both kinds of shard end with their digests. */
static uint64_t digests_offset(const ost_shard *shard, const ost_extent *extent) {
    const uint64_t blocks_left = shard->plan->digests->size / sizeof(uint64_t) - extent->first_digest;
    return shard->source.size - blocks_left * ost_block_entry_bytes(&shard->source);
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
        const ost_share *stored = share;
        while (stored->twin >= 0) {
            stored = &shares[stored->twin];
        }
        ost_record record = {ost_tensor_box(share->view), stored->shard, stored->extent->offset,
                             digests_offset(&walk->part->manifest.shards[stored->shard], stored->extent),
                             stored->view->dtype != share->view->dtype};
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
    part->unstable.arena = arena;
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
    uint64_t total_bytes = 0;
    for (size_t i = 0; i < part->share_count; i++) {
        part->has_unstable |= part->shares[i].is_unstable;
        if (!OST_CHECKED_ADD(total_bytes, ost_tensor_bytes(part->shares[i].view), &total_bytes)) {
            return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "%s: no disk can hold these tensors", part->folder);
        }
    }
    return OPTSTATE_OK;
}

static bool may_go_on(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    (void)done_bytes;
    const optstate_work_options *work = context;
    return work->progress(work->progress_context, 0, total_bytes);
}

optstate_status ost_part_scan(ost_scan *scan, const optstate_work_options *work, optstate_error *error) {
    const optstate_work_options waiting = {.progress = may_go_on, .progress_context = (void *)work};
    ost_progress progress = ost_progress_start(work && work->progress ? &waiting : NULL, scan->total_bytes);
    return scan->count ? ost_scan_run(scan, work, &progress, error) : OPTSTATE_OK;
}

static optstate_status deal_once(ost_part *part, optstate_error *error) {
    if (!part->is_dealt) {
        OST_TRY(part->options.compress ? ost_part_find_roundings(part, error) : OPTSTATE_OK);
        OST_TRY(ost_part_deal(part, true, false, &part->unstable, error));
        part->unstable_shards = part->manifest.shard_count;
        part->is_dealt = true;
    }
    return OPTSTATE_OK;
}

static optstate_status write_shards(ost_part *part, const ost_output *shards, const char *folder,
                                    optstate_error *error) {
    OST_TRY(shards->first ? ost_output_write(shards, folder, &part->options.work, error) : OPTSTATE_OK);
    for (size_t i = 0; i < part->manifest.shard_count; i++) {
        ost_shard *shard = &part->manifest.shards[i];
        shard->source.size = shard->plan->compressed_size ? *shard->plan->compressed_size : shard->plan->size;
    }
    return OPTSTATE_OK;
}

optstate_status ost_part_write_unstable(ost_part *part, const char *folder, optstate_error *error) {
    if (!part->has_unstable) {
        return OPTSTATE_OK;
    }
    OST_TRY(deal_once(part, error));
    OST_TRY(ost_folder_create(folder, error));
    return write_shards(part, &part->unstable, folder, error);
}

optstate_status ost_part_write_stable(ost_part *part, const char *folder, const optstate_reuse *reuse,
                                      optstate_error *error) {
    OST_TRY(deal_once(part, error));
    part->manifest.shard_count = part->unstable_shards;
    for (size_t i = 0; i < part->share_count; i++) {
        part->shares[i].extent = part->shares[i].is_unstable ? part->shares[i].extent : NULL;
    }
    ost_output shards = {.arena = &part->arena};
    OST_TRY(ost_folder_create(folder, error));
    OST_TRY(reuse->is_enabled ? ost_part_reuse(part, reuse, folder, &shards, error) : OPTSTATE_OK);
    OST_TRY(ost_part_deal(part, false, reuse->is_enabled, &shards, error));
    OST_TRY(write_shards(part, &shards, folder, error));
    ost_part_remember_uploads(part, folder);
    return OPTSTATE_OK;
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
