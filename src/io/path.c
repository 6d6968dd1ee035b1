/* Paths as text. */
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "io/folder.h"

char *ost_path_join(ost_arena *arena, const char *folder, const char *name) {
    if (!folder || !name) {
        return NULL;
    }
    return ost_arena_printf(arena, "%s%s%s", folder, *folder && *name && !ost_ends_with(folder, "/") ? "/" : "", name);
}

/* The last component is path[*begin, end). */
static size_t last_component(const char *path, size_t *begin) {
    size_t end = strlen(path);
    while (end > 1 && path[end - 1] == '/') {
        end--;
    }
    for (*begin = end; *begin > 0 && path[*begin - 1] != '/';) {
        --*begin;
    }
    return end;
}

char *ost_path_parent(ost_arena *arena, const char *path) {
    if (!path) {
        return NULL;
    }
    size_t size;
    const size_t end = last_component(path, &size);
    if (optstate_path_is_url(path) && end <= ost_url_root_bytes(path)) {
        return ost_arena_strdup(arena, path);
    }
    if (end > size && end - size <= 2 && strspn(path + size, ".") == end - size) {
        return ost_path_join(arena, path, "..");
    }
    while (size > 1 && path[size - 1] == '/') {
        size--;
    }
    return size ? ost_arena_copy(arena, path, size) : ost_arena_strdup(arena, ".");
}

char *ost_path_name(ost_arena *arena, const char *path) {
    if (!path) {
        return NULL;
    }
    size_t begin;
    const size_t end = last_component(path, &begin);
    return ost_arena_copy(arena, path + begin, end - begin);
}

optstate_status ost_path_inside(ost_arena *arena, const char *folder, const char *relative, const char **path,
                                optstate_error *error) {
    OST_NEED(folder && relative, error);
    if (*relative == '\0' || *relative == '/' || strcmp(relative, "..") == 0 || ost_starts_with(relative, "../") ||
        ost_ends_with(relative, "/..") || strstr(relative, "/../")) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s: the checkpoint names the path '%s', which leads outside its folder; it is not followed",
                        folder, relative);
    }
    *path = ost_path_join(arena, folder, relative);
    OST_NEED(*path, error);
    return OPTSTATE_OK;
}

optstate_status ost_path_absolute(ost_arena *arena, const char *path, const char **absolute, optstate_error *error) {
    OST_TRY(optstate_path_check(path, error));
    if (optstate_path_is_url(path)) {
        return ost_path_resolve(arena, path, absolute, error);
    }
    char working_folder[PATH_MAX];
    if (*path != '/' && !getcwd(working_folder, sizeof working_folder)) {
        return OST_FAIL_ERRNO(error, errno, "%s: cannot tell the working folder", path);
    }
    OST_NEED(*absolute = *path == '/' ? path : ost_path_join(arena, working_folder, path), error);
    return OPTSTATE_OK;
}

optstate_status ost_path_resolve(ost_arena *arena, const char *path, const char **resolved, optstate_error *error) {
    ost_address address;
    OST_TRY(ost_address_of(path, &address, error));
    const bool is_url = address.store != &ost_local_store;
    char absolute[PATH_MAX];
    if (is_url || realpath(path, absolute)) {
        *resolved = ost_arena_strdup(arena, is_url ? address.path : absolute);
        OST_NEED(*resolved, error);
        return OPTSTATE_OK;
    }
    const int code = errno;
    const char *name = ost_path_name(arena, path);
    OST_NEED(name, error);
    if (code != ENOENT || *name == '\0' || strcmp(name, ".") == 0 || strcmp(name, "..") == 0) {
        return OST_FAIL_ERRNO(error, code, "%s: cannot follow this path", path);
    }
    const char *parent = NULL;
    OST_TRY(ost_path_resolve(arena, ost_path_parent(arena, path), &parent, error));
    *resolved = ost_path_join(arena, parent, name);
    OST_NEED(*resolved, error);
    return OPTSTATE_OK;
}
