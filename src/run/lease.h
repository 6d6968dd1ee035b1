/* Holding the claim on a folder. Its holder renews it every moment, so one that stays as it is belongs to a conversion
 * that was killed, and can be taken over. No clocks are compared. */
#ifndef OST_RUN_LEASE_H
#define OST_RUN_LEASE_H

#include <pthread.h>
#include <stdatomic.h>

#include "formats/claim.h"

/* Start from {0}. */
typedef struct ost_lease {
    const char *folder;
    const char *subject; /* what messages say is claimed */
    ost_claim claim;
    bool is_renewing;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t ended;
    atomic_bool is_lost;
} ost_lease;

/* Writes `claim` in place of the one that `claim->info` describes. That may take a few seconds, and fails if its
 * holder lives. The texts are borrowed. */
OST_FALLIBLE ost_lease_take(ost_lease *lease, const char *folder, const char *subject, const ost_claim *claim,
                            optstate_error *error);
/* Renews the claim now, with a new `whole` unless that is NULL. It fails if the claim is lost. */
OST_FALLIBLE ost_lease_renew(ost_lease *lease, const char *whole, optstate_error *error);
/* Stops renewing. The file stays. */
void ost_lease_end(ost_lease *lease);

/* A claim that says nothing, in a folder of its own. It fails with OPTSTATE_BAD_ARGUMENT while another has it. */
OST_FALLIBLE ost_lease_lock(ost_arena *arena, ost_lease *lease, const char *folder, const char *subject,
                            optstate_error *error);
void ost_lease_unlock(ost_arena *arena, ost_lease *lease);

#endif
