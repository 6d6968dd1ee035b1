/* The first few of many names, for a message: "a, b, c and 17 more". Start from {0}. It allocates nothing. */
#ifndef OST_BASE_NAME_LIST_H
#define OST_BASE_NAME_LIST_H

#include <stddef.h>

typedef struct ost_name_list {
    size_t count;
    size_t length;
    char text[800];
} ost_name_list;

void ost_name_list_add(ost_name_list *list, const char *name);
/* "none" for an empty list. */
const char *ost_name_list_text(ost_name_list *list);

#endif
