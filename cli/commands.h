/* The command line, for the program and for `python -m optstate`. */
#ifndef OPTSTATE_CLI_COMMANDS_H
#define OPTSTATE_CLI_COMMANDS_H

#include "arguments.h"

/* Runs the line in the Python package, with that extra. It returns only if it cannot, once it has said so. */
typedef void (*hand_over_fn)(int argc, char **argv, const char *extra);

/* Returns the exit status. The program has `hand_over`, for a bucket or a plot, and the package a painter. */
int run_command_line(int argc, char **argv, hand_over_fn hand_over, const painter *with);

/* `argv[0]` is the command's name. Release `given` after a failure too. */
optstate_status parse_command(int argc, char **argv, arguments *given, optstate_error *error);
/* Call it before any message can quote a URL that holds a key. It checks the environment's settings too. */
optstate_status check_paths(const arguments *given, optstate_error *error);

#endif
