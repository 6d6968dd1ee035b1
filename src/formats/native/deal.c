#include "formats/native/deal.h"

#include <stdlib.h>

#include "base/hash.h"
#include "formats/native/shard.h"

/* A rank's threads each write a shard of their own, since writes to one file wait for each other. */
#define SMALLEST_SHARD_BYTES (64 * OST_MIB)
#define MOST_PARALLEL_SHARDS 8
/* One thread compresses a shard. */
#define SMALLEST_COMPRESSED_SHARD_BYTES (16 * OST_MIB)
#define MOST_COMPRESSED_SHARDS 32
/* A shard's checksums are in memory while it is written. Only one larger share makes a larger shard. */
#define LARGEST_SHARD_BYTES (16 * OST_GIB)
/* Keeps a shard's header below what safetensors allows. */
#define MOST_SHARES_IN_SHARD 200000

/* Less than one part in so many of the rest is not worth a file. */
#define MOST_GROUPS 128
#define MOST_LONE_SHARES 16

enum {
    CHANGING,
    FROZEN,
    ODD_STEADY,
    FIRST_GUESSED_GROUP
};

typedef struct hand {
    ost_share *share;
    uint64_t group;
} hand;

static int compare_hands(const void *left, const void *right) {
    const hand *a = left, *b = right;
    return a->group != b->group ? (a->group > b->group) - (a->group < b->group)
                                : (a->share > b->share) - (a->share < b->share);
}

/* The end of the group that starts at `first`. */
static size_t measure_group(const hand *hands, size_t first, size_t count, uint64_t *bytes) {
    size_t end = first;
    for (*bytes = 0; end < count && hands[end].group == hands[first].group; end++) {
        *bytes += ost_tensor_bytes(hands[end].share->view);
    }
    return end;
}

/* Tensors of one branch and one size tend to be frozen together, as a model's layers are beside its adapters. */
static uint64_t guess_group(const ost_share *share, uint64_t total_bytes) {
    if (share->outlook == OST_CHANGES || share->is_frozen) {
        return share->outlook == OST_CHANGES ? CHANGING : FROZEN;
    }
    const uint64_t bytes = ost_tensor_bytes(share->view);
    const uint64_t likeness[] = {share->outlook, share->branch, share->view->dtype, bytes,
                                 bytes >= total_bytes / MOST_LONE_SHARES ? share->key : 0};
    return OST_MAX(ost_hash(likeness, sizeof likeness, 0), FIRST_GUESSED_GROUP);
}

/* Gives up the groups in [lowest, highest] that are small beside `other_bytes`, and sorts again. */
static void dissolve(hand *hands, size_t count, uint64_t lowest, uint64_t highest, uint64_t other_bytes) {
    const uint64_t least = OST_MAX(other_bytes / MOST_GROUPS, OST_SMALLEST_REUSED_BYTES);
    for (size_t first = 0, end; first < count; first = end) {
        uint64_t bytes;
        const uint64_t group = hands[first].group;
        end = measure_group(hands, first, count, &bytes);
        for (size_t i = first; i < end && group >= lowest && group <= highest && bytes < least; i++) {
            hands[i].group = group > ODD_STEADY && hands[i].share->outlook == OST_STAYS ? ODD_STEADY : CHANGING;
        }
    }
    qsort(hands, count, sizeof *hands, compare_hands);
}

static void form_groups(hand *hands, size_t count, uint64_t total_bytes) {
    for (size_t i = 0; i < count; i++) {
        hands[i].group = guess_group(hands[i].share, total_bytes);
    }
    qsort(hands, count, sizeof *hands, compare_hands);
    dissolve(hands, count, FIRST_GUESSED_GROUP, UINT64_MAX, total_bytes);
    uint64_t first_bytes;
    measure_group(hands, 0, count, &first_bytes);
    dissolve(hands, count, FROZEN, ODD_STEADY, hands[0].group == CHANGING ? first_bytes : 0);
}

/* The parts of one upload go side by side, and each further file costs its readers requests. */
static uint64_t liked_shard_bytes(const ost_part *part, uint64_t total_bytes) {
    const bool compresses = part->options.compress;
    const int most = optstate_path_is_url(part->folder) ? (compresses ? 2 : 1)
                     : compresses                       ? MOST_COMPRESSED_SHARDS
                                                        : MOST_PARALLEL_SHARDS;
    const uint64_t threads = (uint64_t)OST_MIN(ost_work_threads(&part->options.work, 0), most);
    const uint64_t least = compresses ? SMALLEST_COMPRESSED_SHARD_BYTES : SMALLEST_SHARD_BYTES;
    return OST_MIN(OST_MAX(total_bytes / threads + 1, least), LARGEST_SHARD_BYTES);
}

static optstate_status deal(ost_part *part, ost_arena *scratch, bool unstable, bool for_reuse, ost_output *output,
                            optstate_error *error) {
    hand *hands = OST_NEW(scratch, hand, part->share_count);
    ost_shard_plan plan = {OST_NEW(scratch, ost_share *, part->share_count), 0, for_reuse};
    OST_NEED(hands && plan.members, error);
    size_t count = 0;
    uint64_t total_bytes = 0;
    for (ost_share *share = part->shares; share < part->shares + part->share_count; share++) {
        if (share->twin < 0 && !share->extent && share->is_unstable == unstable) {
            hands[count++] = (hand){share, CHANGING};
            total_bytes += ost_tensor_bytes(share->view);
        }
    }
    if (for_reuse && count) {
        form_groups(hands, count, total_bytes);
    }
    const uint64_t shard_bytes = liked_shard_bytes(part, total_bytes);
    for (uint64_t i = 0, bytes = 0; i < count; i++) {
        plan.members[plan.count++] = hands[i].share;
        bytes += ost_tensor_bytes(hands[i].share->view);
        if (plan.count == MOST_SHARES_IN_SHARD || bytes >= shard_bytes || i + 1 == count ||
            hands[i + 1].group != hands[i].group) {
            OST_TRY(ost_shard_lay_out(part, &plan, output, error));
            part->manifest.shards[part->manifest.shard_count - 1].may_stay = hands[i].group != CHANGING;
            bytes = plan.count = 0;
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_part_deal(ost_part *part, bool unstable, bool for_reuse, ost_output *output,
                              optstate_error *error) {
    ost_arena scratch = {0};
    const optstate_status status = deal(part, &scratch, unstable, for_reuse, output, error);
    ost_arena_release(&scratch);
    return status;
}
