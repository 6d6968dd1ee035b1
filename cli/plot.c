/* Measures a run's steps, one after another, for the Python package to draw. */
#include <string.h>

#include "checkpoint.h"
#include "optstate/run.h"
#include "print.h"
#include "progress.h"

typedef struct plotting {
    const arguments *given;
    optstate_work_options work;
    optstate_state *before;
    size_t steps;
    size_t weights;
} plotting;

static const char *text_of(const optstate_value *step, const char *key) {
    return optstate_value_bytes(optstate_value_get(step, key), NULL);
}

static optstate_status add_step(plotting *run, const optstate_value *step, optstate_error *error) {
    const arguments *given = run->given;
    const optstate_open_options open = {.model = given->open.model, .names_file = given->open.names_file};
    const optstate_value *measures = NULL;
    optstate_state *state = NULL;
    optstate_status status = optstate_state_open(text_of(step, "path"), &open, &state, error);
    if (status == OPTSTATE_OK) {
        status = optstate_measure_weights(state, run->before, given->open.include, &run->work, &measures, error);
    }
    progress_clear();
    status = status == OPTSTATE_OK ? given->painter->add_step(step, measures, error) : status;
    if (status != OPTSTATE_OK) {
        optstate_state_close(state);
        return status;
    }
    optstate_state_close(run->before);
    run->before = state;
    run->steps++;
    run->weights += optstate_value_count(measures);
    return OPTSTATE_OK;
}

static optstate_status add_steps(plotting *run, const optstate_value *steps, optstate_error *error) {
    for (size_t i = 0; i < optstate_value_count(steps); i++) {
        const optstate_value *step = optstate_value_item(steps, i);
        const bool is_whole = strcmp(text_of(step, "status"), "whole") == 0;
        const optstate_status status = is_whole ? add_step(run, step, error) : OPTSTATE_CORRUPT;
        if (status == OPTSTATE_CORRUPT) {
            short_text warning = {0};
            text_append(&warning, "step %lld is left out: %s",
                        (long long)optstate_value_int(optstate_value_get(step, "step")),
                        is_whole ? error->message : text_of(step, "status"));
            print_warning(warning.text);
        } else if (status != OPTSTATE_OK) {
            return status;
        }
    }
    if (!run->steps) {
        return refuse(error, "%s has no whole step to plot; pass a run's folder, whose steps `optstate ls` lists",
                      run->given->paths[0]);
    }
    if (!run->weights && *run->given->open.include) {
        return refuse(error, "--include matches no weight of %s; `optstate inspect` lists a step's names",
                      run->given->paths[0]);
    }
    return OPTSTATE_OK;
}

int run_plot(const arguments *given) {
    plotting run = {given};
    optstate_state *owner = NULL;
    optstate_value *steps = NULL;
    optstate_error error;
    optstate_status status = given->painter->begin(given->paths[0], given->paths[1], &error);
    status = status == OPTSTATE_OK ? optstate_state_create(&owner, &error) : status;
    status = status == OPTSTATE_OK ? optstate_run_list(given->paths[0], NULL, owner, &steps, &error) : status;
    run.work = progress_start("measuring", given->memory_bytes);
    status = status == OPTSTATE_OK ? add_steps(&run, steps, &error) : status;
    optstate_state_close(run.before);
    optstate_state_close(owner);
    status = status == OPTSTATE_OK ? given->painter->finish(&error) : status;
    return status == OPTSTATE_OK ? 0 : print_failure(&error);
}
