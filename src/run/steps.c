#include "run/steps.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "base/text.h"
#include "base/words.h"
#include "formats/registry.h"
#include "io/folder.h"
#include "io/listings.h"
#include "io/requests.h"
#include "training/lightning.h"

#define STEPS_AT_ONCE 64
#define UNREADABLE "?"
/* Of a last.ckpt that does not open. It is put after all others, so that it is judged and not passed over. */
#define UNKNOWN_STEP (-2)

optstate_run_step optstate_run_step_of(int64_t step) {
    optstate_run_step named = {.step = step};
    snprintf(named.name, sizeof named.name, "step-%08" PRId64, step);
    return named;
}

static bool is_step_ending(const char *ending) {
    const ost_format *format = ost_format_of_ending(ending);
    return !*ending || (format && format->step_endings && ost_is_among(ending, format->step_endings));
}

/* As in epoch=3-step=1200-val_loss=0.25.ckpt. */
static int64_t lightning_step_number(const char *name) {
    for (const char *at = strstr(name, "step="); at; at = strstr(at + 1, "step=")) {
        char *end = NULL;
        errno = 0;
        const int64_t step = strtoll(at + strlen("step="), &end, 10);
        const bool is_count = errno == 0 && isdigit((unsigned char)at[strlen("step=")]) &&
                              !(end[0] == '.' && isdigit((unsigned char)end[1]));
        if (is_count && (at == name || at[-1] == '-')) {
            return step;
        }
    }
    return -1;
}

int64_t optstate_run_step_number(const char *name) {
    if (ost_ends_with(name, OST_LIGHTNING_ENDING)) {
        return lightning_step_number(name);
    }
    static const char *const prefixes[] = {"", "step", "global_step", "checkpoint", "ckpt", "iter", NULL};
    const size_t start = strcspn(name, "0123456789");
    const bool has_separator = start > 1 && strchr("-_", name[start - 1]);
    char *end = NULL;
    errno = 0;
    const int64_t step = strtoll(name + start, &end, 10);
    char prefix[16] = {0};
    if (!name[start] || start >= sizeof prefix) {
        return -1;
    }
    memcpy(prefix, name, start - has_separator);
    const bool fits = errno == 0 && ost_is_among(prefix, prefixes) && is_step_ending(end);
    return fits ? step : -1;
}

int ost_steps_order(const optstate_run_step *a, const optstate_run_step *b) {
    if (a->step != b->step) {
        return a->step > b->step ? -1 : 1;
    }
    /* Lightning adds -v1, -v2 and so on to a name that is taken. */
    const size_t a_size = ost_ends_with(a->name, OST_LIGHTNING_ENDING) ? strlen(a->name) : 0;
    const size_t b_size = ost_ends_with(b->name, OST_LIGHTNING_ENDING) ? strlen(b->name) : 0;
    return a_size != b_size ? (a_size > b_size ? -1 : 1) : strcmp(b->name, a->name);
}

static int compare_steps(const void *a, const void *b) {
    return ost_steps_order(&((const ost_step *)a)->id, &((const ost_step *)b)->id);
}

optstate_status ost_step_locate(ost_arena *arena, const char *folder, const optstate_run_step *step,
                                ost_step_paths *paths, optstate_error *error) {
    paths->folder = ost_path_join(arena, folder, step->name);
    paths->commit = ost_path_join(arena, paths->folder, ost_format_default()->commit_file);
    paths->mark = ost_path_join(arena, paths->folder, ost_arena_printf(arena, ".managed-%s", step->name));
    paths->begun = ost_path_join(arena, paths->folder, ost_arena_printf(arena, ".begun-%s", step->name));
    paths->token = ost_path_join(arena, paths->folder, ".last-save");
    OST_NEED(paths->commit && paths->mark && paths->begun && paths->token, error);
    return OPTSTATE_OK;
}

/* Damage is an answer. Any other failure says nothing about the file. */
static optstate_status unless_damage(optstate_status status, const optstate_error *cause, optstate_error *error) {
    const bool is_answer = status == OPTSTATE_OK || status == OPTSTATE_CORRUPT || status == OPTSTATE_UNSUPPORTED;
    return is_answer ? OPTSTATE_OK : OST_FAIL(error, status, "%s", cause->message);
}

