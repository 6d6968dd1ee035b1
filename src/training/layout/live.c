#include "training/layout/live.h"

#include "training/layout/family.h"

static const ost_mapping_rule FUSED_EXPERTS[] = {
    {OST_HF_MLP "experts.gate_up_proj", {OST_HF_EXPERT "gate_proj.weight", OST_HF_EXPERT "up_proj.weight"}},
    {OST_HF_MLP "experts.down_proj", {OST_HF_EXPERT "down_proj.weight"}},
};

optstate_status ost_live_to_saved(ost_model_rows *model, const ost_value *config, optstate_error *error) {
    const ost_family *family = ost_family_named(ost_model_sizes_of(config).model_type);
    OST_TRY(family ? ost_mapping_to_hf(&(ost_mapping){OST_MAPPING_OF(FUSED_EXPERTS)}, model, error) : OPTSTATE_OK);
    return family ? ost_mapping_to_hf(&family->spelling, model, error) : OPTSTATE_OK;
}

optstate_status ost_live_from_saved(ost_model_rows *model, const ost_value *config, optstate_error *error) {
    const ost_family *family = ost_family_named(ost_model_sizes_of(config).model_type);
    OST_TRY(family ? ost_mapping_from_hf(&family->spelling, model, error) : OPTSTATE_OK);
    return family ? ost_mapping_from_hf(&(ost_mapping){OST_MAPPING_OF(FUSED_EXPERTS)}, model, error) : OPTSTATE_OK;
}
