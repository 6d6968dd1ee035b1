/* The transfer engine's writing side: cuts the files of an output into tasks, and runs them on threads. */
#include <stdatomic.h>
#include <string.h>
#include <zlib.h>

#include "base/alloc.h"
#include "base/pool.h"
#include "io/folder.h"
#include "io/new_file.h"
#include "state/compressor.h"
#include "state/upload.h"

#define SMALLEST_TASK_BYTES (8 * OST_MIB)
#define USUAL_TASK_BYTES (64 * OST_MIB)
#define MOST_TASKS 2048

typedef struct open_output {
    const ost_output_file *plan;
    ost_new_file file;
    uint64_t *digests; /* only while the file is being written: a terabyte has 128 MiB of them */
    size_t first_task;
    size_t task_count;
    atomic_size_t tasks_done;
} open_output;

/* The bytes [begin, end) of a file, which start in `extent`. */
typedef struct write_task {
    open_output *target;
    ost_extent *extent;
    uint64_t begin;
    uint64_t end;
    uint32_t head_crc32; /* of its share of `extent`, if that began in an earlier task */
} write_task;

typedef struct write_worker {
    ost_gatherer gatherer;
    ost_range range;
    char *turned;
    /* If the source is at a URL: the task at hand, and its extents. */
    const write_task *task;
    const ost_extent **extents;
    size_t extent_capacity;
    ost_agenda agenda;
} write_worker;

typedef struct writing {
    ost_arena arena;
    ost_arena groups; /* the descriptions of the batch at hand */
    const ost_output *output;
    const optstate_work_options *options;
    const char *path;
    uint64_t window_bytes; /* 0 unless the source is at a URL */
    ost_value *folders;
    int threads;
    uint64_t task_bytes;
    open_output *files;
    size_t file_count;
    write_task *tasks;
    size_t task_count;
    size_t task_capacity;
    write_task **order;
    write_worker *workers;
    ost_progress progress;
} writing;

static bool is_turned(const ost_extent *extent, uint64_t bytes) {
    return bytes > OST_RANGE_STEP_BYTES && ost_tensor_is_turned(extent->tensor);
}

static void describe_extent(const void *context, size_t item, ost_wanted *wanted) {
    const write_worker *worker = context;
    const ost_extent *extent = worker->extents[item];
    const uint64_t begin = OST_MAX(worker->task->begin, extent->offset) - extent->offset;
    const uint64_t end = OST_MIN(worker->task->end - extent->offset, extent->size);
    if (extent->tensor) {
        const uint64_t turned_bytes = ost_turned_step_bytes(worker->agenda.window_bytes);
        *wanted =
            ost_extent_wanted(extent, begin, end, is_turned(extent, end - begin) ? turned_bytes : OST_RANGE_STEP_BYTES);
    }
}

static optstate_status set_agenda(const writing *work, write_worker *worker, const write_task *task,
                                  optstate_error *error) {
    worker->task = task;
    worker->agenda = (ost_agenda){describe_extent, worker, 0, work->window_bytes};
    for (const ost_extent *extent = task->extent; extent && extent->offset < task->end; extent = extent->next) {
        OST_NEED(OST_RESERVE(worker->extents, worker->extent_capacity, worker->agenda.end + 1), error);
        worker->extents[worker->agenda.end++] = extent;
    }
    return OPTSTATE_OK;
}

/* Passes on the task's bytes of its extent number `item`, each step while it is in the core's cache. */
static optstate_status write_extent(writing *work, write_worker *worker, write_task *task, ost_extent *extent,
                                    size_t item, optstate_error *error) {
    uint64_t at = OST_MAX(task->begin, extent->offset) - extent->offset;
    const uint64_t end = OST_MIN(task->end - extent->offset, extent->size);
    const char *memory = extent->tensor ? ost_tensor_memory(extent->tensor) : extent->bytes;
    const bool gathered = extent->tensor && !memory;
    const bool turned = gathered && is_turned(extent, end - at);
    const uint64_t step_bytes = turned ? ost_turned_step_bytes(work->window_bytes) : OST_RANGE_STEP_BYTES;
    if (turned && !worker->turned) {
        worker->turned = ost_malloc(step_bytes);
        OST_NEED(worker->turned, error);
    }
    ost_agenda *agenda = work->window_bytes ? &worker->agenda : NULL;
    uint32_t *crc32 = extent->offset < task->begin ? &task->head_crc32 : &extent->crc32;
    *crc32 = 0; /* an output may be written twice */
    for (uint64_t size; at < end; at += size) {
        size = OST_MIN(end - at, step_bytes);
        char *room = worker->turned;
        const bool in_place = gathered && !turned;
        OST_TRY(in_place ? ost_range_reserve(&worker->range, size, &room, error) : OPTSTATE_OK);
        OST_TRY(gathered ? ost_extent_gather(&worker->gatherer, agenda, item, extent, at, size, room, error)
                         : OPTSTATE_OK);
        const char *data = gathered ? room : memory + at;
        ost_extent_take_in(task->target->plan, extent, at, data, size, crc32, task->target->digests);
        OST_TRY(in_place ? OPTSTATE_OK : ost_range_append(&worker->range, data, size, error));
        OST_TRY(ost_progress_add(&work->progress, size, error));
    }
    return OPTSTATE_OK;
}

