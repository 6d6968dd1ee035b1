/* The data loaders' positions. The PPO trainer has one loader. The supervised trainer has one for each data-parallel
 * rank, and deals the samples out in turn, so that all stand at the same count. */
#include "base/checked.h"
#include "codecs/torch_file.h"
#include "formats/verl/writer.h"

static optstate_status add_file(ost_output *output, const char *name, const ost_value *loader, optstate_error *error) {
    ost_output_file *file = NULL;
    OST_NEED(name, error);
    OST_TRY(ost_output_add_file(output, name, &file, error));
    return ost_torch_write(file, loader, error);
}

/* Returns how many counts it has found, or -1 if one does not divide. */
static int64_t deal_again(ost_value *value, int64_t before, int64_t after) {
    int64_t found = 0;
    for (size_t i = 0; found >= 0 && ost_value_is(value, OPTSTATE_MAP) && i < value->count; i++) {
        ost_value *item = value->items[i];
        int64_t all = 0;
        if (!ost_value_is_string(value->keys[i], "samples_yielded") || item->kind != OPTSTATE_INT) {
            const int64_t inside = deal_again(item, before, after);
            found = inside < 0 ? -1 : found + inside;
        } else if (OST_CHECKED_MUL(item->integer, before, &all) && all % after == 0) {
            item->integer = all / after;
            found++;
        } else {
            found = -1;
        }
    }
    return found;
}

optstate_status ost_verl_write_data(const ost_verl_writer *first, const char *folder, ost_output *output,
                                    optstate_error *error) {
    ost_arena *arena = first->arena;
    const ost_value *data = ost_map_get(first->facts, "data"), *by_rank = ost_map_get(first->facts, "rank_data");
    OST_TRY(data ? add_file(output, ost_arena_printf(arena, "%s" OST_VERL_DATA, folder), data, error) : OPTSTATE_OK);
    const int64_t before = (int64_t)ost_value_count(by_rank);
    if (!before) {
        return OPTSTATE_OK;
    }
    /* Under sequence parallelism, several ranks share a loader. */
    const int64_t ranks = ost_value_int_or(ost_map_get(first->facts, "ranks"), before);
    const int64_t sharing = ranks >= before && ranks % before == 0 ? ranks / before : 1;
    const int64_t after = first->ranks % sharing ? 0 : first->ranks / sharing;
    ost_value *dealt = ost_value_copy(arena, by_rank->items[0]);
    OST_NEED(dealt, error);
    if (after != before && (!after || deal_again(dealt, before, after) <= 0)) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "the samples that the %d data loaders have given cannot be dealt out evenly to those of %d "
                        "ranks. Choose a number that divides train_batch_size, or start the epoch again with --exclude "
                        "'" OST_VERL_FACTS "/rank_data/*'",
                        (int)before, first->ranks);
    }
    for (int64_t rank = 0; rank < after; rank++) {
        const ost_value *own = after == before ? ost_map_get_int(by_rank, rank) : NULL;
        OST_TRY(add_file(output, ost_arena_printf(arena, "%sdata_%d.pt", folder, (int)rank), own ? own : dealt, error));
    }
    return OPTSTATE_OK;
}
