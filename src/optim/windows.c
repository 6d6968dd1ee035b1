/* A pass over a store. The buffer is a ring of windows: while the threads work on one, those ahead of it are being
 * read and those behind it written. */
#include "base/alloc.h"
#include "base/checked.h"
#include "io/queue.h"
#include "optim/store.h"

#define WINDOWS 16
#define WINDOWS_AHEAD 8
#define WINDOW_RANGES 256
#define QUEUE_DEPTH 64
#define PAGE_ELEMS (OST_DIRECT_ALIGNMENT / 2) /* whole pages in either dtype of state */

/* The part of a window that holds one role. Neighbours in the file share a request. */
typedef struct lane {
    char *data;
    size_t used_bytes;
    ost_io_request requests[WINDOW_RANGES];
    size_t request_count;
} lane;

typedef struct window {
    optstate_optim_param ranges[WINDOW_RANGES]; /* their `state` points into the lanes */
    size_t range_count;
    lane lanes[OPTSTATE_OPTIM_ROLES];
} window;

typedef struct pipeline {
    optstate_optim_store *store;
    ost_pass *pass;
    ost_queue *queue;
    size_t lane_bytes;
    size_t next_param; /* where the next window starts */
    int64_t next_elem;
    window windows[WINDOWS];
} pipeline;

/* Divides the buffer among the roles that the pass touches. */
static void lay_out_lanes(pipeline *line) {
    const optstate_optim_batch *batch = line->pass->batch;
    bool used[OPTSTATE_OPTIM_ROLES] = {false};
    size_t roles = 0;
    for (int role = 0; role < OPTSTATE_OPTIM_ROLES; role++) {
        for (size_t i = 0; i < batch->param_count && !used[role]; i++) {
            used[role] = ost_pass_role_dtype(line->pass, &batch->params[i], role) != OPTSTATE_DTYPE_NONE;
        }
        roles += used[role];
    }
    const size_t pages = line->store->buffer_bytes / OST_DIRECT_ALIGNMENT / WINDOWS / OST_MAX(roles, 1);
    line->lane_bytes = pages * OST_DIRECT_ALIGNMENT;
    char *data = line->store->buffer;
    for (int i = 0; i < WINDOWS; i++) {
        for (int role = 0; role < OPTSTATE_OPTIM_ROLES; role++) {
            line->windows[i].lanes[role].data = data;
            data += used[role] ? line->lane_bytes : 0;
        }
    }
}

/* How many of the parameter's remaining elements the window has room for. */
static int64_t fitting_elems(const pipeline *line, const window *slot, const optstate_optim_param *param) {
    int64_t elems = param->elems - line->next_elem;
    for (int role = 0; role < OPTSTATE_OPTIM_ROLES; role++) {
        const optstate_dtype dtype = ost_pass_role_dtype(line->pass, param, role);
        if (dtype) {
            const int64_t room = (line->lane_bytes - slot->lanes[role].used_bytes) / optstate_dtype_bytes(dtype);
            elems = elems <= room ? elems : room / PAGE_ELEMS * PAGE_ELEMS;
        }
    }
    return elems;
}

/* Returns where in the lane the bytes will be. */
static void *add_to_lane(lane *part, const ost_file *file, uint64_t offset, size_t size) {
    char *data = part->data + part->used_bytes;
    ost_io_request *last = part->request_count > 0 ? &part->requests[part->request_count - 1] : NULL;
    if (last && last->offset + last->size == offset) {
        last->size += size;
    } else {
        part->requests[part->request_count++] =
            (ost_io_request){.file = file, .offset = offset, .data = data, .size = size};
    }
    part->used_bytes += size;
    return data;
}

static void add_range(const pipeline *line, window *slot, const optstate_optim_param *param, int64_t elems) {
    const int64_t at = line->next_elem;
    optstate_optim_param *range = &slot->ranges[slot->range_count++];
    *range = *param;
    range->elems = elems;
    range->begin += at;
    range->weight = ost_optim_element(param->weight, ost_dtype_or_f32(param->weight_dtype), at);
    range->grad = ost_optim_element(param->grad, ost_dtype_or_f32(param->grad_dtype), at);
    for (int role = 0; role < OPTSTATE_OPTIM_ROLES; role++) {
        const size_t bytes = optstate_dtype_bytes(ost_pass_role_dtype(line->pass, param, role));
        if (bytes > 0) {
            range->state[role] = add_to_lane(&slot->lanes[role], &line->store->files[role],
                                             param->stored[role]->offset + (param->stored_begin + at) * bytes,
                                             OST_ROUND_UP(elems * bytes, OST_DIRECT_ALIGNMENT));
        }
    }
}

