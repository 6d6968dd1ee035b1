#include "config/document.h"

#include <string.h>
#include <strings.h>

#include "base/text.h"
#include "codecs/hjson.h"
#include "codecs/text_file.h"
#include "codecs/yaml.h"

static bool has_ending(const char *name, const char *ending) {
    const char *dot = strrchr(name, '.');
    return dot && strcasecmp(dot, ending) == 0;
}

/* Both syntaxes have comments that start with '#'. */
static bool starts_like_json(const char *text) {
    text += strspn(text, " \t\n");
    while (*text == '#') {
        text += strcspn(text, "\n");
        text += strspn(text, " \t\n");
    }
    return *text == '{' || *text == '[' || *text == '/';
}

/* Hjson takes nearly any text, YAML's nesting as a bare string, so a file that may be YAML is tried as that first. */
optstate_status ost_document_read(ost_arena *arena, const char *path, const char *text, ost_document *document,
                                  optstate_error *error) {
    OST_TRY(text ? OPTSTATE_OK : ost_text_load(arena, path, &text, error));
    if (ost_starts_with(text + strspn(text, " \t\n"), "```")) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s is wrapped in a Markdown code fence; remove the two lines that start with ```", path);
    }
    const bool like_json = starts_like_json(text);
    const bool says_json = has_ending(path, ".json") || has_ending(path, ".hjson");
    const bool says_yaml = has_ending(path, ".yaml") || has_ending(path, ".yml");
    *document = (ost_document){.is_yaml = says_yaml || (!says_json && !like_json)};
    if (!document->is_yaml) {
        return ost_hjson_parse(arena, path, text, &document->root, error);
    }
    const optstate_status status = ost_yaml_parse(arena, path, text, &document->root, error);
    if (status == OPTSTATE_BAD_ARGUMENT && (says_yaml ? like_json : strchr(text, '{') != NULL)) {
        const optstate_status retried = ost_hjson_parse(arena, path, text, &document->root, NULL);
        document->is_yaml = false;
        OST_NEED(retried != OPTSTATE_NO_MEMORY, error);
        return retried;
    }
    return status;
}
