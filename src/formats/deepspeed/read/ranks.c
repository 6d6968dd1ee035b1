#include "formats/deepspeed/read/ranks.h"

#include <limits.h>
#include <string.h>

#include "base/checked.h"
#include "base/hash.h"
#include "io/folder.h"

/* Enough to keep the threads busy, and few enough that thousands of ranks cost little memory. */
#define FILES_AT_ONCE 16

/* One rank's file, and the places in it that every generation has under some name. */
typedef struct rank_file {
    const ost_torch_file *file;
    int rank;
    const ost_value *fields;
    ost_dsr_scheme scheme;
    const ost_value *masters;
    const ost_value *inner; /* a torch optimizer's state dict, or the lists of an elastic file */
} rank_file;

typedef struct loader {
    ost_dsr_reader *reader;
    ost_dsr_optimizer *optimizer;
    rank_file first;
    double step;
} loader;

static optstate_status look_into(const ost_torch_file *file, const ost_value *fields, int rank, rank_file *found,
                                 optstate_error *error) {
    static const struct {
        const char *key;
        ost_dsr_scheme scheme;
    } masters[] = {
        {"single_partition_of_fp32_groups", OST_DSR_PARTITIONS},
        {"fp32_groups_flat", OST_DSR_PARTITIONS},
        {"local_sub_partitions_of_fp32_groups", OST_DSR_SUB_PARTITIONS},
        {"fp32_flat_groups", OST_DSR_SUB_GROUPS},
    };
    const ost_value *base = ost_map_get(fields, "base_optimizer_state");
    *found = (rank_file){file, rank, fields, .inner = base ? base : ost_map_get(fields, "optimizer_state_dict")};
    for (size_t i = 0; i < OST_COUNT_OF(masters) && !found->masters; i++) {
        found->masters = ost_map_get(fields, masters[i].key);
        found->scheme = masters[i].scheme;
    }
    const bool has_groups = ost_value_is_sequence(ost_map_get(found->inner, "param_groups"));
    const bool is_elastic = ost_value_is_sequence(found->inner) && found->scheme != OST_DSR_SUB_GROUPS;
    if (!ost_value_is_sequence(found->masters) || !(has_groups || is_elastic)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s is not a ZeRO optimizer file: it has no %s", file->path,
                        ost_value_is_sequence(found->masters) ? "optimizer state" : "fp32 partitions");
    }
    return OPTSTATE_OK;
}

static const ost_value *element_of(const rank_file *rank, const ost_value *by_buffer, size_t buffer, size_t span) {
    const ost_value *item = ost_value_item(by_buffer, buffer);
    return rank->scheme == OST_DSR_SUB_PARTITIONS ? ost_value_item(item, span) : item;
}

static const ost_value *group_of(const rank_file *rank, size_t group) {
    return ost_value_item(ost_map_get(rank->inner, "param_groups"), group);
}

/* The optimizer's state for one span. Its key may be an object's address, so it is looked up through the group. */
static const ost_value *states_of(const loader *load, const rank_file *rank, size_t index, size_t span) {
    const ost_dsr_buffer *buffer = &load->optimizer->buffers[index];
    if (ost_value_is_sequence(rank->inner)) {
        return element_of(rank, rank->inner, index, span);
    }
    const ost_value *key = ost_value_item(ost_map_get(group_of(rank, buffer->group), "params"), buffer->slot + span);
    return key ? ost_map_find(ost_map_get(rank->inner, "state"), key) : NULL;
}

static const char *swap_id_of(const ost_torch_file *file, const ost_value *value) {
    const ost_tensor *tensor = ost_value_as_tensor(value);
    const ost_torch_view *view = tensor && tensor->elems == 0 ? ost_torch_view_of(file, tensor) : NULL;
    return view ? ost_value_as_string(ost_map_get(view->attributes, "ds_id")) : NULL;
}

