#include "support/testing.h"

#include <errno.h>
#include <math.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/checked.h"
#include "io/folder.h"
#include "io/hook.h"
#include "io/queue.h"
#include "kernels/cast.h"
#include "optstate/optim.h"

#define PARAMS 300 /* more than a window holds */
#define STEPS 2

static const optstate_optim_group groups[] = {
    {OPTSTATE_OPTIM_ADAMW, .lr = 0.01, 0.1, 0.9, 0.999, 1e-8},
    {OPTSTATE_OPTIM_ADAM, .lr = 0.02, 0, 0.8, 0.9, 1e-8, .amsgrad = true},
    {OPTSTATE_OPTIM_SGD, .lr = 0.02},
};

/* Parameters of mixed sizes, groups and dtypes, with room in RAM for their state whether or not it is in a store. */
typedef struct model {
    ost_arena arena;
    optstate_optim_param params[PARAMS];
    float steps[PARAMS];
    optstate_optim_batch batch;
} model;

static void *random_array(model *net, optstate_dtype dtype, int64_t elems, uint64_t *seed) {
    float *values = OST_NEW(&net->arena, float, elems + 1), *array = OST_NEW(&net->arena, float, elems + 1);
    assert_true(values && array);
    for (int64_t i = 0; i < elems; i++) {
        values[i] = (float)test_random_below(seed, 2001) / 1000 - 1;
    }
    ost_cast(array, dtype, values, OPTSTATE_F32, (size_t)elems);
    return array;
}

static optstate_dtype role_dtype(const optstate_optim_param *param, int role) {
    return optstate_optim_role_dtype(&groups[param->group], role, param->weight_dtype, param->state_dtype);
}

static void build(model *net, size_t count, int threads) {
    static const int64_t sizes[] = {3 * OPTSTATE_OPTIM_BLOCK_ELEMS + 5, 0, 20001, 70001, 1};
    uint64_t seed = 7;
    *net = (model){.batch = {groups, 3, net->params, count, .max_grad_norm = 1, .seed = 5, .threads = threads}};
    for (size_t i = 0; i < count; i++) {
        optstate_optim_param *param = &net->params[i];
        param->elems = i < OST_COUNT_OF(sizes) ? sizes[i] : test_random_below(&seed, 100);
        param->weight_dtype = param->grad_dtype = i % 2 ? OPTSTATE_F32 : OPTSTATE_BF16;
        param->state_dtype = i % 4 == 0 ? OPTSTATE_BF16 : OPTSTATE_F32;
        param->weight = random_array(net, param->weight_dtype, param->elems, &seed);
        param->grad = random_array(net, param->grad_dtype, param->elems, &seed);
        param->group = i < 9 ? (int)(i + 1) % 3 : 2;
        param->step = &net->steps[i];
        param->key = i;
        for (int role = 0; role < OPTSTATE_OPTIM_ROLES; role++) {
            param->state[role] = OST_NEW(&net->arena, float, param->elems + 1);
        }
    }
}

static optstate_status add_store(model *net) {
    OST_TRY(optstate_optim_store_create(test_path("store"), OST_MIB, &net->batch.store, &test_error));
    for (optstate_optim_param *param = net->params; param < net->params + net->batch.param_count; param++) {
        for (int role = 0; role < OPTSTATE_OPTIM_ROLES; role++) {
            if (role_dtype(param, role)) {
                OST_TRY(optstate_optim_store_add(net->batch.store, role, role_dtype(param, role), param->elems,
                                                 &param->stored[role], &test_error));
            }
        }
    }
    return OPTSTATE_OK;
}

static void release(model *net) {
    optstate_optim_store_destroy(net->batch.store);
    ost_arena_release(&net->arena);
}

static void train(model *net) {
    for (int i = 0; i < STEPS; i++) {
        assert_ok(optstate_optim_step(&net->batch, NULL, &test_error));
    }
}

static void assert_same(const model *found, const model *expected) {
    for (size_t i = 0; i < found->batch.param_count; i++) {
        const optstate_optim_param *param = &found->params[i], *other = &expected->params[i];
        assert_true(*param->step == *other->step);
        assert_int_equal(memcmp(param->weight, other->weight, param->elems * optstate_dtype_bytes(param->weight_dtype)),
                         0);
        for (int role = 0; role < OPTSTATE_OPTIM_ROLES; role++) {
            const size_t bytes = param->elems * optstate_dtype_bytes(role_dtype(param, role));
            if (param->stored[role]) {
                const optstate_stream stream = optstate_optim_array_stream(param->stored[role]);
                assert_ok(stream.read(stream.context, 0, param->state[role], bytes, &test_error));
            }
            assert_int_equal(memcmp(param->state[role], other->state[role], bytes), 0);
        }
    }
}

