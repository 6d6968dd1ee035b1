#include "base/name_list.h"

#include <stdio.h>

#define MAX_SHOWN 6
#define MAX_NAME_BYTES 120

void ost_name_list_add(ost_name_list *list, const char *name) {
    if (list->count++ < MAX_SHOWN) {
        list->length += (size_t)snprintf(list->text + list->length, sizeof list->text - list->length, "%s%.*s",
                                         list->count > 1 ? ", " : "", MAX_NAME_BYTES, name);
    }
}

const char *ost_name_list_text(ost_name_list *list) {
    if (list->count > MAX_SHOWN) {
        snprintf(list->text + list->length, sizeof list->text - list->length, " and %zu more", list->count - MAX_SHOWN);
    }
    return list->count > 0 ? list->text : "none";
}
