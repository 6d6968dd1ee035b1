/* Usage: many_ranks write|commit|plan FOLDER
 *
 * Simulates a save of 1,000 tensors by 1,024 ranks, and one rank of 768 that finds its pieces in it. The last two steps
 * print their seconds. */
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "optstate/save.h"
#include "state/planner.h"
#include "state/state.h"

#define TENSORS 1000
#define WRITERS 1024
#define READERS 768
#define ROWS 3072
#define COLUMNS 8

static optstate_status write_rank(const char *folder, const optstate_save_options *options, optstate_error *error) {
    static float rows[ROWS / WRITERS * COLUMNS];
    const optstate_piece piece = {(int64_t[]){ROWS / WRITERS * options->rank, 0}, (int64_t[]){ROWS / WRITERS, COLUMNS},
                                  .data = rows};
    optstate_status status = OPTSTATE_OK;
    optstate_state *state;
    OST_TRY(optstate_state_create(&state, error));
    for (int i = 0; i < TENSORS; i++) {
        char name[64];
        optstate_tensor *tensor;
        snprintf(name, sizeof name, "model/layers.%d.mlp.up_proj.weight", i);
        OST_TRY_CLEANUP(optstate_tensor_create(state, OPTSTATE_F32, 2, (int64_t[]){ROWS, COLUMNS}, &tensor, error));
        OST_TRY_CLEANUP(optstate_tensor_add_piece(state, tensor, &piece, error));
        OST_TRY_CLEANUP(optstate_state_put(state, name, optstate_value_new_tensor(state, tensor), error));
    }
    optstate_value *seed =
        optstate_value_new_per_rank(state, options->rank, optstate_value_new_int(state, options->rank));
    OST_TRY_CLEANUP(optstate_state_put(state, "seed", seed, error));
    status = optstate_save_part(state, folder, options, error);
cleanup:
    optstate_state_close(state);
    return status;
}

static optstate_status count_elems(void *elems, const ost_piece *piece, optstate_error *error) {
    (void)error;
    *(int64_t *)elems += ost_box_elems(&piece->box);
    return OPTSTATE_OK;
}

static optstate_status plan(const char *folder, optstate_error *error) {
    const ost_box wanted = {2, {ROWS / READERS * 500, 0}, {ROWS / READERS, COLUMNS}};
    optstate_status status = OPTSTATE_OK;
    optstate_state *state;
    int64_t elems = 0;
    OST_TRY(optstate_state_open(folder, NULL, &state, error));
    for (uint32_t i = 0; i < state->leaves->count; i++) {
        const ost_tensor *tensor = ost_value_as_tensor(state->leaves->items[i]);
        OST_TRY_CLEANUP(tensor ? ost_plan_overlaps(tensor, &wanted, count_elems, &elems, error) : OPTSTATE_OK);
    }
    if (elems != TENSORS * ost_box_elems(&wanted)) {
        status = OST_FAIL(error, OPTSTATE_CORRUPT, "the plan does not cover the rank's share");
    }
cleanup:
    optstate_state_close(state);
    return status;
}

static optstate_status run(const char *step, const char *folder, optstate_error *error) {
    optstate_save_options options = {.id = {{1}}, .ranks = WRITERS};
    if (strcmp(step, "write") != 0) {
        return strcmp(step, "commit") == 0 ? optstate_save_commit(folder, &options, error) : plan(folder, error);
    }
    for (; options.rank < WRITERS; options.rank++) {
        OST_TRY(write_rank(folder, &options, error));
    }
    return OPTSTATE_OK;
}

int main(int argc, char **argv) {
    optstate_error error = {.message = "usage: many_ranks write|commit|plan FOLDER"};
    struct timespec start;
    struct timespec end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    if (argc != 3 || run(argv[1], argv[2], &error) != OPTSTATE_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("%f\n", (double)(end.tv_sec - start.tv_sec) + (double)(end.tv_nsec - start.tv_nsec) * 1e-9);
    return 0;
}
