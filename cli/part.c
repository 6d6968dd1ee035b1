#include "part.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>

#include "arguments.h"
#include "print.h"

/* A launcher that runs inside another comes first, since its processes inherit the other's variables. */
static const char *const launchers[][2] = {
    {"RANK", "WORLD_SIZE"},           {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"PMI_RANK", "PMI_SIZE"},         {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
    {"SLURM_PROCID", "SLURM_NTASKS"},
};

/* Returns what follows it, or NULL. */
static const char *parse_number(const char *text, int *number) {
    char *end = NULL;
    const long parsed = isdigit((unsigned char)*text) ? strtol(text, &end, 10) : 0;
    *number = (int)parsed;
    return parsed <= INT_MAX ? end : NULL;
}

bool parse_part(const char *text, optstate_convert_options *options) {
    const char *rest = parse_number(text, &options->part);
    rest = rest && *rest == '/' ? parse_number(rest + 1, &options->parts) : NULL;
    return rest && !*rest && options->part < options->parts;
}

optstate_status settle_part(optstate_convert_options *options, optstate_error *error) {
    if (!options->job && options->parts) {
        return refuse(error, "--part needs --job ID, a name that all parts give");
    }
    for (size_t i = 0; options->job && !options->parts; i++) {
        if (i == COUNT_OF(launchers)) {
            return refuse(error, "--job needs --part I/N, unless torchrun, mpirun or srun has started this process");
        }
        const char *rank = getenv(launchers[i][0]), *size = getenv(launchers[i][1]);
        short_text part = {0};
        text_append(&part, "%s/%s", rank ? rank : "", size ? size : "");
        if (rank && size && !parse_part(part.text, options)) {
            return refuse(error, "%s and %s give the part '%s'; correct them, or pass --part I/N", launchers[i][0],
                          launchers[i][1], part.text);
        }
    }
    return OPTSTATE_OK;
}
