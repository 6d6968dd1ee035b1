#include "run/other_sources.h"

#include "formats/merge_lora.h"
#include "run/conversion.h"
#include "training/edit/average.h"
#include "training/omissions.h"

ost_state *ost_other_source(const optstate_convert_options *options, size_t index) {
    return index < options->averaged_count    ? options->averaged[index]
           : index == options->averaged_count ? options->lora_base
                                              : NULL;
}

static optstate_status check(ost_state *other, const ost_destination *destination,
                             const optstate_convert_options *options, optstate_error *error) {
    OST_TRY(other->leaves ? OPTSTATE_OK : ost_state_finish(other, error));
    OST_TRY(ost_state_refuse_unread(other, true, error));
    OST_TRY(ost_destination_check_source(other, destination, error));
    return ost_conversion_verify_source(other, options, error);
}

static optstate_status pass_on_warnings(ost_state *state, const ost_state *other, optstate_error *error) {
    for (size_t i = 0; i < ost_value_count(other->warnings); i++) {
        const ost_value *text = other->warnings->items[i];
        OST_TRY(ost_map_find(state->warned, text)
                    ? OPTSTATE_OK
                    : ost_state_warn(state, error, "%s: %s", other->path ? other->path : "a source", text->text));
    }
    return OPTSTATE_OK;
}

/* A model folder gets the masters' dtype, as it does from one source. An adapter is merged before it is rounded. */
static optstate_status average(ost_state *state, const ost_format *to, optstate_convert_options *options,
                               optstate_error *error) {
    const ost_average mean = {options->averaged,
                              options->averaged_count,
                              options->coefficients,
                              options->lora_base ? OPTSTATE_F32 : options->dtype,
                              options->weights_from_master || to->holds == OST_HOLDS_MODEL,
                              options->weights_from_master};
    bool has_masters = false;
    OST_TRY(ost_edit_average(state, &mean, &has_masters, error));
    options->weights_from_master = has_masters && mean.keeps_master_dtype;
    return OPTSTATE_OK;
}

optstate_status ost_combine_sources(ost_state *state, const ost_format *to, const ost_destination *destination,
                                    optstate_convert_options *options, optstate_error *error) {
    for (size_t i = 0; ost_other_source(options, i); i++) {
        OST_TRY(check(ost_other_source(options, i), destination, options, error));
    }
    OST_TRY(options->averaged_count ? average(state, to, options, error) : OPTSTATE_OK);
    if (options->lora_base) {
        OST_TRY(ost_merge_lora(state, options, error));
        options->weights_from_master = false;
    }
    for (size_t i = 0; ost_other_source(options, i); i++) {
        OST_TRY(pass_on_warnings(state, ost_other_source(options, i), error));
    }
    return OPTSTATE_OK;
}