/* Stage 3 leaves an empty tensor in place of one that it keeps on NVMe, and copies that file into the checkpoint. */
static optstate_status find_swapped(const loader *load, const rank_file *rank, const char *id, optstate_dtype dtype,
                                    ost_dsr_span *span, optstate_error *error) {
    const ost_dsr_reader *reader = load->reader;
    const int global_rank = rank->rank * reader->tp + load->optimizer->mp_rank;
    const char *name = ost_arena_printf(reader->arena, "offloaded_tensors/rank%02d/%s.tensor.swp", global_rank, id);
    const char *path = NULL;
    ost_file_info info;
    OST_NEED(name, error);
    OST_TRY(ost_path_inside(reader->arena, reader->files.folder, name, &path, error));
    OST_TRY(ost_path_info(path, &info, error));
    if (!info.exists && load->optimizer->ranks * reader->tp == 1) {
        /* Early versions had no folder for each rank. */
        const char *early =
            ost_arena_printf(reader->arena, "%s/offloaded_tensors/%s", reader->files.folder, strrchr(name, '/') + 1);
        OST_NEED(early, error);
        OST_TRY(ost_path_info(early, &info, error));
        path = info.exists ? early : path;
    }
    if (!info.exists) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s is missing: it holds optimizer state that %s left on NVMe", path,
                        rank->file->path);
    }
    ost_source *source = NULL;
    OST_TRY(ost_source_file(reader->arena, path, &source, error));
    *span = (ost_dsr_span){source, 0, (int64_t)(source->size / optstate_dtype_bytes(dtype)), span->rank};
    return OPTSTATE_OK;
}

/* Versions 0.3.0 to 0.3.2 cut real values off a sub-partition's view. Its storage still has them. */
static void undo_trimming(const rank_file *rank, const ost_value *value, const ost_dsr_flat *flat, ost_dsr_span *span) {
    const ost_torch_view *view = ost_torch_view_of(rank->file, value->tensor);
    const int64_t full = flat->spans[0].elems;
    if (view->offset == 0 && view->storage->bytes == (uint64_t)full * optstate_dtype_bytes(flat->dtype)) {
        span->elems = full;
    }
}

static optstate_status refuse_pair(const loader *load, const rank_file *rank, const char *what, optstate_error *error) {
    return OST_FAIL(error, OPTSTATE_CORRUPT, "%s and %s are from two different saves: they differ in %s",
                    rank->file->path, load->first.file->path, what);
}

static optstate_status take_span(const loader *load, const rank_file *rank, ost_dsr_buffer *buffer, ost_dsr_flat *flat,
                                 size_t index, const ost_value *value, optstate_error *error) {
    const ost_dsr_optimizer *optimizer = load->optimizer;
    ost_dsr_span *span = &flat->spans[index * (size_t)optimizer->ranks + (size_t)rank->rank];
    /* Not the global rank, but all of one model-parallel rank come before the next: one whole replica wins. */
    span->rank = (int)OST_MIN((int64_t)optimizer->mp_rank * optimizer->ranks + rank->rank, INT_MAX);
    if (!value && flat != buffer->flats) {
        return OPTSTATE_OK; /* an error only if a parameter turns out to lie here */
    }
    if (!value || !ost_dsr_span_of(rank->file, value, span)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: the %s of group %zu is no flat tensor", rank->file->path,
                        flat->key, buffer->group);
    }
    if (value->tensor->dtype != flat->dtype) {
        return refuse_pair(load, rank, "the dtype of their optimizer state", error);
    }
    const char *swap_id = rank->scheme == OST_DSR_SUB_GROUPS ? swap_id_of(rank->file, value) : NULL;
    if (swap_id) {
        buffer->swapped = true;
        OST_TRY(find_swapped(load, rank, swap_id, flat->dtype, span, error));
    } else if (rank->scheme == OST_DSR_SUB_PARTITIONS) {
        undo_trimming(rank, value, flat, span);
    }
    flat->span_elems = OST_MAX(flat->span_elems, span->elems);
    return OPTSTATE_OK;
}

static optstate_status take_spans(const loader *load, const rank_file *rank, optstate_error *error) {
    if (rank->file->view_count > 0) {
        const ost_file_info *seen = &rank->file->views[0].storage->source->seen;
        const int64_t facts[] = {(int64_t)seen->size, (int64_t)seen->stamp};
        load->reader->files_hash = ost_hash(facts, sizeof facts, load->reader->files_hash);
    }
    for (size_t b = 0; b < load->optimizer->buffer_count; b++) {
        ost_dsr_buffer *buffer = &load->optimizer->buffers[b];
        if (rank->scheme == OST_DSR_SUB_PARTITIONS && ost_value_count(rank->masters->items[b]) != buffer->rank_spans) {
            return refuse_pair(load, rank, "their number of sub-partitions", error);
        }
        for (size_t s = 0; s < buffer->rank_spans; s++) {
            const ost_value *states = states_of(load, rank, b, s);
            for (size_t f = 0; f < buffer->flat_count; f++) {
                ost_dsr_flat *flat = &buffer->flats[f];
                const ost_value *value = f ? ost_map_get(states, flat->key) : element_of(rank, rank->masters, b, s);
                OST_TRY(take_span(load, rank, buffer, flat, s, value, error));
            }
        }
    }
    return OPTSTATE_OK;
}

