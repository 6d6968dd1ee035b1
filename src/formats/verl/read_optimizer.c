/* Naming the optimizer's indices. The files do not record how the model was wrapped, and hold no master to compare
 * with. So a wrapping counts as proved if it has as many units as there are indices, each as long as its states, and
 * if their padding is zero. */
#include <inttypes.h>

#include "formats/verl/reader.h"
#include "state/transfer.h"
#include "state/view.h"
#include "training/attributes.h"
#include "training/kinds.h"
#include "training/omissions.h"

#define PEEKED_PADDING 64

typedef struct naming {
    ost_verl_reader *role;
    ost_verl_indices indices;
    bool is_lora_only;
    ost_verl_wrapping wrapping;
    const ost_value **units; /* of each index; NULL for a frozen one that the files leave out */
} naming;

static int64_t flat_elems(const naming *job, const ost_value *unit) {
    const int64_t elems = ost_verl_unit_elems(unit), shards = job->role->shards;
    return job->wrapping == OST_VERL_EACH_PARAMETER || elems < 0 ? elems : OST_ROUND_UP(elems, shards);
}

/* Each run of `shards` ranks must hold all of it. */
static bool slices_fit(const naming *job, const ost_verl_slice *slices, int64_t elems) {
    const int shards = job->role->shards;
    int64_t filled = 0;
    for (const ost_verl_slice *slice = slices; slice; slice = slice->next) {
        const bool ends_run = !slice->next || slice->next->rank / shards != slice->rank / shards;
        if (slice->tensor->dtype != slices->tensor->dtype || slice->tensor->elems > elems - filled ||
            (job->wrapping != OST_VERL_EACH_PARAMETER && slice->tensor->elems != elems / shards) ||
            (ends_run && filled + slice->tensor->elems != elems)) {
            return false;
        }
        filled = ends_run ? 0 : filled + slice->tensor->elems;
    }
    return true;
}

static optstate_status is_padding_zero(naming *job, const ost_verl_entry *entry, int64_t padding, bool *is_zero,
                                       optstate_error *error) {
    ost_tensor *last = entry->last_slice->tensor;
    double numbers[PEEKED_PADDING];
    const int64_t count = OST_MIN(OST_MIN(padding, last->elems), PEEKED_PADDING);
    const int64_t begin = last->elems - OST_MIN(padding, last->elems);
    if (!count || !optstate_dtype_is_float(last->dtype) ||
        !ost_is_among(entry->key->text, OST_WORDS("exp_avg", "exp_avg_sq", "momentum_buffer"))) {
        return OPTSTATE_OK;
    }
    OST_TRY(ost_tensor_peek(&job->role->scratch, last, begin, begin + count, OPTSTATE_F64, numbers, error));
    for (int64_t i = 0; i < count; i++) {
        *is_zero &= numbers[i] == 0;
    }
    return OPTSTATE_OK;
}

static optstate_status check_entry(naming *job, const ost_verl_entry *entry, const ost_value *unit, bool *fits,
                                   optstate_error *error) {
    const ost_tensor *joined = entry->joined.whole, *weight = unit->items[0]->tensor;
    if ((entry->scalar != NULL) + (joined != NULL) + (entry->slices != NULL) != 1) {
        *fits = false;
    } else if (joined) {
        const optstate_kind_state *known = ost_kind_state(NULL, entry->key->text);
        *fits = job->wrapping == OST_VERL_EACH_PARAMETER && (!known || known->shape != OPTSTATE_LIKE_WEIGHT ||
                                                             ost_tensor_has_shape(joined, weight->ndim, weight->shape));
    } else if (entry->slices) {
        const int64_t elems = flat_elems(job, unit);
        *fits = elems >= 0 && slices_fit(job, entry->slices, elems);
        return *fits ? is_padding_zero(job, entry, elems - ost_verl_unit_elems(unit), fits, error) : OPTSTATE_OK;
    }
    return OPTSTATE_OK;
}

