/* Which folder holds the checkpoint, and which files are in it. */
#ifndef OST_DEEPSPEED_FILES_H
#define OST_DEEPSPEED_FILES_H

#include "formats/format.h"

/* Counts are the highest number in a file's name, plus one. They say nothing of files that are lost. */
typedef struct ost_dsr_files {
    const char *folder;
    const char *tag;
    const ost_value *entries;
    bool universal;
    bool sharded_model;           /* stage 3: a model file for each data rank */
    const char *optimizer_prefix; /* "" or "bf16_" */
    const char *optimizer_suffix; /* old versions left out its underscore */
    int mp_ranks;
    int optimizer_ranks;
    int model_ranks;
    int expert_optimizers; /* expp_rank files */
    bool has_experts;
    bool has_layers;
    int layer_ranks; /* 0 where the layer files' names have no tensor-parallel rank */
} ost_dsr_files;

OST_FALLIBLE ost_dsr_files_find(ost_arena *arena, const ost_input *input, ost_dsr_files *files, optstate_error *error);

/* Matches the name of a pipeline's layer file. `numbers` gets the layer and the tensor-parallel rank, or -1. */
bool ost_dsr_is_layer_file(const char *name, int numbers[2]);
/* Matches the name of an expert's file. `numbers` gets the layer, or -1, the expert and the model-parallel rank. */
bool ost_dsr_is_expert_file(const char *name, int numbers[3]);

/* These return NULL when memory runs out. */
char *ost_dsr_model_file_name(ost_arena *arena, const ost_dsr_files *files, int dp_rank, int mp_rank);
char *ost_dsr_optimizer_file_name(ost_arena *arena, const ost_dsr_files *files, int dp_rank, int mp_rank);

/* The path of a file that must be there. `why` ends the message if it is not. A NULL name is a lack of memory. */
OST_FALLIBLE ost_dsr_file_path(ost_arena *arena, const ost_dsr_files *files, const char *name, const char *why,
                               const char **path, optstate_error *error);

#endif
