#include <string.h>

#include "arguments.h"
#include "optstate/run.h"
#include "print.h"
#include "progress.h"

static void warn(void *context, const char *text) {
    (void)context;
    print_warning(text);
}

int run_latest(const arguments *given) {
    const char *folder = given->paths[0];
    /* A stock trainer that is handed the path checks no checksum. */
    optstate_latest_options options = {.verify = given->verify || !given->quick, .warn = warn};
    if (options.verify) {
        options.work = progress_start("verifying", 0);
    }
    optstate_run_step latest;
    optstate_error error;
    const optstate_status status = optstate_run_latest(folder, &options, &latest, &error);
    progress_clear();
    if (status != OPTSTATE_OK) {
        return print_failure(&error);
    }
    if (latest.step < 0) {
        print_error(
            "there is no finished checkpoint in %s; pass the folder that holds the numbered steps, such as "
            "step-00001200, checkpoint-500 or global_step500",
            folder);
        return EXIT_TROUBLE;
    }
    print_padded(folder, 0);
    printf("%s", folder[strlen(folder) - 1] == '/' ? "" : "/");
    print_padded(latest.name, 0);
    printf("\n");
    return 0;
}
