#include "commands.h"

#include <signal.h>
#include <string.h>

#include "optstate/runtime.h"
#include "optstate/store.h"
#include "print.h"

static const command commands[] = {
    {"inspect", "PATH", 1, TAKES_READING | TAKES_JSON | TAKES_INSPECT, run_inspect, "Show what a checkpoint holds.",
     "It prints the format, layout, step and sizes, then every tensor and value. Only --stats reads the tensors.",
     "  optstate inspect run/\n"
     "  optstate inspect run/ --stats --include 'optimizer/*'\n"
     "  optstate inspect run/ --layout optimizer/state/embed.weight/exp_avg"},
    {"verify", "PATH", 1, TAKES_READING, run_verify, "Read all of a checkpoint and report any damage.",
     "It tests every checksum that the files have, and compares the ranks' copies. The exit status is 1 for damage.",
     "  optstate verify run/global_step500"},
    {"diff", "A B", 2, TAKES_READING | TAKES_DIFF, run_diff, "Compare two checkpoints of any formats and layouts.",
     "It compares names, dtypes, shapes, tensors and values. The exit status is 1 if any differ.",
     "  optstate diff run/ resized/\n"
     "  optstate diff a.pt b.pt --include 'model/*' --atol 1e-6"},
    {"convert", "SRC DST", 2, TAKES_READING | TAKES_CONVERT, run_convert,
     "Write a checkpoint in another format, or for another number of ranks.",
     "SRC is only read. DST appears once it is whole; after an error or Ctrl-C nothing is left of it.",
     "  optstate convert run/ resized/ --to deepspeed --dp 6 --stage 3\n"
     "  optstate convert run/ model/ --to hf --dtype bf16\n"
     "  optstate convert run/ for-fsdp/ --to dcp --weights master"},
    {"config", "FILE", 1, TAKES_JSON, run_config, "Say which optimizer a training config selects, and why.",
     "It reads DeepSpeed's JSON or Hjson and ArcticTraining's YAML, and lists the settings that are not honoured.",
     "  optstate config ds_config.json"},
    {"latest", "DIR", 1, TAKES_LATEST, run_latest, "Print the path of the newest whole checkpoint in a run's folder.",
     "It looks at numbered steps (step-00001200, checkpoint-500, global_step500), and warns of each that it skips.",
     "  python train.py --resume \"$(optstate latest run/)\""},
    {"ls", "RUN", 1, TAKES_JSON | TAKES_LS, run_ls, "List the steps in a run's folder.",
     "It prints each step's status (whole, unfinished, damaged or abandoned), size, time and metrics.",
     "  optstate ls run/"},
    {"info", "", 0, 0, run_info, "Show the version, and what this build and this machine can do.",
     "OPTSTATE_ISA, OPTSTATE_IO and OPTSTATE_THREADS force an instruction set, an I/O backend and a thread count.",
     "  OPTSTATE_THREADS=4 optstate info"},
};

static void print_usage(FILE *to) {
    fputs(
        "optstate reads, checks and converts training checkpoints, optimizer state included.\n\n"
        "Usage: optstate COMMAND [options]\n\n",
        to);
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        fprintf(to, "  %-8s%-9s%s\n", commands[i].name, commands[i].operands, commands[i].summary);
    }
    fputs(
        "\nExample:\n"
        "  optstate convert run/ resized/ --to deepspeed --dp 6 --stage 3\n\n"
        "`optstate COMMAND --help` lists a command's options. The exit status is 0; 1 if diff finds a difference\n"
        "or verify finds damage; 2 for any other failure.\n",
        to);
}

static const command *find_command(const char *name) {
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (strcmp(commands[i].name, name) == 0) {
            return &commands[i];
        }
    }
    short_text names = {0};
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        text_append(&names, "%s%s", i ? ", " : "", commands[i].name);
    }
    print_error("'%s' is not a command; the commands are %s. See `optstate --help`", name, names.text);
    return NULL;
}

typedef struct command_line {
    int argc;
    char **argv;
    bool (*hand_over)(int argc, char **argv);
} command_line;

static int run_parsed(const command_line *line, const command *chosen, const arguments *given) {
    const char *const paths[] = {given->paths[0],
                                 given->paths[1],
                                 given->like_path,
                                 given->open.names_file,
                                 given->open.plan_file,
                                 given->open.hf_config_file,
                                 given->convert.config_file,
                                 given->convert.assets_folder};
    optstate_error error;
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        if (optstate_path_is_url(paths[i]) && line->hand_over && !line->hand_over(line->argc, line->argv)) {
            return EXIT_TROUBLE;
        }
        /* Before any message quotes a URL that holds a key. */
        if (paths[i] && optstate_path_check(paths[i], &error) != OPTSTATE_OK) {
            return print_failure(&error);
        }
    }
    return optstate_runtime_check(&error) == OPTSTATE_OK ? chosen->run(given) : print_failure(&error);
}

/* The command's name is the word number `first`. */
static int run_command(const command_line *line, int first, bool wants_help) {
    const command *chosen = find_command(line->argv[first]);
    arguments given = {.help = wants_help};
    int status = EXIT_TROUBLE;
    if (chosen && arguments_parse(chosen, line->argc - first, line->argv + first, &given)) {
        if (given.help) {
            print_command_help(chosen);
            status = 0;
        } else {
            status = run_parsed(line, chosen, &given);
        }
    }
    arguments_release(&given);
    return status;
}

static int run(const command_line *line) {
    if (line->argc < 2) {
        print_usage(stderr);
        return EXIT_TROUBLE;
    }
    const char *word = line->argv[1];
    if (strcmp(word, "--version") == 0) {
        printf("optstate %s\n", optstate_version());
        return 0;
    }
    if (strcmp(word, "help") != 0 && strcmp(word, "--help") != 0 && strcmp(word, "-h") != 0) {
        return run_command(line, 1, false);
    }
    if (line->argc > 2) {
        return run_command(line, 2, true);
    }
    print_usage(stdout);
    return 0;
}

int run_command_line(int argc, char **argv, bool (*hand_over)(int argc, char **argv)) {
    signal(SIGXFSZ, SIG_IGN); /* a limit on file sizes then gives an error, and the clean-up after one */
    const int status = run(&(command_line){argc, argv, hand_over});
    return finish_output() ? status : EXIT_TROUBLE;
}
