/* The syntax of every file that users type: configs, plans and names files. */
#ifndef OST_CONFIG_DOCUMENT_H
#define OST_CONFIG_DOCUMENT_H

#include "base/value.h"

typedef struct ost_document {
    ost_value *root;
    bool is_yaml;
} ost_document;

/* Parses the file `path`, or its `text` if that is not NULL, as JSON, Hjson or YAML. The path's ending tells which, or
 * else the text. Bad text is OPTSTATE_BAD_ARGUMENT. */
OST_FALLIBLE ost_document_read(ost_arena *arena, const char *path, const char *text, ost_document *document,
                               optstate_error *error);

#endif