optstate_status ost_step_commit(ost_arena *arena, const ost_step_paths *paths, const char **commit,
                                optstate_error *error) {
    optstate_error cause;
    const optstate_status status = ost_format_default()->commit_id(arena, paths->folder, commit, &cause);
    *commit = status == OPTSTATE_OK ? *commit : UNREADABLE;
    return unless_damage(status, &cause, error);
}

optstate_status ost_step_has_landed(ost_arena *arena, const ost_step_paths *paths, const ost_save_record *record,
                                    bool *landed, optstate_error *error) {
    const char *commit = NULL;
    OST_TRY(ost_step_commit(arena, paths, &commit, error));
    const bool may_be_the_old_one = *record->replaces && strcmp(commit, UNREADABLE) == 0;
    *landed = *commit && strcmp(commit, record->replaces) != 0 && !may_be_the_old_one;
    return OPTSTATE_OK;
}

static optstate_status read_begun(ost_steps *steps, ost_arena *scratch, const ost_step_paths *paths, ost_step *step,
                                  optstate_error *error) {
    ost_file_info info;
    OST_TRY(ost_path_info(paths->begun, &info, error));
    step->has_begun = info.is_regular;
    if (!step->has_begun) {
        return OPTSTATE_OK;
    }
    ost_listings_forget(); /* its job may end the save at any moment */
    /* One that is cut short was being written when its job died, before any of the save. */
    ost_save_record begun = {.continues = -1};
    optstate_error cause;
    OST_TRY(unless_damage(ost_save_record_read(&steps->arena, paths->begun, &begun, &cause), &cause, error));
    OST_TRY(begun.order ? ost_step_has_landed(scratch, paths, &begun, &step->has_landed, error) : OPTSTATE_OK);
    step->last_order = begun.order;
    if (step->has_landed) {
        step->record = begun;
    }
    steps->has_held_a_step |= begun.continues >= 0;
    return OPTSTATE_OK;
}

/* `begun` is read first, since a job that ends its save meanwhile renames it to `mark`. */
static optstate_status read_marks(ost_steps *steps, ost_arena *scratch, const ost_step_paths *paths, ost_step *step,
                                  optstate_error *error) {
    ost_file_info mark;
    ost_file_info commit;
    OST_TRY(read_begun(steps, scratch, paths, step, error));
    OST_TRY(ost_path_info(paths->mark, &mark, error));
    OST_TRY(ost_path_info(paths->commit, &commit, error));
    if (mark.is_regular && mark.size && !step->has_landed) {
        optstate_error cause;
        OST_TRY(unless_damage(ost_save_record_read(&steps->arena, paths->mark, &step->record, &cause), &cause, error));
        step->has_bad_record = !step->record.order;
    }
    step->is_marked = mark.is_regular || step->has_begun;
    step->was_committed = commit.exists || step->record.order || step->has_bad_record;
    step->last_order = OST_MAX(step->last_order, step->record.order);
    if (step->record.order) {
        step->branch = ost_line_branch_at(step->record.line, step->id.step);
    } else if (step->has_bad_record || (step->has_begun && !mark.is_regular && !commit.exists)) {
        step->branch = OST_BRANCH_NONE;
    } else if (mark.is_regular) {
        step->branch = OST_BRANCH_UNRECORDED;
    }
    return OPTSTATE_OK;
}

static optstate_status read_step(ost_steps *steps, ost_arena *scratch, ost_step *step, optstate_error *error) {
    ost_step_paths paths;
    ost_file_info info;
    OST_TRY(ost_step_locate(scratch, steps->folder, &step->id, &paths, error));
    OST_TRY(ost_link_info(paths.folder, &info, error));
    step->is_link = info.exists && !info.is_folder && !info.is_regular;
    OST_TRY(step->is_link ? ost_path_info(paths.folder, &info, error) : OPTSTATE_OK);
    step->is_unreachable = step->is_link && !info.exists;
    step->has_own_name = strcmp(step->id.name, optstate_run_step_of(step->id.step).name) == 0;
    step->branch = OST_BRANCH_FOREIGN;
    return step->has_own_name && info.is_folder ? read_marks(steps, scratch, &paths, step, error) : OPTSTATE_OK;
}

