/* Dense optimizers, with PyTorch's arithmetic, over state in RAM or in a store on an SSD.
 *
 * One call steps all parameters: it unscales, clips, updates and casts back in at most two passes over the gradients,
 * which it does not change. The results do not depend on the instruction set, the thread count or where the state is.
 * Under sharding each rank passes the flat ranges that it owns; to clip, the ranks first add up what
 * optstate_optim_measure gives them.
 */
#ifndef OPTSTATE_OPTIM_H
#define OPTSTATE_OPTIM_H

#include "optstate/tensor.h"

/* Cut a parameter into several optstate_optim_param only at multiples of this many elements. */
#define OPTSTATE_OPTIM_BLOCK_ELEMS 65536

typedef enum optstate_optim_algorithm {
    OPTSTATE_OPTIM_ADAMW = 0,
    OPTSTATE_OPTIM_ADAM = 1,
    OPTSTATE_OPTIM_SGD = 2,
    OPTSTATE_OPTIM_ADAGRAD = 3,
    OPTSTATE_OPTIM_LION = 4,
} optstate_optim_algorithm;

/* A parameter's arrays of state. All start as zeros, but Adagrad's sum may start as any constant. */
typedef enum optstate_optim_role {
    OPTSTATE_OPTIM_MASTER = 0,     /* the fp32 copy of a bf16 or fp16 weight */
    OPTSTATE_OPTIM_FIRST = 1,      /* exp_avg, or SGD's momentum_buffer */
    OPTSTATE_OPTIM_SECOND = 2,     /* exp_avg_sq, or Adagrad's sum */
    OPTSTATE_OPTIM_SECOND_MAX = 3, /* max_exp_avg_sq */
} optstate_optim_role;
#define OPTSTATE_OPTIM_ROLES 4

/* Settings, named as in torch.optim. Each number is taken as it is: zero is zero. */
typedef struct optstate_optim_group {
    optstate_optim_algorithm algorithm;
    bool maximize;
    bool amsgrad;
    bool no_bias_correction;
    bool nesterov;
    double lr;
    double weight_decay;
    double beta1; /* Adam and Lion */
    double beta2;
    double eps;      /* Adam and Adagrad */
    double momentum; /* SGD */
    double dampening;
    double lr_decay; /* Adagrad */
} optstate_optim_group;

/* State in unnamed files, which vanish with the store or its process. */
typedef struct optstate_optim_store optstate_optim_store;
/* One role of one parameter in a store, which owns it. */
typedef struct optstate_optim_array optstate_optim_array;

/* Where a tensor-parallel shard lies in its global tensor. */
typedef struct optstate_optim_box {
    int ndim;
    int64_t shape[OPTSTATE_MAX_DIMS];
    int64_t offset[OPTSTATE_MAX_DIMS];
    int64_t extent[OPTSTATE_MAX_DIMS];
} optstate_optim_box;

/* A contiguous parameter, or a flat range of one. */
typedef struct optstate_optim_param {
    int64_t elems;
    void *weight; /* where it is not its master's rounding, it was set from outside and replaces the master */
    const void *grad;
    optstate_dtype weight_dtype; /* each fp32 by default; weights and gradients may be bf16 or fp16 */
    optstate_dtype grad_dtype;
    optstate_dtype state_dtype; /* of the roles besides the master; bf16 is rounded stochastically */
    int group;
    float *step;  /* the steps taken so far; a step adds one */
    bool partial; /* a later range of the same parameter adds it */
    void *state[OPTSTATE_OPTIM_ROLES];
    /* With a store, in place of `state`: arrays, and the element of them at which this range begins. */
    optstate_optim_array *stored[OPTSTATE_OPTIM_ROLES];
    int64_t stored_begin;
    int copies; /* how many ranks measure these same elements; 1 by default */
    /* Stochastic rounding follows the parameter and the global index, so that it is the same on every layout. */
    uint64_t key;
    int64_t begin;                 /* of this range, in the local tensor */
    const optstate_optim_box *box; /* NULL if the local tensor is the whole */
} optstate_optim_param;