static model ours, reference;

static int release_both(UNUSED void **state) {
    ost_io_set_hook(NULL);
    ost_alloc_set_hook(NULL);
    release(&ours);
    release(&reference);
    ours.batch.store = NULL;
    return 0;
}

static void gives_the_same_bits_on_any_threads_tier_and_backend(UNUSED void **state) {
    build(&reference, PARAMS, 1);
    train(&reference);
    for (int variant = 0; variant < 3; variant++) {
        build(&ours, PARAMS, 2 + variant);
        if (variant > 0 && ost_queue_force(variant == 1 ? OST_BACKEND_THREADS : OST_BACKEND_URING)) {
            assert_ok(add_store(&ours));
        }
        train(&ours);
        assert_same(&ours, &reference);
        release(&ours);
        ours.batch.store = NULL;
    }
}

static void a_gradient_that_is_not_finite_changes_nothing(UNUSED void **state) {
    build(&reference, 5, 2);
    build(&ours, 5, 2);
    ((float *)ours.params[3].grad)[70000] = INFINITY;
    optstate_optim_outcome outcome;
    assert_ok(optstate_optim_step(&ours.batch, &outcome, &test_error));
    assert_true(outcome.skipped);
    assert_same(&ours, &reference);
    ((float *)ours.params[3].grad)[70000] = 3e38f;
    assert_ok(optstate_optim_step(&ours.batch, &outcome, &test_error));
    assert_false(outcome.skipped);
}

/* A 40 x 50 tensor, whole and as the ZeRO ranges of two column shards. */
static void rounding_follows_the_global_index(UNUSED void **state) {
    static float weight[2000], grad[2000];
    static uint16_t whole[2][2000], parts[2][2000];
    for (size_t i = 0; i < 2000; i++) {
        grad[i] = 0.123f;
    }
    float step = 0;
    optstate_optim_param param = {2000,
                                  weight,
                                  grad,
                                  .state_dtype = OPTSTATE_BF16,
                                  .step = &step,
                                  .partial = true,
                                  .state = {NULL, whole[0], whole[1]}};
    const optstate_optim_batch batch = {groups, 1, &param, 1};
    assert_ok(optstate_optim_step(&batch, NULL, &test_error));
    for (int64_t rank = 0; rank < 6; rank++) {
        const optstate_optim_box box = {2, {40, 50}, {0, rank / 3 * 25}, {40, 25}};
        const int64_t elems = 1000;
        int64_t end;
        optstate_optim_shard(&elems, 1, (int)rank % 3, 3, &param.begin, &end);
        param.elems = end - param.begin;
        param.box = &box;
        param.state[OPTSTATE_OPTIM_FIRST] = parts[0] + rank / 3 * 1000 + param.begin;
        param.state[OPTSTATE_OPTIM_SECOND] = parts[1] + rank / 3 * 1000 + param.begin;
        assert_ok(optstate_optim_step(&batch, NULL, &test_error));
    }
    int rounded_otherwise = 0;
    for (size_t i = 0; i < 2000; i++) {
        const size_t local = i % 50 / 25 * 1000 + i / 50 * 25 + i % 25;
        assert_true(parts[0][local] == whole[0][i] && parts[1][local] == whole[1][i]);
        rounded_otherwise += whole[0][i] != whole[0][0];
    }
    assert_true(rounded_otherwise > 100);
}

static atomic_int countdown;
static ost_io_op failing_op;

static int fail_transfer(ost_io_call *call) {
    return (call->op == OST_IO_READ || call->op == OST_IO_WRITE) && countdown-- == 0 ? EIO : 0;
}

static void a_store_that_failed_refuses_until_it_is_reloaded(UNUSED void **state) {
    build(&ours, 3, 2);
    assert_ok(add_store(&ours));
    const optstate_stream stream = optstate_optim_array_stream(ours.params[0].stored[OPTSTATE_OPTIM_MASTER]);
    int failures = 0;
    for (;; failures++) {
        ost_queue_force(failures % 2 ? OST_BACKEND_URING : OST_BACKEND_THREADS);
        countdown = failures * 17;
        ost_io_set_hook(fail_transfer);
        if (optstate_optim_step(&ours.batch, NULL, &test_error) == OPTSTATE_OK) {
            break;
        }
        assert_non_null(strstr(test_error.message, strerror(EIO)));
        float value;
        assert_fails(optstate_optim_step(&ours.batch, NULL, &test_error), OPTSTATE_IO, "reload");
        assert_fails(stream.read(stream.context, 0, &value, sizeof value, &test_error), OPTSTATE_IO, "reload");
        optstate_optim_store_recover(ours.batch.store);
    }
    assert_true(failures > 10 && countdown >= 0 && ours.steps[0] == 1);
}

