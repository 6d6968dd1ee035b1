#include "training/counts.h"

#include "state/planner.h"
#include "state/transfer.h"
#include "training/omissions.h"

#define SAMPLES_A_FILE 8

typedef struct file_counts {
    const char *path;
    double count;
    int samples;
} file_counts;

typedef struct census {
    ost_state *state;
    ost_arena scratch;
    ost_value *paths; /* as the keys of a map, in the order of `files` */
    file_counts *files;
    size_t capacity;
    bool is_mixed; /* the run's parameters have counts of their own */
} census;

static optstate_status keep_path(void *path, const ost_piece *piece, optstate_error *error) {
    (void)error;
    *(const char **)path = piece->source->path;
    return OPTSTATE_OK;
}

static optstate_status sample(census *run, ost_tensor *tensor, optstate_error *error) {
    const char *path = NULL;
    const ost_box whole = ost_tensor_box(tensor);
    OST_TRY(ost_tensor_seal(&run->state->arena, tensor, error));
    OST_TRY(ost_plan_overlaps(tensor, &whole, keep_path, (void *)&path, error));
    if (!path) {
        return OPTSTATE_OK;
    }
    if (!ost_map_get(run->paths, path)) {
        const size_t next = run->paths->count;
        OST_NEED(OST_GROW(&run->scratch, run->files, run->capacity, next + 1) &&
                     ost_map_set(&run->scratch, run->paths, path, ost_value_int(&run->scratch, (int64_t)next)),
                 error);
        run->files[next] = (file_counts){path};
    }
    file_counts *file = &run->files[ost_map_get(run->paths, path)->integer];
    if (file->samples < SAMPLES_A_FILE) {
        double count = 0;
        OST_TRY(ost_tensor_peek(&run->state->arena, tensor, 0, 1, OPTSTATE_F64, &count, error));
        run->is_mixed |= file->samples && count != file->count;
        *file = (file_counts){path, count, file->samples + 1};
    }
    return OPTSTATE_OK;
}

static optstate_status compare(census *run, ost_tensor *const *counts, size_t size, optstate_error *error) {
    OST_NEED(run->paths = ost_value_new(&run->scratch, OPTSTATE_MAP), error);
    for (size_t i = 0; i < size && !run->is_mixed; i++) {
        OST_TRY(sample(run, counts[i], error));
    }
    const file_counts *first = NULL;
    for (size_t i = 0; run->files && i < run->paths->count && !run->is_mixed; i++) {
        const file_counts *file = &run->files[i];
        first = first || file->samples < 2 ? first : file;
        if (first && file->samples > 1 && file->count != first->count) {
            return ost_state_note_damage(
                run->state, false, error,
                "the optimizer's counters are %.9g in %s, and %.9g in %s: these files are from different saves",
                first->count, first->path, file->count, file->path);
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_counts_compare_files(ost_state *state, ost_tensor *const *counts, size_t size,
                                         optstate_error *error) {
    census run = {state};
    const optstate_status status = compare(&run, counts, size, error);
    ost_arena_release(&run.scratch);
    return status;
}