/* Whether it looks like a checkpoint without its manifest, or one that a purge of old files has emptied. */
static optstate_status looks_committed(ost_steps *steps, const ost_step *step, bool *looks, optstate_error *error) {
    ost_value *names = NULL;
    const char *path = ost_path_join(&steps->arena, steps->folder, step->id.name);
    ost_file_info info;
    OST_NEED(path, error);
    OST_TRY(ost_path_info(path, &info, error));
    OST_TRY(info.is_folder ? ost_folder_list(&steps->arena, path, &names, error) : OPTSTATE_OK);
    const ost_format *native = ost_format_default();
    size_t shards = 0;
    size_t others = 0;
    for (size_t i = 0; i < ost_value_count(names); i++) {
        const char *name = names->keys[i]->text;
        *(ost_glob_match(native->data_files, name) ? &shards : &others) += native->owns(name);
    }
    *looks = names && !others && (shards || !names->count);
    return OPTSTATE_OK;
}

/* Without a record, one such folder may be a first save that was killed. Several are a run that lost its manifests. */
static optstate_status presume_commits(ost_steps *steps, optstate_error *error) {
    size_t count = 0;
    for (size_t i = 0; i < steps->count; i++) {
        ost_step *step = &steps->items[i];
        if (step->has_own_name && !step->has_begun) {
            OST_TRY(looks_committed(steps, step, &step->was_committed, error));
            count += step->was_committed;
        }
    }
    for (size_t i = 0; i < steps->count; i++) {
        steps->items[i].was_committed &= count > 1 || steps->items[i].is_link;
    }
    return OPTSTATE_OK;
}

static optstate_status find_last_line(ost_steps *steps, optstate_error *error) {
    const ost_save_record *head = steps->local.order ? &steps->local : NULL;
    int64_t head_step = steps->local.step;
    bool has_own = false;
    steps->head_order = steps->last_order = steps->local.order;
    for (size_t i = 0; i < steps->count; i++) {
        const ost_step *step = &steps->items[i];
        if (step->record.order > steps->head_order) {
            head = &step->record;
            head_step = step->id.step;
        }
        steps->head_order = OST_MAX(steps->head_order, step->record.order);
        steps->last_order = OST_MAX(steps->last_order, step->last_order);
        steps->has_held_a_step |= step->was_committed;
        has_own |= step->was_committed && step->branch != OST_BRANCH_FOREIGN;
    }
    if (!head) {
        const int64_t branch = has_own ? OST_BRANCH_UNRECORDED : OST_BRANCH_FOREIGN;
        return ost_line_fork(&steps->arena, (ost_line){0}, 0, branch, &steps->line, error);
    }
    /* A step without a record that is higher than all that the head knew of was saved after it. */
    const int64_t known = OST_MIN(OST_MAX(head_step, head->last_unrecorded), INT64_MAX - 1);
    return ost_line_fork(&steps->arena, head->line, known + 1, OST_BRANCH_UNRECORDED, &steps->line, error);
}

/* A folder that is missing behind a link is on a disk that is not mounted, and no new run. */
static optstate_status refuse_dead_link(ost_arena *arena, const char *folder, optstate_error *error) {
    char *path = ost_arena_strdup(arena, folder);
    OST_NEED(path, error);
    for (size_t end = optstate_path_is_url(path) ? 0 : strlen(path); end > 0; end--) {
        if (path[end] == '/' || !path[end]) {
            ost_file_info link;
            ost_file_info target;
            path[end] = '\0';
            OST_TRY(ost_link_info(path, &link, error));
            OST_TRY(ost_path_info(path, &target, error));
            if (link.exists && !target.exists) {
                return OST_FAIL(error, OPTSTATE_IO,
                                "%s is a link that leads nowhere, so the run is out of reach; mount or restore what it "
                                "points to, or remove the link to start afresh",
                                path);
            }
        }
    }
    return OPTSTATE_OK;
}

