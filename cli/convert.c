#include <stdlib.h>

#include "checkpoint.h"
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
        print_plan(state, given->paths[0], files);
    }
    printf(given->convert.dry_run ? "would write " : "wrote ");
    print_padded(given->paths[1], 0);
    if (given->convert.dry_run) {
        printf(": %s (%s bytes)\n", format_bytes(bytes).text, format_count(bytes).text);
    } else {
        printf(": %zu file%s, %s in %.1f s\n", count, PLURAL(count), format_bytes(bytes).text, progress_seconds());
    }
}

int run_convert(const arguments *given) {
    const char *scratch = getenv("TMPDIR");
    optstate_spill_metadata(scratch && *scratch ? scratch : "/var/tmp"); /* /tmp is often memory itself */
    optstate_state *state = NULL;
    optstate_error error;
    if (checkpoint_open(given, &state, &error) != OPTSTATE_OK) {
        return print_failure(&error);
    }
    optstate_convert_options options = given->convert;
    if (given->like_path && optstate_state_open(given->like_path, NULL, &options.like, &error) != OPTSTATE_OK) {
        optstate_state_close(state);
        return print_failure(&error);
    }
    options.work = progress_start("converting", given->memory_bytes);
    int parts_left = 0;
    options.parts_left = &parts_left;
    const optstate_value *files = NULL;
    const optstate_status status = optstate_convert(state, given->paths[1], &options, &files, &error);
    progress_clear();
    print_warnings(optstate_state_warnings(state));
    if (status == OPTSTATE_OK && parts_left) {
        printf("wrote part %d/%d in %.1f s; ", options.part, options.parts, progress_seconds());
        print_padded(given->paths[1], 0);
        printf(" appears once %d more %s ended\n", parts_left, parts_left == 1 ? "has" : "have");
    } else if (status == OPTSTATE_OK) {
        report(state, given, files);
    }
    optstate_state_close(state);
    optstate_state_close(options.like);
    return status == OPTSTATE_OK ? 0 : print_failure(&error);
}
