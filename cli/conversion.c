#include "conversion.h"

#include <stdlib.h>

#include "checkpoint.h"

optstate_status conversion_open(const arguments *given, conversion *job, optstate_error *error) {
    const size_t earlier = given->path_count - 2;
    job->earlier = (optstate_state **)calloc(earlier + 1, sizeof *job->earlier);
    if (!job->earlier) {
        return refuse_memory(error);
    }
    optstate_status status = OPTSTATE_OK;
    while (status == OPTSTATE_OK && job->earlier_count < earlier) {
        status = checkpoint_open(given, job->earlier_count, &job->earlier[job->earlier_count], error);
        job->earlier_count += status == OPTSTATE_OK;
    }
    status = status == OPTSTATE_OK ? checkpoint_open(given, earlier, &job->state, error) : status;
    if (status == OPTSTATE_OK && given->like_path) {
        status = optstate_state_open(given->like_path, NULL, &job->like, error);
    }
    if (status == OPTSTATE_OK && given->lora_base_path) {
        status = optstate_state_open(given->lora_base_path, NULL, &job->lora_base, error);
    }
    return status;
}

optstate_status conversion_run(const arguments *given, optstate_work_options work, conversion *job,
                               optstate_error *error) {
    optstate_convert_options options = given->convert;
    options.work = work;
    options.like = job->like;
    options.lora_base = job->lora_base;
    options.averaged = job->earlier;
    options.averaged_count = job->earlier_count;
    options.coefficients = given->coefficients;
    options.parts_left = &job->parts_left;
    return optstate_convert(job->state, given->paths[given->path_count - 1], &options, &job->files, error);
}

void conversion_release(conversion *job) {
    optstate_state_close(job->state);
    for (size_t i = 0; i < job->earlier_count; i++) {
        optstate_state_close(job->earlier[i]);
    }
    free((void *)job->earlier);
    optstate_state_close(job->like);
    optstate_state_close(job->lora_base);
}
