/* The commands, and what the user said to one. */
#ifndef OPTSTATE_CLI_ARGUMENTS_H
#define OPTSTATE_CLI_ARGUMENTS_H

#include "optstate/check.h"
#include "optstate/convert.h"

enum {
    EXIT_FOUND = 1, /* a difference, or damage */
    EXIT_TROUBLE = 2
};

/* Sets of options. */
enum {
    TAKES_JSON = 1,
    TAKES_READING = 2,
    TAKES_INSPECT = 4,
    TAKES_DIFF = 8,
    TAKES_CONVERT = 16,
    TAKES_LATEST = 32,
    TAKES_LS = 64,
    TAKES_AVERAGE = 128,
    TAKES_PLOT = 256,
};

/* What draws a plot. Only the Python package has one. */
typedef struct painter {
    optstate_status (*begin)(const char *run, const char *path, optstate_error *error);
    /* An item of optstate_run_list, and what optstate_measure_weights gave for it. */
    optstate_status (*add_step)(const optstate_value *step, const optstate_value *measures, optstate_error *error);
    optstate_status (*finish)(optstate_error *error);
} painter;

typedef struct arguments {
    const struct command *command;
    const painter *painter;
    char *const *paths;
    size_t path_count;
    optstate_open_options open;
    optstate_convert_options convert;
    optstate_diff_options diff;
    uint64_t memory_bytes;
    const char *layout_of;
    const char *like_path;
    const char *lora_base_path;
    double *coefficients;
    size_t coefficient_count;
    bool json;
    bool stats;
    bool quick;
    bool verify;
    bool help;
    const char **lists; /* the memory behind the lists in `open` */
} arguments;

typedef struct command {
    const char *name;
    const char *operands;
    int operand_count; /* with TAKES_AVERAGE, the least */
    unsigned takes;
    int (*run)(const arguments *given); /* returns the exit status */
    const char *summary;
    const char *details;
    const char *examples;
} command;

/* These set the error, and return its status. */
__attribute__((format(printf, 2, 3))) optstate_status refuse(optstate_error *error, const char *format, ...);
optstate_status refuse_memory(optstate_error *error);

/* `argv[0]` is the command's name. */
optstate_status arguments_parse(const command *of, int argc, char **argv, arguments *given, optstate_error *error);
void arguments_release(arguments *given);
void print_command_help(const command *of);

int run_inspect(const arguments *given);
int run_verify(const arguments *given);
int run_diff(const arguments *given);
int run_convert(const arguments *given);
int run_config(const arguments *given);
int run_latest(const arguments *given);
int run_ls(const arguments *given);
int run_plot(const arguments *given);
int run_info(const arguments *given);

#endif
