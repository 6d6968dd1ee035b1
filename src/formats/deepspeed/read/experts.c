/* Mixtures of experts. Each expert's weights are in a file of their own, under its global number, while the optimizer
 * knows only the numbers within a rank. DeepSpeed's MoE layer has a module for each expert; AutoEP stacks a layer's
 * experts in three tensors, and saves their rows as "<name>.<expert>". */
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "base/text.h"
#include "formats/deepspeed/read/reader.h"
#include "state/view.h"
#include "training/attributes.h"

#define MOE_LAYER ".deepspeed_moe."
#define EXPERTS MOE_LAYER "experts.deepspeed_experts."
#define ROUTER ".router."
#define STACKED ".experts.w"

/* "<prefix><number><rest>", where the prefix ends with EXPERTS. */
typedef struct expert_name {
    ost_value prefix;
    int64_t number;
    const char *rest;
} expert_name;

static ost_value text_key(const char *text, size_t size) {
    return (ost_value){.kind = OPTSTATE_STRING, .text = text, .size = size};
}

static bool parse_expert(const char *name, expert_name *parsed) {
    const char *marker = strstr(name, EXPERTS);
    const char *number = marker ? marker + strlen(EXPERTS) : "";
    const size_t digits = strspn(number, "0123456789");
    if (digits == 0 || digits > 9) {
        return false;
    }
    *parsed = (expert_name){text_key(name, (size_t)(number - name)), strtol(number, NULL, 10), number + digits};
    return true;
}

static int64_t expert_count(const ost_dsr_part *part, const ost_value *prefix) {
    return ost_value_int_or(ost_map_find(part->expert_counts, prefix), 0);
}

bool ost_dsr_is_stacked_expert(const ost_dsr_part *part, const char *name) {
    return ost_map_get(part->expert_counts, name) != NULL;
}

bool ost_dsr_is_expert(const ost_dsr_part *part, const char *name) {
    expert_name parsed;
    return parse_expert(name, &parsed) || ost_dsr_is_stacked_expert(part, name);
}

bool ost_dsr_is_on_first_rank(const ost_dsr_part *part, const char *name, int ep) {
    expert_name parsed;
    return !parse_expert(name, &parsed) || parsed.number < expert_count(part, &parsed.prefix) / ep;
}

static ost_value *renumbered(ost_arena *arena, const expert_name *parsed, int64_t number) {
    const char *name = ost_arena_printf(arena, "%.*s%lld%s", (int)parsed->prefix.size, parsed->prefix.text,
                                        (long long)number, parsed->rest);
    return name ? ost_value_string(arena, name) : NULL;
}

optstate_status ost_dsr_global_name(ost_dsr_reader *reader, const ost_dsr_part *part, ost_value *local, int ep_rank,
                                    int ep, ost_value **global, optstate_error *error) {
    expert_name parsed;
    *global = local;
    if (ep == 1 || !parse_expert(ost_dsr_text(local), &parsed)) {
        return OPTSTATE_OK;
    }
    const int64_t experts = expert_count(part, &parsed.prefix);
    if (experts % ep != 0 || parsed.number >= experts / ep) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s: the optimizer has %s on each of %d ranks, but that layer has %lld "
                        "expert files",
                        reader->files.folder, local->text, ep, (long long)experts);
    }
    *global = renumbered(reader->arena, &parsed, ep_rank * (experts / ep) + parsed.number);
    OST_NEED(*global, error);
    return OPTSTATE_OK;
}

/* Joins the ranks' rows of each state of the stacked parameter `index`. */
static optstate_status stack_states(ost_dsr_reader *reader, const ost_value *states, size_t index, ost_value **stacked,
                                    optstate_error *error) {
    ost_arena *arena = reader->arena;
    const ost_value *first = states->items[0]->items[index];
    ost_tensor **rows = OST_NEW(arena, ost_tensor *, states->count);
    *stacked = ost_value_copy(arena, first);
    OST_NEED(rows && *stacked, error);
    for (size_t k = 0; k < first->count; k++) {
        if (first->items[k]->kind != OPTSTATE_TENSOR || first->items[k]->tensor->ndim == 0) {
            continue;
        }
        for (size_t r = 0; r < states->count; r++) {
            rows[r] = ost_value_as_tensor(ost_map_find(states->items[r]->items[index], first->keys[k]));
            if (!rows[r]) {
                return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: expert-parallel rank %zu has no %s", reader->files.folder,
                                r, ost_dsr_text(first->keys[k]));
            }
        }
        ost_tensor *whole = NULL;
        OST_TRY(ost_view_concat(arena, rows, states->count, 0, &whole, error));
        OST_NEED(ost_map_put(arena, *stacked, first->keys[k], ost_value_tensor(arena, whole)), error);
    }
    return OPTSTATE_OK;
}

