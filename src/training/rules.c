#include "training/rules.h"

#include <string.h>

#include "base/text.h"

#define MOST_FUSED_PARTS 1024
#define MOST_LISTED_RULES 24

static size_t count_stars(const char *text) {
    size_t stars = 0;
    for (; *text; text++) {
        stars += *text == '*';
    }
    return stars;
}

static bool is_axis(const char *glob, const ost_value *rule) {
    (void)glob;
    return rule->kind == OPTSTATE_NONE ||
           (rule->kind == OPTSTATE_INT && rule->integer >= 0 && rule->integer < OPTSTATE_MAX_DIMS);
}

/* Hjson takes a bare string up to the end of its line, so a slip there must not become part of a name. */
static bool is_clean_text(const ost_value *rule) {
    return rule->kind == OPTSTATE_STRING && rule->size > 0 && !strstr(rule->text, " #") && !strstr(rule->text, " //") &&
           !ost_ends_with(rule->text, ",") && !ost_starts_with(rule->text, "\u201c") &&
           !ost_starts_with(rule->text, "\u2018");
}

static bool is_name(const char *glob, const ost_value *rule) {
    (void)glob;
    return is_clean_text(rule) && count_stars(rule->text) == 0;
}

static bool is_fusion(const char *glob, const ost_value *rule) {
    bool valid = rule->kind == OPTSTATE_LIST && rule->count > 1 && rule->count <= MOST_FUSED_PARTS;
    for (size_t i = 0; valid && i < rule->count; i++) {
        valid = rule->items[i]->kind == OPTSTATE_INT && rule->items[i]->integer > 0;
    }
    return valid || is_name(glob, rule);
}

static bool is_role(const char *glob, const ost_value *rule) {
    (void)glob;
    return ost_value_is_string(rule, "parameter") || ost_value_is_string(rule, "frozen") ||
           ost_value_is_string(rule, "buffer");
}

static bool is_template(const char *glob, const ost_value *rule) {
    return is_clean_text(rule) && count_stars(rule->text) <= count_stars(glob);
}

typedef struct rule_kind {
    const char *name;
    bool (*is_valid)(const char *glob, const ost_value *rule); /* NULL for a plain list of globs */
    const char *takes;
    const char *example;
} rule_kind;

static const rule_kind KINDS[] = {
    {"split", is_axis, "an axis, or null for a replicated weight", "{\"*.up.weight\": 0, \"*norm*\": null}"},
    {"fuse", is_fusion, "the relative lengths of two or more parts, or the name of a fused layer",
     "{\"*.qkv.weight\": [4, 1, 1]}"},
    {"transpose", NULL, NULL, "[\"*.linear.weight\"]"},
    {"role", is_role, "\"parameter\", \"frozen\" or \"buffer\"", "{\"*.mask\": \"buffer\"}"},
    {"tie", is_name, "the name of one weight, in straight quotes", "{\"head.weight\": \"embed.weight\"}"},
    {"rename", is_template, "a name in straight quotes, with no more '*' than the glob has",
     "{\"encoder.*\": \"enc.*\"}"},
};

static const ost_value *glob_at(const ost_value *rules, size_t index) {
    return rules->kind == OPTSTATE_MAP ? rules->keys[index] : rules->items[index];
}

static optstate_status check_kind(const rule_kind *kind, const ost_value *rules, optstate_error *error) {
    bool well_formed = rules->kind == (kind->is_valid ? OPTSTATE_MAP : OPTSTATE_LIST);
    for (size_t i = 0; well_formed && i < rules->count; i++) {
        const char *glob = ost_value_as_string(glob_at(rules, i));
        well_formed = glob != NULL;
        if (glob && kind->is_valid && !kind->is_valid(glob, rules->items[i])) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "the %s rule for \"%s\" takes %s, as in %s", kind->name, glob,
                            kind->takes, kind->example);
        }
    }
    if (!well_formed) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "\"%s\" must look like %s", kind->name, kind->example);
    }
    return OPTSTATE_OK;
}

