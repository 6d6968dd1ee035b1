#include "run/lease.h"

#include <inttypes.h>
#include <string.h>
#include <time.h>

#include "base/hash.h"
#include "base/pool.h"
#include "io/folder.h"
#include "io/listings.h"
#include "optstate/save.h"

/* Some stores take one write a second to a name. */
#define RENEWAL_SECONDS 2
#define EXPIRY_SECONDS 8
#define LOOKS_A_SECOND 4

static optstate_status refuse(const char *subject, optstate_error *error) {
    return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                    "another conversion is writing %s, so this one has changed nothing there; wait for it, or write "
                    "somewhere else",
                    subject);
}

static optstate_status await_expiry(const char *folder, const char *subject, const ost_file_info *seen,
                                    optstate_error *error) {
    ost_arena scratch = {0};
    const char *path = ost_path_join(&scratch, folder, OST_CLAIM_NAME);
    optstate_status status = OPTSTATE_OK;
    for (int look = 0; look < EXPIRY_SECONDS * LOOKS_A_SECOND && status == OPTSTATE_OK; look++) {
        nanosleep(&(struct timespec){0, 1000000000 / LOOKS_A_SECOND}, NULL);
        ost_file_info now;
        ost_listings_forget();
        status = ost_file_stat(path, &now, error);
        status = status == OPTSTATE_OK && now.stamp != seen->stamp ? refuse(subject, error) : status;
    }
    ost_arena_release(&scratch);
    return status;
}

/* The claim is read first, since an earlier renewal may have arrived although it failed. */
static optstate_status renew_locked(ost_lease *lease, optstate_error *error) {
    ost_arena scratch = {0};
    ost_claim found = {0};
    ost_listings_keep();
    ost_listings_forget();
    optstate_status status = lease->is_lost ? OPTSTATE_OK : ost_claim_read(&scratch, lease->folder, &found, error);
    ost_listings_release();
    if (status == OPTSTATE_OK && !lease->is_lost) {
        bool is_own = found.info.exists && strcmp(found.id, lease->claim.id) == 0;
        lease->claim.info = found.info;
        lease->claim.renewals++;
        status = is_own ? ost_claim_write(lease->folder, &lease->claim, &is_own, error) : OPTSTATE_OK;
        lease->is_lost = status == OPTSTATE_OK && !is_own;
    }
    ost_arena_release(&scratch);
    if (lease->is_lost) {
        return OST_FAIL(error, OPTSTATE_IO,
                        "%s: this conversion stalled for so long that another took it over; run one at a time",
                        lease->subject);
    }
    return status;
}

static void *keep_renewing(void *context) {
    ost_lease *lease = context;
    pthread_mutex_lock(&lease->lock);
    while (lease->is_renewing) {
        struct timespec due;
        clock_gettime(CLOCK_REALTIME, &due);
        due.tv_sec += RENEWAL_SECONDS;
        if (pthread_cond_timedwait(&lease->ended, &lease->lock, &due) != 0 && lease->is_renewing) {
            OST_IGNORE(renew_locked(lease, NULL));
        }
    }
    pthread_mutex_unlock(&lease->lock);
    return NULL;
}

optstate_status ost_lease_take(ost_lease *lease, const char *folder, const char *subject, const ost_claim *claim,
                               optstate_error *error) {
    bool is_taken = false;
    OST_TRY(claim->info.exists ? await_expiry(folder, subject, &claim->info, error) : OPTSTATE_OK);
    OST_TRY(ost_claim_write(folder, claim, &is_taken, error));
    OST_TRY(is_taken ? OPTSTATE_OK : refuse(subject, error));
    *lease = (ost_lease){
        folder, subject, *claim, true, .lock = PTHREAD_MUTEX_INITIALIZER, .ended = PTHREAD_COND_INITIALIZER};
    const int code = ost_thread_start(&lease->thread, keep_renewing, lease);
    if (code != 0) {
        lease->is_renewing = false;
        return OST_FAIL_ERRNO(error, code, "%s: cannot start a thread for the conversion", subject);
    }
    return OPTSTATE_OK;
}

optstate_status ost_lease_renew(ost_lease *lease, const char *whole, optstate_error *error) {
    pthread_mutex_lock(&lease->lock);
    lease->claim.whole = whole ? whole : lease->claim.whole;
    const optstate_status status = renew_locked(lease, error);
    pthread_mutex_unlock(&lease->lock);
    return status;
}

void ost_lease_end(ost_lease *lease) {
    if (lease->is_renewing) {
        pthread_mutex_lock(&lease->lock);
        lease->is_renewing = false;
        pthread_cond_signal(&lease->ended);
        pthread_mutex_unlock(&lease->lock);
        pthread_join(lease->thread, NULL);
    }
}

optstate_status ost_lease_lock(ost_arena *arena, ost_lease *lease, const char *folder, const char *subject,
                               optstate_error *error) {
    ost_claim before;
    optstate_save_id random;
    OST_TRY(optstate_save_id_create(&random, error));
    const char *id = ost_arena_printf(arena, "%016" PRIx64, ost_hash(&random, sizeof random, 0));
    const ost_value *formats = ost_value_new(arena, OPTSTATE_LIST);
    OST_NEED(folder && id && formats, error);
    OST_TRY(ost_claim_read(arena, folder, &before, error));
    return ost_lease_take(lease, folder, subject, &(ost_claim){before.info, id, 0, "", "", formats}, error);
}

void ost_lease_unlock(ost_arena *arena, ost_lease *lease) {
    const bool is_held = lease->is_renewing && ost_lease_renew(lease, NULL, NULL) == OPTSTATE_OK;
    ost_lease_end(lease);
    /* One that stays costs the next conversion a few seconds. */
    OST_IGNORE(is_held ? ost_path_remove(ost_path_join(arena, lease->folder, OST_CLAIM_NAME), NULL) : OPTSTATE_OK);
}
