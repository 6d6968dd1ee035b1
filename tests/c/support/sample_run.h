/* A small training state whose every byte follows from its step number, saved and checked through the public API. */
#ifndef OST_TESTS_SAMPLE_RUN_H
#define OST_TESTS_SAMPLE_RUN_H

#include "optstate/save.h"

#define SAMPLE_ROWS 211
#define SAMPLE_COLUMNS 300
#define SAMPLE_BIAS 50

typedef struct sample {
    int32_t weight[SAMPLE_ROWS * SAMPLE_COLUMNS]; /* sharded by rows, and tied to a second name */
    int32_t moment[SAMPLE_ROWS * SAMPLE_COLUMNS]; /* sharded in flat ranges */
    int32_t bias[SAMPLE_BIAS];                    /* replicated */
    /* Only with `has_floats`. They are sharded by rows, and the same at every step. */
    float master[SAMPLE_ROWS * SAMPLE_COLUMNS];
    uint16_t rounded[SAMPLE_ROWS * SAMPLE_COLUMNS];
} sample;

/* How the functions below make and save the state. All is off at first. */
extern struct sample_settings {
    bool has_floats;
    bool compress;
    optstate_reuse reuse;
} sample_settings;

void sample_fill(sample *data, int step);
/* A rank's view of `data`. The caller closes `*made`, after a failure too. */
optstate_status sample_state(sample *data, int step, int rank, int ranks, optstate_state **made, optstate_error *error);
/* One rank's optstate_save. */
optstate_status sample_save_rank(const char *path, int step, const optstate_save_options *options,
                                 optstate_error *error);
/* Every rank's part in turn, and then the commit. */
optstate_status sample_save(const char *path, int step, int ranks, optstate_error *error);
/* Reads all of a checkpoint. `*step` becomes its step, or -1 if what was read is not that step's state. */
optstate_status sample_load(const char *path, int *step, optstate_error *error);

/* Runs `tests` with buffered writes, and again with direct ones on each I/O backend. Returns the failures. */
struct CMUnitTest;
int test_on_each_write_path(const struct CMUnitTest *tests, size_t count);
/* Puts the scratch folder in RAM where there is such a place, for tests that sync thousands of times. */
void test_prefer_ram(void);
/* How often a randomised test repeats: `quick`, or `full` when OPTSTATE_TEST_FULL is set. */
int test_repeats(int quick, int full);

#endif
