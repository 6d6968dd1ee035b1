/* What a format provides. Each has one record, and one row in the table in registry.c. */
#ifndef OST_FORMATS_FORMAT_H
#define OST_FORMATS_FORMAT_H

#include "optstate/convert.h"
#include "state/output.h"
#include "state/state.h"

/* What the user pointed at, looked at once for all probes, and what they said about it. */
typedef struct ost_input {
    const char *path;
    const ost_value *entries; /* of a folder, as ost_folder_list gives them; NULL for a file */
    const uint8_t *head;      /* the first bytes of a file, up to 4 KiB; NULL for a folder */
    size_t head_bytes;
    uint64_t file_bytes;
    const ost_value *names;    /* --names: a list of strings, or NULL */
    const ost_value *plan;     /* --plan: the parsed file, or NULL */
    const ost_value *settings; /* --set: a map from glob to value, or NULL. Applied after the reader has run */
} ost_input;

/* The best bid wins. Two formats that make the same best bid are an error. */
typedef enum ost_bid {
    OST_BID_NO = 0,
    OST_BID_TRACES = 1, /* some of its files, without what marks it: the reader will say what is missing */
    OST_BID_YES = 2,
    OST_BID_WRAPPER = 3, /* a folder that holds other formats, and reads them itself */
} ost_bid;

typedef struct ost_format {
    const char *name;
    /* Has no side effects. It may look into subfolders, with `scratch` for memory. */
    optstate_status (*probe)(ost_arena *scratch, const ost_input *input, ost_bid *bid, optstate_error *error);
    /* Fills an empty state. The caller finishes it. */
    optstate_status (*read)(ost_state *state, const ost_input *input, optstate_error *error);
    /* Describes the files for a finished state, to which --dtype and --weights have been applied. NULL if the format
     * is not written this way. What the target cannot hold goes to the state's warnings. */
    optstate_status (*write)(ost_state *state, const optstate_convert_options *options, ost_output *output,
                             optstate_error *error);
} ost_format;

extern const ost_format ost_format_native;
extern const ost_format ost_format_safetensors;
extern const ost_format ost_format_torch;
extern const ost_format ost_format_dcp;
extern const ost_format ost_format_hf;
extern const ost_format ost_format_deepspeed;
extern const ost_format ost_format_trainer;
extern const ost_format ost_format_neuron;
extern const ost_format ost_format_paddle;

#endif
