/* `inspect`: the listing of tensors and values, as text or as JSON. */
#include <inttypes.h>
#include <string.h>

#include "checkpoint.h"
#include "print.h"
#include "progress.h"

#define MAX_NAME_WIDTH 80
#define MAX_VALUE_BYTES 100

static int name_width(const optstate_state *state, bool of_tensors) {
    int widest = 0;
    for (size_t i = 0; i < leaf_count(state); i++) {
        const leaf item = leaf_at(state, i);
        const bool counts =
            of_tensors ? item.tensor != NULL : !item.tensor && !starts_with(item.name, "trainer/framework/");
        const int width = counts ? text_width(item.name) : 0;
        widest = width > widest && width <= MAX_NAME_WIDTH ? width : widest;
    }
    return widest;
}

static void print_notes(const optstate_tensor *tensor) {
    const char *role = attribute_text(tensor, "role");
    const char *original = attribute_text(tensor, "alias_of");
    if (role && strcmp(role, "parameter") != 0) {
        printf("  ");
        print_padded(role, 0);
    }
    if (original) {
        printf("  tied to ");
        print_padded(original, 0);
    }
}

static void print_numbers(const optstate_value *stats) {
    static const char *const keys[] = {"min", "max", "norm"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const optstate_value *number = optstate_value_get(stats, keys[i]);
        if (optstate_value_kind(number) == OPTSTATE_FLOAT) {
            printf(" %11.4g", optstate_value_float(number));
        } else {
            printf(" %11s", "-");
        }
    }
    printf(" %7" PRId64 " %7" PRId64 "%s", optstate_value_int(optstate_value_get(stats, "nan")),
           optstate_value_int(optstate_value_get(stats, "inf")),
           optstate_value_count(optstate_value_get(stats, "flags")) ? "  !" : "");
}

static void print_tensors(const optstate_state *state, const optstate_value *stats) {
    const int width = name_width(state, true);
    int shape_width = 0;
    for (size_t i = 0; i < leaf_count(state); i++) {
        const optstate_tensor *tensor = leaf_at(state, i).tensor;
        const int length = tensor ? (int)strlen(format_shape(tensor).text) : 0;
        shape_width = length > shape_width ? length : shape_width;
    }
    printf("\ntensors");
    if (stats) {
        printf("%*s %11s %11s %11s %7s %7s", width + shape_width + 5, "", "min", "max", "norm", "NaN", "inf");
    }
    printf("\n");
    for (size_t i = 0; i < leaf_count(state); i++) {
        const leaf item = leaf_at(state, i);
        if (!item.tensor) {
            continue;
        }
        printf("  ");
        print_padded(item.name, width);
        printf("  %-7s %-*s", optstate_dtype_name(optstate_tensor_dtype(item.tensor)), shape_width,
               format_shape(item.tensor).text);
        if (stats && optstate_value_get(stats, item.name)) {
            print_numbers(optstate_value_get(stats, item.name));
        } else if (!stats) {
            printf(" %10s", format_bytes(tensor_bytes(item.tensor)).text);
            print_notes(item.tensor);
        }
        printf("\n");
    }
}

static void print_values(const optstate_state *state, bool with_framework) {
    const int width = name_width(state, false);
    size_t hidden = 0;
    printf("\nvalues\n");
    for (size_t i = 0; i < leaf_count(state); i++) {
        const leaf item = leaf_at(state, i);
        if (!item.tensor && !with_framework && starts_with(item.name, "trainer/framework/")) {
            hidden++;
        } else if (!item.tensor) {
            printf("  ");
            print_padded(item.name, width);
            printf("  ");
            print_padded(format_value(item.value, MAX_VALUE_BYTES).text, 0);
            printf("\n");
        }
    }
    if (hidden) {
        printf("  and %zu more, which --include 'trainer/framework/*' shows\n", hidden);
    }
}

