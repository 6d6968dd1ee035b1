#include "run/turn.h"

#include <inttypes.h>
#include <string.h>

#include "base/hash.h"
#include "io/folder.h"
#include "io/listings.h"
#include "optstate/save.h"

#define TURN_NAME ".optstate-run.turn"
#define LARGEST_BYTES 256

static uint64_t hash_of(const char *text, size_t size) {
    return ost_hash(text, size, 0) | 1;
}

static optstate_status read_turn(ost_arena *scratch, const char *path, ost_file_info *info, uint64_t *hash,
                                 optstate_error *error) {
    const char *text = NULL;
    size_t size = 0;
    ost_listings_keep();
    optstate_status status = ost_file_stat(path, info, error);
    if (status == OPTSTATE_OK && info->exists) {
        status = ost_file_slurp(scratch, path, LARGEST_BYTES, &text, &size, error);
    }
    ost_listings_release();
    *hash = text ? hash_of(text, size) : 0;
    return status;
}

optstate_status ost_turn_look(const char *folder, ost_turn *turn, optstate_error *error) {
    if (!optstate_path_is_url(folder)) {
        return OPTSTATE_OK;
    }
    ost_arena scratch = {0};
    const optstate_status status =
        read_turn(&scratch, ost_path_join(&scratch, folder, TURN_NAME), &(ost_file_info){0}, &turn->seen, error);
    ost_arena_release(&scratch);
    return status;
}

static optstate_status take(ost_arena *scratch, const char *path, ost_turn *turn, int64_t order, bool *is_own,
                            optstate_error *error) {
    ost_file_info info;
    uint64_t found = 0;
    OST_TRY(read_turn(scratch, path, &info, &found, error));
    *is_own = found == turn->seen || (found && found == turn->tried);
    if (!*is_own || order <= 0) {
        return OPTSTATE_OK;
    }
    optstate_save_id id;
    OST_TRY(optstate_save_id_create(&id, error));
    const char *text = ost_arena_printf(scratch, "%" PRId64 " %016" PRIx64 "\n", order, ost_hash(&id, sizeof id, 0));
    OST_NEED(text, error);
    *turn = (ost_turn){found, hash_of(text, strlen(text))};
    OST_TRY(ost_file_store_if(path, text, strlen(text), &info, is_own, error));
    turn->seen = *is_own ? turn->tried : turn->seen;
    return OPTSTATE_OK;
}

optstate_status ost_turn_take(const char *folder, ost_turn *turn, int64_t order, bool *is_own, optstate_error *error) {
    *is_own = true;
    if (!optstate_path_is_url(folder)) {
        return OPTSTATE_OK;
    }
    ost_arena scratch = {0};
    const optstate_status status =
        take(&scratch, ost_path_join(&scratch, folder, TURN_NAME), turn, order, is_own, error);
    ost_arena_release(&scratch);
    return status;
}
