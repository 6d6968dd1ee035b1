/* Sums over a batch, on threads: rows into outputs, and the outputs' gradient back into rows. Each sum is made by one
 * thread in the batch's order, so the number of threads changes no bit. */
#include <string.h>

#include "base/alloc.h"
#include "base/pool.h"
#include "kernels/rows.h"
#include "table/batch.h"

#define ELEMS_PER_TASK (1 << 18)
#define VISIT_ELEMS 2048
#define VISIT_COST 4 /* of visiting a sum, against that of adding one row to it */

typedef struct sum_job {
    ost_row_sums sums;
    size_t sum_cost;
    size_t tasks;
    float *out; /* all the sums; or, with `visit`, a block for each worker */
    size_t block;
    ost_sums_fn visit;
    void *context;
} sum_job;

static size_t cost_before(const sum_job *job, size_t sum) {
    return job->sums.starts[sum] + sum * job->sum_cost;
}

/* Tasks have equal cost, not equal length: a few ids take most of a batch's uses. */
static size_t task_start(const sum_job *job, size_t task) {
    const size_t cost = task * OST_DIV_UP(cost_before(job, job->sums.count), job->tasks);
    size_t low = 0;
    size_t high = job->sums.count;
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        if (cost_before(job, middle) < cost) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

static optstate_status sum_task(void *context, size_t task, int worker, optstate_error *error) {
    (void)error;
    const sum_job *job = context;
    const ost_row_kernels *kernels = OST_ISA_PICK(ost_rows);
    size_t first = task_start(job, task);
    const size_t end = task_start(job, task + 1);
    if (!job->visit) {
        kernels->sum(&job->sums, first, end, job->out + first * job->sums.dim);
        return OPTSTATE_OK;
    }
    float *block = job->out + (size_t)worker * job->block * job->sums.dim;
    for (; first < end; first += job->block) {
        kernels->sum(&job->sums, first, OST_MIN(first + job->block, end), block);
        job->visit(job->context, first, OST_MIN(first + job->block, end), block);
    }
    return OPTSTATE_OK;
}

static sum_job plan_sums(const optstate_batch *batch, const ost_segments *segments, uint8_t *const *rows,
                         optstate_dtype dtype, size_t sum_cost) {
    sum_job job = {{segments->count, batch->dim, dtype, rows, segments->starts, segments->picks, segments->scales},
                   sum_cost};
    const size_t elems = cost_before(&job, segments->count) * OST_MAX(batch->dim, 16);
    job.tasks = OST_DIV_UP(elems, ELEMS_PER_TASK);
    return job;
}

optstate_status ost_batch_pool(const optstate_batch *batch, uint8_t *const *rows, optstate_dtype dtype, float *out,
                               optstate_error *error) {
    sum_job job = plan_sums(batch, &batch->outputs, rows, dtype, 1);
    job.sums.mean = batch->mean;
    job.out = out;
    return ost_pool_run(batch->threads, job.tasks, sum_task, &job, error);
}

static void point_at_rows(uint8_t **rows, const float *matrix, size_t count, size_t dim) {
    for (size_t i = 0; i < count; i++) {
        rows[i] = (uint8_t *)(matrix + i * dim);
    }
}

optstate_status optstate_batch_pool(const optstate_batch *batch, const float *rows, float *out, optstate_error *error) {
    uint8_t **pointers = ost_malloc(batch->id_count * sizeof *pointers);
    OST_NEED(pointers, error);
    point_at_rows(pointers, rows, batch->id_count, batch->dim);
    const optstate_status status = ost_batch_pool(batch, pointers, OPTSTATE_F32, out, error);
    ost_free(pointers);
    return status;
}

static void prepare_row(const optstate_batch *batch, size_t output, float *row) {
    const float limit = batch->max_gradient;
    const size_t length = batch->outputs.starts[output + 1] - batch->outputs.starts[output];
    const float scale = batch->gradient_scale;
    const float divisor = batch->mean && length ? (float)length : 1;
    for (size_t i = 0; i < batch->dim; i++) {
        const float value = row[i] * scale;
        row[i] = (limit > 0 && value > limit ? limit : limit > 0 && value < -limit ? -limit : value) / divisor;
    }
}

optstate_status ost_gradient_set(ost_gradient *gradient, optstate_batch *batch, const float *values,
                                 optstate_error *error) {
    const size_t outputs = batch->outputs.count;
    const size_t elems = outputs * batch->dim;
    OST_TRY(ost_batch_transpose(batch, error));
    OST_NEED(OST_RESERVE(gradient->rows, gradient->rows_capacity, outputs), error);
    if (elems > gradient->values_capacity) {
        float *grown = ost_malloc_pages(elems * sizeof *grown);
        OST_NEED(grown, error);
        ost_free(gradient->values);
        gradient->values = grown;
        gradient->values_capacity = elems;
    }
    if (elems) {
        memcpy(gradient->values, values, elems * sizeof *values);
    }
    point_at_rows(gradient->rows, gradient->values, outputs, batch->dim);
    for (size_t i = 0; (batch->mean || batch->max_gradient > 0 || batch->gradient_scale != 1) && i < outputs; i++) {
        prepare_row(batch, i, gradient->values + i * batch->dim);
    }
    batch->references++;
    gradient->batch = batch;
    return OPTSTATE_OK;
}

void ost_gradient_clear(ost_gradient *gradient) {
    optstate_batch_destroy(gradient->batch);
    gradient->batch = NULL;
}

void ost_gradient_release(ost_gradient *gradient) {
    ost_gradient_clear(gradient);
    ost_free(gradient->values);
    ost_free(gradient->rows);
    *gradient = (ost_gradient){0};
}

optstate_status ost_gradient_visit(const ost_gradient *gradient, ost_sums_fn visit, void *context,
                                   optstate_error *error) {
    const optstate_batch *batch = gradient->batch;
    const int threads = ost_pool_threads(batch->threads);
    sum_job job = plan_sums(batch, &batch->uses, gradient->rows, OPTSTATE_F32, VISIT_COST);
    job.block = OST_DIV_UP(VISIT_ELEMS, batch->dim);
    job.visit = visit;
    job.context = context;
    job.out = ost_malloc_pages((size_t)threads * job.block * batch->dim * sizeof(float));
    OST_NEED(job.out, error);
    const optstate_status status = ost_pool_run(threads, job.tasks, sum_task, &job, error);
    ost_free(job.out);
    return status;
}

optstate_status optstate_batch_sum_gradients(optstate_batch *batch, const float *values, float *row_gradients,
                                             optstate_error *error) {
    ost_gradient gradient = {0};
    optstate_status status = ost_gradient_set(&gradient, batch, values, error);
    if (status == OPTSTATE_OK) {
        sum_job job = plan_sums(batch, &batch->uses, gradient.rows, OPTSTATE_F32, 1);
        job.out = row_gradients;
        status = ost_pool_run(batch->threads, job.tasks, sum_task, &job, error);
    }
    ost_gradient_release(&gradient);
    return status;
}

optstate_status optstate_batch_weight_gradients(const optstate_batch *batch, const float *rows, const float *gradient,
                                                float *weight_gradients, optstate_error *error) {
    const ost_segments *outputs = &batch->outputs;
    if (!outputs->scales && outputs->starts[outputs->count]) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "the batch has no per-sample weights");
    }
    const ost_row_kernels *kernels = OST_ISA_PICK(ost_rows);
    for (size_t i = 0; i < outputs->count; i++) {
        for (size_t j = outputs->starts[i]; j < outputs->starts[i + 1]; j++) {
            weight_gradients[j] =
                kernels->dot(gradient + i * batch->dim, rows + outputs->picks[j] * batch->dim, batch->dim);
        }
    }
    return OPTSTATE_OK;
}
