/* Finds the rule for each name. training/layout/members.h applies it. */
#include "training/layout/mapping.h"

#include "training/layout/members.h"

typedef struct pass {
    const ost_mapping *mapping;
    ost_model_rows *model;
    ost_arena *arena;
    ost_rows weights; /* as they were before the pass */
    ost_rows from;
    ost_rows *to;
    bool *is_joined; /* for each row of `from` */
} pass;

typedef optstate_status (*row_fn)(pass *job, const ost_row *row, optstate_error *error);

static optstate_status pass_unmatched(const pass *job, const ost_row *row, optstate_error *error) {
    return !job->mapping->trainer || ost_model_rows_excludes(job->model, row)
               ? ost_rows_add(job->arena, job->to, *row, error)
               : OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                          "no known family of models has it both in %s and in transformers. If the model is whole "
                          "without it, leave it out with --exclude",
                          job->mapping->trainer);
}

static optstate_status rename_row(const pass *job, const ost_row *row, const char *name, optstate_error *error) {
    ost_row renamed = *row;
    renamed.key = ost_value_string(job->arena, name);
    job->model->is_changed |= !ost_value_is_string(row->key, name);
    return ost_rows_add(job->arena, job->to, renamed, error);
}

static optstate_status row_to_hf(pass *job, const ost_row *row, optstate_error *error) {
    const ost_mapping *mapping = job->mapping;
    for (const ost_mapping_rule *rule = mapping->rules; rule && rule < mapping->rules + mapping->count; rule++) {
        ost_captures captures;
        if (!ost_pattern_match(rule->own, ost_row_name(row), &captures)) {
            continue;
        }
        ost_fused fused = ost_fused_of(mapping, rule, &captures);
        if (ost_fused_is_renaming(&fused)) {
            ost_filled_name name;
            return rename_row(job, row, ost_fused_member_name(&fused, 0, &name), error);
        }
        job->model->is_changed = true;
        job->model->is_reshaped |= fused.parts > 0;
        return fused.parts ? ost_row_split(job->arena, &fused, &job->weights, row, job->to, error) : OPTSTATE_OK;
    }
    return pass_unmatched(job, row, error);
}

static bool is_liked(const ost_mapping *mapping, const ost_fused *fused, bool is_state) {
    const bool follows_weights = !is_state || (!mapping->like_states && (fused->rule->flags & OST_RULE_VARIANT));
    const ost_value *like = follows_weights ? mapping->like_weights : mapping->like_states;
    ost_filled_name name;
    return like && ost_map_get(like, ost_pattern_fill(fused->rule->own, &fused->captures, &name));
}

/* Its `rule` is NULL if none has the name. */
static ost_fused choose_rule(const ost_mapping *mapping, const ost_row *row) {
    const unsigned passed_over = OST_RULE_VARIANT | (row->parameter ? 0 : OST_RULE_STATES);
    ost_fused usual = {0};
    for (const ost_mapping_rule *rule = mapping->rules; rule && rule < mapping->rules + mapping->count; rule++) {
        for (size_t part = 0; part < OST_MOST_FUSED && rule->hf[part]; part++) {
            ost_captures captures;
            if (ost_pattern_match(rule->hf[part], ost_row_name(row), &captures)) {
                const ost_fused fused = ost_fused_of(mapping, rule, &captures);
                if (is_liked(mapping, &fused, row->parameter)) {
                    return fused;
                }
                usual = usual.rule || (rule->flags & passed_over) ? usual : fused;
            }
        }
    }
    return usual;
}

/* A stack reaches the row itself, and goes on for as long as the names do. */
static optstate_status measure_stack(const ost_rows *rows, ost_fused *fused, optstate_error *error) {
    for (int axis = 0; axis < fused->axes; axis++) {
        ost_captures captures = fused->captures;
        int64_t *number = &captures.numbers[fused->first_axis + axis];
        ost_filled_name name;
        do {
            ++*number;
        } while (ost_rows_find(rows, ost_pattern_fill(fused->rule->hf[0], &captures, &name)));
        fused->extents[axis] = *number;
    }
    return ost_fused_count(fused, error);
}

static optstate_status join_row(pass *job, const ost_row *row, ost_fused *fused, const char *own,
                                optstate_error *error) {
    const bool has_weight = ost_rows_find(&job->weights, ost_row_name(row));
    OST_TRY(measure_stack(has_weight ? &job->weights : &job->from, fused, error));
    const ost_row **members = OST_NEW(job->arena, const ost_row *, fused->count);
    OST_NEED(members, error);
    for (size_t m = 0; m < fused->count; m++) {
        ost_filled_name name;
        members[m] = ost_rows_find(&job->from, ost_fused_member_name(fused, m, &name));
        if (!members[m]) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "it would be one tensor, %s, with %s, which %s", own,
                            name.text,
                            row->parameter ? "the optimizer does not train; leave the optimizer out with --exclude"
                                           : "the model lacks");
        }
        job->is_joined[members[m] - job->from.items] = true;
    }
    job->model->is_changed = job->model->is_reshaped = true;
    return ost_row_join(job->arena, fused, &job->weights, members, own, job->to, error);
}

static optstate_status row_from_hf(pass *job, const ost_row *row, optstate_error *error) {
    if (job->is_joined[row - job->from.items]) {
        return OPTSTATE_OK;
    }
    ost_fused fused = choose_rule(job->mapping, row);
    if (!fused.rule) {
        return pass_unmatched(job, row, error);
    }
    ost_filled_name own;
    ost_pattern_fill(fused.rule->own, &fused.captures, &own);
    return ost_fused_is_renaming(&fused) ? rename_row(job, row, own.text, error)
                                         : join_row(job, row, &fused, own.text, error);
}

static optstate_status run_pass(const ost_mapping *mapping, ost_model_rows *model, row_fn map, optstate_error *error) {
    pass job = {mapping, model, &model->state->arena, *model->sets};
    for (job.to = model->sets; job.to < model->sets + model->set_count; job.to++) {
        job.from = ost_rows_take(job.to);
        OST_NEED(job.is_joined = OST_NEW(job.arena, bool, job.from.count + 1), error);
        for (size_t i = 0; i < job.from.count; i++) {
            const optstate_status status = map(&job, &job.from.items[i], error);
            if (status != OPTSTATE_OK) {
                ost_error_prefix(error, "%s", ost_row_name(&job.from.items[i]));
                /* The sizes come from the config, so a misfit is more likely its fault than damage. */
                if (status == OPTSTATE_CORRUPT && mapping->trainer && error) {
                    ost_error_append(error, ". " OST_OTHER_MODEL);
                }
                return status;
            }
        }
    }
    return OPTSTATE_OK;
}

optstate_status ost_mapping_to_hf(const ost_mapping *mapping, ost_model_rows *model, optstate_error *error) {
    return run_pass(mapping, model, row_to_hf, error);
}

optstate_status ost_mapping_from_hf(const ost_mapping *mapping, ost_model_rows *model, optstate_error *error) {
    return run_pass(mapping, model, row_from_hf, error);
}