/* Under save_lora_only, the indices that have state are those of the weights that were kept. */
static optstate_status try_wrapping(naming *job, ost_verl_wrapping wrapping, bool *fits, optstate_error *error) {
    const ost_value *units = ost_verl_units(&job->role->scratch, job->role->parameters, wrapping);
    size_t next = 0;
    OST_NEED(units, error);
    job->wrapping = wrapping;
    for (size_t i = 0; i < job->indices.count; i++) {
        job->units[i] = job->is_lora_only && !job->indices.entries[i] ? NULL : ost_value_item(units, next++);
    }
    *fits = next == units->count;
    for (size_t i = 0; *fits && i < job->indices.count; i++) {
        const ost_value *unit = job->units[i];
        for (const ost_verl_entry *entry = job->indices.entries[i]; *fits && unit && entry; entry = entry->next) {
            OST_TRY(check_entry(job, entry, unit, fits, error));
        }
    }
    return OPTSTATE_OK;
}

static optstate_status find_wrapping(naming *job, bool *fits, optstate_error *error) {
    const ost_verl_reader *role = job->role;
    /* A leaf of LoRA that needs no padding looks the same flat or not. Only the count of the frozen units tells. */
    const int64_t layers = ost_value_int_or(ost_map_get(role->config, "num_hidden_layers"), -2);
    if (job->is_lora_only && role->version != 2 && job->indices.count - role->parameters->count - 1 == (size_t)layers) {
        OST_TRY(try_wrapping(job, OST_VERL_EACH_LAYER, fits, error));
    }
    const int last = role->version == 2 ? OST_VERL_EACH_PARAMETER : OST_VERL_WHOLE_MODEL;
    for (int wrapping = OST_VERL_EACH_PARAMETER; !*fits && wrapping <= last; wrapping++) {
        OST_TRY(try_wrapping(job, (ost_verl_wrapping)wrapping, fits, error));
    }
    return OPTSTATE_OK;
}

static optstate_status join_slices(naming *job, const ost_verl_entry *entry, int64_t elems, ost_tensor **flat,
                                   optstate_error *error) {
    ost_arena *scratch = &job->role->scratch;
    int64_t filled = 0;
    OST_TRY(ost_tensor_create(scratch, entry->slices->tensor->dtype, 1, &elems, flat, error));
    for (const ost_verl_slice *slice = entry->slices; slice; slice = slice->next) {
        filled = filled == elems ? 0 : filled;
        /* A strided slice is read through a tensor that must last. */
        OST_TRY(
            ost_view_paste_flat(job->role->arena, *flat, NULL, filled, slice->tensor, 0, slice->tensor->elems, error));
        filled += slice->tensor->elems;
    }
    return ost_tensor_seal(job->role->arena, *flat, error);
}

static optstate_status add_entry(naming *job, const ost_verl_entry *entry, const ost_value *unit, ost_value *states,
                                 optstate_error *error) {
    ost_arena *arena = job->role->arena;
    ost_tensor *flat = NULL;
    int64_t begin = 0;
    OST_TRY(entry->slices ? join_slices(job, entry, flat_elems(job, unit), &flat, error) : OPTSTATE_OK);
    for (size_t i = 0; i < unit->count; i++) {
        ost_tensor *weight = unit->items[i]->tensor, *state = entry->joined.whole;
        ost_value *item = NULL;
        OST_TRY(flat ? ost_view_reshape(arena, flat, begin, weight->ndim, weight->shape, &state, error) : OPTSTATE_OK);
        OST_TRY(state ? OPTSTATE_OK : ost_torch_keep(arena, entry->scalar, &item, error));
        OST_NEED(ost_map_put(arena, ost_map_branch(arena, states, unit->keys[i]->text), entry->key,
                             state ? ost_value_tensor(arena, state) : item) &&
                     ost_attribute_set(arena, weight, OST_ATTR_ROLE, ost_value_string(arena, "parameter")),
                 error);
        begin += weight->elems;
    }
    return OPTSTATE_OK;
}

