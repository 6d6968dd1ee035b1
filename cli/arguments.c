#include "arguments.h"

#include <errno.h>
#include <getopt.h>
#include <limits.h>
#include <locale.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "part.h"
#include "print.h"

#define MAX_RANKS 1000000

typedef enum option_id {
    COEFFICIENTS,
    TO,
    DP,
    TP,
    PP,
    STAGE,
    CONFIG,
    LIKE,
    ASSETS,
    MERGE_LORA,
    DTYPE,
    WEIGHTS,
    MAX_SHARD_SIZE,
    COMPRESS,
    FORCE,
    DRY_RUN,
    IGNORE_CRCS,
    IGNORE_CHECKS,
    TRUST_OBJECTS,
    JOB,
    PART,
    ATOL,
    RTOL,
    TOP,
    JSON,
    STATS,
    LAYOUT,
    QUICK,
    VERIFY,
    INCLUDE,
    EXCLUDE,
    SET,
    MODEL,
    OPTIMIZER,
    NAMES,
    PLAN,
    MODEL_LAYOUT,
    HF_CONFIG,
    MEMORY,
    HELP,
    OPTION_COUNT,
} option_id;

/* getopt_long returns this plus the option's id, clear of every character. */
#define FIRST_CODE 256

static const struct {
    const char *name;
    const char *value;
    unsigned set; /* 0 for every command */
    const char *help;
} options[OPTION_COUNT] = {
    [COEFFICIENTS] = {"coefficients", "X,Y,...", TAKES_AVERAGE,
                      "each source's weight in the mean (default: all equal)"},
    [TO] = {"to", "FORMAT", TAKES_CONVERT,
            "native (default), safetensors, hf, torch, dcp, deepspeed, trainer, megatron, verl, torchtitan, neuron or "
            "paddle"},
    [DP] = {"dp", "N", TAKES_CONVERT,
            "data-parallel ranks, for deepspeed, trainer, verl and neuron (default: the source's)"},
    [TP] = {"tp", "N", TAKES_CONVERT,
            "tensor-parallel ranks, for deepspeed, megatron and neuron (default: the source's)"},
    [PP] = {"pp", "N", TAKES_CONVERT, "pipeline stages, for megatron and neuron (default: the source's)"},
    [STAGE] = {"stage", "S", TAKES_CONVERT, "ZeRO stage 1, 2 or 3, for deepspeed (default: the source's)"},
    [CONFIG] = {"config", "FILE", TAKES_CONVERT, "the DeepSpeed config of the run that will resume"},
    [LIKE] = {"like", "CKPT", TAKES_CONVERT, "a checkpoint of the target trainer, for what the source cannot know"},
    [ASSETS] = {"assets", "DIR", TAKES_CONVERT, "where the model's config and tokenizer are, for hf, trainer and verl"},
    [MERGE_LORA] = {"merge-lora", "BASE", TAKES_CONVERT, "the source is a LoRA adapter: merge it into this model"},
    [DTYPE] = {"dtype", "T", TAKES_CONVERT, "cast the floating tensors under model/: fp32, bf16, fp16, ..."},
    [WEIGHTS] = {"weights", "master", TAKES_CONVERT, "write each fp32 master as its weight, for an fp32 trainer"},
    [MAX_SHARD_SIZE] = {"max-shard-size", "SIZE", TAKES_CONVERT,
                        "the largest file, for hf and paddle: 5GB, 500MiB, ..."},
    [COMPRESS] = {"compress", NULL, TAKES_CONVERT, "for native: smaller files, with no bit lost"},
    [FORCE] = {"force", NULL, TAKES_CONVERT, "replace the checkpoint at DST, once the new one is whole"},
    [DRY_RUN] = {"dry-run", NULL, TAKES_CONVERT, "print the files and their sizes, and write nothing"},
    [IGNORE_CRCS] = {"ignore-crcs", NULL, TAKES_CONVERT | TAKES_DIFF,
                     "take zip entries that fail their CRC, as they are"},
    [IGNORE_CHECKS] = {"ignore-checks", NULL, TAKES_CONVERT, "convert what verify calls mixed or empty, as it is"},
    [TRUST_OBJECTS] = {"trust-objects", NULL, TAKES_CONVERT, "for torch and dcp: keep pickled objects of any class"},
    [JOB] = {"job", "ID", TAKES_CONVERT, "share the conversion among the processes that give this name"},
    [PART] = {"part", "I/N", TAKES_CONVERT,
              "this one's part of the job, from 0/N (default: torchrun's, MPI's or Slurm's rank)"},
    [ATOL] = {"atol", "X", TAKES_DIFF, "floats agree where |a - b| <= atol + rtol * |b|"},
    [RTOL] = {"rtol", "X", TAKES_DIFF, "see --atol; with neither, the comparison is bit for bit"},
    [TOP] = {"top", "N", TAKES_DIFF, "list the N tensors that moved most, by |a - b| / |b|"},
    [JSON] = {"json", NULL, TAKES_JSON, "print JSON, for scripts"},
    [STATS] = {"stats", NULL, TAKES_INSPECT, "read every tensor: range, norm, NaN, infinity, impossible state"},
    [LAYOUT] = {"layout", "NAME", TAKES_INSPECT, "draw which rank holds which part of that tensor"},
    [QUICK] = {"quick", NULL, TAKES_LATEST, "check only the metadata and the files' sizes"},
    [VERIFY] = {"verify", NULL, TAKES_LATEST | TAKES_LS, "read and check every byte, as latest does by default"},
    [INCLUDE] = {"include", "GLOB", TAKES_READING | TAKES_PLOT, "keep only these names; * also matches / (repeatable)"},
    [EXCLUDE] = {"exclude", "GLOB", TAKES_READING, "leave out these names (repeatable)"},
    [SET] = {"set", "GLOB=VALUE", TAKES_READING, "replace or supply values, given in JSON (repeatable)"},
    [MODEL] = {"model", "KEY", TAKES_READING | TAKES_PLOT, "take that branch as `model`; / is the top level"},
    [OPTIMIZER] = {"optimizer", "KEY", TAKES_READING, "take that branch as `optimizer`"},
    [NAMES] = {"names", "FILE", TAKES_READING | TAKES_PLOT,
               "a JSON list with the name of each optimizer index, or model-order"},
    [PLAN] = {"plan", "FILE", TAKES_READING, "rules for splits, ties and roles that the files do not record"},
    [MODEL_LAYOUT] = {"model-layout", "hf", TAKES_READING,
                      "give weights and optimizer state Hugging Face's names and shapes"},
    [HF_CONFIG] = {"hf-config", "FILE", TAKES_READING, "the model's config.json, for sizes that the files lack"},
    [MEMORY] = {"memory", "SIZE", TAKES_READING,
                "memory for the data on its way through (default: 64MiB; 128MiB with a bucket)"},
    [HELP] = {"help", NULL, 0, "print this"},
};

