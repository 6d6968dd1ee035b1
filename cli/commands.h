/* The table of commands. */
#ifndef OPTSTATE_CLI_COMMANDS_H
#define OPTSTATE_CLI_COMMANDS_H

#include "arguments.h"

/* Runs a command line, and returns the exit status. The program and `python -m optstate` both call it. For a command
 * with a URL among its paths it first calls `hand_over`, unless that is NULL, and goes on only if that returns true. */
int run_command_line(int argc, char **argv, bool (*hand_over)(int argc, char **argv));

#endif