static void print_flags(const optstate_value *stats) {
    size_t count = 0;
    for (size_t i = 0; i < optstate_value_count(stats); i++) {
        const optstate_value *flags = optstate_value_get(optstate_value_item(stats, i), "flags");
        for (size_t flag = 0; flag < optstate_value_count(flags); flag++) {
            printf(count++ ? "  " : "\nflagged\n  ");
            print_padded(optstate_value_bytes(optstate_value_key(stats, i), NULL), 0);
            printf(": ");
            print_padded(optstate_value_bytes(optstate_value_item(flags, flag), NULL), 0);
            printf("\n");
        }
    }
    printf("%s", count ? "" : "\nnothing is flagged\n");
}

static int print_text(optstate_state *state, const arguments *given, const optstate_value *stats) {
    optstate_training training;
    optstate_error error;
    if (optstate_state_training(state, &training, &error) != OPTSTATE_OK) {
        return print_failure(&error);
    }
    const totals sum = totals_of(state);
    print_summary(state, &training, given->paths[0]);
    if (sum.tensors) {
        print_tensors(state, stats);
    }
    if (stats) {
        print_flags(stats);
    } else if (sum.values) {
        print_values(state, *given->open.include != NULL);
    }
    return 0;
}

/* One entry a line, so that grep and diff work on it too. */
static void print_json_section(const char *key, const optstate_value *map, bool of_tensors) {
    const char *separator = "";
    printf(",\n  \"%s\": {", key);
    for (size_t i = 0; i < optstate_value_count(map); i++) {
        const optstate_value *item = optstate_value_item(map, i);
        const optstate_tensor *tensor = optstate_value_tensor(item);
        if ((tensor != NULL) != of_tensors) {
            continue;
        }
        printf("%s\n    ", separator);
        print_json(optstate_value_key(map, i));
        printf(": ");
        if (tensor) {
            printf("{\"dtype\": \"%s\", \"shape\": %s}", optstate_dtype_name(optstate_tensor_dtype(tensor)),
                   format_shape(tensor).text);
        } else {
            print_json(item);
        }
        separator = ",";
    }
    printf("%s}", *separator ? "\n  " : "");
}

static void print_as_json(const optstate_state *state, const optstate_value *stats) {
    const optstate_layout layout = optstate_state_layout(state);
    const char *const keys[] = {"dp", "tp", "pp", "zero_stage"};
    const int sizes[] = {layout.dp, layout.tp, layout.pp, layout.zero_stage};
    printf("{\n  \"format\": \"%s\",\n  \"layout\": {", optstate_state_format(state));
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        printf("%s\"%s\": ", i ? ", " : "", keys[i]);
        if (sizes[i] < 0) {
            printf("null");
        } else {
            printf("%d", sizes[i]);
        }
    }
    printf("}");
    print_json_section("tensors", optstate_state_leaves(state), true);
    print_json_section("values", optstate_state_leaves(state), false);
    if (stats) {
        print_json_section("stats", stats, false);
    }
    printf(",\n  \"warnings\": ");
    print_json(optstate_state_warnings(state));
    printf("\n}\n");
}

static int inspect(optstate_state *state, const arguments *given) {
    if (given->layout_of) {
        return print_tensor_layout(state, given->layout_of);
    }
    const optstate_value *stats = NULL;
    if (given->stats) {
        optstate_error error;
        const optstate_work_options work = progress_start("reading", given->memory_bytes);
        if (optstate_stats(state, &work, &stats, &error) != OPTSTATE_OK) {
            return print_failure(&error);
        }
        progress_clear();
    }
    if (!given->json) {
        return print_text(state, given, stats);
    }
    print_as_json(state, stats);
    return 0;
}

int run_inspect(const arguments *given) {
    if (given->layout_of && (given->json || given->stats)) {
        print_error("--layout draws one tensor, and goes with neither --json nor --stats");
        return EXIT_TROUBLE;
    }
    optstate_state *state = NULL;
    optstate_error error;
    arguments lenient = *given; /* the listing is how a user finds what is wrong with a rule */
    lenient.open.allow_unmatched = true;
    if (checkpoint_open(&lenient, 0, &state, &error) != OPTSTATE_OK) {
        return print_failure(&error);
    }
    const int exit_status = inspect(state, given);
    /* Last, so that a long listing does not scroll them away. */
    print_warnings(optstate_state_warnings(state));
    optstate_state_close(state);
    return exit_status;
}
