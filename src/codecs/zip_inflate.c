/* A deflated zip entry as a stream. Deflate runs only forward, so the stream keeps a few places from which it can go
 * on: several threads that each read their own part of one entry then do not start over for every request. */
#include <pthread.h>
#include <zlib.h>

#include "base/alloc.h"
#include "codecs/zip.h"

#define MAX_PLACES 16
#define CHUNK_BYTES (32 * OST_KIB)
#define FAR_BYTES (256 * OST_KIB)

typedef struct place {
    z_stream inflater; /* total_in and total_out say where it is */
    uint64_t last_used;
} place;

typedef struct deflated {
    const ost_source *packed;
    uint64_t packed_offset;
    uint64_t packed_bytes;
    uint64_t size;
    pthread_mutex_t lock;
    place *places[MAX_PLACES];
    uint64_t clock;
} deflated;

static void *allocate(void *context, unsigned count, unsigned size) {
    (void)context;
    return ost_calloc(count, size);
}

static void release(void *context, void *memory) {
    (void)context;
    ost_free(memory);
}

static void drop_place(place **slot) {
    if (*slot) {
        inflateEnd(&(*slot)->inflater);
        ost_free(*slot);
        *slot = NULL;
    }
}

static void drop_places(void *context) {
    deflated *entry = context;
    for (size_t i = 0; i < MAX_PLACES; i++) {
        drop_place(&entry->places[i]);
    }
}

/* A copy of `from`, or the entry's start for NULL. */
static place *make_place(place *from) {
    place *made = ost_calloc(1, sizeof *made);
    if (!made) {
        return NULL;
    }
    made->inflater = (z_stream){.zalloc = allocate, .zfree = release};
    if ((from ? inflateCopy(&made->inflater, &from->inflater) : inflateInit2(&made->inflater, -MAX_WBITS)) != Z_OK) {
        ost_free(made);
        return NULL;
    }
    return made;
}

/* The slot of the place to reach `offset` from. One that lies far before is likely another reader's, and is copied. */
static place **choose_place(deflated *entry, uint64_t offset) {
    place **nearest = NULL;
    place **spare = &entry->places[0];
    for (place **slot = entry->places; slot < entry->places + MAX_PLACES; slot++) {
        if (*spare && (!*slot || (*slot)->last_used < (*spare)->last_used)) {
            spare = slot;
        }
        if (*slot && (*slot)->inflater.total_out <= offset &&
            (!nearest || (*slot)->inflater.total_out > (*nearest)->inflater.total_out)) {
            nearest = slot;
        }
    }
    if (nearest && offset - (*nearest)->inflater.total_out < FAR_BYTES) {
        return nearest;
    }
    place *made = make_place(nearest ? *nearest : NULL);
    drop_place(spare);
    *spare = made;
    return spare;
}

static optstate_status inflate_range(const deflated *entry, z_stream *inflater, ost_source_reader *reader,
                                     uint64_t offset, uint8_t *data, size_t size, optstate_error *error) {
    uint8_t packed[CHUNK_BYTES];
    uint8_t skipped[CHUNK_BYTES];
    inflater->avail_in = 0;
    while (inflater->total_out < offset + size) {
        if (!inflater->avail_in) {
            inflater->next_in = packed;
            inflater->avail_in = (uInt)OST_MIN(CHUNK_BYTES, entry->packed_bytes - inflater->total_in);
            OST_TRY(ost_source_read(reader, entry->packed, entry->packed_offset + inflater->total_in, packed,
                                    inflater->avail_in, error));
        }
        const uint64_t at = inflater->total_out;
        inflater->next_out = at < offset ? skipped : data + (at - offset);
        inflater->avail_out =
            (uInt)(at < offset ? OST_MIN(CHUNK_BYTES, offset - at) : OST_MIN(OST_GIB, offset + size - at));
        const int result = inflate(inflater, Z_NO_FLUSH);
        if (result == Z_MEM_ERROR) {
            return OST_NO_MEMORY(error);
        }
        if (result != Z_OK && !(result == Z_STREAM_END && inflater->total_out == entry->size)) {
            return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: the zip is damaged: a deflated entry cannot be unpacked",
                            entry->packed->path);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status read_deflated(void *context, uint64_t offset, void *data, size_t size, optstate_error *error) {
    deflated *entry = context;
    ost_source_reader reader = {0};
    pthread_mutex_lock(&entry->lock);
    place **slot = choose_place(entry, offset);
    const optstate_status status =
        *slot ? inflate_range(entry, &(*slot)->inflater, &reader, offset, data, size, error) : OST_NO_MEMORY(error);
    if (status != OPTSTATE_OK || offset + size == entry->size) {
        drop_place(slot);
    } else {
        (*slot)->last_used = ++entry->clock;
    }
    pthread_mutex_unlock(&entry->lock);
    ost_source_reader_close(&reader);
    return status;
}

ost_source *ost_inflate_source(ost_arena *arena, const ost_source *packed, uint64_t packed_offset,
                               uint64_t packed_bytes, uint64_t size) {
    deflated *entry = OST_NEW(arena, deflated, 1);
    if (!entry || !ost_arena_defer(arena, drop_places, entry)) {
        return NULL;
    }
    *entry = (deflated){packed, packed_offset, packed_bytes, size, PTHREAD_MUTEX_INITIALIZER};
    const optstate_stream stream = {.read = read_deflated, .context = entry, .forward_only = true};
    return ost_source_stream(arena, packed->path, &stream, size);
}
