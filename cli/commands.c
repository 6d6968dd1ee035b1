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
    {"diff", "A B", 2, TAKES_READING | TAKES_DIFF | TAKES_JSON, run_diff,
     "Compare two checkpoints of any formats and layouts.",
     "It compares names, dtypes, shapes, tensors and values. The exit status is 1 if any differ.",
     "  optstate diff run/ resized/\n"
     "  optstate diff run/step-00000900 run/step-00000800 --top 10\n"
     "  optstate diff a.pt b.pt --include 'model/*' --atol 1e-6"},
    {"convert", "SRC DST", 2, TAKES_READING | TAKES_CONVERT, run_convert,
     "Write a checkpoint in another format, or for another number of ranks.",
     "SRC is only read. DST appears once it is whole; after an error or Ctrl-C nothing is left of it.",
     "  optstate convert run/ resized/ --to deepspeed --dp 6 --stage 3\n"
     "  optstate convert run/ model/ --to hf --dtype bf16\n"
     "  optstate convert run/ for-fsdp/ --to dcp --weights master\n"
     "  optstate convert adapter/ merged/ --merge-lora base/ --to hf"},
    {"average", "SRC SRC... DST", 3, TAKES_READING | TAKES_CONVERT | TAKES_AVERAGE, run_convert,
     "Write the mean of several checkpoints' weights.",
     "It takes masters where there are some, and integer buffers from the last source. The rest is as for convert.",
     "  optstate average run/step-0000{0800,0900,1000} mean/ --to hf --dtype bf16\n"
     "  optstate average a.safetensors b.safetensors mix.safetensors --coefficients 0.3,0.7"},
    {"config", "FILE", 1, TAKES_JSON, run_config, "Say which optimizer a training config selects, and why.",
     "It reads DeepSpeed's JSON or Hjson and ArcticTraining's YAML, and lists the settings that are not honoured.",
     "  optstate config ds_config.json"},
    {"latest", "DIR", 1, TAKES_LATEST, run_latest, "Print the path of the newest whole checkpoint in a run's folder.",
     "It looks at numbered steps (step-00001200, checkpoint-500, global_step500), and warns of each that it skips.",
     "  python train.py --resume \"$(optstate latest run/)\""},
    {"ls", "RUN", 1, TAKES_JSON | TAKES_LS, run_ls, "List the steps in a run's folder.",
     "It prints each step's status (whole, unfinished, damaged or abandoned), size, time and metrics.",
     "  optstate ls run/"},
    {"plot", "RUN OUT.png", 2, TAKES_PLOT, run_plot, "Draw a run's metrics, and how each layer has changed.",
     "It shows each layer's weight norm, update size and second moment, and marks the first layer that jumped.",
     "  optstate plot run/ run.png\n"
     "  optstate plot run/ layer3.png --include '*layers.3.*'"},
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
        fprintf(to, "  %-8s%-16s%s\n", commands[i].name, commands[i].operands, commands[i].summary);
    }
    fputs(
        "\nExample:\n"
        "  optstate convert run/ resized/ --to deepspeed --dp 6 --stage 3\n\n"
        "`optstate COMMAND --help` lists a command's options. The exit status is 0; 1 if diff finds a difference\n"
        "or verify finds damage; 2 for any other failure.\n",
        to);
}

optstate_status parse_command(int argc, char **argv, arguments *given, optstate_error *error) {
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (strcmp(commands[i].name, argv[0]) == 0) {
            return arguments_parse(&commands[i], argc, argv, given, error);
        }
    }
    short_text names = {0};
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        text_append(&names, "%s%s", i ? ", " : "", commands[i].name);
    }
    return refuse(error, "'%s' is not a command; the commands are %s. See `optstate --help`", argv[0], names.text);
}

/* The operands, then those of options, which are "" where they are not given. NULL past the last. */
static const char *path_at(const arguments *given, size_t index) {
    const char *const named[] = {
        given->like_path,           given->lora_base_path,      given->open.names_file,      given->open.plan_file,
        given->open.hf_config_file, given->convert.config_file, given->convert.assets_folder};
    if (index < given->path_count) {
        return given->paths[index];
    }
    index -= given->path_count;
    return index == COUNT_OF(named) ? NULL : named[index] ? named[index] : "";
}

optstate_status check_paths(const arguments *given, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    for (size_t i = 0; status == OPTSTATE_OK && path_at(given, i); i++) {
        status = *path_at(given, i) ? optstate_path_check(path_at(given, i), error) : OPTSTATE_OK;
    }
    return status == OPTSTATE_OK ? optstate_runtime_check(error) : status;
}

typedef struct command_line {
    int argc;
    char **argv;
    hand_over_fn hand_over;
    const painter *painter;
} command_line;

static int run_parsed(const command_line *line, const arguments *given) {
    const char *extra = given->command->takes & TAKES_PLOT ? "plot" : NULL;
    for (size_t i = 0; !extra && path_at(given, i); i++) {
        extra = optstate_path_is_url(path_at(given, i)) ? "cloud" : NULL;
    }
    if (extra && line->hand_over) {
        line->hand_over(line->argc, line->argv, extra);
        return EXIT_TROUBLE;
    }
    optstate_error error;
    return check_paths(given, &error) == OPTSTATE_OK ? given->command->run(given) : print_failure(&error);
}

/* The command's name is the word number `first`. */
static int run_command(const command_line *line, int first, bool wants_help) {
    arguments given = {.painter = line->painter, .help = wants_help};
    optstate_error error;
    int status = 0;
    if (parse_command(line->argc - first, line->argv + first, &given, &error) != OPTSTATE_OK) {
        status = print_failure(&error);
    } else if (given.help) {
        print_command_help(given.command);
    } else {
        status = run_parsed(line, &given);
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

int run_command_line(int argc, char **argv, hand_over_fn hand_over, const painter *with) {
    signal(SIGXFSZ, SIG_IGN); /* a limit on file sizes then gives an error, and the clean-up after one */
    const int status = run(&(command_line){argc, argv, hand_over, with});
    return finish_output() ? status : EXIT_TROUBLE;
}
