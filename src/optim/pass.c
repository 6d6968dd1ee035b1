#include "optim/pass.h"

#include <fenv.h>

#include "base/alloc.h"
#include "base/checked.h"
#include "base/mix.h"
#include "base/pool.h"
#include "kernels/cast.h"
#include "optim/rules.h"

#define MOST_TASK_BLOCKS 8
#define LEAST_TASKS 32 /* for each thread, so that all end at about the same time */

/* Parameters are cut into blocks at fixed places, so that sums do not depend on the threads. */
typedef struct block {
    const optstate_optim_param *param;
    int64_t begin;
    int64_t end;
    double sum_squares;
} block;

typedef struct work {
    ost_pass *pass;
    const ost_update_kernels *kernels;
    block *blocks;
    size_t *task_starts; /* a task is a row of blocks */
} work;

/* The constants that the last block used, since the next most likely has the same. */
typedef struct recent_factors {
    int group;
    float step;
    ost_update_factors factors;
} recent_factors;

optstate_dtype ost_pass_role_dtype(const ost_pass *pass, const optstate_optim_param *param, int role) {
    if (pass->kind == OST_PASS_MEASURE || (pass->kind != OST_PASS_UPDATE && role != OPTSTATE_OPTIM_MASTER)) {
        return OPTSTATE_DTYPE_NONE;
    }
    return optstate_optim_role_dtype(&pass->batch->groups[param->group], (optstate_optim_role)role, param->weight_dtype,
                                     param->state_dtype);
}

static ost_update_run run_of(const ost_pass *pass, const optstate_optim_param *param, int64_t begin, int64_t end) {
    void *state[OPTSTATE_OPTIM_ROLES];
    for (int role = 0; role < OPTSTATE_OPTIM_ROLES; role++) {
        state[role] = ost_optim_element(param->state[role], ost_pass_role_dtype(pass, param, role), begin);
    }
    return (ost_update_run){
        .elems = (size_t)(end - begin),
        .weight = ost_optim_element(param->weight, ost_dtype_or_f32(param->weight_dtype), begin),
        .grad = ost_optim_element(param->grad, ost_dtype_or_f32(param->grad_dtype), begin),
        .master = state[OPTSTATE_OPTIM_MASTER],
        .first = state[OPTSTATE_OPTIM_FIRST],
        .second = state[OPTSTATE_OPTIM_SECOND],
        .second_max = state[OPTSTATE_OPTIM_SECOND_MAX],
        .weight_dtype = ost_dtype_or_f32(param->weight_dtype),
        .grad_dtype = ost_dtype_or_f32(param->grad_dtype),
        .state_dtype = ost_dtype_or_f32(param->state_dtype),
    };
}

/* The global index of a local element, and how many from it on are neighbours in both tensors. */
static uint64_t global_index(const optstate_optim_box *box, int64_t local, int64_t *neighbours) {
    int64_t index = 0, stride = 1, rest = local;
    *neighbours = INT64_MAX;
    for (int axis = box ? box->ndim - 1 : -1; axis >= 0; axis--) {
        if (*neighbours == INT64_MAX && box->extent[axis] != box->shape[axis]) {
            *neighbours = stride * box->extent[axis] - local % (stride * box->extent[axis]);
        }
        index += (box->offset[axis] + rest % box->extent[axis]) * stride;
        rest /= box->extent[axis];
        stride *= box->shape[axis];
    }
    return (uint64_t)(box ? index : local);
}

static uint64_t mix(uint64_t seed, uint64_t value) {
    return ost_mix(seed + OST_GOLDEN_GAMMA * (value + 1));
}

/* The kernel counts in 32 bits, so a run ends where the global index jumps or its upper half changes. */
static void update_with_noise(const work *job, const block *part, const ost_update_factors *factors) {
    const optstate_optim_param *param = part->param;
    const uint64_t stream = mix(mix(mix(job->pass->batch->seed, 0), param->key), (uint64_t)*param->step);
    for (int64_t at = part->begin, neighbours; at < part->end; at += neighbours) {
        const uint64_t index = global_index(param->box, param->begin + at, &neighbours);
        neighbours = OST_MIN(neighbours, OST_MIN(part->end - at, (int64_t)(UINT32_MAX - (uint32_t)index) + 1));
        const uint64_t keys = mix(stream, index >> 32);
        ost_update_run run = run_of(job->pass, param, at, at + neighbours);
        run.noise_counter = (uint32_t)(keys + index);
        run.noise_key = (uint32_t)(keys >> 32);
        job->kernels->update(factors, &run);
    }
}

