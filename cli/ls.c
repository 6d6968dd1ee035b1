#include <inttypes.h>
#include <time.h>

#include "arguments.h"
#include "optstate/run.h"
#include "print.h"
#include "progress.h"

static void print_row(const optstate_value *row) {
    const time_t seconds = (time_t)optstate_value_float(optstate_value_get(row, "time"));
    char date[32] = "";
    struct tm local;
    if (seconds > 0 && localtime_r(&seconds, &local)) {
        strftime(date, sizeof date, "%Y-%m-%d %H:%M:%S", &local);
    }
    printf("%10" PRId64 "  %-10s  %10s  %-19s", optstate_value_int(optstate_value_get(row, "step")),
           optstate_value_bytes(optstate_value_get(row, "status"), NULL),
           format_bytes((uint64_t)optstate_value_int(optstate_value_get(row, "bytes"))).text, date);
    const optstate_value *metrics = optstate_value_get(row, "metrics");
    for (size_t i = 0; i < optstate_value_count(metrics); i++) {
        printf("  ");
        print_padded(optstate_value_bytes(optstate_value_key(metrics, i), NULL), 0);
        printf("=%g", optstate_value_float(optstate_value_item(metrics, i)));
    }
    printf("%s\n", optstate_value_get(row, "finite") ? "  (not finite)" : "");
}

static optstate_status show(const arguments *given, optstate_state *owner, optstate_error *error) {
    optstate_latest_options options = {.verify = given->verify};
    if (options.verify) {
        options.work = progress_start("verifying", 0);
    }
    optstate_value *steps = NULL;
    optstate_status status = optstate_run_list(given->paths[0], &options, owner, &steps, error);
    progress_clear();
    if (status == OPTSTATE_OK && given->json) {
        optstate_value *document = optstate_value_new(owner, OPTSTATE_MAP);
        status = optstate_value_put(owner, document, optstate_value_new_string(owner, "steps"), steps, error);
        if (status == OPTSTATE_OK) {
            print_json(document);
        }
    } else if (status == OPTSTATE_OK) {
        printf("%10s  %-10s  %10s  %-19s  %s\n", "step", "status", "size", "time", "metrics");
        for (size_t i = 0; i < optstate_value_count(steps); i++) {
            print_row(optstate_value_item(steps, i));
        }
    }
    return status;
}

int run_ls(const arguments *given) {
    optstate_state *owner = NULL;
    optstate_error error;
    optstate_status status = optstate_state_create(&owner, &error);
    status = status == OPTSTATE_OK ? show(given, owner, &error) : status;
    optstate_state_close(owner);
    return status == OPTSTATE_OK ? 0 : print_failure(&error);
}
