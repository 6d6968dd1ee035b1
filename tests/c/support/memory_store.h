/* A store of a C program's own, "mem://", which keeps its files in memory and can fail. */
#ifndef OST_TESTS_MEMORY_STORE_H
#define OST_TESTS_MEMORY_STORE_H

#include <stdbool.h>
#include <stddef.h>

/* Registers it the first time, and empties it. */
void memory_store_reset(void);
size_t memory_store_file_count(void);
/* Call number `nth` from now fails, and each later one if `lasting`. With `after` it has its effect all the same. */
void memory_store_fail(int nth, bool lasting, bool after);
/* Ends that, and says whether it came to it. */
bool memory_store_recover(void);

#endif
