#include "formats/registry.h"

#include "formats/input.h"
#include "optstate/formats.h"

static const ost_format *const formats[] = {
    &ost_format_native,    &ost_format_safetensors, &ost_format_torch,  &ost_format_dcp,    &ost_format_hf,
    &ost_format_deepspeed, &ost_format_trainer,     &ost_format_neuron, &ost_format_paddle,
};

const char *optstate_format_name(size_t index) {
    return index < OST_COUNT_OF(formats) ? formats[index]->name : NULL;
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