/* In module order, and without the frozen weights, as an optimizer of any other trainer lists them. */
static optstate_status name_groups(naming *job, const ost_value *by_unit, ost_value *states, optstate_error *error) {
    ost_arena *arena = job->role->arena, *scratch = &job->role->scratch;
    const ost_value *parameters = job->role->parameters;
    ost_value *lists = ost_value_new(scratch, OPTSTATE_MAP);
    for (size_t g = 0, index = 0; g < job->indices.groups->count; g++) {
        ost_value *group = job->indices.groups->items[g], *names = ost_value_new(arena, OPTSTATE_LIST);
        for (const size_t end = index + ost_map_get(group, "params")->count; index < end; index++) {
            for (size_t i = 0; i < ost_value_count(job->units[index]); i++) {
                OST_NEED(ost_map_put(scratch, lists, job->units[index]->keys[i], names), error);
            }
        }
        ost_map_remove(group, "param_names");
        OST_NEED(ost_map_set(arena, group, "params", names), error);
    }
    for (size_t i = 0; i < parameters->count; i++) {
        ost_value *name = parameters->keys[i], *own = ost_map_find(by_unit, name);
        if (!ost_value_is_string(ost_attribute(parameters->items[i]->tensor, OST_ATTR_ROLE), "frozen")) {
            OST_NEED(ost_list_append(arena, ost_map_find(lists, name), name) &&
                         (!own || ost_map_put(arena, states, name, own)),
                     error);
        }
    }
    return OPTSTATE_OK;
}

static optstate_status try_places(naming *job, ost_verl_wrapping wrapping, bool is_fp32, bool *fits,
                                  optstate_error *error) {
    ost_verl_reader *role = job->role;
    const ost_value *units = ost_verl_units(&role->scratch, role->parameters, wrapping);
    OST_NEED(units, error);
    const ost_value *places = ost_verl_places(&role->scratch, units, OST_VERL_ALIGNMENT(is_fp32), role->shards);
    OST_NEED(places, error);
    *fits = true;
    for (size_t i = 0; i < job->indices.count; i++) {
        for (const ost_verl_entry *entry = job->indices.entries[i]; entry; entry = entry->next) {
            const ost_value *place = ost_map_find(places, job->units[i]->keys[0]);
            for (const ost_verl_slice *slice = entry->slices; slice; slice = slice->next) {
                int64_t begin = 0;
                const int64_t share = ost_verl_place_share(place, slice->rank % role->shards, &begin);
                *fits &= slice->tensor->elems == OST_MAX(share, 0);
            }
        }
    }
    return OPTSTATE_OK;
}

/* Original parameters join under any wrapping, but writing them again takes the one that cut them. */
static optstate_status note_places(naming *job, optstate_error *error) {
    ost_arena *arena = job->role->arena;
    ost_value *facts = job->role->facts;
    for (int tried = 0; tried < 4 && ost_verl_unit_elems(job->role->parameters) >= 0; tried++) {
        const bool is_whole = tried / 2, is_fp32 = tried % 2;
        bool fits = false;
        OST_TRY(try_places(job, is_whole ? OST_VERL_WHOLE_MODEL : OST_VERL_EACH_LAYER, is_fp32, &fits, error));
        if (fits) {
            OST_NEED(ost_map_set(arena, facts, "wraps_layers", ost_value_bool(arena, !is_whole)) &&
                         (!is_fp32 || ost_map_set(arena, facts, "param_dtype", ost_value_string(arena, "fp32"))),
                     error);
            return OPTSTATE_OK;
        }
    }
    OST_NEED(ost_map_set(arena, facts, "wraps_layers", ost_value_new(arena, OPTSTATE_NONE)), error);
    return OPTSTATE_OK;
}

static optstate_status note_wrapping(naming *job, optstate_error *error) {
    ost_verl_reader *role = job->role;
    ost_arena *arena = role->arena;
    ost_value *kept = ost_value_new(arena, OPTSTATE_LIST);
    for (size_t i = 0; i < job->indices.count; i++) {
        for (const ost_verl_entry *entry = job->indices.entries[i]; !role->version && entry; entry = entry->next) {
            role->version = entry->joined.whole ? 2 : entry->slices != NULL;
        }
        OST_NEED(!job->is_lora_only || !job->units[i] || ost_list_append(arena, kept, ost_value_int(arena, (int64_t)i)),
                 error);
    }
    const bool is_original = role->version != 2 && job->wrapping == OST_VERL_EACH_PARAMETER;
    OST_NEED(ost_map_set(arena, role->facts, "use_orig_params", ost_value_bool(arena, is_original)) &&
                 ost_map_set(arena, role->facts, "wraps_layers",
                             ost_value_bool(arena, job->wrapping != OST_VERL_WHOLE_MODEL)),
             error);
    if (job->is_lora_only) {
        ost_value *known = ost_map_branch(arena, role->facts, "lora_only");
        OST_NEED(ost_map_set(arena, known, "count", ost_value_int(arena, (int64_t)job->indices.count)) &&
                     ost_map_set(arena, known, "indices", kept),
                 error);
    }
    return is_original ? note_places(job, error) : OPTSTATE_OK;
}

