/* Staging this rank's buckets of a stored table, a window at a time. A table is known by its leaves' names, since
 * some formats do not keep attributes. */
#include <inttypes.h>

#include "base/alloc.h"
#include "state/state.h"
#include "table/import.h"
#include "table/settings.h"

#define WINDOWS_PER_READ 4

typedef struct loader {
    optstate_table *table;
    const ost_value *subtree;
    const optstate_work_options *work;
    const ost_tensor *tensors[OST_PART_COUNT];
    int64_t *bucket_rows; /* of all ranks */
    int64_t first_row;
    int64_t end_row;
    void *arrays[OST_PART_COUNT];
} loader;

static optstate_status read_settings(const loader *load, optstate_table_settings *settings, optstate_error *error) {
    const ost_value *seed = ost_map_get(load->subtree, "seed");
    const ost_value *step = ost_map_get(load->subtree, "step");
    const ost_value *stored = ost_map_get(load->subtree, "settings");
    if (!ost_value_is(seed, OPTSTATE_INT) || !ost_value_is(step, OPTSTATE_INT) || !stored) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "there is no key-value table of this name, with its seed, step and settings");
    }
    *settings = (optstate_table_settings){.seed = seed->integer, .step = step->integer};
    return ost_settings_from_value(stored, &load->table->options, settings, error);
}

/* With `rows` below 0, any number will do. */
static optstate_status find_tensor(const loader *load, const ost_field *field, int64_t rows, const ost_tensor **found,
                                   optstate_error *error) {
    const ost_tensor *tensor = *found = ost_value_as_tensor(ost_map_get(load->subtree, field->name));
    if (!tensor) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "the table's tensor %s is missing", field->name);
    }
    const int64_t shape[] = {rows < 0 && tensor->ndim ? tensor->shape[0] : rows, (int64_t)field->elems};
    if (!ost_tensor_has_shape(tensor, field->ndim, shape)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s has the shape %s, and this table needs %s", field->name,
                        ost_shape_format(tensor->ndim, tensor->shape).text, ost_shape_format(field->ndim, shape).text);
    }
    if (field->dtype == OPTSTATE_I64 ? tensor->dtype != OPTSTATE_I64 : !optstate_dtype_is_float(tensor->dtype)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "%s cannot be of the dtype %s", field->name,
                        optstate_dtype_name(tensor->dtype));
    }
    return OPTSTATE_OK;
}

static optstate_status find_tensors(loader *load, optstate_error *error) {
    int64_t rows = -1;
    for (ost_part part = 0; part < OST_PART_COUNT; part++) {
        const ost_field *field = &load->table->staged->fields[part];
        if (field->elems) {
            OST_TRY(find_tensor(load, field, rows, &load->tensors[part], error));
            rows = load->tensors[part]->shape[0];
        }
    }
    return OPTSTATE_OK;
}

static optstate_status locate_rows(loader *load, optstate_error *error) {
    const ost_buckets *buckets = &load->table->staged->buckets;
    const ost_tensor *tensor = NULL;
    OST_TRY(find_tensor(load, &(ost_field){"bucket", OPTSTATE_I64, 2, 1}, buckets->count, &tensor, error));
    load->bucket_rows = ost_calloc((size_t)buckets->count, sizeof(int64_t));
    OST_NEED(load->bucket_rows, error);
    OST_TRY(optstate_tensors_read(&(optstate_read){tensor, {.data = load->bucket_rows}}, 1, load->work, error));
    int64_t left = load->tensors[OST_PART_WEIGHT]->shape[0];
    for (int64_t b = 0; b < buckets->count && left >= 0; b++) {
        const int64_t rows = load->bucket_rows[b];
        left = rows < 0 || rows > left ? -1 : left - rows;
        load->first_row += left >= 0 && b < buckets->first ? rows : 0;
        load->end_row += left >= 0 && b < buckets->end ? rows : 0;
    }
    if (left) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "the counts in bucket do not add up to the table's %" PRId64 " rows",
                        load->tensors[OST_PART_WEIGHT]->shape[0]);
    }
    return OPTSTATE_OK;
}

