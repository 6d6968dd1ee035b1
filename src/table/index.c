#include "table/index.h"

#include <string.h>

#include "base/alloc.h"

#define PROBES_AHEAD 24

bool ost_index_reserve(ost_index *index, size_t wanted, size_t ceiling) {
    const size_t room = index->capacity / 3 * 2;
    if (index->entries && wanted <= room) {
        return true;
    }
    const size_t doubled = room < ceiling ? OST_MIN(2 * room, ceiling) : room + room / 8;
    ost_index grown = {.capacity = (OST_MAX(wanted, doubled) / 2 + 1) * 3};
    grown.entries = ost_malloc_pages(grown.capacity * sizeof *grown.entries);
    if (!grown.entries) {
        return false;
    }
    memset(grown.entries, 0xff, grown.capacity * sizeof *grown.entries);
    for (size_t at = 0; index->entries && at < index->capacity; at++) {
        if (index->entries[at].slot != OST_NO_SLOT) {
            ost_index_put(&grown, index->entries[at].id, index->entries[at].slot);
        }
    }
    ost_free(index->entries);
    *index = grown;
    return true;
}

void ost_index_find(const ost_index *index, const int64_t *ids, size_t count, uint32_t *slots) {
    for (size_t i = 0; i < count; i++) {
        if (!index->entries) {
            slots[i] = OST_NO_SLOT;
            continue;
        }
        if (i + PROBES_AHEAD < count) {
            ost_index_prefetch(index, ids[i + PROBES_AHEAD]);
        }
        slots[i] = ost_index_probe(index, ids[i])->slot;
    }
}

static size_t distance(const ost_index *index, size_t from, size_t to) {
    return to >= from ? to - from : to + index->capacity - from;
}

/* Later entries of the run move up into the gap, so that no tombstones pile up in a cache. */
uint32_t ost_index_remove(ost_index *index, int64_t id) {
    if (!index->entries) {
        return OST_NO_SLOT;
    }
    ost_index_entry *entries = index->entries;
    size_t gap = (size_t)(ost_index_probe(index, id) - entries);
    const uint32_t slot = entries[gap].slot;
    if (slot == OST_NO_SLOT) {
        return slot;
    }
    for (size_t at = gap;;) {
        at = at + 1 == index->capacity ? 0 : at + 1;
        if (entries[at].slot == OST_NO_SLOT) {
            break;
        }
        if (distance(index, ost_index_home(index->capacity, entries[at].id), at) >= distance(index, gap, at)) {
            entries[gap] = entries[at];
            gap = at;
        }
    }
    entries[gap].slot = OST_NO_SLOT;
    index->count--;
    return slot;
}

void ost_index_release(ost_index *index) {
    ost_free(index->entries);
    *index = (ost_index){0};
}
