/* How many threads a process may use. */
#ifndef OST_BASE_CORES_H
#define OST_BASE_CORES_H

#define OST_MAX_THREADS 1024

/* This rank's share of the host's cores. With 0 for `local_ranks`, the launcher's variables give their number. */
int ost_rank_cores(int local_ranks);

#endif