static optstate_status reserve_digests(open_output *target, optstate_error *error) {
    if (!target->plan->digests) {
        return OPTSTATE_OK;
    }
    pthread_mutex_lock(&target->file.lock);
    if (!target->digests) {
        target->digests = ost_malloc(target->plan->digests->size);
    }
    const bool reserved = target->digests != NULL;
    pthread_mutex_unlock(&target->file.lock);
    return reserved ? OPTSTATE_OK : OST_NO_MEMORY(error);
}

static void close_output(open_output *target) {
    ost_new_file_close(&target->file);
    ost_free(target->digests);
    target->digests = NULL;
}

/* What could be known only once all of the file's tasks had run. */
static optstate_status finish_file(const writing *work, open_output *target, optstate_error *error) {
    const ost_file *file = &target->file.file;
    OST_TRY(ost_new_file_settle(&target->file, error));
    for (size_t i = 0; i < target->task_count; i++) {
        const write_task *task = &work->tasks[target->first_task + i];
        ost_extent *extent = task->extent;
        if (extent && extent->crc_slots && extent->offset < task->begin) {
            const uint64_t size = OST_MIN(task->end, extent->offset + extent->size) - task->begin;
            extent->crc32 = (uint32_t)crc32_combine(extent->crc32, task->head_crc32, (z_off_t)size);
        }
    }
    for (const ost_extent *extent = target->plan->first; extent; extent = extent->next) {
        for (const ost_crc_slot *slot = extent->crc_slots; slot; slot = slot->next) {
            OST_TRY(ost_file_write(file, slot->offset, &extent->crc32, sizeof extent->crc32, error));
        }
    }
    const ost_extent *table = target->plan->digests;
    OST_TRY(table ? ost_file_write(file, table->offset, target->digests, table->size, error) : OPTSTATE_OK);
    OST_TRY(ost_file_sync(file, error));
    close_output(target);
    return OPTSTATE_OK;
}

static optstate_status write_compressed(writing *work, ost_range *range, open_output *target, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    ost_compressor compressor = {target->plan, work->window_bytes};
    OST_TRY(ost_range_begin(range, &target->file, 0, error));
    while (compressor.taken_bytes < target->plan->size) {
        const uint64_t before = compressor.taken_bytes;
        const char *data = NULL;
        uint64_t size = 0;
        OST_TRY_CLEANUP(ost_compressor_next(&compressor, &data, &size, error));
        OST_TRY_CLEANUP(ost_range_append(range, data, size, error));
        OST_TRY_CLEANUP(ost_progress_add(&work->progress, compressor.taken_bytes - before, error));
    }
    *target->plan->compressed_size = compressor.given_bytes;
    OST_TRY_CLEANUP(ost_range_end(range, error));
    OST_TRY_CLEANUP(ost_new_file_settle(&target->file, error));
    OST_TRY_CLEANUP(ost_file_sync(&target->file.file, error));
    close_output(target);
cleanup:
    ost_compressor_release(&compressor);
    return status;
}

static optstate_status run_task(void *context, size_t index, int worker_index, optstate_error *error) {
    writing *work = context;
    write_task *task = work->order[index];
    write_worker *worker = &work->workers[worker_index];
    open_output *target = task->target;
    if (target->plan->compressed_size) {
        return write_compressed(work, &worker->range, target, error);
    }
    worker->gatherer.refuses_overflow = true;
    OST_TRY(reserve_digests(target, error));
    OST_TRY(ost_range_begin(&worker->range, &target->file, task->begin, error));
    OST_TRY(work->window_bytes ? set_agenda(work, worker, task, error) : OPTSTATE_OK);
    size_t item = 0;
    for (ost_extent *extent = task->extent; extent && extent->offset < task->end; extent = extent->next) {
        OST_TRY(write_extent(work, worker, task, extent, item++, error));
    }
    OST_TRY(ost_range_end(&worker->range, error));
    return ++target->tasks_done == target->task_count ? finish_file(work, target, error) : OPTSTATE_OK;
}

