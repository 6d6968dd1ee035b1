/* All that the rest of the library knows of a format. Each defines one record, ost_format_<name>, and has one row in
 * the table in registry.c. */
#ifndef OST_FORMATS_FORMAT_H
#define OST_FORMATS_FORMAT_H

#include "base/words.h"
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
    const ost_value *names;     /* --names: a list of strings, or NULL */
    const ost_value *plan;      /* --plan: the parsed file, or NULL */
    const ost_value *settings;  /* --set: a map from glob to value, or NULL. Applied after the reader has run */
    const ost_value *hf_config; /* --hf-config: the parsed file, or NULL */
    const char *model;          /* --model, or NULL */
    const optstate_copy *copies;
    size_t copy_count;
} ost_input;

/* The best bid wins. A second checkpoint in the folder is an error, unless it is wrapped or is a copy of the weights.
 */
typedef enum ost_bid {
    OST_BID_NO = 0,
    OST_BID_TRACES = 1, /* some of its files, without what marks it: the reader will say what is missing */
    OST_BID_YES = 2,
    OST_BID_WRAPPER = 3, /* a folder that holds other formats, and reads them itself */
} ost_bid;

typedef enum ost_contents {
    OST_HOLDS_TREE = 0,     /* a generic container, which keeps the user's tree */
    OST_HOLDS_MODEL = 1,    /* the weights of one model */
    OST_HOLDS_TRAINING = 2, /* one model, one optimizer, and what their trainer keeps */
} ost_contents;

/* The options of convert that only some formats take. */
enum {
    OST_TAKES_RANKS = 1,        /* --dp and --tp */
    OST_TAKES_ZERO = 2,         /* --stage and --config */
    OST_TAKES_SHARDS = 4,       /* --max-shard-size */
    OST_TAKES_PIPELINE = 8,     /* --pp */
    OST_TAKES_LIKE = 16,        /* --like */
    OST_TAKES_ASSETS = 32,      /* --assets */
    OST_TAKES_COMPRESSION = 64, /* --compress */
};

/* A folder that a trainer wrote file by file, with nothing that commits it. */
typedef struct ost_saved_folder {
    const ost_input *input;
    const ost_state *state; /* NULL if it does not open */
    const ost_value *peer;  /* the entries of a neighbouring step of its run, or NULL */
    const char *peer_name;
} ost_saved_folder;

/* Where such a save stopped. */
typedef struct ost_cut {
    const char *cause; /* NULL if nothing is missing */
    bool is_proved;    /* or else a whole save could look the same */
} ost_cut;

/* What a trainer would resume in a run's folder. */
typedef struct ost_found_step {
    const char *subfolder;  /* that holds the steps: "", or a name and a '/' */
    const char *name;       /* NULL if there is none */
    const char *unfinished; /* the highest above it that the trainer passes over, or NULL */
} ost_found_step;

