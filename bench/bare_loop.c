/* The memory traffic of an Adam step with next to no arithmetic.
 * Usage: bare_loop ELEMS THREADS [MOMENT_BYTES]. Prints the seconds of the fastest pass.
 *
 * In fp32, four arrays are read and three of them written. With MOMENT_BYTES it is a step in bf16 with clipping: the
 * gradients are read alone first, and then with the weights, the masters and the two moments. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/alloc.h"
#include "base/pool.h"

#define PASSES 7
#define TASK_ELEMS (8 * 65536)
#define TURN_ELEMS 32 /* a cache line of bf16 */
#define PREFETCH_ELEMS 512
#define NORM_STREAMS 4

#if defined(__x86_64__)
#define EACH_INSTRUCTION_SET __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define EACH_INSTRUCTION_SET
#endif

typedef uint32_t line __attribute__((vector_size(64)));

enum {
    GRAD,
    WEIGHT,
    MASTER,
    FIRST,
    SECOND,
    ARRAYS
};

typedef struct arrays {
    line *data[ARRAYS];
    size_t lines[ARRAYS]; /* in a turn; 0 without the array */
} arrays;

#define INLINE static inline __attribute__((always_inline))

INLINE line *fetch(line *data, size_t lines, size_t turn, size_t index) {
    line *found = data + turn * lines + index;
    __builtin_prefetch(found + PREFETCH_ELEMS / TURN_ELEMS * lines);
    return found;
}

/* All loads of a turn come first, since a load waits for an earlier store to the same place in another page. */
INLINE void move_as(arrays all, size_t first_turn, size_t turns, size_t weight_lines, size_t moment_lines) {
    const size_t lines[ARRAYS] = {weight_lines, weight_lines, weight_lines == 1 ? 2 : 0, moment_lines, moment_lines};
    for (size_t turn = first_turn; turn < first_turn + turns; turn++) {
        line sum = {0};
#pragma GCC unroll 10
        for (size_t i = 0; i < 2 * ARRAYS; i++) {
            if (i % 2 < lines[i / 2]) {
                sum += *fetch(all.data[i / 2], lines[i / 2], turn, i % 2);
            }
        }
#pragma GCC unroll 10
        for (size_t i = 2 * WEIGHT; i < 2 * ARRAYS; i++) {
            if (i % 2 < lines[i / 2]) {
                all.data[i / 2][turn * lines[i / 2] + i % 2] = sum;
            }
        }
    }
}

EACH_INSTRUCTION_SET static void move(arrays all, size_t first_turn, size_t turns) {
    if (all.lines[WEIGHT] == 2) {
        move_as(all, first_turn, turns, 2, 2);
    } else if (all.lines[FIRST] == 2) {
        move_as(all, first_turn, turns, 1, 2);
    } else {
        move_as(all, first_turn, turns, 1, 1);
    }
}

EACH_INSTRUCTION_SET static uint32_t add_up(arrays all, size_t first_turn, size_t turns) {
    line sum = {0};
    for (size_t turn = first_turn; turn < first_turn + turns / NORM_STREAMS; turn++) {
        for (size_t stream = 0; stream < NORM_STREAMS; stream++) {
            sum += *fetch(all.data[GRAD], 1, turn + stream * turns / NORM_STREAMS, 0);
        }
    }
    return sum[0];
}

static optstate_status update(void *context, size_t task, int worker, optstate_error *error) {
    (void)worker, (void)error;
    move(*(const arrays *)context, task * TASK_ELEMS / TURN_ELEMS, TASK_ELEMS / TURN_ELEMS);
    return OPTSTATE_OK;
}

static optstate_status measure(void *context, size_t task, int worker, optstate_error *error) {
    (void)worker, (void)error;
    const volatile uint32_t sum =
        add_up(*(const arrays *)context, task * TASK_ELEMS / TURN_ELEMS, TASK_ELEMS / TURN_ELEMS);
    (void)sum;
    return OPTSTATE_OK;
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

int main(int argc, char **argv) {
    const size_t tasks = argc >= 3 ? strtoull(argv[1], NULL, 10) / TASK_ELEMS : 0;
    const int threads = argc >= 3 ? atoi(argv[2]) : 0;
    const size_t moment_lines = argc == 4 ? strtoull(argv[3], NULL, 10) / 2 : 2;
    if (tasks == 0 || threads < 1 || argc > 4 || moment_lines < 1 || moment_lines > 2) {
        fprintf(stderr, "usage: bare_loop ELEMS THREADS [MOMENT_BYTES]\n");
        return 2;
    }
    const bool mixed = argc == 4;
    arrays all = {.lines = {mixed ? 1 : 2, mixed ? 1 : 2, mixed ? 2 : 0, moment_lines, moment_lines}};
    for (int array = 0; array < ARRAYS; array++) {
        /* A weight and its gradient are PyTorch's, in ordinary pages; the state is in huge ones, as ours is. */
        const size_t bytes = (tasks * TASK_ELEMS + PREFETCH_ELEMS) / TURN_ELEMS * all.lines[array] * sizeof(line);
        all.data[array] = array <= WEIGHT ? aligned_alloc(sizeof(line), bytes) : ost_malloc_pages(bytes + 1);
        if (!all.data[array]) {
            exit(1);
        }
        memset(all.data[array], 0x3c, bytes);
    }
    double best = 0;
    for (int pass = 0; pass < PASSES; pass++) {
        const double start = seconds();
        if (ost_pool_run(threads, mixed ? tasks : 0, measure, &all, NULL) != OPTSTATE_OK ||
            ost_pool_run(threads, tasks, update, &all, NULL) != OPTSTATE_OK) {
            exit(1);
        }
        const double took = seconds() - start;
        best = pass == 0 || took < best ? took : best;
    }
    printf("%.6f\n", best);
    for (int array = 0; array < ARRAYS; array++) {
        (array <= WEIGHT ? free : ost_free)(all.data[array]);
    }
    return 0;
}