/* Lightning's last.ckpt has no step in its name, and nor has one that is named by a metric. */
static optstate_status ask_lightning_step(ost_arena *scratch, const char *folder, optstate_run_step *id,
                                          optstate_error *error) {
    const char *path = ost_path_join(scratch, folder, id->name);
    OST_NEED(path, error);
    optstate_state *state = NULL;
    optstate_error cause;
    const optstate_status status = optstate_state_open(path, NULL, &state, &cause);
    if (status == OPTSTATE_OK) {
        id->step = ost_lightning_step(state);
        optstate_state_close(state);
    } else if (ost_starts_with(id->name, "last")) {
        id->step = UNKNOWN_STEP;
    }
    return status == OPTSTATE_BAD_ARGUMENT ? OPTSTATE_OK : unless_damage(status, &cause, error);
}

/* A trainer may keep its steps in a subfolder of its own. Their names then begin with that. */
static optstate_status list_entries(const char *folder, ost_arena *scratch, ost_value **names, const char **subfolder,
                                    optstate_error *error) {
    OST_TRY(ost_folder_list(scratch, folder, names, error));
    for (size_t i = 0; i < (*names)->count; i++) {
        const char *name = (*names)->keys[i]->text;
        if (optstate_run_step_number(name) >= 0 || ost_ends_with(name, OST_LIGHTNING_ENDING)) {
            return OPTSTATE_OK;
        }
    }
    ost_found_step found;
    OST_TRY(ost_format_find_step(scratch, folder, &found, error));
    if (!found.name) {
        return OPTSTATE_OK;
    }
    *subfolder = found.subfolder;
    OST_NEED(folder = ost_path_join(scratch, folder, found.subfolder), error);
    return ost_folder_list(scratch, folder, names, error);
}

static optstate_status list_names(ost_steps *steps, ost_arena *scratch, optstate_error *error) {
    ost_file_info info;
    ost_value *names = NULL;
    OST_TRY(ost_path_info(steps->folder, &info, error));
    if (!info.exists) {
        return refuse_dead_link(scratch, steps->folder, error);
    }
    if (!info.is_folder) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s is not a folder; pass the one that holds the numbered steps",
                        steps->folder);
    }
    const char *subfolder = "";
    OST_TRY(list_entries(steps->folder, scratch, &names, &subfolder, error));
    OST_NEED(OST_GROW(&steps->arena, steps->items, steps->capacity, (size_t)names->count + 1), error);
    int64_t highest = 0;
    for (size_t i = 0; i < names->count; i++) {
        optstate_run_step id = {.step = optstate_run_step_number(names->keys[i]->text)};
        if ((size_t)snprintf(id.name, sizeof id.name, "%s%s", subfolder, names->keys[i]->text) >= sizeof id.name) {
            continue;
        }
        if (id.step < 0 && ost_ends_with(id.name, OST_LIGHTNING_ENDING)) {
            OST_TRY(ask_lightning_step(scratch, steps->folder, &id, error));
        }
        if (id.step != -1) {
            highest = OST_MAX(highest, id.step);
            steps->items[steps->count++] = (ost_step){.id = id};
        }
    }
    for (size_t i = 0; i < steps->count; i++) {
        int64_t *step = &steps->items[i].id.step;
        *step = *step == UNKNOWN_STEP ? OST_MIN(highest, INT64_MAX - 1) + 1 : *step;
    }
    qsort(steps->items, steps->count, sizeof *steps->items, compare_steps);
    return OPTSTATE_OK;
}

optstate_status ost_steps_read_local(ost_arena *arena, const char *folder, ost_save_record *record, bool *is_damaged,
                                     optstate_error *error) {
    const char *path = ost_path_join(arena, folder, OST_LOCAL_RECORD_NAME);
    ost_file_info info;
    optstate_error cause;
    *record = (ost_save_record){0};
    OST_TRY(ost_file_stat(path, &info, error));
    const optstate_status status = info.exists ? ost_save_record_read(arena, path, record, &cause) : OPTSTATE_OK;
    *is_damaged = status != OPTSTATE_OK;
    return unless_damage(status, &cause, error);
}