/* Its lists end with NULL, and any of them may be NULL. */
typedef struct ost_format {
    const char *name;
    ost_contents holds;
    unsigned options;
    bool casts_itself;   /* its writer needs the weights as they were, and applies --dtype after choosing among them */
    bool has_checksums;  /* of its own, which every read tests. A zip entry's CRC is a check of the state */
    bool keeps_metadata; /* the state's, which is safetensors' __metadata__ */
    bool dates_ranks;    /* each rank's files record the step, and its reader compares them */
    bool has_hf_names;   /* its weights go by the names of a transformers model */
    bool loads_live_names; /* its trainer loads it into a model as that is, so save_pretrained's names will not do */
    bool loads_by_name;    /* it keeps the tree, but its trainers cannot load optimizer state that is stored by index */
    bool is_one_file;
    bool is_last_resort; /* it is asked only about what no other format bids for */
    /* If set, it is written by optstate_save, which commits in place by publishing this file. */
    const char *commit_file;
    /* With it: what tells the save that is committed in `folder` from any other, or "" if there is none. */
    optstate_status (*commit_id)(ost_arena *arena, const char *folder, const char **id, optstate_error *error);
    const char *data_files; /* what --dry-run calls the files of such a save, whose names are not known before it */

    const char *const *endings;         /* of a file that opens as this format */
    const char *const *implied_endings; /* of a destination that gets this format without --to */
    const char *const *step_endings;    /* of a file that can be a step of a run */
    const char *const *part_names; /* globs for files that open by themselves, and must not be taken for the whole */
    bool (*is_rank_file)(const char *name); /* the same where the name proves it; may be NULL */
    /* The paths, inside its folder, of the files that hold a checkpoint's state, which are what --force removes. A '#'
     * stands for a number, and a '*' for any text without a '/'. */
    const char *const *files;
    const char *const *run_files;   /* more of them, which hold the state of the run and no weights */
    const char *const *inner_files; /* the same for those that may also lie in one subfolder of any name */
    const char *const *marks;       /* the same for files that hold no state, which its reader need not open */
    bool (*owns)(const char *path); /* for names that no pattern describes, "NAME/" for a folder; may be NULL */
    /* An entry that belongs to a second checkpoint of this format in the folder, or NULL. May be NULL itself. */
    const char *(*second_save)(const ost_value *entries);
    const char *lone_hint; /* what to pass, in a folder that it shares with another format, to get this one */

    const struct ost_format *const *wraps; /* the formats whose files lie among its own, and that it reads itself */
    /* If set, `write_as` stands in for that format's `write` where the source, or --like, is of this one. */
    const struct ost_format *written_as;
    unsigned options_as;                        /* what it then takes beside that format's options */
    bool (*is_its_run)(const ost_state *state); /* the same for a source of another format; may be NULL */

    /* For a trainer's folder: a file that only a save near its end has, and the test of whether it got to the end.
     * That may be given a folder of a format that it wraps, which is what an early cut leaves. */
    const char *end_file;
    optstate_status (*find_cut)(ost_arena *scratch, const ost_saved_folder *folder, ost_cut *cut,
                                optstate_error *error);

    /* Has no side effects. It may look into subfolders, with `scratch` for memory. */
    optstate_status (*probe)(ost_arena *scratch, const ost_input *input, ost_bid *bid, optstate_error *error);
    /* Fills an empty state. The caller finishes it. */
    optstate_status (*read)(ost_state *state, const ost_input *input, optstate_error *error);
    /* In place of those two, for a trainer whose folder is simply one of the format that it wraps. It runs after that
     * one's `read`, if `is_its_run` holds, and gives the tree the usual names. */
    optstate_status (*adopt)(ost_state *state, optstate_error *error);
    /* With it: looks for steps in a folder that no format claims. */
    optstate_status (*find_step)(ost_arena *arena, const char *folder, ost_found_step *found, optstate_error *error);
    /* For a trainer that finds a step by its folder's name: checks the destination, and may put it one level down. */
    optstate_status (*place)(ost_state *state, const char **destination, optstate_error *error);
    /* Runs before --names is applied to a state of any format. For a run of its own trainer it may change the list,
     * which is NULL for model-order. May be NULL itself. */
    optstate_status (*fit_names)(ost_state *state, const ost_value **names, optstate_error *error);
    /* Runs on a state of any format, before a change of its model's layout. For a run of its own trainer it names an
     * optimizer that goes by index, where the files prove the names. `assets` is --assets, or NULL. May be NULL. */
    optstate_status (*find_names)(ost_state *state, const char *assets, optstate_error *error);
    /* Runs in place of the edit that `holds` implies, before `write` or `write_as`. May be NULL. */
    optstate_status (*prepare)(ost_state *state, const optstate_convert_options *options, optstate_error *error);
    /* Describes the files for a finished state, to which --dtype and --weights have been applied. NULL if the format
     * is not written this way. What the target cannot hold goes to the state's warnings. */
    optstate_status (*write)(ost_state *state, const optstate_convert_options *options, ost_output *output,
                             optstate_error *error);
    optstate_status (*write_as)(ost_state *state, const optstate_convert_options *options, ost_output *output,
                                optstate_error *error);
    /* If set, it writes a destination with one of `implied_endings`: files of one name side by side, which it calls by
     * their endings. */
    optstate_status (*write_namesakes)(ost_state *state, const optstate_convert_options *options, ost_output *output,
                                       optstate_error *error);
} ost_format;

#endif
