/* Apart from the rest, so that asking does not link RocksDB. */
#include "optstate/table.h"

bool optstate_has_rocksdb(void) {
#ifdef OST_HAVE_ROCKSDB
    return true;
#else
    return false;
#endif
}