static bool takes(const command *of, int id) {
    return !options[id].set || (of->takes & options[id].set);
}

optstate_status refuse(optstate_error *error, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(error->message, sizeof error->message, format, values);
    va_end(values);
    return error->status = OPTSTATE_BAD_ARGUMENT;
}

optstate_status refuse_memory(optstate_error *error) {
    refuse(error, "%s", strerror(ENOMEM));
    return error->status = OPTSTATE_NO_MEMORY;
}

static bool parse_count(const char *text, int most, int *count) {
    char *end = NULL;
    const long number = strtol(text, &end, 10);
    *count = (int)number;
    return !*end && number >= 1 && number <= most;
}

/* Whatever the locale of a Python program that calls it. NaN if no number starts there. */
static double parse_number(const char *text, char **end) {
    const locale_t plain = newlocale(LC_NUMERIC_MASK, "C", (locale_t)0);
    const double number = strtod_l(text, end, plain);
    freelocale(plain);
    return *end == text ? NAN : number;
}

static bool parse_tolerance(const char *text, double *tolerance) {
    char *end = NULL;
    *tolerance = parse_number(text, &end);
    return !*end && isfinite(*tolerance) && *tolerance >= 0;
}

static bool parse_coefficients(const char *text, arguments *given) {
    given->coefficient_count = 0;
    for (char *end = NULL;; text = end + 1) {
        const double number = given->coefficients[given->coefficient_count++] = parse_number(text, &end);
        end += strspn(end, " ");
        if (!isfinite(number) || *end != ',') {
            return isfinite(number) && !*end;
        }
    }
}