/* The optimizer's count, wherever this generation keeps it; negative if there is none. */
static optstate_status read_step(const loader *load, const rank_file *rank, ost_arena *scratch, double *step,
                                 optstate_error *error) {
    const ost_value *value = NULL;
    for (size_t b = 0; b < load->optimizer->buffer_count && !value; b++) {
        value = ost_map_get(states_of(load, rank, b, 0), "step");
    }
    value = value ? value : ost_map_get(group_of(rank, 0), "step");
    value = value ? value : ost_map_get(rank->fields, "base_optimizer_state_step");
    *step = -1;
    const optstate_status status = value ? ost_value_read_number(scratch, value, step, error) : OPTSTATE_OK;
    if (status != OPTSTATE_OK) {
        ost_error_prefix(error, "%s: the optimizer's step", rank->file->path);
    }
    return status;
}

static bool differ(const ost_value *a, const ost_value *b) {
    if (!a || !b) {
        return a != b;
    }
    return a->kind != OPTSTATE_TENSOR && !ost_value_equal(a, b);
}

/* What shows that two files are not from one save, or NULL. */
static const char *difference_between(const rank_file *a, const rank_file *b) {
    static const char *const shared_fields[] = {"partition_count", "ds_version"};
    for (size_t i = 0; i < OST_COUNT_OF(shared_fields); i++) {
        if (differ(ost_map_get(a->fields, shared_fields[i]), ost_map_get(b->fields, shared_fields[i]))) {
            return shared_fields[i];
        }
    }
    if (ost_dsr_stage_or(a->fields, 0) != ost_dsr_stage_or(b->fields, 0)) {
        return "their ZeRO stage";
    }
    if (a->scheme != b->scheme || a->masters->count != b->masters->count || a->inner->kind != b->inner->kind) {
        return "their flat buffers";
    }
    const ost_value *scaler_a = ost_map_get(a->fields, "loss_scaler");
    const ost_value *scaler_b = ost_map_get(b->fields, "loss_scaler");
    if (differ(ost_object_field(scaler_a, "cur_iter"), ost_object_field(scaler_b, "cur_iter")) ||
        differ(ost_object_field(scaler_a, "cur_scale"), ost_object_field(scaler_b, "cur_scale"))) {
        return "the state of their loss scalers";
    }
    return differ(ost_map_get(group_of(a, 0), "lr"), ost_map_get(group_of(b, 0), "lr")) ? "the learning rate" : NULL;
}

static optstate_status refuse_steps(const char *path, double step, const char *first_path, double first_step,
                                    optstate_error *error) {
    return OST_FAIL(error, OPTSTATE_CORRUPT,
                    "%s and %s are from two different saves: their optimizers are at step %.0f and at step %.0f", path,
                    first_path, step, first_step);
}

static optstate_status take_other_rank(void *context, int number, const ost_torch_file *file, ost_arena *scratch,
                                       optstate_error *error) {
    const loader *load = context;
    rank_file rank;
    double step = 0;
    OST_TRY(look_into(file, ost_map_get(file->root, "optimizer_state_dict"), number, &rank, error));
    OST_TRY(read_step(load, &rank, scratch, &step, error));
    if (step != load->step) {
        return refuse_steps(file->path, step, load->first.file->path, load->step, error);
    }
    const char *difference = difference_between(&load->first, &rank);
    return difference ? refuse_pair(load, &rank, difference, error) : take_spans(load, &rank, error);
}

static optstate_status add_flat(const loader *load, ost_dsr_buffer *buffer, const char *key, const ost_tensor *first,
                                optstate_error *error) {
    const size_t count = buffer->rank_spans * (size_t)load->optimizer->ranks;
    ost_dsr_span *spans = OST_NEW(load->reader->arena, ost_dsr_span, count);
    OST_NEED(spans, error);
    buffer->flats[buffer->flat_count++] = (ost_dsr_flat){key, first->dtype, spans, count, 0};
    return OPTSTATE_OK;
}

