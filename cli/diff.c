#include "checkpoint.h"
#include "print.h"
#include "progress.h"

static int report(const optstate_state *a, const optstate_value *differences, const optstate_diff_options *options) {
    const size_t count = optstate_value_count(differences);
    for (size_t i = 0; i < count; i++) {
        print_padded(optstate_value_bytes(optstate_value_key(differences, i), NULL), 0);
        printf(": ");
        print_padded(optstate_value_bytes(optstate_value_item(differences, i), NULL), 0);
        printf("\n");
    }
    if (count) {
        printf("%zu difference%s\n", count, PLURAL(count));
        return EXIT_FOUND;
    }
    totals compared = {0};
    for (size_t i = 0; i < leaf_count(a); i++) {
        const leaf item = leaf_at(a, i);
        *(item.tensor ? &compared.tensors : &compared.values) += !starts_with(item.name, "trainer/framework/");
    }
    printf("%s: %zu tensor%s and %zu value%s\n",
           options->atol > 0 || options->rtol > 0 ? "equal within the tolerance" : "identical", compared.tensors,
           PLURAL(compared.tensors), compared.values, PLURAL(compared.values));
    return 0;
}

static int report_ranking(const optstate_value *ranking, const optstate_value *differences) {
    printf("%10s %10s  name\n", "relative", "max_abs");
    for (size_t i = 0; i < optstate_value_count(ranking); i++) {
        const optstate_value *item = optstate_value_item(ranking, i), *relative = optstate_value_get(item, "relative");
        const char *name = optstate_value_bytes(optstate_value_get(item, "name"), NULL);
        const bool has_size = optstate_value_kind(relative) == OPTSTATE_FLOAT;
        if (has_size) {
            printf("%10.3g %10.3g  ", optstate_value_float(relative),
                   optstate_value_float(optstate_value_get(item, "max_abs")));
        } else {
            printf("%10s %10s  ", "-", "-");
        }
        print_padded(name, 0);
        if (!has_size) {
            printf(": ");
            print_padded(optstate_value_bytes(optstate_value_get(differences, name), NULL), 0);
        }
        printf("\n");
    }
    const size_t count = optstate_value_count(differences);
    printf("%zu of %zu difference%s\n", optstate_value_count(ranking), count, PLURAL(count));
    return EXIT_FOUND;
}

static int report_json(optstate_state *owner, const optstate_value *ranking) {
    optstate_value *document = optstate_value_new(owner, OPTSTATE_MAP);
    optstate_error error;
    if (optstate_value_put(owner, document, optstate_value_new_string(owner, "differences"), (optstate_value *)ranking,
                           &error) != OPTSTATE_OK) {
        return print_failure(&error);
    }
    print_json(document);
    return optstate_value_count(ranking) ? EXIT_FOUND : 0;
}

static int compare(optstate_state *a, optstate_state *b, const arguments *given) {
    print_warnings(optstate_state_warnings(a));
    print_warnings(optstate_state_warnings(b));
    if (has_filter(given) && !leaf_count(a) && !leaf_count(b)) {
        print_error("--include and --exclude leave nothing to compare; `optstate inspect` lists the names");
        return EXIT_TROUBLE;
    }
    optstate_diff_options options = given->diff;
    options.ignore_crcs = given->convert.ignore_crcs;
    options.work = progress_start("comparing", given->memory_bytes);
    const optstate_value *differences = NULL, *ranking = NULL;
    options.ranking = given->json || options.top ? &ranking : NULL;
    optstate_error error;
    const optstate_status status = optstate_diff(a, b, &options, &differences, &error);
    progress_clear();
    if (status != OPTSTATE_OK) {
        return print_failure(&error);
    }
    return given->json                     ? report_json(a, ranking)
           : optstate_value_count(ranking) ? report_ranking(ranking, differences)
                                           : report(a, differences, &options);
}

int run_diff(const arguments *given) {
    optstate_state *a = NULL;
    optstate_state *b = NULL;
    optstate_error error;
    optstate_open_options open = given->open;
    open.allow_unmatched = true;
    const bool opened = optstate_state_open(given->paths[0], &open, &a, &error) == OPTSTATE_OK &&
                        optstate_state_open(given->paths[1], &open, &b, &error) == OPTSTATE_OK;
    const int exit_status = opened ? compare(a, b, given) : print_failure(&error);
    optstate_state_close(a);
    optstate_state_close(b);
    return exit_status;
}
