/* Usage: many_ranks write|commit|plan FOLDER [RANKS TENSORS]
 *
 * Simulates a save of 1,000 tensors by 1,024 ranks, and one rank of three quarters as many that finds its pieces in it.
 * Each step prints its seconds. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "optstate/save.h"
#include "state/planner.h"
#include "state/state.h"

#define WRITERS_ROWS 3
#define READERS_ROWS 4
#define COLUMNS 8

static int64_t writers = 1024, tensors = 1000;

static optstate_status write_rank(const char *folder, const optstate_save_options *options, optstate_error *error) {
    static float rows[WRITERS_ROWS * COLUMNS];
    const optstate_piece piece = {(int64_t[]){(int64_t)WRITERS_ROWS * options->rank, 0},
                                  (int64_t[]){WRITERS_ROWS, COLUMNS}, .data = rows};
    optstate_status status = OPTSTATE_OK;
    optstate_state *state;
    OST_TRY(optstate_state_create(&state, error));
    for (int i = 0; i < tensors; i++) {
        char name[64];
        optstate_tensor *tensor;
        snprintf(name, sizeof name, "model/layers.%d.mlp.up_proj.weight", i);
        OST_TRY_CLEANUP(optstate_tensor_create(state, OPTSTATE_F32, 2, (int64_t[]){WRITERS_ROWS * writers, COLUMNS},
                                               &tensor, error));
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
    const ost_box wanted = {2, {READERS_ROWS * (writers / 2), 0}, {READERS_ROWS, COLUMNS}};
    optstate_status status = OPTSTATE_OK;
    optstate_state *state;
    int64_t elems = 0;
    OST_TRY(optstate_state_open(folder, NULL, &state, error));
    for (uint32_t i = 0; i < state->leaves->count; i++) {
        const ost_tensor *tensor = ost_value_as_tensor(state->leaves->items[i]);
        OST_TRY_CLEANUP(tensor ? ost_plan_overlaps(tensor, &wanted, count_elems, &elems, error) : OPTSTATE_OK);
    }
    if (elems != tensors * ost_box_elems(&wanted)) {
        status = OST_FAIL(error, OPTSTATE_CORRUPT, "the plan does not cover the rank's share");
    }
cleanup:
    optstate_state_close(state);
    return status;
}

static optstate_status run(const char *step, const char *folder, optstate_error *error) {
    optstate_save_options options = {.id = {{1}}, .ranks = (int)writers};
    if (strcmp(step, "write") != 0) {
        return strcmp(step, "commit") == 0 ? optstate_save_commit(folder, &options, error) : plan(folder, error);
    }
    for (; options.rank < writers; options.rank++) {
        OST_TRY(write_rank(folder, &options, error));
    }
    return OPTSTATE_OK;
}

int main(int argc, char **argv) {
    optstate_error error = {.message = "usage: many_ranks write|commit|plan FOLDER [RANKS TENSORS]"};
    struct timespec start;
    struct timespec end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    if (argc == 5) {
        writers = strtol(argv[3], NULL, 10);
        tensors = strtol(argv[4], NULL, 10);
    }
    if ((argc != 3 && argc != 5) || run(argv[1], argv[2], &error) != OPTSTATE_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("%f\n", (double)(end.tv_sec - start.tv_sec) + (double)(end.tv_nsec - start.tv_nsec) * 1e-9);
    return 0;
}
