/* The one seam to paths and folders. A path may be a URL, where there is no folder to make, sync or lock. */
#ifndef OST_IO_FOLDER_H
#define OST_IO_FOLDER_H

#include "base/value.h"
#include "io/file.h"

/* These return NULL when memory runs out, or when given a NULL. */
char *ost_path_join(ost_arena *arena, const char *folder, const char *name);
char *ost_path_parent(ost_arena *arena, const char *path);
/* The last component, without trailing slashes. */
char *ost_path_name(ost_arena *arena, const char *path);

/* Joins a path that a checkpoint itself supplied, refusing one that leads out of `folder`. */
OST_FALLIBLE ost_path_inside(ost_arena *arena, const char *folder, const char *relative, const char **path,
                             optstate_error *error);
/* The same path from the root: `path` itself if it is so already. */
OST_FALLIBLE ost_path_absolute(ost_arena *arena, const char *path, const char **absolute, optstate_error *error);
/* Absolute and without symbolic links. The path's end need not exist. */
OST_FALLIBLE ost_path_resolve(ost_arena *arena, const char *path, const char **resolved, optstate_error *error);
/* Follows symbolic links. A missing path is no error. */
OST_FALLIBLE ost_path_info(const char *path, ost_file_info *info, optstate_error *error);
/* The same of a symbolic link itself, which is neither a folder nor regular. */
OST_FALLIBLE ost_link_info(const char *path, ost_file_info *info, optstate_error *error);
/* At a URL: only of a file, and perhaps as a copy and a removal. */
OST_FALLIBLE ost_path_rename(const char *from, const char *to, optstate_error *error);
/* ost_file_store of a file that must appear whole. On a disk it is written as `draft`, unless that is NULL, and
 * renamed.
 */
OST_FALLIBLE ost_file_store_whole(const char *path, const char *draft, const void *data, size_t size,
                                  optstate_error *error);
/* Swaps two paths in one step. OPTSTATE_UNSUPPORTED where the file system cannot. */
OST_FALLIBLE ost_path_exchange(const char *a, const char *b, optstate_error *error);
/* Removes a file or an empty folder. A missing one is no error. */
OST_FALLIBLE ost_path_remove(const char *path, optstate_error *error);
/* The same for the files whose paths inside `folder` are the keys of `names`, in few requests. */
OST_FALLIBLE ost_files_remove(const char *folder, const ost_value *names, optstate_error *error);
/* Removes a file, or a folder and all in it, following no symbolic link. */
OST_FALLIBLE ost_path_remove_tree(const char *path, optstate_error *error);

/* A map from each entry's name to None, in byte order. */
OST_FALLIBLE ost_folder_list(ost_arena *arena, const char *path, ost_value **names, optstate_error *error);
/* A map from the path of each file under the URL `folder`, at any depth, to its size. */
OST_FALLIBLE ost_url_list_files(ost_arena *arena, const char *folder, ost_value **files, optstate_error *error);
/* Makes the folder and its missing parents, and syncs the parent of each new one. */
OST_FALLIBLE ost_folder_create(const char *path, optstate_error *error);
OST_FALLIBLE ost_folder_sync(const char *path, optstate_error *error);
/* Has an NFS client ask its server whether the folder has changed. It tells by the time of the last change, which two
 * changes in one clock tick share; `touch` sets that time, which makes every client that asks forget what it cached. */
void ost_folder_revalidate(const char *path, bool touch);
/* Leaves a folder with something in it, and a symbolic link to one, as they are. */
void ost_folder_remove_if_empty(const char *path);
OST_FALLIBLE ost_folder_free_bytes(const char *path, uint64_t *bytes, optstate_error *error);
/* Waits for the lock on the file `path`, which exists only while it is held. Dying releases it too. */
OST_FALLIBLE ost_lock_acquire(const char *path, ost_file *lock, optstate_error *error);
void ost_lock_release(ost_file *lock);
/* Whether it is certain that nobody holds that lock. It is not where the file system has no locks. */
bool ost_lock_is_free(const char *path);

#endif