optstate_status ost_dsr_add_parameters(ost_dsr_reader *reader, ost_dsr_part *part, const ost_dsr_group *group,
                                       const ost_value *names, const ost_value *states, optstate_error *error) {
    const int ep = (int)states->count;
    reader->state->layout.ep = OST_MAX(reader->state->layout.ep, ep);
    for (int r = 0; r < ep; r++) {
        for (size_t i = 0; i < names->count; i++) {
            ost_value *name = NULL;
            ost_value *own = states->items[r]->items[i];
            OST_TRY(ost_dsr_global_name(reader, part, names->items[i], r, ep, &name, error));
            if (r > 0 && name == names->items[i]) {
                continue;
            }
            if (ep > 1 && ost_dsr_is_stacked_expert(part, ost_dsr_text(name))) {
                OST_TRY(stack_states(reader, states, i, &own, error));
            }
            OST_TRY(ost_dsr_add_parameter(reader, part, group, name, own, error));
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_dsr_check_experts(ost_dsr_reader *reader, const ost_dsr_part *part, optstate_error *error) {
    for (size_t i = 0; i < part->module->count && reader->files.expert_optimizers > 0; i++) {
        const ost_value *name = part->module->keys[i];
        expert_name parsed;
        if (!parse_expert(name->text, &parsed) || ost_map_find(part->moments, name)) {
            continue;
        }
        const ost_value *first = renumbered(reader->arena, &parsed, 0);
        OST_NEED(first, error);
        if (ost_map_find(part->moments, first)) {
            return OST_FAIL(error, OPTSTATE_CORRUPT,
                            "%s/expp_rank_%d_mp_rank_%02d_optim_states.pt is missing: no file has the state of %s",
                            reader->files.folder, reader->files.expert_optimizers, part->tp_rank, name->text);
        }
    }
    return OPTSTATE_OK;
}

typedef struct collector {
    ost_dsr_reader *reader;
    ost_dsr_part *part;
    ost_value *by_layer; /* from the name of an MoE layer to its experts' entries */
    ost_value *rows;     /* from the name of a stacked parameter to a list of its rows */
} collector;

static ost_value *layer_entries(const collector *all, const char *name, const char *marker) {
    const char *end = strstr(name, marker);
    const char *layer = ost_arena_copy(all->reader->arena, name, end ? (size_t)(end - name) : 0);
    return layer ? ost_map_branch(all->reader->arena, all->by_layer, layer) : NULL;
}

static optstate_status collect_row(const collector *all, const char *stacked, ost_tensor *row, optstate_error *error) {
    ost_arena *arena = all->reader->arena;
    int64_t shape[OPTSTATE_MAX_DIMS + 1] = {1};
    memcpy(shape + 1, row->shape, (size_t)row->ndim * sizeof *shape);
    OST_TRY(ost_view_reshape(arena, row, 0, row->ndim + 1, shape, &row, error));
    OST_NEED(
        ost_map_get(all->rows, stacked) || ost_map_set(arena, all->rows, stacked, ost_value_new(arena, OPTSTATE_LIST)),
        error);
    OST_NEED(ost_list_append(arena, ost_map_get(all->rows, stacked), ost_value_tensor(arena, row)), error);
    return OPTSTATE_OK;
}

static optstate_status collect_entry(const collector *all, const char *path, int layer, int expert, ost_value *name,
                                     ost_value *item, optstate_error *error) {
    ost_arena *arena = all->reader->arena;
    const char *text = ost_dsr_text(name);
    const char *dot = strrchr(text, '.');
    ost_tensor *tensor = ost_value_as_tensor(item);
    expert_name parsed;
    if (parse_expert(text, &parsed) && parsed.number == expert) {
        ost_value *entries = layer_entries(all, text, MOE_LAYER);
        ost_value *prefix = ost_value_bytes(arena, OPTSTATE_STRING, text, parsed.prefix.size);
        OST_NEED(entries && ost_map_put(arena, entries, name, item) &&
                     ost_map_put(arena, all->part->expert_counts, prefix, ost_value_int(arena, expert + 1)),
                 error);
        OST_NEED(!tensor || ost_attribute_set(arena, tensor, OST_ATTR_EXPERT, ost_value_int(arena, expert)), error);
        OST_NEED(!tensor || layer < 0 ||
                     ost_attribute_set(arena, tensor, OST_DS_ATTR_MOE_LAYER, ost_value_int(arena, layer)),
                 error);
        return OPTSTATE_OK;
    }
    const char *stacked = ost_arena_copy(arena, text, dot ? (size_t)(dot - text) : 0);
    int number = -1;
    OST_NEED(stacked, error);
    if (tensor && dot && ost_dsr_is_stacked_expert(all->part, stacked) && ost_match_numbers(".#", dot, &number) &&
        number == expert) {
        return collect_row(all, stacked, tensor, error);
    }
    return OST_FAIL(error, OPTSTATE_CORRUPT, "%s holds \"%s\", which is not of expert %d", path, text, expert);
}

/* Layer -1 stands for the first form of these files, which had one for each expert number, across all layers. */
static optstate_status collect_layer(const collector *all, int layer, int64_t experts, optstate_error *error) {
    ost_dsr_reader *reader = all->reader;
    ost_arena *arena = reader->arena;
    const char *prefix = layer < 0 ? "" : ost_arena_printf(arena, "layer_%d_", layer);
    const char **paths = NULL;
    size_t capacity = 0;
    OST_NEED(prefix, error);
    for (int64_t expert = 0; expert < experts; expert++) {
        const char *name = ost_arena_printf(arena, "%sexpert_%d_mp_rank_%02d_model_states.pt", prefix, (int)expert,
                                            all->part->tp_rank);
        OST_NEED(OST_GROW(arena, paths, capacity, (size_t)expert + 1), error);
        OST_TRY(ost_dsr_file_path(arena, &reader->files, name, "it holds one expert's weights", &paths[expert], error));
    }
    ost_torch_file *files = OST_NEW(arena, ost_torch_file, capacity);
    OST_NEED(files, error);
    OST_TRY(ost_torch_load_many(reader->state, arena, paths, (size_t)OST_MAX(experts, 0), files, error));
    for (int expert = 0; expert < experts; expert++) {
        const ost_value *root = files[expert].root;
        if (!ost_value_is(root, OPTSTATE_MAP)) {
            return OST_FAIL(error, OPTSTATE_CORRUPT, "%s holds no state dict of a module", files[expert].path);
        }
        for (size_t i = 0; i < root->count; i++) {
            OST_TRY(collect_entry(all, files[expert].path, layer, expert, root->keys[i], root->items[i], error));
        }
    }
    return OPTSTATE_OK;
}

static optstate_status collect_files(const collector *all, optstate_error *error) {
    const ost_value *entries = all->reader->files.entries;
    const ost_value *counts = ost_map_get(all->reader->top, "num_experts");
    int64_t layers = (int64_t)ost_value_count(counts);
    int64_t most_experts = ost_value_int_or(counts, 0);
    bool by_layer = true;
    for (size_t i = 0; i < entries->count; i++) {
        int numbers[3];
        if (ost_dsr_is_expert_file(entries->keys[i]->text, numbers)) {
            by_layer = numbers[0] >= 0;
            layers = OST_MAX(layers, (int64_t)numbers[0] + 1);
            most_experts = OST_MAX(most_experts, (int64_t)numbers[1] + 1);
        }
    }
    if (!by_layer) {
        return collect_layer(all, -1, most_experts, error);
    }
    for (int64_t layer = 0; layer < layers; layer++) {
        const int64_t experts = ost_value_int_or(ost_value_item(counts, (size_t)layer), most_experts);
        OST_TRY(collect_layer(all, (int)layer, experts, error));
    }
    return OPTSTATE_OK;
}

static optstate_status stack_rows(const collector *all, optstate_error *error) {
    ost_arena *arena = all->reader->arena;
    for (size_t i = 0; i < all->rows->count; i++) {
        const ost_value *rows = all->rows->items[i];
        ost_value *name = all->rows->keys[i];
        ost_value *entries = layer_entries(all, name->text, STACKED);
        ost_tensor **tensors = OST_NEW(arena, ost_tensor *, rows->count);
        ost_tensor *whole = NULL;
        OST_NEED(entries && tensors, error);
        if (rows->count != expert_count(all->part, name)) {
            return OST_FAIL(error, OPTSTATE_CORRUPT, "%s: only %u of the expert files hold %s",
                            all->reader->files.folder, rows->count, name->text);
        }
        for (size_t r = 0; r < rows->count; r++) {
            tensors[r] = rows->items[r]->tensor;
        }
        OST_TRY(ost_view_concat(arena, tensors, rows->count, 0, &whole, error));
        OST_NEED(ost_map_put(arena, entries, name, ost_value_tensor(arena, whole)), error);
    }
    return OPTSTATE_OK;
}

static bool put_all(ost_arena *arena, ost_value *to, const ost_value *from) {
    bool done = true;
    for (size_t i = 0; done && i < ost_value_count(from); i++) {
        done = ost_map_put(arena, to, from->keys[i], from->items[i]);
    }
    return done;
}

/* The experts of the layer whose gate this tensor is part of, or NULL. */
static const ost_value *experts_behind(const collector *all, const ost_value *name) {
    const char *end = name ? strstr(name->text, MOE_LAYER) : NULL;
    end = end || !name ? end : strstr(name->text, ROUTER);
    const ost_value layer = text_key(end ? name->text : "", end ? (size_t)(end - name->text) : 0);
    return end ? ost_map_find(all->by_layer, &layer) : NULL;
}

/* Puts the experts back where the module had them, after their gate. */
static optstate_status restore_order(const collector *all, optstate_error *error) {
    ost_arena *arena = all->reader->arena;
    const ost_value *dense = all->part->module;
    ost_value *module = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(module, error);
    for (size_t i = 0; i < dense->count; i++) {
        const ost_value *experts = experts_behind(all, dense->keys[i]);
        const bool is_last = experts != experts_behind(all, i + 1 < dense->count ? dense->keys[i + 1] : NULL);
        OST_NEED(ost_map_put(arena, module, dense->keys[i], dense->items[i]), error);
        OST_NEED(!is_last || put_all(arena, module, experts), error);
    }
    for (size_t i = 0; i < all->by_layer->count; i++) {
        OST_NEED(put_all(arena, module, all->by_layer->items[i]), error);
    }
    all->part->module = module;
    return OPTSTATE_OK;
}

static optstate_status note_stacked(ost_dsr_reader *reader, ost_dsr_part *part, optstate_error *error) {
    const ost_value *layers = ost_map_get(reader->top, "ds_autoep_layers");
    layers = layers ? layers : ost_map_get(reader->top, "autoep_layers");
    for (size_t i = 0; i < ost_value_count(layers); i++) {
        const char *prefix = ost_dsr_text(ost_map_get(layers->items[i], "expert_key_prefix"));
        const int64_t experts = ost_value_int_or(ost_map_get(layers->items[i], "num_experts"), 0);
        for (int w = 1; w <= 3; w++) {
            const char *name = ost_arena_printf(reader->arena, "%s.w%d", prefix, w);
            OST_NEED(
                name && ost_map_set(reader->arena, part->expert_counts, name, ost_value_int(reader->arena, experts)),
                error);
        }
    }
    return OPTSTATE_OK;
}

/* Whether the module has a gate, but none of the experts behind it. */
static bool lacks_experts(const ost_value *module) {
    bool has_gate = false;
    for (size_t i = 0; i < module->count; i++) {
        if (strstr(module->keys[i]->text, EXPERTS)) {
            return false;
        }
        has_gate = has_gate || strstr(module->keys[i]->text, MOE_LAYER);
    }
    return has_gate;
}

optstate_status ost_dsr_read_experts(ost_dsr_reader *reader, ost_dsr_part *part, optstate_error *error) {
    OST_TRY(note_stacked(reader, part, error));
    const bool is_stacked = part->expert_counts->count > 0;
    if (!is_stacked && !reader->files.has_experts && !lacks_experts(part->module)) {
        return OPTSTATE_OK;
    }
    if (reader->is_pipeline || (is_stacked && reader->tp > 1)) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "%s: experts %s cannot be read", reader->files.folder,
                        reader->is_pipeline ? "inside a pipeline" : "that AutoEP folded into tensor parallelism");
    }
    /* Stage 3 and universal checkpoints have only the masters of stacked experts. */
    if (is_stacked && !reader->files.has_experts && (reader->files.sharded_model || reader->files.universal)) {
        return OPTSTATE_OK;
    }
    const collector all = {reader, part, ost_value_new(reader->arena, OPTSTATE_MAP),
                           ost_value_new(reader->arena, OPTSTATE_MAP)};
    OST_NEED(all.by_layer && all.rows, error);
    OST_TRY(collect_files(&all, error));
    OST_TRY(stack_rows(&all, error));
    return restore_order(&all, error);
}