static optstate_status add_task(writing *work, write_task *task, uint64_t end, ost_extent *next,
                                optstate_error *error) {
    OST_NEED(OST_RESERVE(work->tasks, work->task_capacity, work->task_count + 1), error);
    task->end = end;
    task->target->task_count++;
    work->tasks[work->task_count++] = *task;
    *task = (write_task){task->target, next, end};
    return OPTSTATE_OK;
}

/* A cut inside an extent falls on a whole number of MiB from its start, and so between elements and blocks. A
 * compressed file is one task, since no place in it is known before all that comes earlier. */
static optstate_status cut_file(writing *work, open_output *target, optstate_error *error) {
    target->first_task = work->task_count;
    write_task task = {target, target->plan->first};
    for (ost_extent *extent = target->plan->first; extent && !target->plan->compressed_size; extent = extent->next) {
        const bool uncut =
            extent->size <= work->task_bytes || (extent->tensor && ost_tensor_is_forward_only(extent->tensor));
        for (uint64_t at = work->task_bytes; !uncut && at < extent->size; at += work->task_bytes) {
            OST_TRY(add_task(work, &task, extent->offset + at, extent, error));
        }
        if (extent->next && extent->next->offset - task.begin >= work->task_bytes) {
            OST_TRY(add_task(work, &task, extent->next->offset, extent->next, error));
        }
    }
    return add_task(work, &task, target->plan->size, NULL, error);
}

/* Writes to one file exclude each other in the kernel, so each thread gets a file of its own where there are enough. */
static void interleave(writing *work) {
    size_t placed = 0;
    for (size_t first = 0; first < work->file_count; first += (size_t)work->threads) {
        const size_t end = OST_MIN(first + (size_t)work->threads, work->file_count);
        for (size_t round = 0, before = SIZE_MAX; before != placed; round++) {
            before = placed;
            for (size_t i = first; i < end; i++) {
                if (round < work->files[i].task_count) {
                    work->order[placed++] = &work->tasks[work->files[i].first_task + round];
                }
            }
        }
    }
}

static optstate_status add_file(writing *work, const ost_output_file *plan, optstate_error *error) {
    const char *path = ost_path_join(&work->arena, work->path, plan->name);
    const char *folder = ost_path_parent(&work->arena, path);
    OST_NEED(folder, error);
    open_output *target = &work->files[work->file_count++];
    *target =
        (open_output){plan, {path, plan->size, PTHREAD_MUTEX_INITIALIZER, .is_open_ended = plan->compressed_size}};
    if (!ost_map_get(work->folders, folder)) {
        OST_NEED(ost_map_branch(&work->arena, work->folders, folder), error);
        OST_TRY(ost_folder_create(folder, error));
    }
    return cut_file(work, target, error);
}

static optstate_status write_locally(writing *work, optstate_error *error) {
    work->order = OST_NEW(&work->arena, write_task *, work->task_count);
    OST_NEED(work->order, error);
    interleave(work);
    return ost_pool_run(work->threads, work->task_count, run_task, work, error);
}

static optstate_status upload(writing *work, optstate_error *error) {
    ost_upload *uploads = OST_NEW(&work->groups, ost_upload, work->file_count + 1);
    OST_NEED(uploads, error);
    for (size_t i = 0; i < work->file_count; i++) {
        uploads[i] = (ost_upload){work->files[i].plan, work->files[i].file.path};
    }
    return ost_uploads_run(work->output, uploads, work->file_count, work->options, &work->progress, error);
}

/* Writes the files that were added, and forgets them. */
static optstate_status write_batch(writing *work, optstate_error *error) {
    OST_TRY((optstate_path_is_url(work->path) ? upload : write_locally)(work, error));
    work->file_count = work->task_count = 0;
    ost_arena_release(&work->groups);
    return OPTSTATE_OK;
}

