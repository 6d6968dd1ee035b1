#include "codecs/json.h"
#include "optstate/json.h"

optstate_status optstate_value_write_json(const optstate_value *value, optstate_write_fn write, void *context,
                                          optstate_error *error) {
    ost_buffer text = {0};
    ost_json_write_strict(&text, value);
    const optstate_status status = ost_buffer_check(&text, error);
    if (status == OPTSTATE_OK) {
        write(context, text.data, text.size);
    }
    ost_buffer_release(&text);
    return status;
}