/* In a bucket each step takes two requests, so those of many are made together. Returns where they end. */
static size_t expect_steps(const ost_steps *steps, ost_arena *scratch, size_t first) {
    const size_t end = OST_MIN(first + STEPS_AT_ONCE, steps->count);
    ost_value *folders = ost_value_new(scratch, OPTSTATE_LIST), *marks = ost_value_new(scratch, OPTSTATE_LIST);
    for (size_t i = first; i < end; i++) {
        ost_step_paths paths;
        if (ost_step_locate(scratch, steps->folder, &steps->items[i].id, &paths, NULL) != OPTSTATE_OK ||
            !ost_list_append(scratch, folders, ost_value_string(scratch, paths.folder)) ||
            !ost_list_append(scratch, marks, ost_value_string(scratch, paths.mark))) {
            return end;
        }
    }
    ost_listings_expect(folders);
    ost_files_expect(marks);
    return end;
}

optstate_status ost_steps_read(const char *folder, ost_steps *steps, optstate_error *error) {
    if (!folder || !*folder) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "the path of the run's folder is empty");
    }
    OST_TRY(optstate_path_check(folder, error));
    OST_NEED(steps->folder = ost_arena_strdup(&steps->arena, folder), error);
    ost_arena scratch = {0};
    ost_listings_keep();
    optstate_status status = list_names(steps, &scratch, error);
    if (status == OPTSTATE_OK) {
        status = ost_steps_read_local(&steps->arena, folder, &steps->local, &steps->has_bad_local, error);
    }
    bool has_commit = false;
    for (size_t i = 0, expected = 0; i < steps->count && status == OPTSTATE_OK; i++) {
        ost_arena_release(&scratch);
        if (optstate_path_is_url(folder) && (i == expected || steps->items[i - 1].has_begun)) {
            expected = expect_steps(steps, &scratch, i);
        }
        status = read_step(steps, &scratch, &steps->items[i], error);
        has_commit |= steps->items[i].was_committed;
    }
    ost_listings_release();
    ost_arena_release(&scratch);
    OST_TRY(status);
    OST_TRY(has_commit ? OPTSTATE_OK : presume_commits(steps, error));
    return find_last_line(steps, error);
}

const ost_step *ost_steps_begun_last(const ost_steps *steps) {
    const ost_step *last = NULL;
    for (size_t i = 0; i < steps->count; i++) {
        last = steps->items[i].last_order > (last ? last->last_order : 0) ? &steps->items[i] : last;
    }
    return last;
}

ost_step *ost_steps_find(const ost_steps *steps, const char *name) {
    for (size_t i = 0; i < steps->count; i++) {
        if (strcmp(steps->items[i].id.name, name) == 0) {
            return &steps->items[i];
        }
    }
    return NULL;
}

ost_step *ost_steps_add(ost_steps *steps, const optstate_run_step *id) {
    size_t at = 0;
    while (at < steps->count && ost_steps_order(&steps->items[at].id, id) < 0) {
        at++;
    }
    if (at == steps->count || ost_steps_order(&steps->items[at].id, id) != 0) {
        if (!OST_GROW(&steps->arena, steps->items, steps->capacity, steps->count + 1)) {
            return NULL;
        }
        memmove(&steps->items[at + 1], &steps->items[at], (steps->count++ - at) * sizeof *steps->items);
        steps->items[at] = (ost_step){.id = *id, .branch = OST_BRANCH_NONE, .has_own_name = true};
    }
    return &steps->items[at];
}

/* "None yet" would start the run afresh. A model folder is let through: a run may begin beside its first weights. */
optstate_status ost_steps_refuse_lone_checkpoint(const char *folder, optstate_error *error) {
    const ost_format *format = NULL;
    ost_bid bid = OST_BID_NO;
    ost_file_info info;
    OST_TRY(ost_path_info(folder, &info, error));
    OST_TRY(info.exists ? ost_format_of_path(folder, &format, &bid, error) : OPTSTATE_OK);
    if (bid < OST_BID_YES || format->holds == OST_HOLDS_MODEL) {
        return OPTSTATE_OK;
    }
    return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                    "%s is itself a checkpoint (%s), with no numbered steps in it; load it by this path, or pass the "
                    "run's folder, which holds the steps",
                    folder, format->name);
}
