#include <stdlib.h>

#include "checkpoint.h"
#include "conversion.h"
#include "optstate/spill.h"
#include "print.h"
#include "progress.h"

static void print_plan(const optstate_state *state, const char *source, const optstate_value *files) {
    const short_text layout = format_layout(optstate_state_layout(state));
    const totals sum = totals_of(state);
    printf("would read ");
    print_padded(source, 0);
    printf(" (%s%s%s): %zu tensor%s and %zu value%s\n", optstate_state_format(state), *layout.text ? ", " : "",
           layout.text, sum.tensors, PLURAL(sum.tensors), sum.values, PLURAL(sum.values));
    for (size_t i = 0; i < optstate_value_count(files); i++) {
        printf("  %10s  ", format_bytes((uint64_t)optstate_value_int(optstate_value_item(files, i))).text);
        print_padded(optstate_value_bytes(optstate_value_key(files, i), NULL), 0);
        printf("\n");
    }
}

static void report(const optstate_state *state, const arguments *given, const optstate_value *files) {
    const size_t count = optstate_value_count(files);
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        bytes += (uint64_t)optstate_value_int(optstate_value_item(files, i));
    }
    if (given->convert.dry_run) {
        print_plan(state, given->paths[given->path_count - 2], files);
    }
    printf(given->convert.dry_run ? "would write " : "wrote ");
    print_padded(given->paths[given->path_count - 1], 0);
    if (given->convert.dry_run) {
        printf(": %s (%s bytes)\n", format_bytes(bytes).text, format_count(bytes).text);
    } else {
        printf(": %zu file%s, %s in %.1f s\n", count, PLURAL(count), format_bytes(bytes).text, progress_seconds());
    }
}

int run_convert(const arguments *given) {
    const char *scratch = getenv("TMPDIR");
    optstate_spill_metadata(scratch && *scratch ? scratch : "/var/tmp"); /* /tmp is often memory itself */
    conversion job = {0};
    optstate_error error;
    optstate_status status = conversion_open(given, &job, &error);
    if (status == OPTSTATE_OK) {
        const char *verb = job.earlier_count ? "averaging" : "converting";
        status = conversion_run(given, progress_start(verb, given->memory_bytes), &job, &error);
        progress_clear();
        print_warnings(optstate_state_warnings(job.state));
    }
    if (status == OPTSTATE_OK && job.parts_left) {
        printf("wrote part %d/%d in %.1f s; ", given->convert.part, given->convert.parts, progress_seconds());
        print_padded(given->paths[given->path_count - 1], 0);
        printf(" appears once %d more %s ended\n", job.parts_left, job.parts_left == 1 ? "has" : "have");
    } else if (status == OPTSTATE_OK) {
        report(job.state, given, job.files);
    }
    conversion_release(&job);
    return status == OPTSTATE_OK ? 0 : print_failure(&error);
}
