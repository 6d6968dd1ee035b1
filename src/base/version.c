#include "optstate/base.h"

const char *optstate_version(void) {
    return OPTSTATE_VERSION;
}
