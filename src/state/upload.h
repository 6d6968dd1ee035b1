/* The transfer engine's writing side for a URL: each file goes out in order, and several files at once. */
#ifndef OST_STATE_UPLOAD_H
#define OST_STATE_UPLOAD_H

#include "state/output.h"
#include "state/progress.h"

typedef struct ost_upload {
    const ost_output_file *plan;
    const char *path;
} ost_upload;

OST_FALLIBLE ost_uploads_run(const ost_output *output, const ost_upload *uploads, size_t count,
                             const optstate_work_options *options, ost_progress *progress, optstate_error *error);

#endif
