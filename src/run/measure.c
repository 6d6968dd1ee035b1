/* optstate_measure_weights. */
#include <math.h>

#include "base/words.h"
#include "optstate/check.h"
#include "run/distance.h"
#include "state/scan.h"
#include "training/attributes.h"
#include "training/kinds.h"
#include "training/names.h"
#include "training/roles.h"

typedef struct measured {
    const char *name;
    ost_value *key;
    int64_t elems;
    int64_t moment_elems; /* 0 if it has no second moment */
    bool has_update;
    ost_distance weight; /* beside what it was before */
    ost_distance moment;
} measured;

typedef struct side {
    ost_training *training;
    ost_model *model;
} side;

static void measure_chunk(const void *context, const ost_span *span, const void *const data[2], int64_t first,
                          size_t elems) {
    (void)context;
    (void)first;
    ost_distance_add(span->result, data[0], data[span->tensors[1] != NULL], span->tensors[0]->dtype, elems);
}

static optstate_status look_at(ost_state *state, side *found, optstate_error *error) {
    OST_TRY(ost_training_of(state, &found->training, error));
    for (size_t i = 0; i < found->training->optimizer_count; i++) {
        ost_optimizer *optimizer = &found->training->optimizers[i];
        OST_TRY(optimizer->fault
                    ? OPTSTATE_OK
                    : ost_optimizer_try_names(state, found->training, optimizer, OST_ORDER_OF_FILES, error));
    }
    OST_TRY(state->leaves ? OPTSTATE_OK : ost_state_finish(state, error));
    OST_TRY(ost_training_of(state, &found->training, error));
    return ost_training_choose_model(found->training, &found->model, error);
}

/* A master shows steps that are too small to move its weight. */
static const ost_tensor *finest(const side *of, ost_tensor *weight) {
    const ost_parameter *parameter = weight ? ost_parameter_of(of->training, weight) : NULL;
    const ost_tensor *master = parameter ? parameter->master : NULL;
    const ost_tensor *found = master && ost_tensor_has_shape(master, weight->ndim, weight->shape) ? master : weight;
    return found && optstate_dtype_is_float(found->dtype) && ost_real_dtype(found->dtype) ? found : NULL;
}

static const ost_tensor *second_moment(const side *of, ost_tensor *weight) {
    const ost_parameter *parameter = ost_parameter_of(of->training, weight);
    for (size_t i = 0; parameter && parameter->group && i < ost_value_count(parameter->states); i++) {
        const ost_tensor *tensor = ost_value_as_tensor(parameter->states->items[i]);
        const optstate_kind_state *state =
            ost_kind_state(parameter->group->optimizer->kind, ost_value_as_string(parameter->states->keys[i]));
        if (tensor && state && state->never_negative && state->shape != OPTSTATE_SCALAR &&
            optstate_dtype_is_float(tensor->dtype) && ost_real_dtype(tensor->dtype)) {
            return tensor;
        }
    }
    return NULL;
}

static optstate_status add_weight(ost_scan *scan, const side *now, const side *before, ost_tensor *stored,
                                  measured *row, optstate_error *error) {
    const ost_tensor *weight = finest(now, stored), *moment = second_moment(now, stored);
    const ost_tensor *earlier =
        before->model ? finest(before, ost_value_as_tensor(ost_map_find(before->model->branch, row->key))) : NULL;
    row->elems = weight->elems;
    row->has_update = earlier && ost_tensor_has_shape(earlier, weight->ndim, weight->shape);
    row->moment_elems = moment ? moment->elems : 0;
    OST_TRY(ost_scan_add(scan, weight, row->has_update ? earlier : NULL, &row->weight, error));
    return moment ? ost_scan_add(scan, moment, NULL, &row->moment, error) : OPTSTATE_OK;
}

static bool put(ost_arena *arena, ost_value *entry, const char *key, bool is_known, const ost_distance *of,
                double number) {
    return ost_map_set(arena, entry, key,
                       is_known ? ost_value_float(arena, of->a_is_not_finite ? INFINITY : number)
                                : ost_value_new(arena, OPTSTATE_NONE));
}

static optstate_status report(ost_arena *arena, const measured *row, ost_value *measures, optstate_error *error) {
    ost_value *entry = ost_value_new(arena, OPTSTATE_MAP);
    const double mean = row->moment_elems ? row->moment.sum_a / (double)row->moment_elems : 0;
    OST_NEED(ost_map_set(arena, entry, "elements", ost_value_int(arena, row->elems)) &&
                 put(arena, entry, "norm", true, &row->weight, sqrt(row->weight.squares_a)) &&
                 put(arena, entry, "update", row->has_update, &row->weight, sqrt(row->weight.squares_apart)) &&
                 put(arena, entry, "second_moment", row->moment_elems, &row->moment, mean) &&
                 ost_map_set(arena, measures, row->name, entry),
             error);
    return OPTSTATE_OK;
}

static optstate_status measure(ost_state *state, ost_state *earlier, const char *const *include,
                               const optstate_work_options *options, ost_scan *scan, ost_value *measures,
                               optstate_error *error) {
    side now = {0}, before = {0};
    OST_TRY(look_at(state, &now, error));
    OST_TRY(earlier ? look_at(earlier, &before, error) : OPTSTATE_OK);
    const size_t entries = now.model ? now.model->branch->count : 0;
    measured *rows = OST_NEW(&scan->arena, measured, entries);
    OST_NEED(rows && measures, error);
    size_t count = 0;
    for (size_t i = 0; i < entries; i++) {
        ost_value *key = now.model->branch->keys[i];
        ost_tensor *weight = ost_value_as_tensor(now.model->branch->items[i]);
        const char *name = ost_value_as_string(key), *full = ost_name_in(&scan->arena, now.model->name, key);
        OST_NEED(full, error);
        if (name && finest(&now, weight) && !ost_attribute(weight, OST_ATTR_ALIAS_OF) &&
            ost_role_of(weight) != OST_ROLE_BUFFER &&
            (!include || !*include || ost_glob_match_any(include, name) || ost_glob_match_any(include, full))) {
            rows[count] = (measured){name, key};
            OST_TRY(add_weight(scan, &now, &before, weight, &rows[count++], error));
        }
    }
    ost_progress progress = ost_progress_start(options, scan->total_bytes);
    OST_TRY(optstate_state_watch_crcs(state, error));
    OST_TRY(ost_scan_run(scan, options, &progress, error));
    OST_TRY(optstate_state_check_crcs(state, options, error));
    for (size_t i = 0; i < scan->count; i++) {
        ost_distance_merge((ost_distance *)scan->spans[i].subject, scan->spans[i].result);
    }
    for (size_t i = 0; i < count; i++) {
        OST_TRY(report(&state->arena, &rows[i], measures, error));
    }
    return OPTSTATE_OK;
}

optstate_status optstate_measure_weights(optstate_state *state, optstate_state *before, const char *const *include,
                                         const optstate_work_options *options, const optstate_value **measures,
                                         optstate_error *error) {
    OST_REQUIRE(state && state->leaves && (!before || before->leaves) && measures,
                "opened states, and a place for the map", error);
    ost_scan scan = {measure_chunk, .result_bytes = sizeof(ost_distance)};
    ost_value *made = ost_value_new(&state->arena, OPTSTATE_MAP);
    const optstate_status status = measure(state, before, include, options, &scan, made, error);
    *measures = status == OPTSTATE_OK ? made : NULL;
    ost_state_unwatch_crcs(state);
    ost_scan_release(&scan);
    return status;
}
