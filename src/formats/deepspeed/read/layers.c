/* Pipelines: the weights are in one file a layer, and nothing but their values links a tied module to its layers. */
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "base/text.h"
#include "formats/deepspeed/read/reader.h"
#include "formats/deepspeed/read/samples.h"
#include "training/attributes.h"
#include "training/build.h"

#define TIED_PREFIX "tied_modules."

/* The layer that a name starts with, or -1. */
static int64_t layer_of(const char *name) {
    const size_t digits = strspn(name, "0123456789");
    return digits > 0 && digits < 10 && name[digits] == '.' ? strtol(name, NULL, 10) : -1;
}

bool ost_dsr_is_tied_module(const char *name) {
    return ost_starts_with(name, TIED_PREFIX) && strchr(name + strlen(TIED_PREFIX), '.');
}

/* Whether "tied_modules.<key>.k" and "<layer>.k" have the same k. */
static bool has_key_of(const char *tied, const char *name) {
    return layer_of(name) >= 0 && strcmp(strchr(tied + strlen(TIED_PREFIX), '.'), strchr(name, '.')) == 0;
}

static int compare_numbers(const void *a, const void *b) {
    const int64_t left = (*(ost_value *const *)a)->integer;
    const int64_t right = (*(ost_value *const *)b)->integer;
    return (left > right) - (left < right);
}

static optstate_status add_layer(ost_arena *arena, ost_value *seen, ost_value *layers, int64_t layer,
                                 optstate_error *error) {
    if (layer >= 0 && !ost_map_get_int(seen, layer)) {
        ost_value *number = ost_value_int(arena, layer);
        OST_NEED(ost_map_put(arena, seen, number, number) && ost_list_append(arena, layers, number), error);
    }
    return OPTSTATE_OK;
}

/* The layers that have a file on any rank, and those that the model files say must have one. */
static optstate_status list_layers(ost_dsr_reader *reader, ost_value **layers, optstate_error *error) {
    ost_arena *arena = reader->arena;
    const ost_value *entries = reader->files.entries;
    const ost_value *named[] = {reader->trained, reader->buffers};
    ost_value *seen = ost_value_new(arena, OPTSTATE_MAP);
    *layers = ost_value_new(arena, OPTSTATE_LIST);
    OST_NEED(seen && ost_map_set(arena, reader->framework, OST_DS_LAYERS, *layers), error);
    for (size_t i = 0; i < entries->count; i++) {
        int numbers[2];
        if (ost_dsr_is_layer_file(entries->keys[i]->text, numbers)) {
            OST_TRY(add_layer(arena, seen, *layers, numbers[0], error));
        }
    }
    for (size_t n = 0; n < OST_COUNT_OF(named); n++) {
        for (size_t i = 0; i < ost_value_count(named[n]); i++) {
            OST_TRY(add_layer(arena, seen, *layers, layer_of(ost_dsr_text(named[n]->keys[i])), error));
        }
    }
    if ((*layers)->count == 0) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s has no module, and the layer files of a pipeline are missing",
                        reader->models[0].path);
    }
    qsort((*layers)->items, (*layers)->count, sizeof(ost_value *), compare_numbers);
    return OPTSTATE_OK;
}

optstate_status ost_dsr_read_layers(ost_dsr_reader *reader, ost_dsr_part *part, optstate_error *error) {
    ost_arena *arena = reader->arena;
    ost_value *layers = NULL;
    OST_TRY(list_layers(reader, &layers, error));
    const bool has_rank = reader->files.layer_ranks > 0 || reader->tp > 1;
    const char *rank = has_rank ? ost_arena_printf(arena, "-model_%02d", part->tp_rank) : "";
    const char **paths = OST_NEW(arena, const char *, layers->count);
    ost_torch_file *files = OST_NEW(arena, ost_torch_file, layers->count);
    OST_NEED(rank && paths && files, error);
    for (size_t i = 0; i < layers->count; i++) {
        const char *name =
            ost_arena_printf(arena, "layer_%02d%s-model_states.pt", (int)layers->items[i]->integer, rank);
        OST_TRY(ost_dsr_file_path(arena, &reader->files, name, "it holds the weights of one layer", &paths[i], error));
    }
    OST_TRY(ost_torch_load_many(reader->state, arena, paths, layers->count, files, error));
    for (size_t i = 0; i < layers->count; i++) {
        const char *prefix = ost_arena_printf(arena, "%d.", (int)layers->items[i]->integer);
        OST_TRY(ost_dsr_add_module(reader, part, &files[i], files[i].root, prefix, error));
    }
    return OPTSTATE_OK;
}