/* Learns from rank 0 which states the buffer has. */
static optstate_status describe_buffer(const loader *load, size_t index, optstate_error *error) {
    ost_arena *arena = load->reader->arena;
    const rank_file *first = &load->first;
    ost_dsr_buffer *buffer = &load->optimizer->buffers[index];
    const ost_tensor *master = ost_value_as_tensor(element_of(first, first->masters, index, 0));
    const ost_value *states = states_of(load, first, index, 0);
    if (!master || (states && states->kind != OPTSTATE_MAP)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: flat buffer %zu has no master, or its state is no dictionary",
                        first->file->path, index);
    }
    buffer->rank_spans = first->scheme == OST_DSR_SUB_PARTITIONS ? ost_value_count(first->masters->items[index]) : 1;
    buffer->flats = OST_NEW(arena, ost_dsr_flat, 1 + ost_value_count(states));
    buffer->scalars = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(buffer->flats && buffer->scalars, error);
    OST_TRY(add_flat(load, buffer, "master", master, error));
    for (size_t i = 0; i < ost_value_count(states); i++) {
        const char *key = ost_dsr_text(states->keys[i]);
        const ost_tensor *tensor = ost_value_as_tensor(states->items[i]);
        if (tensor && tensor->ndim > 0 && strcmp(key, "step") != 0) {
            OST_TRY(add_flat(load, buffer, key, tensor, error));
        } else {
            OST_NEED(ost_map_put(arena, buffer->scalars, states->keys[i], states->items[i]), error);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status assign_groups(const loader *load, optstate_error *error) {
    ost_dsr_optimizer *optimizer = load->optimizer;
    size_t next = 0;
    optimizer->group_count = optimizer->groups ? optimizer->groups->count : optimizer->buffer_count;
    for (size_t g = 0; g < optimizer->group_count; g++) {
        const ost_value *params = ost_map_get(group_of(&load->first, g), "params");
        const size_t slots = optimizer->scheme == OST_DSR_SUB_GROUPS ? ost_value_count(params) : 1;
        for (size_t slot = 0; slot < slots; slot++, next++) {
            if (next < optimizer->buffer_count) {
                optimizer->buffers[next] = (ost_dsr_buffer){.group = g, .slot = slot};
            }
        }
    }
    if (next != optimizer->buffer_count) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s has %zu flat buffers, but its param_groups list %zu",
                        optimizer->path, optimizer->buffer_count, next);
    }
    return OPTSTATE_OK;
}

static optstate_status take_first_rank(loader *load, optstate_error *error) {
    ost_dsr_reader *reader = load->reader;
    ost_dsr_optimizer *optimizer = load->optimizer;
    const rank_file *first = &load->first;
    optimizer->scheme = first->scheme;
    optimizer->path = first->file->path;
    optimizer->top = first->file->root;
    optimizer->fields = first->fields;
    optimizer->groups = ost_map_get(first->inner, "param_groups");
    optimizer->buffer_count = first->masters->count;
    optimizer->buffers = OST_NEW(reader->arena, ost_dsr_buffer, optimizer->buffer_count);
    OST_NEED(optimizer->buffers, error);
    OST_TRY(assign_groups(load, error));
    for (size_t b = 0; b < optimizer->buffer_count; b++) {
        OST_TRY(describe_buffer(load, b, error));
    }
    OST_TRY(read_step(load, first, reader->arena, &load->step, error));
    if (!reader->wrapper) {
        reader->wrapper = first->fields;
        reader->wrapper_path = optimizer->path;
        reader->first_step = load->step;
    } else if (load->step != reader->first_step && load->step >= 0 && reader->first_step >= 0) {
        return refuse_steps(optimizer->path, load->step, reader->wrapper_path, reader->first_step, error);
    }
    return take_spans(load, first, error);
}

