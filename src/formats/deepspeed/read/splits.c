#include "formats/deepspeed/read/splits.h"

#include <string.h>

#include "base/checked.h"

static optstate_status add_all(ost_arena *arena, const ost_value *listed, ost_regexes *patterns,
                               optstate_error *error) {
    patterns->origin = "universal_checkpoint_info";
    for (size_t i = 0; i < ost_value_count(listed); i++) {
        ost_value *item = listed->items[i];
        const ost_value *own = ost_map_get(item, "patterns");
        if (ost_value_has_keys(listed) || !own) {
            OST_TRY(ost_regexes_add(arena, patterns, ost_value_has_keys(listed) ? listed->keys[i] : item, item, error));
        }
        for (size_t p = 0; p < ost_value_count(own); p++) {
            OST_TRY(ost_regexes_add(arena, patterns, own->items[p], item, error));
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_dsr_read_split_info(ost_arena *arena, const ost_value *info, ost_dsr_split_info *read,
                                        optstate_error *error) {
    static const char *const keys[OST_DSR_CATEGORIES] = {
        [OST_DSR_AFFINE] = "affine_map",
        [OST_DSR_UNSUPPORTED] = "autotp_unsupported_parameter_patterns",
        [OST_DSR_REPLICATED] = "tp_replicated_parameter_patterns",
        [OST_DSR_AVERAGED] = "parameter_to_average_patterns",
        [OST_DSR_TWO_PARTS] = "parameter_with_2_sub_params_cat_dim_0",
        [OST_DSR_SUB_PARAMS] = "parameter_with_sub_params",
        [OST_DSR_WIDTHS] = "sub_param_shard_widths",
        [OST_DSR_ROW_PARALLEL] = "parameter_with_row_parallelism_patterns",
        [OST_DSR_VOCABULARY] = "vocabulary_parameter_patterns",
    };
    *read = (ost_dsr_split_info){.vocabulary_rows = ost_value_int_or(ost_map_get(info, "original_vocab_size"), 0)};
    for (int category = 0; category < OST_DSR_CATEGORIES; category++) {
        const ost_value *listed = ost_map_get(info, keys[category]);
        if (category == OST_DSR_AFFINE && ost_value_int_or(ost_map_get(listed, "version"), 1) > 1) {
            return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                            "the affine_map of universal_checkpoint_info is of a later version");
        }
        listed = category == OST_DSR_AFFINE ? ost_map_get(listed, "params") : listed;
        read->is_recorded = read->is_recorded || ost_value_count(listed) > 0;
        OST_TRY(add_all(arena, listed, &read->patterns[category], error));
    }
    return OPTSTATE_OK;
}

typedef struct run_builder {
    ost_arena *arena;
    ost_tensor *const *parts;
    size_t ranks;
    ost_dsr_split *split;
    bool fits;
} run_builder;

static optstate_status start_runs(run_builder *build, int64_t axis, optstate_error *error) {
    build->fits = axis >= 0 && axis < build->parts[0]->ndim;
    build->split->split.axis = build->fits ? (int)axis : 0;
    build->split->runs = ost_value_new(build->arena, OPTSTATE_LIST);
    for (size_t rank = 0; rank < build->ranks; rank++) {
        build->fits = build->fits && build->parts[rank]->ndim == build->parts[0]->ndim;
        OST_NEED(ost_list_append(build->arena, build->split->runs, ost_value_new(build->arena, OPTSTATE_LIST)), error);
    }
    return OPTSTATE_OK;
}

static optstate_status add_run(run_builder *build, size_t rank, int64_t begin, int64_t length, optstate_error *error) {
    const int64_t run[] = {begin, length};
    int64_t end = 0;
    build->fits = build->fits && begin >= 0 && length >= 0 && OST_CHECKED_ADD(begin, length, &end);
    build->split->length = OST_MAX(build->split->length, end);
    OST_NEED(ost_list_append(build->arena, build->split->runs->items[rank],
                             ost_value_ints(build->arena, OPTSTATE_LIST, run, 2)),
             error);
    return OPTSTATE_OK;
}

static int64_t run_field(const ost_value *runs, size_t rank, size_t index, size_t field) {
    return ost_value_int_or(ost_value_item(ost_value_item(runs->items[rank], index), field), -1);
}

/* Whether the runs are parts that follow each other, each cut over the ranks in order; evenly, if there are several. */
static bool is_plain(const ost_value *runs) {
    const size_t parts = runs->items[0]->count;
    int64_t position = 0;
    for (size_t part = 0; part < parts; part++) {
        for (size_t rank = 0; rank < runs->count; rank++) {
            const int64_t length = run_field(runs, rank, part, 1);
            if (runs->items[rank]->count != parts || run_field(runs, rank, part, 0) != position ||
                (parts > 1 && (length == 0 || length != run_field(runs, 0, part, 1)))) {
                return false;
            }
            position += length;
        }
    }
    return parts > 0;
}

/* Checks the runs against the ranks' lengths, and drops them where the usual attributes say as much. */
static optstate_status finish_runs(const run_builder *build, optstate_error *error) {
    ost_dsr_split *split = build->split;
    const ost_value *runs = split->runs;
    bool fits = build->fits;
    for (size_t rank = 0; fits && rank < build->ranks; rank++) {
        int64_t left = build->parts[rank]->shape[split->split.axis];
        for (size_t i = 0; left >= 0 && i < runs->items[rank]->count; i++) {
            left -= run_field(runs, rank, i, 1);
        }
        fits = left == 0;
    }
    split->split.known = fits;
    if (fits && !is_plain(runs)) {
        return OPTSTATE_OK;
    }
    ost_value *fused = ost_value_new(build->arena, OPTSTATE_LIST);
    for (size_t part = 0; fits && part < runs->items[0]->count; part++) {
        OST_NEED(ost_list_append(build->arena, fused, runs->items[0]->items[part]->items[1]), error);
    }
    split->split.fused = ost_value_count(fused) > 1 ? fused : NULL;
    split->runs = NULL;
    return OPTSTATE_OK;
}

/* The size of a sub-parameter. Early versions gave only how many equal ones there are. */
static int64_t sub_param_size(const run_builder *build, const ost_value *sizes, size_t part) {
    if (ost_value_is_sequence(sizes)) {
        return ost_value_int_or(sizes->items[part], -1);
    }
    return build->parts[0]->shape[build->split->split.axis] / sizes->integer * (int64_t)build->ranks;
}

static optstate_status split_sub_params(run_builder *build, const ost_value *record, const ost_value *widths,
                                        optstate_error *error) {
    const ost_value *shape = ost_map_get(record, "shape");
    OST_TRY(start_runs(build, ost_value_int_or(ost_map_get(record, "partition_dim"), -1), error));
    const int axis = build->split->split.axis;
    const ost_value *sizes = ost_value_item(shape, (size_t)axis);
    const int64_t count = ost_value_is_sequence(sizes) ? sizes->count : ost_value_int_or(sizes, 0);
    /* A shape with other axes than the tensor's describes a view of it, which only axis 0 survives. */
    build->fits = build->fits && count > 0 && count <= UINT16_MAX &&
                  (axis == 0 || ost_value_count(shape) == (size_t)build->parts[0]->ndim);
    for (size_t part = 0; build->fits && part < (size_t)count; part++) {
        for (size_t rank = 0; rank < build->ranks; rank++) {
            const int64_t width = widths ? ost_value_int_or(ost_value_item(ost_value_item(widths, part), rank), -1)
                                         : sub_param_size(build, sizes, part) / (int64_t)build->ranks;
            OST_TRY(add_run(build, rank, build->split->length, width, error));
        }
    }
    return finish_runs(build, error);
}

/* Where an [offset, strides] pair starts on the axis, if it walks a row-major tensor of this shape; otherwise -1. */
static int64_t start_on_axis(const ost_value *view, const ost_box *shape, int axis) {
    const int64_t offset = ost_value_int_or(ost_value_item(view, 0), -1);
    int64_t stride = 1;
    int64_t start = -1;
    for (int i = shape->ndim - 1; i >= 0; i--) {
        if (shape->extent[i] > 1 &&
            ost_value_int_or(ost_value_item(ost_value_item(view, 1), (size_t)i), -1) != stride) {
            return -1;
        }
        start = i == axis && stride > 0 && offset % stride == 0 ? offset / stride : start;
        if (!OST_CHECKED_MUL(stride, shape->extent[i], &stride)) {
            return -1;
        }
    }
    return start;
}

static bool read_shape(const ost_value *value, ost_box *shape) {
    *shape = (ost_box){0};
    return ost_value_as_ints(value, shape->extent, OPTSTATE_MAX_DIMS, &shape->ndim);
}

/* The first axis on which some piece is shorter than the whole, or -1. `usable` is false if a piece is scaled. */
static int find_cut_axis(const ost_value *ranks, const ost_box *whole, bool *usable) {
    int axis = -1;
    for (size_t rank = 0; rank < ost_value_count(ranks); rank++) {
        const ost_value *pieces = ost_map_get(ranks->items[rank], "pieces");
        for (size_t p = 0; p < ost_value_count(pieces); p++) {
            ost_box piece;
            *usable = *usable && read_shape(ost_map_get(pieces->items[p], "shape"), &piece) &&
                      piece.ndim == whole->ndim && ost_value_number_or(ost_map_get(pieces->items[p], "scale"), 1) == 1;
            for (int i = 0; *usable && i < whole->ndim; i++) {
                if (piece.extent[i] != whole->extent[i]) {
                    *usable = axis < 0 || axis == i;
                    axis = i;
                }
            }
        }
    }
    return axis;
}

static optstate_status split_affine(run_builder *build, const ost_value *map, optstate_error *error) {
    const ost_value *ranks = ost_map_get(map, "ranks");
    ost_box whole;
    bool usable = read_shape(ost_map_get(map, "logical_shape"), &whole) && whole.ndim == build->parts[0]->ndim &&
                  ost_value_count(ranks) == build->ranks;
    const int axis = usable ? find_cut_axis(ranks, &whole, &usable) : -1;
    if (!usable || axis < 0) {
        build->split->split = (ost_split){.known = usable, .axis = OST_REPLICATED};
        return OPTSTATE_OK;
    }
    OST_TRY(start_runs(build, axis, error));
    for (size_t rank = 0; build->fits && rank < build->ranks; rank++) {
        const ost_value *pieces = ost_map_get(ost_map_get_int(ranks, (int64_t)rank), "pieces");
        const ost_box shard = ost_tensor_box(build->parts[rank]);
        int64_t filled = 0;
        for (size_t p = 0; build->fits && p < ost_value_count(pieces); p++) {
            const ost_value *piece = pieces->items[p];
            const int64_t length = ost_value_int_or(ost_value_item(ost_map_get(piece, "shape"), (size_t)axis), -1);
            const int64_t begin = start_on_axis(ost_map_get(piece, "source"), &whole, axis);
            build->fits = (length == 0 || start_on_axis(ost_map_get(piece, "dest"), &shard, axis) == filled) &&
                          OST_CHECKED_ADD(filled, length, &filled);
            OST_TRY(add_run(build, rank, begin, length, error));
        }
    }
    build->fits = build->fits && build->split->length == whole.extent[axis];
    return finish_runs(build, error);
}

optstate_status ost_dsr_find_split(ost_arena *arena, const ost_dsr_split_info *info, const char *name,
                                   ost_tensor *const *parts, size_t ranks, ost_dsr_split *split,
                                   optstate_error *error) {
    const ost_value *found[OST_DSR_CATEGORIES];
    run_builder build = {arena, parts, ranks, split, false};
    *split = (ost_dsr_split){0};
    for (int category = 0; category < OST_DSR_CATEGORIES; category++) {
        OST_TRY(ost_regexes_find(&info->patterns[category], name, &found[category], error));
    }
    if (found[OST_DSR_AFFINE]) {
        return split_affine(&build, found[OST_DSR_AFFINE], error);
    }
    if (!info->is_recorded || found[OST_DSR_UNSUPPORTED]) {
        return OPTSTATE_OK;
    }
    split->rows = found[OST_DSR_VOCABULARY] ? info->vocabulary_rows : 0;
    split->split.known = true;
    if (found[OST_DSR_REPLICATED] || found[OST_DSR_AVERAGED]) {
        split->split.axis = OST_REPLICATED;
        split->is_averaged = !found[OST_DSR_REPLICATED];
    } else if (found[OST_DSR_TWO_PARTS]) {
        static const int64_t halves[] = {1, 1};
        split->split.fused = ost_value_ints(arena, OPTSTATE_LIST, halves, OST_COUNT_OF(halves));
        OST_NEED(split->split.fused, error);
    } else if (found[OST_DSR_SUB_PARAMS]) {
        return split_sub_params(&build, found[OST_DSR_SUB_PARAMS], found[OST_DSR_WIDTHS], error);
    } else {
        split->split.axis = found[OST_DSR_ROW_PARALLEL] ? 1 : 0;
        split->is_default = !found[OST_DSR_ROW_PARALLEL] && !found[OST_DSR_VOCABULARY];
    }
    return OPTSTATE_OK;
}