/* Describes the group of `*listed` again and adds its files. Leaves `listed` at the last of them. */
static optstate_status add_group(writing *work, const ost_output_file **listed, bool markers, optstate_error *error) {
    const ost_output_group *group = (*listed)->group;
    ost_output again = {.arena = &work->groups};
    OST_TRY(work->groups.total_bytes >= OST_OUTPUT_GROUP_BYTES ? write_batch(work, error) : OPTSTATE_OK);
    OST_TRY(group->describe(group->context, group->index, &again, error));
    const ost_output_file *plan = again.first;
    while (plan && strcmp(plan->name, (*listed)->name) != 0) {
        plan = plan->next;
    }
    for (const ost_output_file *file = *listed; file && file->group == group; file = file->next, plan = plan->next) {
        if (!plan || plan->size != file->size) {
            return OST_FAIL(error, OPTSTATE_IO, "%s: its source changed during the conversion; convert it again",
                            file->name);
        }
        OST_TRY(plan->is_marker == markers && !file->is_left_out ? add_file(work, plan, error) : OPTSTATE_OK);
        *listed = file;
    }
    return OPTSTATE_OK;
}

/* Writes either the markers or the other files, and syncs the folders that they are in. */
static optstate_status write_files(writing *work, const ost_output *output, bool markers, optstate_error *error) {
    OST_NEED(work->folders = ost_value_new(&work->arena, OPTSTATE_MAP), error);
    for (const ost_output_file *plan = output->first; plan; plan = plan->next) {
        if (plan->is_marker == markers && !plan->is_left_out) {
            OST_TRY(plan->group ? add_group(work, &plan, markers, error) : add_file(work, plan, error));
        }
    }
    OST_TRY(write_batch(work, error));
    for (uint32_t i = 0; i < work->folders->count; i++) {
        OST_TRY(ost_folder_sync(work->folders->keys[i]->text, error));
    }
    return OPTSTATE_OK;
}

/* The first groups are kept whole, and the others read what they read. */
static uint64_t request_bytes(const ost_output *output) {
    uint64_t bytes = 0;
    for (const ost_output_file *plan = output->first; ost_urls_were_used() && plan && !bytes; plan = plan->next) {
        for (const ost_extent *extent = plan->first; extent && !bytes; extent = extent->next) {
            bytes = ost_tensor_request_bytes(extent->tensor);
        }
    }
    return bytes;
}

optstate_status ost_output_write(const ost_output *output, const char *path, const optstate_work_options *options,
                                 optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    const uint64_t total_bytes = ost_output_size(output);
    const uint64_t liked = request_bytes(output), window_bytes = OST_MIN(liked, ost_request_memory(options));
    optstate_error failure;
    failure.status = OPTSTATE_OK;
    writing work = {.output = output,
                    .options = options,
                    .path = path,
                    .window_bytes = window_bytes,
                    .threads = window_bytes ? ost_request_threads(options, OST_RANGE_MEMORY_BYTES + window_bytes)
                                            : ost_work_threads(options, OST_RANGE_MEMORY_BYTES + OST_TURNED_STEP_BYTES),
                    .progress = ost_progress_start(options, total_bytes)};
    work.progress.failure = optstate_path_is_url(path) ? &failure : NULL;
    /* Several tasks for each thread, so that they end together. */
    const uint64_t fair_bytes = OST_MIN(total_bytes / (uint64_t)work.threads / 8, USUAL_TASK_BYTES);
    work.task_bytes =
        OST_MAX(OST_MAX(fair_bytes, total_bytes / MOST_TASKS), OST_MAX(SMALLEST_TASK_BYTES, 2 * window_bytes)) /
        OST_MIB * OST_MIB;
    size_t file_count = 0;
    for (const ost_output_file *plan = output->first; plan; plan = plan->next) {
        file_count++;
    }
    work.files = OST_NEW(&work.arena, open_output, file_count);
    work.workers = OST_NEW(&work.arena, write_worker, (size_t)work.threads);
    OST_NEED_CLEANUP(work.files && work.workers, error);
    OST_TRY_CLEANUP(write_files(&work, output, false, error));
    status = write_files(&work, output, true, error);
cleanup:
    for (int i = 0; work.workers && i < work.threads; i++) {
        ost_range_release(&work.workers[i].range);
        ost_gatherer_release(&work.workers[i].gatherer);
        ost_free(work.workers[i].turned);
        ost_free((void *)work.workers[i].extents);
    }
    for (size_t i = 0; i < work.file_count; i++) {
        close_output(&work.files[i]);
    }
    ost_free(work.tasks);
    ost_arena_release(&work.groups);
    ost_arena_release(&work.arena);
    return status;
}