/* The position in the module, from `start` on, of a tensor that no parameter owns and that could be the tied one. */
static size_t next_candidate(const ost_dsr_reader *reader, const ost_dsr_part *part, const char *tied, int ndim,
                             const int64_t *shape, size_t start) {
    const ost_value *module = part->module;
    for (; start < module->count; start++) {
        const ost_value *name = module->keys[start];
        const ost_tensor *tensor = ost_value_as_tensor(module->items[start]);
        if (tensor && has_key_of(tied, name->text) && ost_tensor_has_shape(tensor, ndim, shape) &&
            !ost_map_find(reader->trained, name) && !ost_map_find(part->moments, name) &&
            !ost_map_find(part->aliases, name)) {
            break;
        }
    }
    return start;
}

ost_value *ost_dsr_tied_candidate(const ost_dsr_reader *reader, const ost_dsr_part *part, const char *name,
                                  const ost_dsr_shape *shape) {
    ost_value *linked = ost_map_get(part->module, name);
    return linked ? linked
                  : ost_value_item(part->module, next_candidate(reader, part, name, shape->ndim, shape->shape, 0));
}

/* Moves `position` to the next candidate that the master rounds to, or to the module's end. */
static optstate_status find_layer_copy(ost_dsr_reader *reader, const ost_dsr_part *part, const char *tied,
                                       const ost_tensor *master, size_t *position, optstate_error *error) {
    for (;; ++*position) {
        *position = next_candidate(reader, part, tied, master->ndim, master->shape, *position);
        ost_tensor *weight = ost_value_as_tensor(ost_value_item(part->module, *position));
        bool same = true;
        if (weight) {
            OST_TRY(ost_tensor_seal(reader->arena, weight, error));
            OST_TRY(ost_dsr_samples_round_to(&reader->gatherer, master, 0, weight, &same, error));
        }
        if (same) {
            return OPTSTATE_OK;
        }
    }
}

/* A tied module's other parameters, such as a bias, are trained apart in each stage. They take their layer's name. */
static optstate_status rename_if_apart(ost_dsr_reader *reader, const ost_dsr_part *part, int stage,
                                       const ost_tensor *master, const ost_tensor *earlier, ost_value **name,
                                       optstate_error *error) {
    bool same = ost_tensor_has_shape(earlier, master->ndim, master->shape);
    size_t position = 0;
    if (same) {
        OST_TRY(ost_dsr_samples_round_to(&reader->gatherer, master, 0, earlier, &same, error));
    }
    if (same) {
        return OPTSTATE_OK;
    }
    OST_TRY(find_layer_copy(reader, part, (*name)->text, master, &position, error));
    if (position < part->module->count) {
        *name = part->module->keys[position];
        return OPTSTATE_OK;
    }
    const char *apart = ost_arena_printf(reader->arena, "stage_%d.%s", stage, (*name)->text);
    OST_NEED(apart, error);
    OST_TRY(ost_state_warn(reader->state, error, "stage %d has its own values for %s, which are given as %s", stage,
                           (*name)->text, apart));
    *name = ost_value_string(reader->arena, apart);
    OST_NEED(*name, error);
    return OPTSTATE_OK;
}

optstate_status ost_dsr_link_tied(ost_dsr_reader *reader, ost_dsr_part *part, int stage, ost_tensor *master,
                                  ost_value **name, optstate_error *error) {
    const ost_tensor *earlier = ost_value_as_tensor(ost_map_get(ost_map_find(part->moments, *name), "master"));
    OST_TRY(ost_tensor_seal(reader->arena, master, error));
    if (earlier) {
        return rename_if_apart(reader, part, stage, master, earlier, name, error);
    }
    for (size_t position = 0;; position++) {
        OST_TRY(find_layer_copy(reader, part, (*name)->text, master, &position, error));
        if (position >= part->module->count) {
            return OPTSTATE_OK;
        }
        OST_NEED(ost_map_put(reader->arena, part->aliases, part->module->keys[position], *name), error);
        if (!ost_map_find(part->module, *name)) {
            OST_NEED(ost_map_put(reader->arena, part->module, *name, part->module->items[position]), error);
        }
    }
}

bool ost_dsr_is_tied_buffer(const ost_dsr_reader *reader, const char *name) {
    for (size_t i = 0; reader->is_pipeline && i < ost_value_count(reader->buffers); i++) {
        const char *buffer = ost_dsr_text(reader->buffers->keys[i]);
        if (ost_dsr_is_tied_module(buffer) && has_key_of(buffer, name)) {
            return true;
        }
    }
    return false;
}

