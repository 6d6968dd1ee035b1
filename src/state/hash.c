/* A hash of each tensor's elements, by which ranks compare their replicas. */
#include "base/alloc.h"
#include "base/checked.h"
#include "base/pool.h"
#include "kernels/digest.h"
#include "state/progress.h"
#include "state/storage.h"
#include "state/transfer.h"

#define BLOCK_BYTES (256 * OST_KIB)
#define TASK_BYTES (16 * BLOCK_BYTES)

typedef struct hash_task {
    const ost_tensor *tensor;
    size_t index;
    uint64_t begin;
    uint64_t end;
    uint64_t sum;
} hash_task;

typedef struct hash_worker {
    ost_gatherer gatherer;
    char *block;
} hash_worker;

typedef struct hashing {
    hash_task *tasks;
    size_t count;
    size_t capacity;
    hash_worker *workers;
    ost_progress progress;
} hashing;

/* Each block's hash is seeded by its place, so their sum depends on their order but not on who took which. */
static optstate_status run_task(void *context, size_t index, int worker_index, optstate_error *error) {
    hashing *work = context;
    hash_task *task = &work->tasks[index];
    hash_worker *worker = &work->workers[worker_index];
    const ost_tensor *tensor = task->tensor;
    const char *memory = ost_tensor_memory(tensor);
    const uint64_t elem_bytes = optstate_dtype_bytes(tensor->dtype);
    if (!memory && !worker->block) {
        OST_NEED(worker->block = ost_malloc(BLOCK_BYTES), error);
    }
    for (uint64_t at = task->begin; at < task->end; at += BLOCK_BYTES) {
        const uint64_t size = OST_MIN(task->end - at, BLOCK_BYTES);
        if (!memory) {
            OST_TRY(ost_gather_range(&worker->gatherer, tensor, NULL, (int64_t)(at / elem_bytes),
                                     (int64_t)((at + size) / elem_bytes), tensor->dtype, worker->block, error));
        }
        task->sum += OST_ISA_PICK(ost_digests)->digest(memory ? memory + at : worker->block, size, at);
    }
    return ost_progress_add(&work->progress, task->end - task->begin, error);
}

static optstate_status add_tasks(ost_arena *arena, hashing *work, const ost_tensor *tensor, size_t index,
                                 optstate_error *error) {
    OST_REQUIRE(tensor, "a tensor to hash", error);
    OST_TRY(ost_tensor_sealed_copy(arena, &tensor, error));
    const uint64_t bytes = ost_tensor_bytes(tensor);
    const uint64_t task_bytes = ost_tensor_is_forward_only(tensor) ? bytes : TASK_BYTES;
    for (uint64_t at = 0; at < bytes; at += task_bytes) {
        OST_NEED(OST_GROW(arena, work->tasks, work->capacity, work->count + 1), error);
        work->tasks[work->count++] = (hash_task){tensor, index, at, OST_MIN(at + task_bytes, bytes)};
    }
    work->progress.total_bytes += bytes;
    return OPTSTATE_OK;
}

optstate_status optstate_tensors_hash(const optstate_tensor *const *tensors, size_t count, uint64_t *hashes,
                                      const optstate_work_options *options, optstate_error *error) {
    OST_REQUIRE(count == 0 || (tensors && hashes), "tensors and a place for their hashes", error);
    optstate_status status = OPTSTATE_OK;
    ost_arena arena = {0};
    const int threads = ost_work_threads(options, 2 * BLOCK_BYTES);
    hashing work = {.workers = OST_NEW(&arena, hash_worker, (size_t)threads), ost_progress_start(options, 0)};
    OST_NEED_CLEANUP(work.workers, error);
    for (size_t i = 0; i < count; i++) {
        hashes[i] = 0;
        OST_TRY_CLEANUP(add_tasks(&arena, &work, tensors[i], i, error));
    }
    OST_TRY_CLEANUP(ost_pool_run(threads, work.count, run_task, &work, error));
    for (size_t i = 0; i < work.count; i++) {
        hashes[work.tasks[i].index] += work.tasks[i].sum;
    }
cleanup:
    for (int i = 0; work.workers && i < threads; i++) {
        ost_gatherer_release(&work.workers[i].gatherer);
        ost_free(work.workers[i].block);
    }
    ost_arena_release(&arena);
    return status;
}
