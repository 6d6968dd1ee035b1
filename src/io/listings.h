/* Folders in a store that has none, and a thread's memory of what it has listed.
 *
 * Opening a checkpoint asks about each of its files, and in a bucket each question is a round trip. One listing has
 * all the answers, so between these two calls the thread asks nothing twice, until it changes a file itself. They nest.
 */
#ifndef OST_IO_LISTINGS_H
#define OST_IO_LISTINGS_H

#include "base/value.h"
#include "io/file.h"

void ost_listings_keep(void);
void ost_listings_release(void);
/* For a thread that has changed a file, or needs fresh answers. */
void ost_listings_forget(void);

/* Lists the folders in the list `urls` all at once. Failures are left for the questions about them. */
void ost_listings_expect(const ost_value *urls);

/* ost_file_stat, ost_path_info and ost_folder_list of a URL. */
OST_FALLIBLE ost_listed_file(const ost_address *file, ost_file_info *info, optstate_error *error);
OST_FALLIBLE ost_listed_path(const ost_address *path, ost_file_info *info, optstate_error *error);
OST_FALLIBLE ost_listed_names(const ost_address *folder, optstate_entry_fn visit, void *listing, optstate_error *error);

#endif
