/* The numbered checkpoints in a run's folder, and the lines that they are on. docs/native-format.md has the files. */
#ifndef OST_RUN_STEPS_H
#define OST_RUN_STEPS_H

#include "optstate/run.h"
#include "run/line.h"

/* It is not hidden, so that it goes when the user empties the folder to start afresh. */
#define OST_LOCAL_RECORD_NAME "local-save.json"

/* The files that a run adds to a step's folder. Two repeat its name, so a copy under another name is not marked. */
typedef struct ost_step_paths {
    const char *folder;
    const char *commit; /* the manifest */
    const char *mark;   /* the record of the committed save, or empty */
    const char *begun;  /* the record of a save that has not ended */
    const char *token;  /* the order of the save that was begun last in the run */
} ost_step_paths;

OST_FALLIBLE ost_step_locate(ost_arena *arena, const char *folder, const optstate_run_step *step, ost_step_paths *paths,
                             optstate_error *error);
/* What tells one commit in the folder from another: its id, "" if there is none, or "?" if it cannot be read. */
OST_FALLIBLE ost_step_commit(ost_arena *arena, const ost_step_paths *paths, const char **commit, optstate_error *error);
/* Whether the save that began with `record` has been committed. */
OST_FALLIBLE ost_step_has_landed(ost_arena *arena, const ost_step_paths *paths, const ost_save_record *record,
                                 bool *landed, optstate_error *error);

typedef struct ost_step {
    optstate_run_step id;
    ost_save_record record; /* of the committed save */
    int64_t branch;
    int64_t last_order;  /* of the last save that was begun here */
    bool has_own_name;   /* as optstate_run_step_of gives it */
    bool is_link;        /* it leads to what another run may own, so it is never removed */
    bool is_unreachable; /* a link that leads nowhere */
    bool is_marked;      /* has `mark` or `begun` */
    bool has_begun;      /* has `begun` */
    bool has_landed;     /* and that is `record` */
    bool was_committed;  /* whatever has become of its files since */
    bool has_bad_record; /* so its line is unknown */
    bool is_swept;       /* retention's notes, from here on */
    bool is_not_finite;
    bool is_protected;
    bool is_removed;
} ost_step;

/* Start from {0}, and release `arena`. */
typedef struct ost_steps {
    ost_arena arena;
    const char *folder;
    ost_step *items; /* highest first */
    size_t count;
    size_t capacity;
    ost_line line;         /* the one that was saved last */
    int64_t last_order;    /* of all saves that were begun */
    int64_t head_order;    /* of all that were committed */
    bool has_held_a_step;  /* a checkpoint was committed here, or a save continued one */
    ost_save_record local; /* of the last save that was committed on the hosts' own disks */
    bool has_bad_local;    /* record */
} ost_steps;

/* Reads every entry whose name is that of a step. A missing folder has none. */
OST_FALLIBLE ost_steps_read(const char *folder, ost_steps *steps, optstate_error *error);
/* Its order is 0 if there is none, or if it `is_damaged`. */
OST_FALLIBLE ost_steps_read_local(ost_arena *arena, const char *folder, ost_save_record *record, bool *is_damaged,
                                  optstate_error *error);
/* Negative if `a` comes before `b` in the list. */
int ost_steps_order(const optstate_run_step *a, const optstate_run_step *b);
/* The step where a save was begun last, which has the token; NULL if no save has a record. */
const ost_step *ost_steps_begun_last(const ost_steps *steps);
ost_step *ost_steps_find(const ost_steps *steps, const char *name);
/* The entry of `id`, which is added if it is new. NULL when memory runs out. */
ost_step *ost_steps_add(ost_steps *steps, const optstate_run_step *id);
/* For a folder without steps: fails if it is itself a checkpoint. */
OST_FALLIBLE ost_steps_refuse_lone_checkpoint(const char *folder, optstate_error *error);

static inline bool ost_step_is_on(const ost_step *step, ost_line line) {
    return step->branch != OST_BRANCH_NONE && step->branch == ost_line_branch_at(line, step->id.step);
}

/* A checkpoint that something else put beside the run's own. */
static inline bool ost_step_is_export(const ost_step *step, ost_line line) {
    return step->branch == OST_BRANCH_FOREIGN && !ost_step_is_on(step, line);
}

#endif
