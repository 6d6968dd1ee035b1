#include "optstate/config.h"

#include <string.h>

#include "arguments.h"
#include "print.h"

#define LABEL_WIDTH 16
#define LINE_WIDTH 110

static void print_as_json(const optstate_value *choice) {
    for (size_t i = 0; i < optstate_value_count(choice); i++) {
        printf("%s\n  ", i ? "," : "{");
        print_json(optstate_value_key(choice, i));
        printf(": ");
        print_json(optstate_value_item(choice, i));
    }
    printf("\n}\n");
}

static void print_setting(const char *label, const optstate_value *value) {
    if (optstate_value_kind(value) != OPTSTATE_NONE) {
        const char *text = optstate_value_bytes(value, NULL);
        print_padded(label, LABEL_WIDTH - 1);
        printf(" ");
        print_padded(text ? text : format_value(value, LINE_WIDTH).text, 0);
        printf("\n");
    }
}

static void print_list(const char *label, const optstate_value *list) {
    int column = LABEL_WIDTH;
    for (size_t i = 0; i < optstate_value_count(list); i++) {
        const char *text = optstate_value_bytes(optstate_value_item(list, i), NULL);
        if (i == 0) {
            print_padded(label, LABEL_WIDTH);
        } else if (column + text_width(text) > LINE_WIDTH) {
            printf(",\n%*s", LABEL_WIDTH, "");
            column = LABEL_WIDTH;
        } else {
            printf(", ");
        }
        print_padded(text, 0);
        column += text_width(text) + 2;
    }
    printf("%s", optstate_value_count(list) ? "\n" : "");
}

static void print_text(const optstate_value *choice) {
    static const char *const keys[] = {"optimizer",    "implementation", "reason", "offload", "offload_dir",
                                       "zero_stage",   "dialect",        "lr",     "betas",   "eps",
                                       "weight_decay", "max_grad_norm"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        print_setting(keys[i], optstate_value_get(choice, keys[i]));
    }
    const optstate_value *options = optstate_value_get(choice, "options");
    for (size_t i = 0; i < optstate_value_count(options); i++) {
        print_setting(optstate_value_bytes(optstate_value_key(options, i), NULL), optstate_value_item(options, i));
    }
    print_list("no decay for", optstate_value_get(choice, "no_decay"));
    print_list("not honoured", optstate_value_get(choice, "not_honoured"));
}

int run_config(const arguments *given) {
    optstate_config *config = NULL;
    optstate_error error;
    if (optstate_config_open(given->paths[0], &config, &error) != OPTSTATE_OK) {
        return print_failure(&error);
    }
    const optstate_value *choice = optstate_config_choice(config);
    if (given->json) {
        print_as_json(choice);
    } else {
        print_text(choice);
    }
    print_warnings(optstate_value_get(choice, "warnings"));
    optstate_config_close(config);
    return 0;
}