/* Leaves the window empty once the parameters have run out. */
static void fill_window(pipeline *line, window *slot) {
    const optstate_optim_batch *batch = line->pass->batch;
    slot->range_count = 0;
    for (int role = 0; role < OPTSTATE_OPTIM_ROLES; role++) {
        slot->lanes[role].used_bytes = 0;
        slot->lanes[role].request_count = 0;
    }
    while (line->next_param < batch->param_count && slot->range_count < WINDOW_RANGES) {
        const optstate_optim_param *param = &batch->params[line->next_param];
        const int64_t elems = fitting_elems(line, slot, param);
        if (elems > 0) {
            add_range(line, slot, param, elems);
            line->next_elem += elems;
        }
        if (line->next_elem < param->elems) {
            return;
        }
        line->next_param++;
        line->next_elem = 0;
    }
}

static void submit_window(pipeline *line, window *slot, bool write) {
    for (lane *part = slot->lanes; part < slot->lanes + OPTSTATE_OPTIM_ROLES; part++) {
        for (size_t i = 0; i < part->request_count; i++) {
            part->requests[i].write = write;
            ost_queue_submit(line->queue, &part->requests[i]);
        }
    }
}

static optstate_status await_window(pipeline *line, const window *slot, optstate_error *error) {
    for (const lane *part = slot->lanes; part < slot->lanes + OPTSTATE_OPTIM_ROLES; part++) {
        for (size_t i = 0; i < part->request_count; i++) {
            OST_TRY(ost_queue_wait(line->queue, &part->requests[i], error));
        }
    }
    return OPTSTATE_OK;
}

static optstate_status start_reading(pipeline *line, window *slot, optstate_error *error) {
    OST_TRY(await_window(line, slot, error));
    fill_window(line, slot);
    submit_window(line, slot, false);
    return OPTSTATE_OK;
}

static optstate_status stream_windows(pipeline *line, optstate_error *error) {
    for (size_t i = 0; i < WINDOWS_AHEAD; i++) {
        OST_TRY(start_reading(line, &line->windows[i], error));
    }
    for (size_t i = 0; line->windows[i % WINDOWS].range_count > 0; i++) {
        window *slot = &line->windows[i % WINDOWS];
        OST_TRY(start_reading(line, &line->windows[(i + WINDOWS_AHEAD) % WINDOWS], error));
        OST_TRY(await_window(line, slot, error));
        line->pass->wrote = false;
        OST_TRY(ost_pass_run(line->pass, slot->ranges, slot->range_count, error));
        if (line->pass->wrote) {
            submit_window(line, slot, true);
        }
    }
    return ost_queue_wait(line->queue, NULL, error);
}

/* Between passes the files go through the page cache, since their streams move bytes at any alignment. */
static void set_direct(const optstate_optim_store *store, bool direct) {
    for (const ost_file *file = store->files; file < store->files + OPTSTATE_OPTIM_ROLES; file++) {
        if (file->is_open) {
            ost_file_set_direct(file, direct);
        }
    }
}

optstate_status ost_store_run(optstate_optim_store *store, ost_pass *pass, optstate_error *error) {
    pipeline *line = ost_calloc(1, sizeof *line);
    OST_NEED(line, error);
    line->store = store;
    line->pass = pass;
    lay_out_lanes(line);
    optstate_status status;
    OST_TRY_CLEANUP(ost_queue_create(QUEUE_DEPTH, &line->queue, error));
    set_direct(store, true);
    status = stream_windows(line, &store->failure);
    ost_queue_destroy(line->queue);
    set_direct(store, false);
    if (status != OPTSTATE_OK) {
        ost_error_set(error, status,
                      "%s. The step is half done: reload the weights and the optimizer from a checkpoint",
                      store->failure.message);
    }
cleanup:
    ost_free(line);
    return status;
}
