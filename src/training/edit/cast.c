/* --dtype. */
#include <string.h>

#include "base/text.h"
#include "state/view.h"
#include "training/attributes.h"
#include "training/edit/edits.h"
#include "training/steps.h"

typedef struct casting {
    ost_arena *arena;
    const char *prefix; /* of the model's names */
    optstate_dtype dtype;
    size_t count;
} casting;

static bool is_in_model(const casting *job, const char *name) {
    if (*job->prefix) {
        return ost_starts_with(name, job->prefix);
    }
    for (; *name && *name != '/'; name++) {
        name += *name == '\\' && name[1];
    }
    return !*name;
}

/* A key-value table keeps its optimizer state in the model, beside its weight. */
static optstate_status cast_weight(void *context, const char *name, ost_value **leaf, optstate_error *error) {
    casting *job = context;
    const ost_tensor *weight = ost_value_as_tensor(*leaf);
    const ost_value *table_part = ost_attribute(weight, OST_ATTR_TABLE);
    if (!weight || !is_in_model(job, name) || !optstate_dtype_is_float(weight->dtype) ||
        (table_part && !ost_value_is_string(table_part, "weight"))) {
        return OPTSTATE_OK;
    }
    job->count++;
    if (weight->dtype == job->dtype) {
        return OPTSTATE_OK;
    }
    ost_tensor *view = NULL;
    const optstate_status status = ost_view_cast(job->arena, weight, job->dtype, &view, error);
    if (status != OPTSTATE_OK) {
        ost_error_prefix(error, "--dtype: %s", name);
        return status;
    }
    OST_NEED(*leaf = ost_value_tensor(job->arena, view), error);
    return OPTSTATE_OK;
}

optstate_status ost_edit_cast(ost_state *state, optstate_dtype dtype, optstate_error *error) {
    casting job = {&state->arena, OST_MODEL "/", dtype};
    if (!ost_holds_tensor(ost_map_get(state->root, OST_MODEL))) {
        ost_training *training = NULL;
        ost_model *model = NULL;
        OST_TRY(ost_training_of(state, &training, error));
        OST_TRY(ost_training_choose_model(training, &model, error));
        OST_NEED(!model || (job.prefix = ost_arena_printf(job.arena, "%s%s", model->name, *model->name ? "/" : "")),
                 error);
    }
    OST_TRY(ost_tree_rewrite(&state->arena, &state->root, cast_weight, &job, error));
    ost_training_changed(state);
    if (!job.count) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "--dtype applies to a model's floating tensors, and the source has none; leave it out, or name "
                        "the model with --model KEY");
    }
    return OPTSTATE_OK;
}
