#include "formats/input.h"

#include <string.h>
#include <strings.h>

#include "base/checked.h"
#include "base/text.h"
#include "formats/registry.h"
#include "io/folder.h"

#define HEAD_BYTES (4 * OST_KIB)
/* A diagnosis must stay quick on a path such as a home folder. */
#define MAX_DIAGNOSED_DEPTH 3
#define MAX_DIAGNOSED_PATHS 10000

static optstate_status read_head(const char *path, uint8_t *head, size_t capacity, size_t *size,
                                 optstate_error *error) {
    ost_file file = {0};
    ost_file_info info;
    OST_TRY(ost_file_open_read(path, &file, &info, error));
    *size = OST_MIN(info.size, capacity);
    const optstate_status status = ost_file_read(&file, 0, head, *size, error);
    ost_file_close(&file);
    return status;
}

optstate_status ost_input_look(ost_arena *arena, const char *path, ost_input *input, optstate_error *error) {
    *input = (ost_input){.path = path,
                         .names = input->names,
                         .model = input->model,
                         .plan = input->plan,
                         .settings = input->settings,
                         .hf_config = input->hf_config,
                         .copies = input->copies,
                         .copy_count = input->copy_count};
    ost_file_info info;
    OST_TRY(ost_path_info(path, &info, error));
    if (!info.exists) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s does not exist", path);
    }
    if (info.is_folder) {
        ost_value *entries = NULL;
        OST_TRY(ost_folder_list(arena, path, &entries, error));
        input->entries = entries;
        return OPTSTATE_OK;
    }
    if (!info.is_regular) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "%s is a pipe or a device; a checkpoint is a file or a folder",
                        path);
    }
    uint8_t *head = OST_NEW(arena, uint8_t, HEAD_BYTES + 1);
    OST_NEED(head, error);
    input->head = head;
    input->file_bytes = info.size;
    return read_head(path, head, HEAD_BYTES, &input->head_bytes, error);
}

static const char *const partial_endings[] = {".part",  ".partial",  ".crdownload", ".download", ".incomplete",
                                              ".aria2", ".filepart", ".gstmp",      NULL};

static const char *diagnose_content(const char *path, bool holds_tensors) {
    char head[257] = {0};
    size_t size = 0;
    if (read_head(path, (uint8_t *)head, sizeof head - 1, &size, NULL) != OPTSTATE_OK) {
        return NULL;
    }
    if (ost_starts_with(head, "version https://git-lfs.")) {
        return "is a Git LFS pointer, not the file itself; run `git lfs pull` in that repository";
    }
    if (!holds_tensors) {
        return NULL;
    }
    const char *text = head + strspn(head, " \t\r\n");
    if (strncasecmp(text, "<!doctype", 9) == 0 || strncasecmp(text, "<html", 5) == 0 ||
        ost_starts_with(text, "<?xml")) {
        return "is a web page, which a failed download saved in place of the file; download it again";
    }
    static const char zeros[sizeof head] = {0};
    if (memcmp(head, zeros, sizeof head) == 0) {
        return size ? "starts with zeros, as after a download or copy that did not finish; fetch it again"
                    : "is empty, as after a save, download or copy that did not finish; fetch it again";
    }
    return NULL;
}

static const char *diagnose_path(ost_arena *arena, const char *path, int depth, int *budget) {
    ost_file_info info;
    if (!path || (*budget)-- <= 0 || ost_path_info(path, &info, NULL) != OPTSTATE_OK) {
        return NULL;
    }
    const char *cause = NULL;
    if (!info.exists && depth > 0) {
        cause = "is a symbolic link to a file that is missing; copy the folder with `cp -L`, or download it again";
    } else if (info.is_regular && ost_ends_with_any(path, partial_endings)) {
        cause = "belongs to a download that did not finish; let it finish, or download it again";
    } else if (info.is_regular) {
        cause = diagnose_content(
            path, depth == 0 || ost_format_of_ending(path) || ost_format_is_part_name(strrchr(path, '/') + 1));
    }
    ost_value *entries = NULL;
    if (!info.is_folder || depth > MAX_DIAGNOSED_DEPTH || ost_folder_list(arena, path, &entries, NULL) != OPTSTATE_OK) {
        return cause ? ost_arena_printf(arena, "%s %s", path, cause) : NULL;
    }
    for (size_t i = 0; i < entries->count && !cause; i++) {
        if (strcmp(entries->keys[i]->text, ".git") != 0) {
            cause = diagnose_path(arena, ost_path_join(arena, path, entries->keys[i]->text), depth + 1, budget);
        }
    }
    return cause;
}

const char *ost_input_diagnose(ost_arena *arena, const char *path) {
    int budget = MAX_DIAGNOSED_PATHS;
    const char *cause = diagnose_path(arena, path, 0, &budget);
    for (const char *const *ending = partial_endings; !cause && *ending; ending++) {
        cause = diagnose_path(arena, ost_arena_printf(arena, "%s%s", path, *ending), 0, &(int){1});
    }
    return cause;
}