static void update_block(const work *job, const block *part, const ost_update_run *run, recent_factors *recent) {
    const optstate_optim_param *param = part->param;
    if (param->group != recent->group || *param->step != recent->step) {
        recent->group = param->group;
        recent->step = *param->step;
        recent->factors =
            ost_optim_factors(&job->pass->batch->groups[param->group], *param->step + 1.0, job->pass->grad_factor);
    }
    if (run->state_dtype == OPTSTATE_BF16) {
        update_with_noise(job, part, &recent->factors);
    } else {
        job->kernels->update(&recent->factors, run);
    }
}

/* Returns whether state was changed. */
static bool run_block(const work *job, block *part, recent_factors *recent) {
    const ost_update_run run = run_of(job->pass, part->param, part->begin, part->end);
    switch (job->pass->kind) {
    case OST_PASS_MEASURE:
        part->sum_squares = job->kernels->sum_squares(run.grad, run.grad_dtype, run.elems);
        return false;
    case OST_PASS_UPDATE:
        update_block(job, part, &run, recent);
        return true;
    case OST_PASS_SYNC_MASTERS:
        return run.master && job->kernels->sync_master(&run);
    default:
        if (run.master) {
            ost_cast(run.master, OPTSTATE_F32, run.weight, run.weight_dtype, run.elems);
        }
        return run.master != NULL;
    }
}

/* A thread that flushes subnormals, as torch.set_flush_denormal makes it, would give other bits than its neighbours. */
static optstate_status run_task(void *context, size_t task, int worker, optstate_error *error) {
    (void)worker, (void)error;
    const work *job = context;
    recent_factors recent = {.group = -1};
    bool wrote = false;
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    for (size_t i = job->task_starts[task]; i < job->task_starts[task + 1]; i++) {
        wrote |= run_block(job, &job->blocks[i], &recent);
    }
    fesetenv(&callers);
    if (wrote) {
        atomic_store_explicit(&job->pass->wrote, true, memory_order_relaxed);
    }
    return OPTSTATE_OK;
}

/* Returns the number of tasks. A long one is faster, since the first reads of each are not prefetched. */
static size_t cut_into_tasks(work *job, const optstate_optim_param *params, size_t count, int64_t task_elems) {
    size_t blocks = 0, tasks = 0;
    int64_t room = 0;
    for (const optstate_optim_param *param = params; param < params + count; param++) {
        for (int64_t begin = 0; begin < param->elems; begin += OPTSTATE_OPTIM_BLOCK_ELEMS) {
            if (room <= 0) {
                job->task_starts[tasks++] = blocks;
                room = task_elems;
            }
            const int64_t elems = OST_MIN(param->elems - begin, OPTSTATE_OPTIM_BLOCK_ELEMS);
            job->blocks[blocks++] = (block){param, begin, begin + elems};
            room -= elems;
        }
    }
    job->task_starts[tasks] = blocks;
    return tasks;
}

static void add_up_squares(ost_pass *pass, const block *blocks, size_t count) {
    const double scale = pass->batch->grad_scale != 0 ? pass->batch->grad_scale : 1;
    for (const block *part = blocks; part < blocks + count; part++) {
        pass->sum_squares += part->sum_squares / (scale * scale * OST_MAX(part->param->copies, 1));
    }
}

optstate_status ost_pass_run(ost_pass *pass, const optstate_optim_param *params, size_t count, optstate_error *error) {
    size_t blocks = 0;
    int64_t elems = 0;
    for (size_t i = 0; i < count; i++) {
        elems += params[i].elems;
        blocks += (size_t)OST_DIV_UP(params[i].elems, OPTSTATE_OPTIM_BLOCK_ELEMS);
    }
    optstate_status status;
    work job = {pass, OST_ISA_PICK(ost_updates), ost_calloc(blocks + 1, sizeof(block)),
                ost_calloc(blocks + 1, sizeof(size_t))};
    OST_NEED_CLEANUP(job.blocks && job.task_starts, error);
    const int threads = pass->batch->threads > 0 ? pass->batch->threads : optstate_optim_threads(0);
    const int64_t fair_blocks = elems / OPTSTATE_OPTIM_BLOCK_ELEMS / LEAST_TASKS / threads;
    const int64_t task_elems = OST_MAX(OST_MIN(fair_blocks, MOST_TASK_BLOCKS), 1) * OPTSTATE_OPTIM_BLOCK_ELEMS;
    OST_TRY_CLEANUP(ost_pool_run(threads, cut_into_tasks(&job, params, count, task_elems), run_task, &job, error));
    if (pass->kind == OST_PASS_MEASURE) {
        add_up_squares(pass, job.blocks, blocks);
    }
cleanup:
    ost_free(job.blocks);
    ost_free(job.task_starts);
    return status;
}
