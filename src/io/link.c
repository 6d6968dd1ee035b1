#include "io/link.h"

#include <fcntl.h>
#include <unistd.h>

#include "io/listings.h"
#include "io/system.h"

optstate_status ost_link_create(const char *existing, const char *path, optstate_error *error) {
    ost_io_call call = {OST_IO_LINK, existing, path};
    int result;
    OST_SYSTEM_CALL(result, &call, linkat(AT_FDCWD, existing, AT_FDCWD, path, 0));
    return result < 0 ? OST_FAIL_ERRNO(error, errno, "%s: cannot make a hard link to it", existing) : OPTSTATE_OK;
}

optstate_status ost_file_share(const char *existing, const char *path, uint64_t size, optstate_error *error) {
    ost_address from, to;
    OST_TRY(ost_address_of(existing, &from, error));
    OST_TRY(ost_address_of(path, &to, error));
    if (from.store == &ost_local_store && to.store == &ost_local_store) {
        return ost_link_create(existing, path, error);
    }
    if (from.store != to.store || !to.store->copy) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "%s: its store cannot copy it to %s", existing, path);
    }
    ost_listings_forget();
    return OST_STORE_CALL(to.store, copy, error, from.path, to.path, size);
}

optstate_status ost_path_set_mode(const char *path, unsigned mode, optstate_error *error) {
    ost_io_call call = {OST_IO_SET_MODE, path};
    int result;
    OST_SYSTEM_CALL(result, &call, chmod(path, mode));
    return result < 0 ? OST_FAIL_ERRNO(error, errno, "%s: cannot set its permissions", path) : OPTSTATE_OK;
}