/* As in coreutils and transformers: KB is 1000 bytes; K and KiB are 1024. */
static bool parse_size(const char *text, uint64_t *bytes) {
    static const char prefixes[] = "kKmMgGtT";
    char *unit = NULL;
    double size = parse_number(text, &unit);
    unit += *unit == ' ';
    const char *prefix = *unit ? strchr(prefixes, *unit) : NULL;
    const char *rest = unit + (prefix != NULL);
    const bool is_decimal = strcasecmp(rest, "B") == 0;
    const bool is_binary = !*rest || (prefix && (strcasecmp(rest, "iB") == 0 || strcmp(rest, "i") == 0));
    for (long power = prefix ? (prefix - prefixes) / 2 + 1 : 0; power > 0; power--) {
        size *= is_decimal ? 1000 : 1024;
    }
    if (!(is_decimal || is_binary) || !(size >= 1 && size < 0x1p63)) {
        return false;
    }
    *bytes = (uint64_t)llround(size);
    return true;
}

static void append(const char **list, const char *text) {
    while (*list) {
        list++;
    }
    *list = text;
}

/* Returns what the option takes, if the text is something else. */
static const char *parse_value(option_id id, const char *text, arguments *given) {
    optstate_convert_options *convert = &given->convert;
    int count = 0;
    switch (id) {
    case DP:
    case TP:
        return parse_count(text, MAX_RANKS, id == DP ? &convert->dp : &convert->tp) ? NULL
                                                                                    : "a number of ranks, 1 or more";
    case PP:
        return parse_count(text, MAX_RANKS, &convert->pp) ? NULL : "a number of stages, 1 or more";
    case PART:
        return parse_part(text, convert) ? NULL : "a part and the number of parts, from 0/8 to 7/8";
    case STAGE:
        return parse_count(text, 3, &convert->stage) ? NULL : "1, 2 or 3";
    case TOP:
        given->diff.top = parse_count(text, INT_MAX, &count) ? (size_t)count : 0;
        return given->diff.top ? NULL : "a number of tensors, 1 or more";
    case DTYPE:
        convert->dtype = optstate_dtype_parse(text);
        return optstate_dtype_is_float(convert->dtype) ? NULL : "a floating type, such as fp32, bf16 or fp16";
    case WEIGHTS:
        convert->weights_from_master = true;
        return strcmp(text, "master") == 0 ? NULL : "only 'master'";
    case COEFFICIENTS:
        return parse_coefficients(text, given) ? NULL : "numbers with commas between them, such as 0.25,0.75";
    case MAX_SHARD_SIZE:
    case MEMORY:
        return parse_size(text, id == MEMORY ? &given->memory_bytes : &convert->max_shard_bytes)
                   ? NULL
                   : "a size, such as 500MB or 2GiB";
    case ATOL:
    case RTOL:
        return parse_tolerance(text, id == ATOL ? &given->diff.atol : &given->diff.rtol)
                   ? NULL
                   : "a number that is zero or more, such as 1e-6";
    default:
        return NULL;
    }
}

static optstate_status apply_option(option_id id, const char *text, size_t list_length, arguments *given,
                                    optstate_error *error) {
    optstate_convert_options *convert = &given->convert;
    const char **texts[OPTION_COUNT] = {[TO] = &convert->format,
                                        [CONFIG] = &convert->config_file,
                                        [LAYOUT] = &given->layout_of,
                                        [MODEL] = &given->open.model,
                                        [OPTIMIZER] = &given->open.optimizer,
                                        [NAMES] = &given->open.names_file,
                                        [PLAN] = &given->open.plan_file,
                                        [LIKE] = &given->like_path,
                                        [MERGE_LORA] = &given->lora_base_path,
                                        [JOB] = &convert->job,
                                        [ASSETS] = &convert->assets_folder,
                                        [MODEL_LAYOUT] = &given->open.model_layout,
                                        [HF_CONFIG] = &given->open.hf_config_file};
    bool *switches[OPTION_COUNT] = {[COMPRESS] = &convert->compress,
                                    [FORCE] = &convert->force,
                                    [DRY_RUN] = &convert->dry_run,
                                    [IGNORE_CRCS] = &convert->ignore_crcs,
                                    [IGNORE_CHECKS] = &convert->ignore_checks,
                                    [TRUST_OBJECTS] = &convert->trust_objects,
                                    [JSON] = &given->json,
                                    [STATS] = &given->stats,
                                    [VERIFY] = &given->verify,
                                    [QUICK] = &given->quick,
                                    [HELP] = &given->help};
    if (switches[id]) {
        *switches[id] = true;
        return OPTSTATE_OK;
    }
    text = text ? text : "";
    if (texts[id]) {
        *texts[id] = text;
    } else if (id >= INCLUDE && id <= SET) {
        append(given->lists + (id - INCLUDE) * list_length, text);
    } else if (id == COEFFICIENTS) {
        free(given->coefficients);
        if (!(given->coefficients = calloc(strlen(text) + 1, sizeof *given->coefficients))) {
            return refuse_memory(error);
        }
    }
    const char *expected = *text ? parse_value(id, text, given) : options[id].value;
    return expected ? refuse(error, "--%s takes %s, not '%s'", options[id].name, expected, text) : OPTSTATE_OK;
}

