/* The program. A command that names a bucket is handed to the Python package, which has the client. */
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "commands.h"
#include "print.h"

#define NEEDS_PACKAGE "a bucket needs the Python package; install it with pip install 'optstate[cloud]'"

/* As `python -m optstate`, but nothing is imported from the working folder. */
static const char script[] =
    "import importlib.util, runpy, sys\n"
    "sys.path[:] = filter(None, sys.path)\n"
    "if not importlib.util.find_spec('optstate'):\n"
    "    print(\"optstate: " NEEDS_PACKAGE
    "\", file=sys.stderr)\n"
    "    sys.exit(2)\n"
    "runpy.run_module('optstate', run_name='__main__')\n";

/* pip puts the program beside its environment's Python. */
static bool hand_to_python(int argc, char **argv) {
    const char *program = (const char *)getauxval(AT_EXECFN); /* NOLINT(performance-no-int-to-ptr) */
    const char *slash = program ? strrchr(program, '/') : NULL;
    char **words = calloc((size_t)argc + 3, sizeof *words);
    if (words) {
        words[1] = "-c";
        words[2] = (char *)script;
        memcpy(words + 3, argv + 1, (size_t)(argc - 1) * sizeof *words);
        if (slash && asprintf(words, "%.*s/python3", (int)(slash - program), program) > 0) {
            execv(words[0], words);
            free(words[0]);
        }
        words[0] = "python3";
        execvp(words[0], words);
    }
    free(words);
    print_error(NEEDS_PACKAGE);
    return false;
}

int main(int argc, char **argv) {
    setvbuf(stderr, NULL, _IOLBF, 0);
    return run_command_line(argc, argv, hand_to_python);
}