optstate_status ost_rules_check(const ost_value *plan, optstate_error *error) {
    static const char ALL[] = "split, fuse, transpose, role, tie and rename";
    if (plan && plan->kind != OPTSTATE_MAP) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "a plan is a JSON object whose keys are among %s", ALL);
    }
    for (size_t i = 0; i < ost_value_count(plan); i++) {
        size_t kind = 0;
        while (kind < OST_COUNT_OF(KINDS) && !ost_value_is_string(plan->keys[i], KINDS[kind].name)) {
            kind++;
        }
        if (kind == OST_COUNT_OF(KINDS)) {
            return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT, "\"%s\" is no kind of rule; a plan has %s",
                            plan->keys[i]->text, ALL);
        }
        OST_TRY(check_kind(&KINDS[kind], plan->items[i], error));
    }
    return OPTSTATE_OK;
}

int64_t ost_rules_find(const ost_value *plan, const char *kind, const char *weight) {
    const ost_value *rules = ost_map_get(plan, kind);
    for (size_t i = 0; i < ost_value_count(rules); i++) {
        if (ost_glob_match(glob_at(rules, i)->text, weight)) {
            return (int64_t)i;
        }
    }
    return -1;
}

static const ost_value *rule_for(const ost_value *plan, const char *kind, const char *weight) {
    return ost_value_item(ost_map_get(plan, kind), (size_t)ost_rules_find(plan, kind, weight));
}

ost_split ost_rules_split(const ost_value *plan, const char *weight, ost_split recorded) {
    const ost_value *axis = recorded.known ? NULL : rule_for(plan, "split", weight);
    if (axis) {
        recorded.known = true;
        recorded.axis = (int)ost_value_int_or(axis, OST_REPLICATED);
    }
    const ost_value *fused = recorded.fused ? NULL : rule_for(plan, "fuse", weight);
    if (ost_value_is_sequence(fused)) {
        recorded.fused = fused;
    }
    return recorded;
}

/* The name with each layer number as '*', so that one rule serves all layers. */
static void append_glob(ost_buffer *glob, const char *name) {
    for (const char *at = name; *at;) {
        const size_t length = strcspn(at, ".");
        if (length > 0 && strspn(at, "0123456789") == length && at != name) {
            ost_buffer_text(glob, "*");
        } else {
            ost_buffer_append(glob, at, length);
        }
        at += length;
        ost_buffer_append(glob, at, *at ? 1 : 0);
        at += *at != 0;
    }
}

void ost_rules_explain_missing(const ost_value *weights, optstate_error *error) {
    ost_buffer tensors = {0};
    ost_buffer rules = {0};
    ost_buffer rule = {0};
    size_t listed = 0;
    for (size_t i = 0; i < ost_value_count(weights) && listed <= MOST_LISTED_RULES; i++) {
        const char *name = weights->keys[i]->text;
        const ost_tensor *tensor = ost_value_as_tensor(weights->items[i]);
        ost_buffer_truncate(&rule, 0);
        ost_buffer_text(&rule, "\n    \"");
        append_glob(&rule, name);
        ost_buffer_text(&rule, "\": AXIS");
        if (strstr(ost_buffer_string(&rules), ost_buffer_string(&rule)) || listed++ == MOST_LISTED_RULES) {
            continue;
        }
        ost_buffer_printf(&rules, "%s%s", rules.size ? "," : "", ost_buffer_string(&rule));
        ost_buffer_printf(&tensors, "\n  %s %s", name,
                          tensor ? ost_shape_format(tensor->ndim, tensor->shape).text : "");
    }
    ost_error_set(error, OPTSTATE_BAD_ARGUMENT,
                  "nothing records how tensor parallelism splits %zu tensor(s). Pass --plan FILE with these rules, "
                  "where AXIS is the axis that is cut, or null for a replicated tensor:\n  {\"split\": {%s\n  }}\n"
                  "For a fused weight add, for example, \"fuse\": {\"*.qkv.weight\": [1, 1, 1]}. "
                  "The first tensor of each rule:%s%s",
                  ost_value_count(weights), ost_buffer_string(&rules), ost_buffer_string(&tensors),
                  listed > MOST_LISTED_RULES ? "\n  and more" : "");
    ost_buffer_release(&tensors);
    ost_buffer_release(&rules);
    ost_buffer_release(&rule);
}
