/* Saves a matrix from row shards and loads it as column shards, on any two numbers of MPI ranks.
 *
 *     mpicc examples/mpi_reshard.c $(pkg-config --cflags --libs optstate) -o mpi_reshard
 *     mpirun -n 4 ./mpi_reshard save checkpoint
 *     mpirun -n 3 ./mpi_reshard load checkpoint
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <optstate/save.h>

#define ROWS 1000
#define COLUMNS 700

static int rank;
static int ranks;
static optstate_error error;
static float elements[ROWS * COLUMNS];

static void stop(const char *why) {
    fprintf(stderr, "rank %d: %s\n", rank, why);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

static void check(optstate_status status) {
    if (status != OPTSTATE_OK) {
        stop(error.message);
    }
}

static float element_at(int64_t row, int64_t column) {
    return (float)(row * COLUMNS + column);
}

static void save(const char *path) {
    const int64_t shape[] = {ROWS, COLUMNS};
    const int64_t offset[] = {ROWS * rank / ranks, 0};
    const int64_t extent[] = {ROWS * (rank + 1) / ranks - offset[0], COLUMNS};
    for (int64_t i = 0; i < extent[0] * COLUMNS; i++) {
        elements[i] = element_at(offset[0] + i / COLUMNS, i % COLUMNS);
    }
    optstate_state *state;
    optstate_tensor *weight;
    check(optstate_state_create(&state, &error));
    check(optstate_tensor_create(state, OPTSTATE_F32, 2, shape, &weight, &error));
    const optstate_piece rows = {.offset = offset, .extent = extent, .data = elements};
    check(optstate_tensor_add_piece(state, weight, &rows, &error));
    check(optstate_state_put(state, "model/weight", optstate_value_new_tensor(state, weight), &error));
    check(optstate_state_put(state, "step", optstate_value_new_int(state, 100), &error));

    optstate_save_options options = {.rank = rank, .ranks = ranks};
    check(optstate_save_id_create(&options.id, &error));
    MPI_Bcast(options.id.bytes, sizeof options.id.bytes, MPI_BYTE, 0, MPI_COMM_WORLD);
    check(optstate_save_part(state, path, &options, &error));
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        check(optstate_save_commit(path, &options, &error));
        printf("%d ranks saved their rows\n", ranks);
    }
    optstate_state_close(state);
}

static void load(const char *path) {
    optstate_state *state;
    check(optstate_state_open(path, NULL, &state, &error));
    char first_identity[128];
    snprintf(first_identity, sizeof first_identity, "%s", optstate_state_identity(state));
    MPI_Bcast(first_identity, sizeof first_identity, MPI_CHAR, 0, MPI_COMM_WORLD);
    if (strcmp(first_identity, optstate_state_identity(state)) != 0) {
        stop("the ranks opened different saves");
    }
    const optstate_tensor *weight = optstate_value_tensor(optstate_state_find(state, "model/weight"));
    if (!weight || optstate_tensor_ndim(weight) != 2) {
        stop("the checkpoint has no matrix named model/weight");
    }
    const int64_t offset[] = {0, COLUMNS * rank / ranks};
    const int64_t extent[] = {ROWS, COLUMNS * (rank + 1) / ranks - offset[1]};
    const optstate_read columns = {weight,
                                   {.offset = offset, .extent = extent, .dtype = OPTSTATE_F32, .data = elements}};
    check(optstate_tensors_read(&columns, 1, NULL, &error));
    for (int64_t i = 0; i < ROWS * extent[1]; i++) {
        if (elements[i] != element_at(i / extent[1], offset[1] + i % extent[1])) {
            stop("an element is wrong");
        }
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        printf("%d ranks loaded their columns of step %d, and every element is right\n", ranks,
               (int)optstate_value_int(optstate_state_find(state, "step")));
    }
    optstate_state_close(state);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (argc != 3 || (strcmp(argv[1], "save") != 0 && strcmp(argv[1], "load") != 0)) {
        stop("usage: mpi_reshard save|load FOLDER");
    }
    (strcmp(argv[1], "save") == 0 ? save : load)(argv[2]);
    MPI_Finalize();
    return 0;
}
