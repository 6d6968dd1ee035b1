/* RocksDB, as scratch space for records of one size in order of bucket and id. Threads may share a database. */
#ifndef OST_TABLE_DATABASE_H
#define OST_TABLE_DATABASE_H

#include "base/error.h"

typedef struct ost_database ost_database;
typedef struct ost_moment ost_moment;
typedef struct ost_scan ost_scan;

typedef struct ost_keyed_record {
    int64_t id;
    uint32_t bucket;
    uint32_t slot; /* for the caller */
    uint8_t *record;
    bool found;
} ost_keyed_record;

/* Makes an empty database in a new folder under `parent`. Closing removes it. */
OST_FALLIBLE ost_database_create(const char *parent, size_t record_bytes, ost_database **database,
                                 optstate_error *error);
void ost_database_close(ost_database *database);
/* Fails in the child of a fork, where RocksDB's threads are gone. No other call may be made there. */
OST_FALLIBLE ost_database_check_process(optstate_error *error);

void ost_keyed_records_sort(ost_keyed_record *records, size_t count);
/* Fills the records that exist, and sets `found`. They must be sorted. */
OST_FALLIBLE ost_database_read(ost_database *database, ost_keyed_record *records, size_t count, optstate_error *error);
/* Writes all or none. A NULL record is deleted. One write at a time; reads may run beside it. */
OST_FALLIBLE ost_database_write(ost_database *database, const ost_keyed_record *records, size_t count,
                                optstate_error *error);

ost_moment *ost_database_hold(ost_database *database);
void ost_database_let_go(ost_database *database, ost_moment *moment);

/* NULL when memory runs out. */
ost_scan *ost_scan_open(ost_database *database, ost_moment *moment);
void ost_scan_close(ost_scan *scan);
/* Goes to the first record at or after that bucket. */
void ost_scan_seek(ost_scan *scan, uint32_t bucket);
/* Moves on by `skip` records and lends the one there. It is an error if there is none. */
OST_FALLIBLE ost_scan_read(ost_scan *scan, int64_t skip, int64_t *id, const uint8_t **record, optstate_error *error);

#endif