/* Expert groups have fewer partitions than there are ranks, and old files record none. */
static int64_t recorded_ranks(const loader *load) {
    const ost_value *counts = ost_map_get(load->first.fields, "partition_count");
    int64_t ranks = ost_value_int_or(counts, 0);
    for (size_t g = 0; g < ost_value_count(counts); g++) {
        const int64_t count = ost_value_int_or(counts->items[g], 0);
        ranks = OST_MAX(ranks, count);
    }
    const int64_t world = ost_value_int_or(ost_map_get(load->reader->top, "dp_world_size"), 0);
    return ranks <= 0 || load->reader->files.has_experts ? OST_MAX(ranks, world) : ranks;
}

static optstate_status list_rank_files(const loader *load, const char ***paths, optstate_error *error) {
    ost_dsr_reader *reader = load->reader;
    ost_dsr_optimizer *optimizer = load->optimizer;
    const int present = reader->files.optimizer_ranks;
    const int64_t recorded = recorded_ranks(load);
    const int64_t ranks = recorded > 0 ? recorded : present;
    const char *why =
        ost_arena_printf(reader->arena, "each of %lld ranks saved a part of the optimizer's state", (long long)ranks);
    size_t capacity = 0;
    for (int64_t rank = 0; rank < ranks; rank++) {
        const char *name = ost_dsr_optimizer_file_name(reader->arena, &reader->files, (int)rank, optimizer->mp_rank);
        OST_NEED(OST_GROW(reader->arena, *paths, capacity, (size_t)rank + 1), error);
        OST_TRY(ost_dsr_file_path(reader->arena, &reader->files, name, why, &(*paths)[rank], error));
    }
    optimizer->ranks = (int)ranks;
    optimizer->ranks_recorded = recorded > 0;
    if (present <= ranks) {
        return OPTSTATE_OK;
    }
    if (ost_value_int_or(ost_map_get(reader->top, "dp_world_size"), ranks) == present) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s and %s are from two different saves: on %d ranks and on %d",
                        optimizer->path, reader->models[0].path, optimizer->ranks, present);
    }
    return ost_state_warn(reader->state, error,
                          "%s: the files of ranks %d to %d are left from another save, and were not read",
                          reader->files.folder, optimizer->ranks, present - 1);
}

optstate_status ost_dsr_visit_other_ranks(ost_state *state, const char *const *paths, int count, ost_dsr_file_fn visit,
                                          void *context, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    for (int begin = 1; begin < count && status == OPTSTATE_OK; begin += FILES_AT_ONCE) {
        ost_arena scratch = {0};
        ost_torch_file files[FILES_AT_ONCE];
        const int batch = OST_MIN(FILES_AT_ONCE, count - begin);
        status = ost_torch_load_many(state, &scratch, paths + begin, (size_t)batch, files, error);
        for (int i = 0; i < batch && status == OPTSTATE_OK; i++) {
            status = visit(context, begin + i, &files[i], &scratch, error);
        }
        ost_arena_release(&scratch);
    }
    return status;
}

optstate_status ost_dsr_load_ranks(ost_dsr_reader *reader, int mp_rank, ost_dsr_optimizer *optimizer,
                                   optstate_error *error) {
    loader load = {.reader = reader, .optimizer = optimizer};
    ost_torch_file file;
    const char **paths = NULL;
    const char *name = ost_dsr_optimizer_file_name(reader->arena, &reader->files, 0, mp_rank);
    *optimizer = (ost_dsr_optimizer){.mp_rank = mp_rank};
    OST_TRY(ost_dsr_file_path(reader->arena, &reader->files, name, "it holds rank 0's part of the optimizer's state",
                              &optimizer->path, error));
    OST_TRY(ost_torch_load(reader->state, optimizer->path, &file, error));
    OST_TRY(look_into(&file, ost_map_get(file.root, "optimizer_state_dict"), 0, &load.first, error));
    OST_TRY(list_rank_files(&load, &paths, error));
    OST_TRY(take_first_rank(&load, error));
    return ost_dsr_visit_other_ranks(reader->state, paths, optimizer->ranks, take_other_rank, &load, error);
}

optstate_status ost_dsr_load_fused(ost_dsr_reader *reader, const ost_torch_file *file, const ost_value *fields,
                                   int mp_rank, ost_dsr_optimizer *optimizer, optstate_error *error) {
    loader load = {.reader = reader, .optimizer = optimizer};
    *optimizer = (ost_dsr_optimizer){.mp_rank = mp_rank, .ranks = 1, .ranks_recorded = true};
    OST_TRY(look_into(file, fields, 0, &load.first, error));
    return take_first_rank(&load, error);
}
