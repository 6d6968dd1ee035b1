#include "base/cores.h"

#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/checked.h"
#include "base/error.h"

static long number_in(const char *variable) {
    const char *text = getenv(variable);
    return text ? strtol(text, NULL, 10) : 0;
}

static long launched_ranks(void) {
    static const char *const variables[] = {"LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE",
                                            "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE"};
    for (size_t i = 0; i < OST_COUNT_OF(variables); i++) {
        const long ranks = number_in(variables[i]);
        if (ranks > 0) {
            return ranks;
        }
    }
    return 1;
}

int optstate_default_threads(void) {
    const long threads = number_in("OPTSTATE_THREADS");
    if (threads > 0) {
        return (int)OST_MIN(threads, OST_MAX_THREADS);
    }
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

int ost_rank_cores(int local_ranks) {
    const int allowed = optstate_default_threads();
    const long ranks = local_ranks > 0 ? local_ranks : launched_ranks();
    if (ranks == 1 || number_in("OPTSTATE_THREADS") > 0) {
        return allowed;
    }
    /* Dividing the launcher's cores, not our own, leaves a rank that is bound to its share all of it. */
    cpu_set_t launchers;
    const int cores = sched_getaffinity(getppid(), sizeof launchers, &launchers) == 0 ? CPU_COUNT(&launchers) : 0;
    const long share = OST_MAX(cores, allowed) / ranks;
    return (int)OST_MAX(OST_MIN(share, allowed), 1);
}