static optstate_status add_named(naming *job, ost_value *states, optstate_error *error) {
    ost_value *by_unit = ost_value_new(job->role->arena, OPTSTATE_MAP);
    OST_NEED(by_unit, error);
    for (size_t i = 0; i < job->indices.count; i++) {
        for (const ost_verl_entry *entry = job->indices.entries[i]; entry; entry = entry->next) {
            OST_TRY(add_entry(job, entry, job->units[i], by_unit, error));
        }
    }
    OST_TRY(name_groups(job, by_unit, states, error));
    return note_wrapping(job, error);
}

/* Without the model's files, DTensors still say how they join. */
static optstate_status add_indexed(naming *job, ost_value *states, optstate_error *error) {
    ost_arena *arena = job->role->arena;
    for (size_t i = 0; i < job->indices.count; i++) {
        ost_value *own = ost_value_new(arena, OPTSTATE_MAP);
        for (const ost_verl_entry *entry = job->indices.entries[i]; entry; entry = entry->next) {
            if (entry->slices) {
                return OST_FAIL(
                    error, OPTSTATE_CORRUPT,
                    "%s lacks model_world_size_%d_rank_*.pt, and only those tell which weights FSDP1's flat "
                    "slices belong to. Copy them in from any step of the same run",
                    job->role->path, job->role->ranks);
            }
            OST_NEED(ost_map_put(arena, own, entry->key,
                                 entry->joined.whole ? ost_value_tensor(arena, entry->joined.whole) : entry->scalar),
                     error);
        }
        OST_NEED(own && (!own->count || ost_map_put(arena, states, ost_value_int(arena, (int64_t)i), own)), error);
    }
    return OPTSTATE_OK;
}

static optstate_status leave_unread(const naming *job, optstate_error *error) {
    const ost_verl_reader *role = job->role;
    const char *name = ost_arena_printf(role->arena, "%s" OST_OPTIMIZER "/*", role->prefix);
    if (job->indices.unread) {
        return ost_state_note_unread(role->state, name, error, "the optimizer of %s is not read: %s", role->path,
                                     job->indices.unread);
    }
    return ost_state_note_unread(
        role->state, name, error,
        "the optimizer of %s is not read: its files have no names, and its %zu parameters fit neither the model's %u "
        "nor verl's default wrapping of one unit for each layer. A wrap_policy of the run's own does that, and so do "
        "files of two runs. The weights are whole",
        role->path, job->indices.count, role->parameters->count);
}

/* A critic has most of the actor's names, so whose optimizer is whose is written down. */
static optstate_status record_owner(const ost_verl_reader *role, optstate_error *error) {
    const char *model = ost_arena_printf(role->arena, "%s" OST_MODEL, role->prefix);
    const char *optimizer = ost_arena_printf(role->arena, "%s" OST_OPTIMIZER, role->prefix);
    OST_NEED(model && optimizer, error);
    return optstate_state_record_optimizer(role->state, optimizer, &(optstate_optimizer_class){0}, model, error);
}

optstate_status ost_verl_read_optimizer(ost_verl_reader *role, optstate_error *error) {
    naming job = {role};
    bool fits = false;
    OST_TRY(ost_verl_gather_optimizer(role, &job.indices, error));
    if (role->weights && !job.indices.unread) {
        job.is_lora_only = ost_verl_count_adapters(role->weights) == role->weights->count;
        OST_NEED(job.units = OST_NEW(&role->scratch, const ost_value *, job.indices.count + 1), error);
        OST_TRY(find_wrapping(&job, &fits, error));
    }
    if (job.indices.unread || (role->weights && !fits)) {
        return leave_unread(&job, error);
    }
    ost_value *optimizer = ost_map_branch(role->arena, role->root, OST_OPTIMIZER);
    ost_value *states = ost_map_branch(role->arena, optimizer, "state");
    OST_NEED(states && ost_map_set(role->arena, optimizer, "param_groups", job.indices.groups), error);
    OST_TRY(fits ? add_named(&job, states, error) : add_indexed(&job, states, error));
    return fits && *role->prefix ? record_owner(role, error) : OPTSTATE_OK;
}
