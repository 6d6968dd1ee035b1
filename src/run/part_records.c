#include "run/part_records.h"

#include <inttypes.h>
#include <string.h>

#include "base/hash.h"
#include "base/text.h"
#include "io/folder.h"
#include "io/listings.h"

#define LARGEST_RECORD_BYTES (64 * OST_MIB)

const char *ost_part_records_prefix(ost_arena *arena, const ost_destination *destination, const char *job) {
    return ost_destination_beside(arena, destination, ost_arena_printf(arena, "job-%s+", job));
}

static const char *ending_of(const ost_part_records *records) {
    return ost_arena_printf(&records->state->arena, "-of-%d-%016" PRIx64, records->options->parts, records->plan);
}

static const char *path_of(const ost_part_records *records, ost_arena *arena, const char *start, int part) {
    const char *ending = ending_of(records);
    return ending ? ost_path_join(arena, records->folder, ost_arena_printf(arena, "%s%d%s", start, part, ending))
                  : NULL;
}

/* A record is there only once it is whole. */
static optstate_status count(const ost_part_records *records, int *found, bool *has_own, optstate_error *error) {
    ost_arena *arena = &records->state->arena;
    const char *ending = ending_of(records),
               *own = ost_path_name(arena, path_of(records, arena, "", records->options->part));
    ost_value *names = NULL;
    ost_file_info info;
    OST_NEED(ending && own, error);
    ost_folder_revalidate(records->destination->parent, false);
    ost_folder_revalidate(records->folder, true);
    OST_TRY(ost_path_info(records->folder, &info, error));
    OST_TRY(info.exists ? ost_folder_list(arena, records->folder, &names, error) : OPTSTATE_OK);
    *found = 0;
    *has_own = ost_map_get(names, own) != NULL;
    for (size_t i = 0; i < ost_value_count(names); i++) {
        const char *name = names->keys[i]->text;
        if (*name != '.' && !ost_ends_with(name, ending)) {
            return OST_FAIL(
                error, OPTSTATE_BAD_ARGUMENT,
                "the job %s for %s was begun with another source, other options or another number of parts. "
                "Give every part the same command; to begin anew, use another --job, and remove %s and the "
                "folders like it",
                records->options->job, records->destination->given, records->folder);
        }
        *found += *name != '.';
    }
    return OPTSTATE_OK;
}

optstate_status ost_part_records_open(ost_part_records *records, bool *has_own, optstate_error *error) {
    ost_arena *arena = &records->state->arena;
    const char *prefix = ost_part_records_prefix(arena, records->destination, records->options->job);
    OST_NEED(prefix, error);
    /* Parts that disagree never share a file. */
    records->files = ost_arena_printf(arena, "%s%016" PRIx64, prefix, records->plan);
    records->folder = ost_arena_printf(arena, "%sparts", prefix);
    const char *lock = ost_arena_printf(arena, "%slock-%d", prefix, records->options->part);
    OST_NEED(records->files && records->folder && lock, error);
    OST_TRY(ost_folder_create(records->destination->parent, error));
    OST_TRY(ost_lock_acquire(lock, &records->own_lock, error));
    return count(records, &(int){0}, has_own, error);
}

optstate_status ost_part_records_add(const ost_part_records *records, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    ost_arena *arena = &records->state->arena;
    const char *path = path_of(records, arena, "", records->options->part);
    const char *draft = path_of(records, arena, ".", records->options->part);
    ost_buffer record = {0};
    OST_NEED(path && draft, error);
    ost_state_encode_reads(records->state, &record);
    ost_buffer_uint(&record, ost_hash(record.data, record.size, records->plan), sizeof(uint64_t));
    OST_TRY_CLEANUP(ost_buffer_check(&record, error));
    OST_TRY_CLEANUP(ost_folder_create(records->folder, error));
    OST_TRY_CLEANUP(ost_file_store_whole(path, draft, record.data, record.size, error));
    status = ost_folder_sync(records->folder, error);
cleanup:
    ost_buffer_release(&record);
    return status;
}

static optstate_status lock_last(ost_part_records *records, optstate_error *error) {
    ost_arena *arena = &records->state->arena;
    const char *lock = ost_arena_printf(arena, "%s-lock", records->folder);
    OST_NEED(lock, error);
    if (!optstate_path_is_url(lock)) {
        return ost_lock_acquire(lock, &records->last_lock, error);
    }
    for (;;) {
        const optstate_status status =
            ost_lease_lock(arena, &records->last_lease, lock, records->destination->given, error);
        if (status != OPTSTATE_BAD_ARGUMENT) {
            return status;
        }
    }
}

optstate_status ost_part_records_claim_last(ost_part_records *records, int *missing, bool *is_published,
                                            optstate_error *error) {
    int found = records->options->parts;
    bool has_own = true;
    /* A lease is dear, and a store's listing is never stale. NFS's may be, until the lock is held. */
    OST_TRY(optstate_path_is_url(records->folder) ? count(records, &found, &has_own, error) : OPTSTATE_OK);
    if (found == records->options->parts) {
        OST_TRY(lock_last(records, error));
        OST_TRY(count(records, &found, &has_own, error));
    }
    *is_published = !has_own;
    *missing = has_own ? records->options->parts - found : 0;
    return OPTSTATE_OK;
}

static optstate_status adopt_reads(const ost_part_records *records, ost_arena *scratch, int part,
                                   optstate_error *error) {
    const char *path = path_of(records, scratch, "", part), *data = NULL;
    size_t size = 0;
    uint64_t hash = 0;
    OST_NEED(path, error);
    OST_TRY(ost_file_slurp(scratch, path, LARGEST_RECORD_BYTES, &data, &size, error));
    if (size >= sizeof hash) {
        memcpy(&hash, data + (size -= sizeof hash), sizeof hash);
    }
    if (hash != ost_hash(data, size, records->plan)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s is damaged; remove it, and run part %d again", path, part);
    }
    ost_state_adopt_reads(records->state, data, size);
    return OPTSTATE_OK;
}

optstate_status ost_part_records_adopt_reads(const ost_part_records *records, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    for (int part = 0; part < records->options->parts && status == OPTSTATE_OK; part++) {
        ost_arena scratch = {0};
        status = adopt_reads(records, &scratch, part, error);
        ost_arena_release(&scratch);
    }
    return status;
}

optstate_status ost_part_records_remove(const ost_part_records *records, optstate_error *error) {
    OST_TRY(ost_path_remove_tree(records->folder, error));
    return ost_path_remove_tree(records->files, error);
}

void ost_part_records_close(ost_part_records *records) {
    ost_lease_unlock(&records->state->arena, &records->last_lease);
    ost_lock_release(&records->last_lock);
    ost_lock_release(&records->own_lock);
}
