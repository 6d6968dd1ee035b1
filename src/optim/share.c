/* How ranks share the parameters, and the cores of their host. */
#include "base/checked.h"
#include "base/cores.h"
#include "optstate/optim.h"

int optstate_optim_threads(int local_ranks) {
    return ost_rank_cores(local_ranks);
}

static int64_t cut_at(int64_t total, int rank, int ranks) {
    return total / ranks * rank + OST_MIN(total % ranks, rank);
}

void optstate_optim_shard(const int64_t *elems, size_t count, int rank, int ranks, int64_t *begins, int64_t *ends) {
    int64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        total += elems[i];
    }
    int64_t begin = cut_at(total, rank, OST_MAX(ranks, 1));
    int64_t end = cut_at(total, rank + 1, OST_MAX(ranks, 1));
    for (size_t i = 0; i < count; i++) {
        begins[i] = OST_MIN(OST_MAX(begin, 0), elems[i]);
        ends[i] = OST_MIN(OST_MAX(end, 0), elems[i]);
        begin -= elems[i];
        end -= elems[i];
    }
}
