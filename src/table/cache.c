/* A clock with credit. A new line has none, so ids that are used once make way before those that come back. */
#include "table/cache.h"

#include "base/alloc.h"

#define MAX_CREDIT 3
#define LINES_AHEAD 16

static uint64_t line_bytes(size_t record_bytes) {
    return record_bytes + sizeof(ost_line) + OST_INDEX_BYTES_PER_ID;
}

ost_cache ost_cache_start(size_t record_bytes, uint64_t budget_bytes) {
    return (ost_cache){.slab = ost_slab_start(record_bytes, OST_MAX(budget_bytes / 8, OST_MIB)),
                       .line_budget = OST_MIN(budget_bytes / line_bytes(record_bytes), OST_NO_SLOT - 1)};
}

void ost_cache_release(ost_cache *cache) {
    ost_index_release(&cache->index);
    ost_slab_release(&cache->slab);
    ost_free(cache->lines);
    *cache = (ost_cache){0};
}

uint64_t ost_cache_bytes(const ost_cache *cache) {
    return cache->line_count * line_bytes(cache->slab.record_bytes);
}

ost_cache_outcome ost_cache_find(ost_cache *cache, const int64_t *ids, size_t count, ost_purpose purpose,
                                 uint32_t *slots) {
    ost_cache_outcome outcome = {0};
    cache->round++;
    ost_index_find(&cache->index, ids, count, slots);
    for (size_t i = 0; i < count; i++) {
        if (i + LINES_AHEAD < count && slots[i + LINES_AHEAD] != OST_NO_SLOT) {
            __builtin_prefetch(&cache->lines[slots[i + LINES_AHEAD]]);
        }
        if (slots[i] == OST_NO_SLOT) {
            outcome.misses++;
            continue;
        }
        ost_line *line = &cache->lines[slots[i]];
        line->round = cache->round;
        if (purpose != OST_FOR_REPEAT) {
            line->credit += (purpose == OST_FOR_PREFETCH || !line->is_expected) && line->credit < MAX_CREDIT;
            line->is_expected = purpose == OST_FOR_PREFETCH;
        }
        outcome.any_loading |= line->state == OST_LINE_LOADING;
    }
    return outcome;
}

optstate_status ost_cache_make_room(ost_cache *cache, size_t hits, size_t misses, optstate_error *error) {
    const size_t old_count = cache->line_count;
    const size_t count = OST_MAX(OST_MIN(old_count + misses, cache->line_budget), hits + misses);
    if (count <= old_count) {
        return OPTSTATE_OK;
    }
    OST_TRY(ost_slab_reserve(&cache->slab, count, error));
    OST_NEED(OST_RESERVE(cache->lines, cache->line_capacity, count), error);
    OST_NEED(ost_index_reserve(&cache->index, count, cache->line_budget), error);
    for (size_t slot = old_count; slot < count; slot++) {
        cache->lines[slot] = (ost_line){.state = OST_LINE_UNUSED};
    }
    cache->line_count = count;
    cache->hand = old_count;
    return OPTSTATE_OK;
}

static void prefetch_victim(const ost_cache *cache, size_t slot) {
    if (slot < cache->line_count && !cache->lines[slot].credit) {
        ost_index_prefetch(&cache->index, cache->lines[slot].id);
    }
}

uint32_t ost_cache_take(ost_cache *cache, int64_t id, ost_purpose purpose, ost_line *old) {
    for (;;) {
        const uint32_t slot = (uint32_t)cache->hand;
        ost_line *line = &cache->lines[slot];
        cache->hand = slot + 1 == cache->line_count ? 0 : slot + 1;
        prefetch_victim(cache, slot + LINES_AHEAD);
        if (line->round == cache->round) {
            continue;
        }
        if (line->credit) {
            line->credit--;
            continue;
        }
        *old = *line;
        if (line->state != OST_LINE_UNUSED) {
            ost_index_remove(&cache->index, line->id);
        }
        *line = (ost_line){
            .id = id, .round = cache->round, .state = OST_LINE_LOADING, .is_expected = purpose == OST_FOR_PREFETCH};
        ost_index_put(&cache->index, id, slot);
        return slot;
    }
}

void ost_cache_forget(ost_cache *cache, int64_t id) {
    const uint32_t slot = ost_index_remove(&cache->index, id);
    if (slot != OST_NO_SLOT) {
        cache->lines[slot] = (ost_line){.state = OST_LINE_UNUSED};
    }
}
