#include "training/layout/live_families.h"

#include "base/checked.h"

/* A live model stacks its experts, with each one's gate above its up projection. */
#define STACKED_EXPERTS(live, saved, gate, up, down)                                                       \
    {live "experts.gate_up_proj", {saved "experts.#." gate ".weight", saved "experts.#." up ".weight"}}, { \
        live "experts.down_proj", {                                                                        \
            saved "experts.#." down ".weight"                                                              \
        }                                                                                                  \
    }
/* A module that a live model keeps under `model`, and its files at the top. */
#define LIFTED(name)     \
    {                    \
        "model." name, { \
            name         \
        }                \
    }

static const ost_mapping_rule LLAVA[] = {
    {"lm_head.*", {"language_model.lm_head.*"}},
    {"model.language_model.*", {"language_model.model.*"}},
    LIFTED("multi_modal_projector.*"),
    LIFTED("vision_tower.*"),
    LIFTED("image_tower.*"),
    LIFTED("video_tower.*"),
    LIFTED("audio_tower.*"),
    LIFTED("image_newline"),
    LIFTED("vision_model.*"),
    LIFTED("vision_embed_tokens.*"),
    LIFTED("encoder.*"),
    LIFTED("projector.*"),
    LIFTED("acoustic_tokenizer_encoder.*"),
    LIFTED("semantic_tokenizer_encoder.*"),
};
static const ost_mapping_rule QWEN2_VL[] = {
    {"model.language_model.embed_tokens.*", {"model.embed_tokens.*"}},
    {"model.language_model.layers.*", {"model.layers.*"}},
    {"model.language_model.norm.*", {"model.norm.*"}},
    LIFTED("visual.*"),
};
static const ost_mapping_rule VISION_TOWER[] = {{"*_tower.*", {"*_tower.vision_model.*"}}};
static const ost_mapping_rule GPT_NEOX[] = {{"lm_head.weight", {"embed_out.weight"}}};

static const ost_mapping_rule QWEN2_MOE[] = {STACKED_EXPERTS("*.mlp.", "*.mlp.", "gate_proj", "up_proj", "down_proj")};
static const ost_mapping_rule ROUTER_BIAS[] = {
    {"*.mlp.gate.e_score_correction_bias", {"*.mlp.e_score_correction_bias"}},
    {"*.mlp.gate.moe_statics.e_score_correction_bias", {"*.mlp.moe_statics.e_score_correction_bias"}},
};
static const ost_mapping_rule MIXTRAL[] = {
    {"*.mlp.gate.weight", {"*.block_sparse_moe.gate.weight"}},
    {"*.mlp.e_score_correction_bias", {"*.block_sparse_moe.e_score_correction_bias"}},
    STACKED_EXPERTS("*.mlp.", "*.block_sparse_moe.", "w1", "w3", "w2"),
};
static const ost_mapping_rule PHIMOE[] = {
    {"*.mlp.router.weight", {"*.block_sparse_moe.gate.weight"}},
    STACKED_EXPERTS("*.mlp.", "*.block_sparse_moe.", "w1", "w3", "w2"),
};
static const ost_mapping_rule JAMBA[] = {
    STACKED_EXPERTS("*.feed_forward.", "*.feed_forward.", "gate_proj", "up_proj", "down_proj")};
static const ost_mapping_rule LFM2_MOE[] = {STACKED_EXPERTS("*.feed_forward.", "*.feed_forward.", "w1", "w3", "w2")};
static const ost_mapping_rule GRANITEMOE[] = {
    {"*.block_sparse_moe.experts.gate_up_proj", {"*.block_sparse_moe.input_linear.weight"}},
    {"*.block_sparse_moe.experts.down_proj", {"*.block_sparse_moe.output_linear.weight"}},
    {"*.block_sparse_moe.router.weight", {"*.block_sparse_moe.router.layer.weight"}},
};

/* These came at some time after 5.3, which lacks them. */
#define AFTER_5_3 OST_RELEASE(5, 4)

