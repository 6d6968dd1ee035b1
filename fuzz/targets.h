/* One function for each parser, which takes any bytes. libFuzzer calls them, and so does the test that replays
 * fuzz/corpus. They abort on what no input may cause. Those whose seeds only the library can write put them in the
 * folder FUZZ_SEEDS, if that is set. */
#ifndef OST_FUZZ_TARGETS_H
#define OST_FUZZ_TARGETS_H

#include "state/state.h"

typedef void (*fuzz_fn)(const uint8_t *data, size_t size);

/* NULL if no target has that name. */
fuzz_fn fuzz_target(const char *name);

/* Aborts with the message unless the call worked. */
void fuzz_require(optstate_status status, const optstate_error *error);
/* Whether the call worked. A failure must have a message. */
bool fuzz_worked(optstate_status status, const optstate_error *error);
/* Opens the checkpoint, and reads all of it. `options` may be NULL. */
void fuzz_open(const char *path, const optstate_open_options *options);
/* A folder that is removed at exit. */
const char *fuzz_scratch(void);
/* Stores the bytes under `name` in that folder. The path lasts until the next call. */
const char *fuzz_store(const char *name, const void *data, size_t size);

/* The input's first line names a file under tests/, such as "corpus/hf-sharded/checkpoint/config.json". The rest takes
 * that file's place in a copy of its checkpoint, which is then opened. Of a torch.save zip, it replaces the pickle. */
void fuzz_checkpoint(const uint8_t *data, size_t size);
/* After a first byte of 'M', 'P' or 'S', the input is the manifest, a part record or a shard of a small native save. */
void fuzz_native(const uint8_t *data, size_t size);
void fuzz_compressed(const uint8_t *data, size_t size);
/* Two bytes give the size of a block, and the rest is decoded as one. The input is also encoded, and must come back. */
void fuzz_block(const uint8_t *data, size_t size);

#endif
