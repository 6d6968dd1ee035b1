#include "formats/native/reuse.h"

#include "base/hash.h"
#include "formats/native/files.h"
#include "formats/native/shard.h"
#include "io/link.h"
#include "kernels/finite.h"
#include "state/blocks.h"
#include "state/scan.h"

#define ENTRIES_AT_ONCE 64

/* This rank's shards in an earlier checkpoint. */
typedef struct earlier_part {
    ost_label *labels;
    size_t count;
    size_t capacity;
} earlier_part;

typedef struct reusing {
    ost_arena arena;
    ost_part *part;
    const optstate_reuse *options;
    const char *folder;
    ost_output *output;
    ost_value *shares; /* from a key to its share's position */
    earlier_part source;
    earlier_part newest;
} reusing;

/* A share beside the piece that it was in an earlier shard. */
typedef struct pair {
    ost_share *share;
    const ost_blocks *blocks;
    atomic_bool *differs;
    atomic_bool has_refused;
} pair;

static optstate_status unless_fatal(optstate_status status) {
    return status == OPTSTATE_NO_MEMORY || status == OPTSTATE_CANCELLED ? status : OPTSTATE_OK;
}

/* A rank's shards are numbered without gaps, so it lists no folder, which would cost as much as there are ranks. */
static optstate_status read_labels(reusing *work, const char *folder, earlier_part *found, optstate_error *error) {
    ost_arena *arena = &work->arena;
    const optstate_save_options *options = &work->part->options;
    const char *manifest = ost_path_join(arena, folder, OST_MANIFEST_NAME);
    ost_sections sections;
    OST_NEED(manifest, error);
    optstate_status status = ost_sections_open(manifest, &sections, error);
    ost_file_close(&sections.file);
    while (status == OPTSTATE_OK) {
        const char *name = ost_shard_name(arena, &sections.id, options->rank, (int)found->count, options->compress);
        const char *path = ost_path_join(arena, folder, name);
        OST_NEED(path && OST_GROW(arena, found->labels, found->capacity, found->count + 1), error);
        status = ost_label_read(arena, path, &found->labels[found->count], error);
        if (status == OPTSTATE_CORRUPT) {
            return OPTSTATE_OK;
        }
        found->count += status == OPTSTATE_OK;
    }
    return status;
}

typedef struct open_shard {
    const ost_source *source;
    ost_file file;
} open_shard;

static bool has_digests(const ost_file *file, const ost_piece *piece, uint64_t at, const char *data, uint64_t size) {
    const uint64_t entry_bytes = ost_block_entry_bytes(piece->source), count = OST_DIV_UP(size, OST_BLOCK_BYTES);
    char entries[ENTRIES_AT_ONCE * sizeof(ost_block_entry)];
    for (uint64_t block = 0; block < count; block++) {
        const uint64_t done = block * OST_BLOCK_BYTES, offset = piece->blocks.data_offset + at + done;
        if (block % ENTRIES_AT_ONCE == 0 &&
            ost_file_read(file, ost_block_entry_offset(piece, offset), entries,
                          OST_MIN(count - block, ENTRIES_AT_ONCE) * entry_bytes, NULL) != OPTSTATE_OK) {
            return false;
        }
        const uint64_t live =
            ost_block_digest(data + done, OST_MIN(OST_BLOCK_BYTES, size - done), piece->source->checksum_seed, offset);
        if (memcmp(&live, entries + block % ENTRIES_AT_ONCE * entry_bytes, sizeof live) != 0) {
            return false;
        }
    }
    return true;
}

static void compare_chunk(const void *context, const ost_span *span, const void *const data[2], int64_t first,
                          size_t elems) {
    const open_shard *shard = context;
    pair *both = (pair *)span->subject;
    const ost_piece piece = {.source = shard->source, .blocks = *both->blocks};
    const optstate_dtype dtype = span->tensors[0]->dtype;
    const uint64_t elem_bytes = optstate_dtype_bytes(dtype);
    if (!has_digests(&shard->file, &piece, (uint64_t)first * elem_bytes, data[0], elems * elem_bytes)) {
        *both->differs = true;
    } else if (ost_has_refused_number(data[0], elems * elem_bytes, dtype, both->share->refused)) {
        both->has_refused = true;
    }
}

static bool is_known_to_differ(const ost_span *span) {
    return *((const pair *)span->subject)->differs;
}