const ost_live_family ost_live_families[] = {
    {"audioflamingo3 aya_vision fuyu gemma3 glmasr got_ocr2 granite_speech granite_speech_plus internvl llava "
     "llava_next llava_next_video llava_onevision mistral3 mllama musicflamingo paligemma pp_chart2table qwen2_audio "
     "vibevoice_asr video_llava vipllava voxtral voxtral_realtime",
     OST_MAPPING_OF(LLAVA), OST_RELEASE(4, 52), .live_mark = "model.language_model.*",
     .saved_mark = "language_model.model.*"},
    {"qwen2_vl qwen2_5_vl", OST_MAPPING_OF(QWEN2_VL), OST_RELEASE(4, 52), .live_mark = "model.language_model.*",
     .saved_mark = "model.layers.*"},
    {"clip_vision_model siglip_vision_model siglip2_vision_model", OST_MAPPING_OF(VISION_TOWER), AFTER_5_3,
     .is_older_form = true},
    {"gpt_neox", OST_MAPPING_OF(GPT_NEOX), AFTER_5_3, .proof = "gpt_neox.embed_in.weight"},
    {"afmoe beam cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 dots1 dots3_note_text ernie4_5_moe exaone_moe "
     "flex_olmo glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa hunyuan_v1_moe longcat_flash mellum olmoe qwen2_moe "
     "qwen3_5_moe qwen3_5_moe_text qwen3_moe qwen3_next qwen4_moe qwen4_moe_text sarvam_mla solar_open",
     OST_MAPPING_OF(QWEN2_MOE), OST_RELEASE(5, 0)},
    {"ernie4_5_moe exaone_moe", OST_MAPPING_OF(ROUTER_BIAS), OST_RELEASE(5, 0)},
    {"minimax minimax_m2 mixtral", OST_MAPPING_OF(MIXTRAL), OST_RELEASE(5, 0)},
    {"phimoe", OST_MAPPING_OF(PHIMOE), OST_RELEASE(5, 0)},
    {"jamba", OST_MAPPING_OF(JAMBA), OST_RELEASE(5, 0)},
    {"lfm2_moe", OST_MAPPING_OF(LFM2_MOE), OST_RELEASE(5, 0)},
    {"granitemoe granitemoehybrid granitemoeshared", OST_MAPPING_OF(GRANITEMOE), AFTER_5_3},
    {0},
};

const char ost_live_types_without_table[] =
    "altclip aria aria_text audio-spectrogram-transformer axk1 axk2 bailing_hybrid beit chmv2 cohere_asr "
    "cohere_asr_v2 colpali conditional_detr cosmos3_edge cosmos3_omni csm d_fine deepseek_ocr2 deepseek_v4 "
    "deformable_detr deit depth_anything depth_pro detr dinov2 dinov2_with_registers dinov3_convnext dinov3_vit dory "
    "dots3_note dots3_note_audio_encoder dots3_note_vision_encoder emu3 ergo ernie4_5_vl_moe esm evolla exaone flint "
    "gemma4_unified glm5_next glm5_next_text gradium_phonon_tts grounding-dino gte hrm_text hunyuan_vl hy_v3 hy_v4 "
    "hy_v4_vl hy_v4_vl_text hyperclovax_vision_v2 ijepa inkling2 inkling2_loop inkling2_loop_text inkling2_text "
    "inkling_mm_model jev jina_embeddings_v3 kimi_k25 kimi_linear kolibri1 kolibri1_1 kyutai_speech_to_text laguna "
    "lara_mini lfm3 lfm3_vl lfm3_vl_vision liquid_codec llava_onevision1_5 llava_onevision1_5_vision lw_detr "
    "mask2former maskformer mimi mimi_decoder mimi_encoder mimo_v2_flash minicpm5_moe minimax_m3_vl mistral_large4 "
    "mistral_large4_text mm-grounding-dino molmo2 molmo2_text molmo3 molmo3_text nemo_speechlm nemotron_h "
    "nemotron_h_omni nomic_bert olmo_hybrid oneformer ovis2_5 paddleocr_vl param2moe pi0 pi05 pixio pp_doclayout_v2 "
    "pp_doclayout_v3 pp_doclayout_v4 prompt_depth_anything qianfan_ocr qwen2_5_omni qwen2_5_omni_thinker "
    "qwen3_omni_moe qwen3_omni_moe_text qwen3_omni_moe_thinker qwen3_vl_moe qwen4_exp_text radio rf_detr rt_detr "
    "rt_detr_v2 sam3_tracker sam3_tracker_video sam3_video sapiens2 sarvam_moe segformer shieldgemma2 step3p5_vision "
    "step3p7 swin t5gemma2 t5gemma2_encoder timesfm2_5 timm_wrapper tipsv2 tipsv2_dpt tipsv2_text_model "
    "tipsv2_vision_model ultrabert ultravbert unlimited_ocr videomae vision-encoder-decoder vision-text-dual-encoder "
    "vit vit_mae vit_msn vivit yolos zoedepth";