typedef struct optstate_optim_batch {
    const optstate_optim_group *groups;
    size_t group_count;
    const optstate_optim_param *params;
    size_t param_count;
    optstate_optim_store *store; /* NULL for state in RAM */
    double grad_scale;           /* gradients are divided by it; 0 for none */
    double max_grad_norm;        /* 0 for no clipping */
    const double *sum_squares;   /* over all ranks, from optstate_optim_measure; NULL to have the step measure */
    uint64_t seed;               /* for stochastic rounding */
    int threads;                 /* optstate_optim_threads(0) by default */
} optstate_optim_batch;

typedef struct optstate_optim_outcome {
    double grad_norm; /* unscaled and before clipping; 0 without scaling or clipping */
    bool skipped;     /* under scaling or clipping a gradient was not finite, and nothing has changed */
} optstate_optim_outcome;

/* The dtype that a role has, or OPTSTATE_DTYPE_NONE if it is not used. */
OPTSTATE_API optstate_dtype optstate_optim_role_dtype(const optstate_optim_group *group, optstate_optim_role role,
                                                      optstate_dtype weight_dtype, optstate_dtype state_dtype);
/* OPTSTATE_THREADS, or else this rank's share of the host's cores. With `local_ranks` 0 the launcher's environment
 * says how many ranks the host has. */
OPTSTATE_API int optstate_optim_threads(int local_ranks);
/* Lays `count` parameters end to end, cuts them evenly, and gives `rank` the range [begins[i], ends[i]) of each. */
OPTSTATE_API void optstate_optim_shard(const int64_t *elems, size_t count, int rank, int ranks, int64_t *begins,
                                       int64_t *ends);

/* Adds the squares of the unscaled gradients to `*sum_squares`. */
OPTSTATE_FALLIBLE optstate_optim_measure(const optstate_optim_batch *batch, double *sum_squares, optstate_error *error);
/* `outcome` may be NULL. A failure in RAM changes nothing. A store that fails in mid-step leaves weights and state
 * half updated, and refuses steps and reads until optstate_optim_store_recover. */
OPTSTATE_FALLIBLE optstate_optim_step(const optstate_optim_batch *batch, optstate_optim_outcome *outcome,
                                      optstate_error *error);
/* Brings the masters in line with weights that were set from outside, as a step would. With
 * `reset`, every master becomes its weight. Gradients, counts and the other roles are not needed. */
OPTSTATE_FALLIBLE optstate_optim_sync_masters(const optstate_optim_batch *batch, bool reset, optstate_error *error);

/* An fp32 master, in `data` or else in `stream`, and the bf16 or fp16 weight of as many elements that it belongs to. */
typedef struct optstate_optim_master {
    const float *data;
    optstate_stream stream;
    const void *weight;
    optstate_dtype weight_dtype;
} optstate_optim_master;
/* For a save: reads what optstate_optim_sync_masters would make of the master, and changes nothing. It borrows
 * `master`. */
OPTSTATE_API optstate_stream optstate_optim_master_stream(const optstate_optim_master *master);

/* Makes `folder` if it is missing. State streams through `memory_bytes` of RAM: 128 MiB by default, 1 MiB at least.
 * A store serves the process that made it, and one call at a time, apart from its streams. */
OPTSTATE_FALLIBLE optstate_optim_store_create(const char *folder, uint64_t memory_bytes, optstate_optim_store **store,
                                              optstate_error *error);
OPTSTATE_API void optstate_optim_store_destroy(optstate_optim_store *store);
/* Preallocates an array of zeros. Steps are fastest over parameters in the order of their arrays. */
OPTSTATE_FALLIBLE optstate_optim_store_add(optstate_optim_store *store, optstate_optim_role role, optstate_dtype dtype,
                                           int64_t elems, optstate_optim_array **array, optstate_error *error);
/* Declares that all state and weights have been written anew after a failure. */
OPTSTATE_API void optstate_optim_store_recover(optstate_optim_store *store);
OPTSTATE_FALLIBLE optstate_optim_array_fill(optstate_optim_array *array, float value, optstate_error *error);
/* The array's bytes, for the piece that saves or loads it. Not for use during a step. */
OPTSTATE_API optstate_stream optstate_optim_array_stream(optstate_optim_array *array);

#endif
