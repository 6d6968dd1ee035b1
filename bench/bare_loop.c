/* The memory traffic of an fp32 Adam step with next to no arithmetic: four arrays read, three of them written.
 * Usage: bare_loop ELEMS THREADS. Prints the seconds of the fastest pass. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/alloc.h"
#include "base/pool.h"

#define PASSES 15

typedef float floats __attribute__((vector_size(64)));

typedef struct arrays {
    floats *data[4];
    size_t vectors_per_task;
} arrays;

#if defined(__x86_64__)
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
static void
move(floats *weight, floats *first, floats *second, const floats *grad, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const floats value = grad[i];
        weight[i] += value;
        first[i] += value;
        second[i] += value;
    }
}

static optstate_status run_task(void *context, size_t task, int worker, optstate_error *error) {
    (void)worker, (void)error;
    const arrays *all = context;
    const size_t at = task * all->vectors_per_task;
    move(all->data[0] + at, all->data[1] + at, all->data[2] + at, all->data[3] + at, all->vectors_per_task);
    return OPTSTATE_OK;
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

int main(int argc, char **argv) {
    const size_t bytes = argc == 3 ? strtoull(argv[1], NULL, 10) * sizeof(float) : 0;
    const int threads = argc == 3 ? atoi(argv[2]) : 0;
    if (bytes == 0 || threads < 1) {
        fprintf(stderr, "usage: bare_loop ELEMS THREADS\n");
        return 2;
    }
    arrays all = {.vectors_per_task = bytes / sizeof(floats) / (size_t)threads};
    for (size_t i = 0; i < OST_COUNT_OF(all.data); i++) {
        /* A weight and its gradient are PyTorch's, in ordinary pages; the state is in huge ones, as ours is. */
        all.data[i] = i == 0 || i == 3 ? aligned_alloc(sizeof(floats), bytes) : ost_malloc_pages(bytes);
        if (!all.data[i]) {
            exit(1);
        }
        memset(all.data[i], 0x3c, bytes);
    }
    double best = 0;
    for (int pass = 0; pass < PASSES; pass++) {
        const double start = seconds();
        if (ost_pool_run(threads, (size_t)threads, run_task, &all, NULL) != OPTSTATE_OK) {
            exit(1);
        }
        const double took = seconds() - start;
        best = pass == 0 || took < best ? took : best;
    }
    printf("%.6f\n", best);
    for (size_t i = 0; i < OST_COUNT_OF(all.data); i++) {
        (i == 0 || i == 3 ? free : ost_free)(all.data[i]);
    }
    return 0;
}