static int refuse_op(ost_io_call *call) {
    return call->op == failing_op ? ENOSPC : 0;
}

static void a_full_disk_shows_at_set_up(UNUSED void **state) {
    build(&ours, 3, 1);
    failing_op = OST_IO_ALLOCATE;
    ost_io_set_hook(refuse_op);
    assert_fails(add_store(&ours), OPTSTATE_IO, "choose another folder");
}

static int refuse_unnamed_files(ost_io_call *call) {
    const bool opens = call->op == OST_IO_OPEN || call->op == OST_IO_CREATE;
    return opens && !strstr(call->path, ".optstate-") && countdown++ >= 0 ? EOPNOTSUPP : 0;
}

static void leaves_no_names_even_without_unnamed_files(UNUSED void **state) {
    build(&ours, 3, 1);
    assert_ok(ost_folder_create(test_path("store"), &test_error));
    countdown = 0;
    ost_io_set_hook(refuse_unnamed_files);
    assert_ok(add_store(&ours));
    assert_int_equal(countdown, OPTSTATE_OPTIM_ROLES);
    ost_io_set_hook(NULL);
    assert_ok(ost_path_remove(test_path("store"), &test_error)); /* which fails unless it is empty */
    train(&ours);
}

static void a_forked_child_cannot_step_its_parents_store(UNUSED void **state) {
    build(&ours, 3, 1);
    assert_ok(add_store(&ours));
    const pid_t child = fork();
    if (child == 0) {
        _exit(optstate_optim_step(&ours.batch, NULL, NULL));
    }
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(WEXITSTATUS(status), OPTSTATE_BAD_ARGUMENT);
    train(&ours);
}

static bool refuse_allocation(void) {
    return countdown-- == 0;
}

static void survives_each_failed_allocation(UNUSED void **state) {
    build(&ours, 1, 1);
    ours.params[0].elems = 100;
    for (int round = 0;; round++) {
        countdown = round;
        ost_alloc_set_hook(refuse_allocation);
        optstate_status status = add_store(&ours);
        status = status == OPTSTATE_OK ? optstate_optim_step(&ours.batch, NULL, &test_error) : status;
        ost_alloc_set_hook(NULL);
        optstate_optim_store_destroy(ours.batch.store);
        ours.batch.store = NULL;
        if (countdown >= 0) {
            assert_true(status == OPTSTATE_OK && round > 3);
            return;
        }
        assert_true(status == OPTSTATE_NO_MEMORY || status == OPTSTATE_OK);
    }
}

static void refuses_a_faulty_batch_before_it_changes_anything(UNUSED void **state) {
    build(&reference, 5, 1);
    build(&ours, 5, 1);
    optstate_optim_param *last = &ours.params[3], sound = *last;
    last->state[OPTSTATE_OPTIM_SECOND_MAX] = NULL;
    assert_fails(optstate_optim_step(&ours.batch, NULL, &test_error), OPTSTATE_BAD_ARGUMENT, "parameter 3: an array");
    *last = sound;
    last->group = -1;
    assert_fails(optstate_optim_step(&ours.batch, NULL, &test_error), OPTSTATE_BAD_ARGUMENT, "no such group");
    *last = sound;
    last->box = &(optstate_optim_box){1, {100}, {0}, {50}};
    assert_fails(optstate_optim_step(&ours.batch, NULL, &test_error), OPTSTATE_BAD_ARGUMENT, "box");
    *last = sound;
    ours.batch.groups = (optstate_optim_group[]){groups[0], groups[1], {.lr = NAN}};
    assert_fails(optstate_optim_step(&ours.batch, NULL, &test_error), OPTSTATE_BAD_ARGUMENT, "group 2: lr is nan");
    assert_same(&ours, &reference);
}

#define OPTIM_TEST(test) cmocka_unit_test_teardown(test, release_both)

int main(void) {
    const struct CMUnitTest tests[] = {
        OPTIM_TEST(gives_the_same_bits_on_any_threads_tier_and_backend),
        OPTIM_TEST(a_gradient_that_is_not_finite_changes_nothing),
        OPTIM_TEST(rounding_follows_the_global_index),
        OPTIM_TEST(a_store_that_failed_refuses_until_it_is_reloaded),
        OPTIM_TEST(a_full_disk_shows_at_set_up),
        OPTIM_TEST(leaves_no_names_even_without_unnamed_files),
        OPTIM_TEST(a_forked_child_cannot_step_its_parents_store),
        OPTIM_TEST(survives_each_failed_allocation),
        OPTIM_TEST(refuses_a_faulty_batch_before_it_changes_anything),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
