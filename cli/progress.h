/* Long work: its progress on a terminal, and stopping it cleanly on a signal. */
#ifndef OPTSTATE_CLI_PROGRESS_H
#define OPTSTATE_CLI_PROGRESS_H

#include "optstate/base.h"

/* From here on, Ctrl-C and SIGTERM cancel work that runs with the options returned. A second Ctrl-C kills. */
optstate_work_options progress_start(const char *verb, uint64_t memory_bytes);
/* Erases the line, if one is drawn. */
void progress_clear(void);
double progress_seconds(void);

#endif