static optstate_status compare(const reusing *work, const ost_label *label, pair *pairs, size_t count,
                               optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    const ost_source *source = label->source;
    open_shard shard = {source, source->store ? ost_source_url(source) : (ost_file){0}};
    ost_scan scan = {compare_chunk, &shard, .is_settled = is_known_to_differ};
    OST_TRY_CLEANUP(source->store ? OPTSTATE_OK : ost_file_open_read(source->location, &shard.file, NULL, error));
    for (size_t i = 0; i < count; i++) {
        OST_TRY_CLEANUP(ost_scan_add(&scan, pairs[i].share->view, NULL, &pairs[i], error));
    }
    status = ost_part_scan(&scan, &work->part->options.work, error);
cleanup:
    for (size_t i = 0; i < count && status != OPTSTATE_OK; i++) {
        *pairs[i].differs = true;
    }
    ost_scan_release(&scan);
    ost_file_close(&shard.file);
    return unless_fatal(status);
}

/* Those of the shard's pieces that are shares without a place. They have one verdict, or one each. */
static optstate_status find_pairs(reusing *work, const ost_label *label, bool is_one_verdict, pair **pairs,
                                  size_t *count, optstate_error *error) {
    atomic_bool *verdicts = OST_NEW(&work->arena, atomic_bool, label->count);
    OST_NEED(verdicts && (*pairs = OST_NEW(&work->arena, pair, label->count)), error);
    *count = 0;
    for (size_t i = 0; i < label->count; i++) {
        const ost_labelled_piece *piece = &label->pieces[i];
        const ost_value *position = ost_map_get_int(work->shares, (int64_t)piece->key);
        ost_share *share = position ? &work->part->shares[position->integer] : NULL;
        if (share && !share->extent && ost_tensor_bytes(share->view) == piece->blocks.data_bytes) {
            (*pairs)[*count] = (pair){share, &piece->blocks, &verdicts[is_one_verdict ? 0 : *count]};
            ++*count;
        }
    }
    return OPTSTATE_OK;
}

static uint64_t upload_mark(const char *path, uint64_t stamp) {
    return ost_hash(path, strlen(path), stamp) | 1;
}

/* An object in a bucket does not change under its stamp, and fetching it would cost what sending it does. */
static bool is_own_upload(const reusing *work, const ost_source *source) {
    const ost_uploads *uploads = work->part->uploads;
    const uint64_t mark = upload_mark(source->path, source->seen.stamp);
    for (size_t i = 0; uploads && source->store && work->options->is_own && i < OST_COUNT_OF(uploads->marks); i++) {
        if (uploads->marks[i] == mark) {
            return true;
        }
    }
    return false;
}

/* It is the new name that is checked, since that is what the step will hold. */
static optstate_status share_checked(ost_arena *arena, const ost_label *label, const char *path, bool is_trusted,
                                     const optstate_work_options *work, optstate_error *error) {
    OST_TRY(ost_file_share(label->source->path, path, label->source->size, error));
    if (is_trusted) {
        return OPTSTATE_OK;
    }
    ost_label linked;
    OST_TRY(ost_label_read(arena, path, &linked, error));
    if (!linked.count || linked.header_digest != label->header_digest || linked.source->size != label->source->size) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: it is not the shard that it was taken for", label->source->path);
    }
    return ost_label_check_blocks(&linked, work, error);
}

/* If sharing fails, the same bytes are written under the same name. So a copy that a store finishes after it was given
 * up does no harm. */
static optstate_status take_over(reusing *work, const ost_label *label, const pair *pairs, optstate_error *error) {
    ost_part *part = work->part;
    ost_shard_plan plan = {OST_NEW(&work->arena, ost_share *, label->count), label->count, true,
                           &label->source->checksum_seed};
    OST_NEED(plan.members, error);
    for (size_t i = 0; i < plan.count; i++) {
        plan.members[i] = pairs[i].share;
    }
    OST_TRY(ost_shard_lay_out(part, &plan, work->output, error));
    ost_shard *shard = &part->manifest.shards[part->manifest.shard_count - 1];
    const char *path = ost_path_join(&work->arena, work->folder, shard->name);
    OST_NEED(path, error);
    shard->may_stay = true;
    if (shard->header_digest != label->header_digest) {
        return OPTSTATE_OK;
    }
    const optstate_status status =
        share_checked(&work->arena, label, path, is_own_upload(work, label->source), &part->options.work, error);
    if (status != OPTSTATE_OK) {
        OST_TRY(unless_fatal(status));
        return optstate_path_is_url(path) ? OPTSTATE_OK : ost_path_remove(path, error);
    }
    shard->plan->is_left_out = true;
    if (shard->plan->compressed_size) {
        *shard->plan->compressed_size = label->source->size;
    }
    for (size_t i = 0; i < plan.count; i++) {
        pairs[i].share->extent->has_refused = pairs[i].has_refused;
    }
    return OPTSTATE_OK;
}

/* A shard keeps its seed through every link and copy. */
static bool is_in_newest(const reusing *work, const ost_label *label) {
    for (size_t i = 0; i < work->newest.count; i++) {
        if (work->newest.labels[i].source->checksum_seed == label->source->checksum_seed) {
            return true;
        }
    }
    return false;
}

