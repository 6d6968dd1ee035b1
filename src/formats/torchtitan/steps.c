/* A run has its steps in <dump folder>/checkpoint/step-<n>, and resumes the highest that has its marker. */
#include <inttypes.h>
#include <string.h>

#include "codecs/dcp.h"
#include "formats/torchtitan/torchtitan.h"
#include "io/folder.h"

#define STEPS_FOLDER "checkpoint"
#define INITIAL_PATH "--checkpoint.initial_load_path"

/* -1 for any other name. The trainer spells the number again, so it never opens one with leading zeros. */
static int step_number(const char *name) {
    int number = -1;
    return ost_match_numbers("step-#", name, &number) && (name[5] != '0' || !name[6]) ? number : -1;
}

/* The last step may have been saved as a Hugging Face model. */
static OST_FALLIBLE is_finished(ost_arena *arena, const char *step, bool *finished, optstate_error *error) {
    *finished = false;
    for (const char *const *marker = OST_WORDS(OST_DCP_METADATA, "model.safetensors.index.json"); *marker; marker++) {
        const char *path = ost_path_join(arena, step, *marker);
        ost_file_info info;
        OST_NEED(path, error);
        OST_TRY(ost_path_info(path, &info, error));
        *finished |= info.is_regular;
    }
    return OPTSTATE_OK;
}

static OST_FALLIBLE find_in(ost_arena *arena, const char *folder, ost_found_step *found, optstate_error *error) {
    ost_file_info info;
    ost_value *names = NULL;
    int newest = -1, unfinished = -1;
    OST_NEED(folder, error);
    OST_TRY(ost_path_info(folder, &info, error));
    OST_TRY(info.is_folder ? ost_folder_list(arena, folder, &names, error) : OPTSTATE_OK);
    for (size_t i = 0; i < ost_value_count(names); i++) {
        const char *name = names->keys[i]->text;
        const int number = step_number(name);
        bool finished = false;
        if (number <= newest) {
            continue;
        }
        OST_TRY(is_finished(arena, ost_path_join(arena, folder, name), &finished, error));
        if (finished) {
            newest = number;
            found->name = name;
        } else if (number > unfinished) {
            unfinished = number;
            found->unfinished = name;
        }
    }
    found->unfinished = unfinished > newest ? found->unfinished : NULL;
    return OPTSTATE_OK;
}

optstate_status ost_titan_find_step(ost_arena *arena, const char *folder, ost_found_step *found,
                                    optstate_error *error) {
    *found = (ost_found_step){.subfolder = ""};
    OST_TRY(find_in(arena, folder, found, error));
    if (found->name || found->unfinished) {
        return OPTSTATE_OK;
    }
    found->subfolder = STEPS_FOLDER "/";
    return find_in(arena, ost_path_join(arena, folder, STEPS_FOLDER), found, error);
}

static OST_FALLIBLE check_name(ost_state *state, const char *path, int named, int64_t step, optstate_error *error) {
    if (step < 0) {
        return named == 0 ? OPTSTATE_OK
                          : ost_state_warn(state, error,
                                           "the result has only weights. torchtitan starts from those as " STEPS_FOLDER
                                           "/step-0 of its dump folder, or with " INITIAL_PATH " %s",
                                           path);
    }
    if (named == 0) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "torchtitan takes only the weights from a step-0, so the optimizer's state would be lost. Name "
                        "the folder step-%" PRId64 ", or leave the state out with --exclude optimizer",
                        step ? step : 1);
    }
    if (named < 0) {
        return ost_state_warn(state, error,
                              "torchtitan finds the result only as " STEPS_FOLDER "/step-%" PRId64
                              " of its dump folder. Move it there, or pass " INITIAL_PATH
                              " %s --checkpoint.no_initial_load_model_only",
                              step ? step : 1, path);
    }
    return named <= step || named == 1
               ? OPTSTATE_OK
               : ost_state_warn(state, error,
                                "%s holds step %" PRId64
                                ", and torchtitan resumes the folder with the highest number, "
                                "so a restart before step %d would come back to it. Name it step-%" PRId64,
                                path, step, named, step ? step : 1);
}

optstate_status ost_titan_place(ost_state *state, const char **destination, optstate_error *error) {
    ost_arena *arena = &state->arena;
    ost_training *training = NULL;
    ost_optimizer *optimizer = NULL;
    int64_t step = -1;
    OST_TRY(ost_training_of(state, &training, error));
    OST_TRY(ost_training_choose_optimizer(training, &optimizer, error));
    OST_TRY(optimizer && optimizer->count ? ost_titan_count_steps(state, optimizer, &step, error) : OPTSTATE_OK);

    const char *name = ost_path_name(arena, *destination), *folder = ost_path_parent(arena, *destination);
    OST_NEED(name && folder, error);
    ost_found_step found = {0};
    OST_TRY(step_number(name) < 0 ? ost_titan_find_step(arena, *destination, &found, error) : OPTSTATE_OK);
    /* The trainer would pass over files that lie in its folder of steps. */
    if (found.name || found.unfinished || strcmp(name, STEPS_FOLDER) == 0) {
        folder = (found.name || found.unfinished) && *found.subfolder ? ost_path_join(arena, *destination, STEPS_FOLDER)
                                                                      : *destination;
        name = ost_arena_printf(arena, "step-%" PRId64, step < 0 ? 0 : step ? step : 1);
        OST_NEED(*destination = ost_path_join(arena, folder, name), error);
        OST_TRY(ost_state_warn(state, error, "the step is written as %s", *destination));
    }
    const int named = step_number(name);
    found = (ost_found_step){0};
    OST_TRY(named < 0 ? OPTSTATE_OK : find_in(arena, folder, &found, error));
    if (found.name && step_number(found.name) > named) {
        OST_TRY(ost_state_warn(state, error,
                               "torchtitan would resume %s/%s, which is higher. Move that away, or pass "
                               "--checkpoint.load_step %d",
                               folder, found.name, named));
    }
    return check_name(state, *destination, named, step, error);
}
