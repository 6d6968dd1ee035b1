/* The program. A plot, and a command that names a bucket, are handed to the Python package. */
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "commands.h"
#include "print.h"

/* As `python -m optstate`, but nothing is imported from the working folder. Its first argument is a complaint. */
static const char script[] =
    "import importlib.util, runpy, sys\n"
    "sys.path[:] = filter(None, sys.path)\n"
    "complaint = sys.argv.pop(1)\n"
    "if not importlib.util.find_spec('optstate'):\n"
    "    print('optstate:', complaint, file=sys.stderr)\n"
    "    sys.exit(2)\n"
    "runpy.run_module('optstate', run_name='__main__')\n";

/* pip puts the program beside its environment's Python. */
static void hand_to_python(int argc, char **argv, const char *extra) {
    short_text complaint = {0};
    text_append(&complaint, "a %s needs the Python package; install it with pip install 'optstate[%s]'",
                strcmp(extra, "cloud") == 0 ? "bucket" : extra, extra);
    const char *program = (const char *)getauxval(AT_EXECFN); /* NOLINT(performance-no-int-to-ptr) */
    const char *slash = program ? strrchr(program, '/') : NULL;
    char **words = calloc((size_t)argc + 4, sizeof *words);
    if (words) {
        words[1] = "-c";
        words[2] = (char *)script;
        words[3] = complaint.text;
        memcpy(words + 4, argv + 1, (size_t)(argc - 1) * sizeof *words);
        if (slash && asprintf(words, "%.*s/python3", (int)(slash - program), program) > 0) {
            execv(words[0], words);
            free(words[0]);
        }
        words[0] = "python3";
        execvp(words[0], words);
    }
    free(words);
    print_error("%s", complaint.text);
}

int main(int argc, char **argv) {
    setvbuf(stderr, NULL, _IOLBF, 0);
    return run_command_line(argc, argv, hand_to_python, NULL);
}