static optstate_status try_shard(reusing *work, const ost_label *label, optstate_error *error) {
    pair *pairs = NULL;
    size_t count = 0;
    OST_TRY(find_pairs(work, label, true, &pairs, &count, error));
    if (!count || count < label->count || label->source->size < OST_SMALLEST_REUSED_BYTES) {
        return OPTSTATE_OK;
    }
    OST_TRY(compare(work, label, pairs, count, error));
    return *pairs->differs ? OPTSTATE_OK : take_over(work, label, pairs, error);
}

static optstate_status learn_from(reusing *work, const ost_label *label, optstate_error *error) {
    pair *pairs = NULL;
    size_t count = 0;
    OST_TRY(find_pairs(work, label, false, &pairs, &count, error));
    OST_TRY(count ? compare(work, label, pairs, count, error) : OPTSTATE_OK);
    for (size_t i = 0; i < count; i++) {
        pairs[i].share->outlook = *pairs[i].differs ? OST_CHANGES : OST_STAYS;
    }
    return OPTSTATE_OK;
}

static optstate_status index_shares(reusing *work, optstate_error *error) {
    ost_arena *arena = &work->arena;
    OST_NEED(work->shares = ost_value_new(arena, OPTSTATE_MAP), error);
    for (size_t i = 0; i < work->part->share_count; i++) {
        ost_share *share = &work->part->shares[i];
        share->outlook = share->is_trained ? OST_CHANGES : OST_MAY_STAY;
        OST_NEED(share->twin >= 0 || ost_map_put(arena, work->shares, ost_value_int(arena, (int64_t)share->key),
                                                 ost_value_int(arena, (int64_t)i)),
                 error);
    }
    return OPTSTATE_OK;
}

static optstate_status reuse_shards(reusing *work, optstate_error *error) {
    const optstate_reuse *options = work->options;
    OST_TRY(index_shares(work, error));
    const optstate_status status =
        *options->newest ? read_labels(work, options->newest, &work->newest, error) : OPTSTATE_OK;
    if (status != OPTSTATE_OK) { /* nothing shows which copies it has */
        return unless_fatal(status);
    }
    const bool has_one_copy = strcmp(options->source, options->newest) == 0;
    work->source = has_one_copy ? work->newest : work->source;
    OST_TRY(*options->source && !has_one_copy ? unless_fatal(read_labels(work, options->source, &work->source, error))
                                              : OPTSTATE_OK);
    for (size_t i = 0; i < work->source.count; i++) {
        const ost_label *label = &work->source.labels[i];
        OST_TRY(has_one_copy || !is_in_newest(work, label) ? try_shard(work, label, error) : OPTSTATE_OK);
    }
    for (size_t i = 0; i < work->newest.count; i++) {
        OST_TRY(learn_from(work, &work->newest.labels[i], error));
    }
    return work->output->first ? ost_folder_sync(work->folder, error) : OPTSTATE_OK;
}

optstate_status ost_part_reuse(ost_part *part, const optstate_reuse *reuse, const char *folder, ost_output *output,
                               optstate_error *error) {
    const optstate_reuse given = {true, reuse->newest ? reuse->newest : "", reuse->source ? reuse->source : "",
                                  reuse->is_own};
    reusing work = {.part = part, .options = &given, .folder = folder, .output = output};
    const optstate_status status = reuse_shards(&work, error);
    ost_arena_release(&work.arena);
    return status;
}

void ost_part_remember_uploads(ost_part *part, const char *folder) {
    ost_uploads *uploads = optstate_path_is_url(folder) ? part->uploads : NULL;
    for (size_t i = 0; uploads && i < part->manifest.shard_count; i++) {
        const ost_shard *shard = &part->manifest.shards[i];
        const char *path = shard->may_stay ? ost_path_join(&part->arena, folder, shard->name) : NULL;
        ost_file_info info;
        if (path && ost_file_stat(path, &info, NULL) == OPTSTATE_OK && info.exists) {
            uploads->marks[uploads->count++ % OST_COUNT_OF(uploads->marks)] = upload_mark(path, info.stamp);
        }
    }
}

optstate_status optstate_save_link_shard(const char *existing, const char *path, optstate_error *error) {
    OST_REQUIRE(existing && path, "the paths of a shard and of its new name", error);
    ost_arena arena = {0};
    ost_label label;
    optstate_status status = ost_label_read(&arena, existing, &label, error);
    status = status == OPTSTATE_OK ? share_checked(&arena, &label, path, false, NULL, error) : status;
    if (status != OPTSTATE_OK) {
        OST_IGNORE(ost_path_remove(path, NULL));
    }
    ost_arena_release(&arena);
    return status;
}
