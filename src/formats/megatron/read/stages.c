/* Which layers each pipeline stage holds. */
#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#include "formats/megatron/read/modules.h"

/* Of --pipeline-model-parallel-layout, with its repeats written out. */
#define MAX_LAYOUT_STEPS ((int64_t)16 * OST_MGR_MAX_SIZE)

typedef struct spelling {
    int64_t *counts;
    int64_t chunks;
    int64_t chunk;
    int64_t steps_left;
} spelling;

/* The N of a "*N" at `*text`, which is moved past it; 1 if there is none. */
static int64_t take_repeats(const char **text, const char *end) {
    if (*text == end || **text != '*') {
        return 1;
    }
    int64_t repeats = 0;
    for (++*text; *text < end && isdigit((unsigned char)**text); ++*text) {
        repeats = OST_MIN(repeats * 10 + (**text - '0'), MAX_LAYOUT_STEPS);
    }
    return repeats;
}

/* As in "Et*3|(tt|)*29,m|L": 't' is a layer, and '|' ends a chunk. Brackets do not nest. */
static bool spell_out(spelling *at, const char *text, const char *end) {
    while (text < end) {
        const char *first = text;
        const char *close = *first == '(' ? memchr(first, ')', (size_t)(end - first)) : NULL;
        text = close ? close + 1 : first + 1;
        for (int64_t repeats = take_repeats(&text, end); repeats > 0; repeats--) {
            at->chunk += *first == '|';
            at->steps_left -= close ? close - first : 1;
            if (at->steps_left < 0 || at->chunk >= at->chunks ||
                !(close ? spell_out(at, first + 1, close) : strchr("ELtm|,", *first) != NULL)) {
                return false;
            }
            at->counts[at->chunk] += *first == 't';
        }
    }
    return true;
}

static void count_uneven(int64_t layers, int64_t first, int64_t last, int64_t stages, int64_t chunks, int64_t *counts) {
    const int64_t middle_stages = stages - (first >= 0) - (last >= 0);
    const int64_t middle = middle_stages > 0 ? (layers - OST_MAX(first, 0) - OST_MAX(last, 0)) / middle_stages : 0;
    for (int64_t chunk = 0; chunk < chunks; chunk++) {
        const int64_t stage = chunk % stages;
        const int64_t own = stage == stages - 1 && last >= 0 ? last : stage == 0 && first >= 0 ? first : middle;
        counts[chunk] = own / (chunks / stages);
    }
}

static int64_t layers_or_none(const ost_mgr_reader *reader, const char *name) {
    return OST_MIN(ost_value_int_or(ost_mgr_arg(reader, name), -1), OST_MGR_MAX_SIZE + 1);
}

optstate_status ost_mgr_count_layers(ost_mgr_reader *reader, int64_t layers, int64_t stages, int64_t chunks,
                                     int64_t *counts, optstate_error *error) {
    const ost_value *layout = ost_mgr_arg(reader, "pipeline_model_parallel_layout");
    const int64_t first = layers_or_none(reader, "decoder_first_pipeline_num_layers");
    const int64_t last = layers_or_none(reader, "decoder_last_pipeline_num_layers");
    bool fits = true;
    if (layout) {
        spelling at = {counts, chunks, .steps_left = MAX_LAYOUT_STEPS};
        fits = ost_value_is(layout, OPTSTATE_STRING) && layout->size <= OST_MGR_MAX_SIZE &&
               spell_out(&at, layout->text, layout->text + strlen(layout->text));
    } else if (first >= 0 || last >= 0) {
        count_uneven(layers, first, last, stages, chunks, counts);
    } else {
        const bool has_input = ost_mgr_flag(reader, "account_for_embedding_in_pipeline_split");
        const bool has_loss = ost_mgr_flag(reader, "account_for_loss_in_pipeline_split");
        for (int64_t chunk = 0; chunk < chunks; chunk++) {
            counts[chunk] = (layers + has_input + has_loss) / chunks;
        }
        counts[0] -= has_input;
        counts[chunks - 1] -= has_loss;
    }
    int64_t total = 0;
    for (int64_t chunk = 0; chunk < chunks; chunk++) {
        fits &= counts[chunk] >= 0;
        total += counts[chunk];
    }
    return fits && total == layers
               ? OPTSTATE_OK
               : OST_MGR_UNREAD(reader, error,
                                "its args do not say how %" PRId64 " layers are spread over %" PRId64 " stages", layers,
                                stages);
}
