#include "formats/registry.h"

#include <string.h>

#include "base/words.h"
#include "formats/input.h"
#include "optstate/formats.h"

/* The first is the default. */
#define FORMATS(ROW) \
    ROW(native) ROW(safetensors) ROW(torch) ROW(dcp) ROW(hf) ROW(deepspeed) ROW(trainer) ROW(neuron) ROW(paddle)

#define DECLARE(name) extern const ost_format ost_format_##name;
#define ADDRESS(name) &ost_format_##name,
FORMATS(DECLARE)
static const ost_format *const formats[] = {FORMATS(ADDRESS)};

const ost_format *ost_format_at(size_t index) {
    return index < OST_COUNT_OF(formats) ? formats[index] : NULL;
}

const ost_format *ost_format_named(const char *name) {
    for (size_t i = 0; name && i < OST_COUNT_OF(formats); i++) {
        if (strcmp(formats[i]->name, name) == 0) {
            return formats[i];
        }
    }
    return NULL;
}

const ost_format *ost_format_default(void) {
    return formats[0];
}

const char *optstate_format_name(size_t index) {
    return index < OST_COUNT_OF(formats) ? formats[index]->name : NULL;
}

bool optstate_format_is_written(const char *name) {
    const ost_format *format = ost_format_named(name);
    return format && (format->write || format->commit_file) && !format->written_as;
}

const ost_format *ost_format_of_ending(const char *path) {
    for (size_t i = 0; i < OST_COUNT_OF(formats); i++) {
        if (ost_ends_with_any(path, formats[i]->endings)) {
            return formats[i];
        }
    }
    return NULL;
}

bool ost_format_owns(const ost_format *format, const char *path) {
    return ost_glob_match_any(format->files, path) || (format->owns && format->owns(path));
}

bool ost_format_is_part_name(const char *name) {
    for (size_t i = 0; i < OST_COUNT_OF(formats); i++) {
        if (ost_glob_match_any(formats[i]->part_names, name)) {
            return true;
        }
    }
    return false;
}

optstate_status ost_format_detect(ost_arena *scratch, const ost_input *input, const ost_format **format, ost_bid *bid,
                                  optstate_error *error) {
    const ost_format *rival = NULL;
    ost_bid best = OST_BID_NO;
    *format = NULL;
    for (size_t i = 0; i < OST_COUNT_OF(formats); i++) {
        ost_bid offer = OST_BID_NO;
        OST_TRY(formats[i]->probe(scratch, input, &offer, error));
        if (offer > best) {
            best = offer;
            *format = formats[i];
            rival = NULL;
        } else if (offer == best && offer != OST_BID_NO) {
            rival = formats[i];
        }
    }
    *bid = best;
    if (rival) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s holds files of two formats, %s and %s; move those of one to a folder of their own",
                        input->path, (*format)->name, rival->name);
    }
    return OPTSTATE_OK;
}

optstate_status ost_format_of_path(const char *path, const ost_format **format, ost_bid *bid, optstate_error *error) {
    ost_arena scratch = {0};
    ost_input input = {0};
    optstate_status status = ost_input_look(&scratch, path, &input, error);
    if (status == OPTSTATE_OK) {
        status = ost_format_detect(&scratch, &input, format, bid, error);
    }
    ost_arena_release(&scratch);
    if (status != OPTSTATE_OK) {
        *format = NULL;
        *bid = OST_BID_NO;
    }
    return status == OPTSTATE_IO || status == OPTSTATE_NO_MEMORY ? status : OPTSTATE_OK;
}