static optstate_status refuse_option(const command *of, int code, const char *word, optstate_error *error) {
    if (optopt >= FIRST_CODE && code == ':') {
        return refuse(error, "--%s needs a value: --%s %s", options[optopt - FIRST_CODE].name,
                      options[optopt - FIRST_CODE].name, options[optopt - FIRST_CODE].value);
    }
    if (optopt >= FIRST_CODE) {
        return refuse(error, "--%s takes no value", options[optopt - FIRST_CODE].name);
    }
    const char letter[] = {'-', (char)optopt, 0};
    return refuse(error, "%s has no option %s; see `optstate %s --help`", of->name, optopt ? letter : word, of->name);
}

static optstate_status take_operands(const command *of, int count, char **words, arguments *given,
                                     optstate_error *error) {
    if (count < of->operand_count || (count > of->operand_count && !(of->takes & TAKES_AVERAGE))) {
        const bool may_be_glob = count > of->operand_count && (*given->open.include || *given->open.exclude);
        return refuse(error, "%s takes %s, but got %d path%s%s; see `optstate %s --help`", of->name,
                      of->operand_count ? of->operands : "no path", count, PLURAL(count),
                      may_be_glob ? " (put each glob in quotes, after a flag of its own)" : "", of->name);
    }
    given->paths = words;
    given->path_count = (size_t)count;
    if (given->coefficients && given->coefficient_count + 1 != given->path_count) {
        return refuse(error,
                      "--coefficients has %zu number%s for %d sources; give one for each, with a point for decimals",
                      given->coefficient_count, PLURAL(given->coefficient_count), count - 1);
    }
    return settle_part(&given->convert, error);
}

optstate_status arguments_parse(const command *of, int argc, char **argv, arguments *given, optstate_error *error) {
    const size_t list_length = (size_t)argc + 1;
    given->command = of;
    given->lists = calloc(3 * list_length, sizeof *given->lists);
    if (!given->lists) {
        return refuse_memory(error);
    }
    given->open.include = given->lists;
    given->open.exclude = given->lists + list_length;
    given->open.set = given->lists + 2 * list_length;

    struct option known[OPTION_COUNT + 1] = {0};
    for (int id = 0, count = 0; id < OPTION_COUNT; id++) {
        if (takes(of, id)) {
            known[count++] = (struct option){options[id].name, options[id].value != NULL, NULL, FIRST_CODE + id};
        }
    }
    optind = 0; /* Python may have used getopt before */
    for (int code; (code = getopt_long(argc, argv, ":h", known, NULL)) != -1;) {
        const optstate_status status = code == '?' || code == ':' ? refuse_option(of, code, argv[optind - 1], error)
                                                                  : apply_option(code == 'h' ? HELP : code - FIRST_CODE,
                                                                                 optarg, list_length, given, error);
        if (status != OPTSTATE_OK) {
            return status;
        }
    }
    return given->help ? OPTSTATE_OK : take_operands(of, argc - optind, argv + optind, given, error);
}

void arguments_release(arguments *given) {
    free(given->lists);
    free(given->coefficients);
}

void print_command_help(const command *of) {
    printf("Usage: optstate %s%s%s%s\n\n%s\n%s\n\nOptions:\n", of->name, of->operand_count ? " " : "", of->operands,
           of->takes ? " [options]" : "", of->summary, of->details);
    for (int id = 0; id < OPTION_COUNT; id++) {
        if (takes(of, id)) {
            const int width = printf("  --%s %s", options[id].name, options[id].value ? options[id].value : "");
            printf("%*s%s\n", 25 - width, "", options[id].help);
        }
    }
    printf("\nExample:\n%s\n", of->examples);
}
