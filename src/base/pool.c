#include "base/pool.h"

#include <signal.h>
#include <stdatomic.h>

#include "base/checked.h"
#include "base/cores.h"

typedef struct job {
    ost_task_fn task;
    void *context;
    size_t count;
    atomic_size_t next_task;
    /* The rest is guarded by the pool's lock. */
    int open_seats;
    int seats_taken;
    int working;
    size_t failed_task;
    optstate_status status;
    optstate_error *error;
    struct job *next;
} job;

static struct {
    pthread_mutex_t lock;
    pthread_cond_t work_posted;
    pthread_cond_t worker_left;
    job *jobs;
    int open_seats;
    int free_workers;
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER};

int ost_pool_threads(int threads) {
    return threads > 0 ? OST_MIN(threads, OST_MAX_THREADS) : optstate_default_threads();
}

int ost_thread_start(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    const int code = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return code;
}

static void work_on(job *work, int worker) {
    optstate_error error;
    error.message[0] = '\0';
    for (size_t task; (task = atomic_fetch_add(&work->next_task, 1)) < work->count;) {
        const optstate_status status = work->task(work->context, task, worker, &error);
        if (status == OPTSTATE_OK) {
            continue;
        }
        atomic_store(&work->next_task, work->count);
        pthread_mutex_lock(&pool.lock);
        if (task < work->failed_task) {
            work->failed_task = task;
            work->status = status;
            ost_error_set(work->error, status, "%s", error.message);
        }
        pthread_mutex_unlock(&pool.lock);
    }
}

static void *worker_main(void *unused) {
    (void)unused;
    pthread_mutex_lock(&pool.lock);
    for (;;) {
        job *work = pool.jobs;
        while (work && work->open_seats == 0) {
            work = work->next;
        }
        if (!work) {
            pthread_cond_wait(&pool.work_posted, &pool.lock);
            continue;
        }
        work->open_seats--;
        work->working++;
        const int seat = ++work->seats_taken;
        pool.open_seats--;
        pool.free_workers--;
        pthread_mutex_unlock(&pool.lock);
        work_on(work, seat);
        pthread_mutex_lock(&pool.lock);
        pool.free_workers++;
        if (--work->working == 0) {
            pthread_cond_broadcast(&pool.worker_left);
        }
    }
    return NULL;
}

/* A forked child has none of the workers, and a lock that one of them may have held. */
static void reset_in_child(void) {
    pthread_mutex_init(&pool.lock, NULL);
    pthread_cond_init(&pool.work_posted, NULL);
    pthread_cond_init(&pool.worker_left, NULL);
    pool.jobs = NULL;
    pool.open_seats = 0;
    pool.free_workers = 0;
}

static void watch_for_forks(void) {
    pthread_atfork(NULL, NULL, reset_in_child);
}

static void post(job *work) {
    pthread_mutex_lock(&pool.lock);
    work->next = pool.jobs;
    pool.jobs = work;
    pool.open_seats += work->open_seats;
    for (pthread_t thread; pool.free_workers < pool.open_seats && ost_thread_start(&thread, worker_main, NULL) == 0;) {
        pthread_detach(thread);
        pool.free_workers++;
    }
    const int seats = work->open_seats;
    pthread_mutex_unlock(&pool.lock);
    for (int i = 0; i < seats; i++) {
        pthread_cond_signal(&pool.work_posted);
    }
}

static void withdraw(job *work) {
    pthread_mutex_lock(&pool.lock);
    job **link = &pool.jobs;
    while (*link != work) {
        link = &(*link)->next;
    }
    *link = work->next;
    pool.open_seats -= work->open_seats;
    while (work->working > 0) {
        pthread_cond_wait(&pool.worker_left, &pool.lock);
    }
    pthread_mutex_unlock(&pool.lock);
}

optstate_status ost_pool_run(int threads, size_t count, ost_task_fn task, void *context, optstate_error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_for_forks);
    const int helpers = count > 1 ? (int)OST_MIN((size_t)ost_pool_threads(threads), count) - 1 : 0;
    job work = {task, context, count, .open_seats = helpers, .failed_task = SIZE_MAX, .error = error};
    if (helpers > 0) {
        post(&work);
    }
    work_on(&work, 0);
    if (helpers > 0) {
        withdraw(&work);
    }
    return work.status;
}