typedef struct stage_map {
    int64_t *first_layer; /* by stage, of those that it is known to hold; -1 for none */
    int64_t *last_layer;
    ost_value *tied; /* from a tied module's parameter to a list of the stages that hold it */
} stage_map;

static optstate_status note_name(ost_arena *arena, const stage_map *map, int stage, ost_value *name,
                                 optstate_error *error) {
    const int64_t layer = layer_of(ost_dsr_text(name));
    if (layer >= 0) {
        map->first_layer[stage] = map->first_layer[stage] < 0 ? layer : OST_MIN(map->first_layer[stage], layer);
        map->last_layer[stage] = OST_MAX(map->last_layer[stage], layer);
        return OPTSTATE_OK;
    }
    OST_NEED(ost_map_find(map->tied, name) || ost_map_put(arena, map->tied, name, ost_value_new(arena, OPTSTATE_LIST)),
             error);
    OST_NEED(ost_list_append(arena, ost_map_find(map->tied, name), ost_value_int(arena, stage)), error);
    return OPTSTATE_OK;
}

static optstate_status map_stages(ost_dsr_reader *reader, const ost_dsr_part *part, stage_map *map,
                                  optstate_error *error) {
    ost_arena *arena = reader->arena;
    *map = (stage_map){OST_NEW(arena, int64_t, (size_t)reader->pp), OST_NEW(arena, int64_t, (size_t)reader->pp),
                       ost_value_new(arena, OPTSTATE_MAP)};
    OST_NEED(map->first_layer && map->last_layer && map->tied, error);
    for (int stage = 0; stage < reader->pp; stage++) {
        const ost_value *groups = part->stage_params->items[stage];
        const ost_value *buffers = ost_map_get(ost_dsr_model_of(reader, part, stage)->root, "buffer_names");
        map->first_layer[stage] = map->last_layer[stage] = -1;
        for (size_t g = 0; g <= groups->count; g++) {
            const ost_value *names = g < groups->count ? groups->items[g] : buffers;
            for (size_t i = 0; i < ost_value_count(names); i++) {
                OST_TRY(note_name(arena, map, stage, names->items[i], error));
            }
        }
    }
    return OPTSTATE_OK;
}

/* The stages that could hold a layer: those from `low` to `high`. */
static void bound_stage(const stage_map *map, int stages, int64_t layer, int *low, int *high) {
    *low = 0;
    *high = stages - 1;
    for (int stage = 0; stage < stages; stage++) {
        if (map->first_layer[stage] >= 0 && map->first_layer[stage] <= layer) {
            *low = stage;
        }
        if (map->last_layer[stage] >= layer) {
            *high = OST_MIN(*high, stage);
        }
    }
}

/* -1 if the files do not say. */
static int64_t stage_of(const stage_map *map, int stages, const ost_dsr_part *part, const ost_value *name) {
    const int64_t layer = layer_of(name->text);
    if (layer < 0) {
        return ost_value_int_or(ost_value_item(ost_map_find(map->tied, name), 0), -1);
    }
    int low = 0;
    int high = 0;
    bound_stage(map, stages, layer, &low, &high);
    const ost_value *first = ost_map_find(part->aliases, name);
    const ost_value *holders = first ? ost_map_find(map->tied, first) : NULL;
    int64_t stage = low == high ? low : -1;
    for (size_t i = 0, fits = 0; i < ost_value_count(holders); i++) {
        if (holders->items[i]->integer >= low && holders->items[i]->integer <= high) {
            stage = fits++ ? -1 : holders->items[i]->integer;
        }
    }
    return stage;
}

optstate_status ost_dsr_mark_stages(ost_dsr_reader *reader, const ost_dsr_part *part, optstate_error *error) {
    ost_arena *arena = reader->arena;
    const ost_value *model = ost_state_model(reader->state);
    stage_map map;
    OST_NEED(model, error);
    OST_TRY(map_stages(reader, part, &map, error));
    for (size_t i = 0; i < model->count; i++) {
        ost_tensor *tensor = ost_value_as_tensor(model->items[i]);
        const int64_t stage = tensor ? stage_of(&map, reader->pp, part, model->keys[i]) : -1;
        OST_NEED(stage < 0 || ost_attribute_set(arena, tensor, OST_ATTR_STAGE, ost_value_int(arena, stage)), error);
    }
    OST_NEED(ost_map_set(arena, reader->framework, OST_DS_STAGE_PARAMS, part->stage_params), error);
    return OPTSTATE_OK;
}