static optstate_status load_window(const loader *load, int64_t first, int64_t count, optstate_error *error) {
    optstate_read reads[OST_PART_COUNT];
    int64_t extents[OST_PART_COUNT][2];
    const int64_t offset[] = {first, 0};
    size_t read_count = 0;
    for (ost_part part = 0; part < OST_PART_COUNT; part++) {
        const ost_field *field = &load->table->staged->fields[part];
        extents[part][0] = count;
        extents[part][1] = (int64_t)field->elems;
        if (field->elems) {
            reads[read_count++] = (optstate_read){
                load->tensors[part],
                {.offset = offset, .extent = extents[part], .dtype = field->dtype, .data = load->arrays[part]}};
        }
    }
    OST_TRY(optstate_tensors_read(reads, read_count, load->work, error));
    void *const *arrays = load->arrays;
    return ost_table_import(
        load->table,
        &(optstate_table_rows){count, arrays[OST_PART_WEIGHT], arrays[OST_PART_ID], arrays[OST_PART_METADATA],
                               arrays[OST_PART_MOMENTUM1], arrays[OST_PART_MOMENTUM2]},
        error);
}

static optstate_status load_rows(loader *load, optstate_error *error) {
    const ost_contents *contents = load->table->staged;
    const int64_t window =
        OST_MIN((int64_t)(WINDOWS_PER_READ * ost_window_rows(contents)), load->end_row - load->first_row);
    for (ost_part part = 0; part < OST_PART_COUNT; part++) {
        load->arrays[part] = ost_malloc((size_t)window * contents->fields[part].bytes);
        OST_NEED(load->arrays[part], error);
    }
    for (int64_t first = load->first_row; first < load->end_row; first += window) {
        OST_TRY(load_window(load, first, OST_MIN(window, load->end_row - first), error));
    }
    const size_t owned = (size_t)(contents->buckets.end - contents->buckets.first);
    if (memcmp(contents->bucket_rows, load->bucket_rows + contents->buckets.first, owned * sizeof(int64_t)) != 0) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "the ids in weight_id do not match the counts in bucket");
    }
    return OPTSTATE_OK;
}

static optstate_status stage(loader *load, optstate_error *error) {
    optstate_table_settings settings;
    OST_TRY(read_settings(load, &settings, error));
    OST_TRY(ost_table_stage(load->table, &settings, error));
    OST_TRY(find_tensors(load, error));
    OST_TRY(locate_rows(load, error));
    const int64_t dense_rows = load->table->options.dense_rows;
    if (dense_rows && load->tensors[OST_PART_WEIGHT]->shape[0] != dense_rows) {
        return OST_FAIL(error, OPTSTATE_CORRUPT, "the dense table lacks some of its %" PRId64 " rows", dense_rows);
    }
    return load_rows(load, error);
}

optstate_status optstate_table_stage_state(optstate_table *table, const optstate_state *state, const char *name,
                                           const optstate_work_options *options, optstate_error *error) {
    optstate_work_options work = options ? *options : (optstate_work_options){.threads = table->options.threads};
    work.progress = NULL;
    loader load = {table, *name ? optstate_state_find(state, name) : state->root, &work};
    pthread_mutex_lock(&table->lock);
    const optstate_status status = stage(&load, error);
    if (status != OPTSTATE_OK) {
        ost_table_unstage(table);
        ost_error_prefix(error, "%s: %s", state->path ? state->path : "the state", name);
    }
    pthread_mutex_unlock(&table->lock);
    ost_free(load.bucket_rows);
    for (ost_part part = 0; part < OST_PART_COUNT; part++) {
        ost_free(load.arrays[part]);
    }
    return status;
}
