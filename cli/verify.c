#include <unistd.h>

#include "checkpoint.h"
#include "print.h"
#include "progress.h"

/* A log that keeps only standard error still gets the first cause. */
static int report_damage(const char *path, const char *first, const char *way_out) {
    const bool is_shown = isatty(STDOUT_FILENO);
    print_error("%s is damaged%s%s\n%s", path, is_shown ? "" : ": ", is_shown ? "" : first, way_out);
    return EXIT_FOUND;
}

static int report_findings(const optstate_state *state, const char *path, const optstate_verify_report *report) {
    const size_t count = optstate_value_count(report->damage);
    for (size_t i = 0; i < count; i++) {
        print_message(stdout, "", optstate_value_bytes(optstate_value_item(report->damage, i), NULL));
    }
    if (count) {
        return report_damage(path, optstate_value_bytes(optstate_value_item(report->damage, 0), NULL),
                             "Restore the files named from another copy, or resume from an earlier checkpoint.");
    }
    const totals sum = totals_of(state);
    printf("ok: ");
    print_padded(path, 0);
    printf(" is whole: %zu tensor%s, %s; %s\n", sum.tensors, PLURAL(sum.tensors), format_bytes(sum.bytes).text,
           report->has_checksums ? "the checksums that its files have all match"
                                 : "its files have no checksums, so a flipped bit would not show");
    return 0;
}

int run_verify(const arguments *given) {
    optstate_state *state = NULL;
    optstate_error error;
    optstate_verify_report report = {0};
    optstate_status status = checkpoint_open(given, 0, &state, &error);
    if (status == OPTSTATE_OK) {
        const optstate_work_options work = progress_start("verifying", given->memory_bytes);
        status = optstate_verify(state, &work, &report, &error);
        progress_clear();
        print_warnings(optstate_state_warnings(state));
    }
    int exit_status = 0;
    if (status == OPTSTATE_CORRUPT) {
        print_message(stdout, "", error.message);
        exit_status =
            report_damage(given->paths[0], error.message,
                          "The rest could not be checked. Restore it from another copy, or use an earlier checkpoint.");
    } else {
        exit_status = status == OPTSTATE_OK ? report_findings(state, given->paths[0], &report) : print_failure(&error);
    }
    optstate_state_close(state);
    return exit_status;
}
