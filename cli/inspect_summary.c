/* The head of `inspect`: what a checkpoint is, and where its bytes are, at a glance. */
#include <string.h>

#include "checkpoint.h"
#include "print.h"

#define MAX_ROLES 24
#define MAX_GROUPS_SHOWN 4
#define MAX_BRANCHES_SHOWN 8
#define MAX_BRANCHES_COUNTED 256

typedef struct role {
    const char *name;
    size_t tensors;
    uint64_t elems;
    uint64_t bytes;
    uint64_t dtypes; /* a bit for each */
} role;

static const optstate_value *find_leaf(const optstate_state *state, const char *name) {
    return optstate_value_get(optstate_state_leaves(state), name);
}

/* An integer, a float or a tensor of one element; nothing for anything else. */
static short_text format_number(const optstate_value *value, int digits) {
    short_text out = {0};
    double number = value ? optstate_value_float(value) : 0;
    const optstate_kind kind = value ? optstate_value_kind(value) : OPTSTATE_NONE;
    const optstate_read read = {value ? optstate_value_tensor(value) : NULL, {.dtype = OPTSTATE_F64, .data = &number}};
    if (kind == OPTSTATE_INT || kind == OPTSTATE_FLOAT ||
        (read.tensor && optstate_tensor_elems(read.tensor) == 1 &&
         optstate_tensors_read(&read, 1, NULL, NULL) == OPTSTATE_OK)) {
        text_append(&out, "%.*g", digits, number);
    }
    return out;
}

static short_text find_step(const optstate_state *state, const optstate_training *training) {
    static const char *const names[] = {"trainer/global_steps", "trainer/global_step", "global_step", "step",
                                        "iteration"};
    short_text step = {0};
    for (size_t i = 0; i < COUNT_OF(names) && !*step.text; i++) {
        step = format_number(find_leaf(state, names[i]), 17);
    }
    for (size_t i = 0; i < training->optimizer_count && !*step.text; i++) {
        const optstate_optimizer_info *optimizer = &training->optimizers[i];
        step = format_number(optstate_value_get(optstate_value_item(optimizer->states, 0), "step"), 17);
        step = *step.text ? step
                          : format_number(optstate_value_get(optstate_value_item(optimizer->groups, 0), "step"), 17);
    }
    return step;
}

/* As --model and --optimizer take it. */
static const char *branch_text(const char *name) {
    return *name ? name : "/";
}

/* Nothing where there is only the one of the usual name. */
static short_text describe_models(const optstate_training *training) {
    short_text out = {0};
    const bool is_usual = training->model_count == 1 && strcmp(training->models[0], "model") == 0;
    for (size_t i = 0; !is_usual && i < training->model_count && i < MAX_BRANCHES_SHOWN; i++) {
        text_append(&out, "%s%s", i ? ", " : "", branch_text(training->models[i]));
    }
    text_append(&out, "%s", training->model_count > MAX_BRANCHES_SHOWN ? ", ..." : "");
    return out;
}

static short_text describe_optimizer(const optstate_optimizer_info *optimizer) {
    const optstate_value *groups = optimizer->groups;
    const size_t count = groups ? optstate_value_count(groups) : 0;
    const char *kind = optimizer->is_certain ? optimizer->kind->name : optimizer->class_name;
    short_text out = {0};
    if (strcmp(optimizer->name, "optimizer") != 0) {
        text_append(&out, "%s: ", branch_text(optimizer->name));
    }
    text_append(&out, "%s", kind ? kind : "");
    if (count) {
        text_append(&out, "%s%zu group%s", kind ? ", " : "", count, PLURAL(count));
    }
    for (size_t i = 0; i < count && i < MAX_GROUPS_SHOWN; i++) {
        const short_text rate = format_number(optstate_value_get(optstate_value_item(groups, i), "lr"), 4);
        if (!*rate.text) {
            break;
        }
        text_append(&out, "%s%s%s", i ? " / " : ", lr ", rate.text,
                    i + 1 == MAX_GROUPS_SHOWN && i + 1 < count ? " / ..." : "");
    }
    return out;
}

static void print_fact(const char *label, const char *text) {
    if (*text) {
        printf("%-11s", label);
        print_padded(text, 0);
        printf("\n");
    }
}

/* The rest of a name that is inside the branch, or NULL. */
static const char *name_within(const char *name, const char *branch) {
    const size_t size = strlen(branch);
    return !size ? name : starts_with(name, branch) && name[size] == '/' ? name + size + 1 : NULL;
}

static const char *role_of(leaf item, const optstate_training *training) {
    const char *given = attribute_text(item.tensor, "role");
    if (attribute_text(item.tensor, "table")) {
        return "key-value tables";
    }
    for (size_t i = 0; i < training->optimizer_count && i < MAX_BRANCHES_COUNTED; i++) {
        const char *rest = name_within(item.name, training->optimizers[i].name);
        const bool is_flattened = training->optimizers[i].is_flattened;
        if (rest && starts_with(rest, is_flattened ? "state." : "state/")) {
            return strrchr(rest, is_flattened ? '.' : '/') + 1;
        }
    }
    for (size_t i = 0; !given && i < training->model_count && i < MAX_BRANCHES_COUNTED; i++) {
        const char *rest = name_within(item.name, training->models[i]);
        if (rest && (*training->models[i] || !strchr(rest, '/'))) {
            return "model";
        }
    }
    if (!given) {
        return "other";
    }
    return strcmp(given, "parameter") == 0 ? "parameters" : strcmp(given, "buffer") == 0 ? "buffers" : given;
}

static void print_role(const role *sum) {
    printf("  ");
    print_padded(sum->name, 16);
    printf(" %7s tensor%-1s %15s element%-1s %10s ", format_count(sum->tensors).text, PLURAL(sum->tensors),
           format_count(sum->elems).text, PLURAL(sum->elems), format_bytes(sum->bytes).text);
    for (int dtype = 0; dtype < 64; dtype++) {
        if (sum->dtypes >> dtype & 1) {
            printf(" %s", optstate_dtype_name((optstate_dtype)dtype));
        }
    }
    printf("\n");
}

/* A tied weight counts once. */
static void print_roles(const optstate_state *state, const optstate_training *training) {
    role roles[MAX_ROLES] = {{"parameters"}, {"frozen"},  {"buffers"},   {"model"},
                             {"master"},     {"exp_avg"}, {"exp_avg_sq"}};
    for (size_t i = 0; i < leaf_count(state); i++) {
        const leaf item = leaf_at(state, i);
        if (!item.tensor) {
            continue;
        }
        const char *name = role_of(item, training);
        role *sum = roles;
        while (sum->name && strcmp(sum->name, name) != 0 && sum < roles + MAX_ROLES - 1) {
            sum++;
        }
        sum->name = sum == roles + MAX_ROLES - 1 ? "the rest" : name;
        sum->tensors++;
        sum->dtypes |= (uint64_t)1 << optstate_tensor_dtype(item.tensor);
        if (!attribute_text(item.tensor, "alias_of")) {
            sum->elems += (uint64_t)optstate_tensor_elems(item.tensor);
            sum->bytes += tensor_bytes(item.tensor);
        }
    }
    for (size_t i = 0; i < MAX_ROLES; i++) {
        if (roles[i].tensors) {
            print_role(&roles[i]);
        }
    }
}

static void print_table(const optstate_state *state, leaf weight) {
    const char *slash = strrchr(weight.name, '/');
    const size_t prefix = slash ? (size_t)(slash + 1 - weight.name) : 0;
    const int64_t *shape = optstate_tensor_shape(weight.tensor);
    short_text parts = {0};
    uint64_t bytes = 0;
    for (size_t i = 0; i < leaf_count(state); i++) {
        const leaf item = leaf_at(state, i);
        const char *part = item.tensor ? attribute_text(item.tensor, "table") : NULL;
        if (part && strncmp(item.name, weight.name, prefix) == 0 && !strchr(item.name + prefix, '/')) {
            bytes += tensor_bytes(item.tensor);
            if (strcmp(part, "bucket") == 0) {
                text_append(&parts, ", %s buckets", format_count((uint64_t)optstate_tensor_elems(item.tensor)).text);
            } else if (starts_with(part, "momentum")) {
                text_append(&parts, ", %s", part);
            }
        }
    }
    short_text text = {0};
    text_append(&text, "%.*s: %s rows of %s %s%s; %s", prefix ? (int)prefix - 1 : 0, weight.name,
                format_count((uint64_t)shape[0]).text, format_count((uint64_t)shape[1]).text,
                optstate_dtype_name(optstate_tensor_dtype(weight.tensor)), parts.text, format_bytes(bytes).text);
    print_fact("table", text.text);
}

void print_summary(const optstate_state *state, const optstate_training *training, const char *path) {
    const totals sum = totals_of(state);
    const short_text layout = format_layout(optstate_state_layout(state));
    print_fact("path", path);
    print_fact("format", optstate_state_format(state));
    print_fact("layout", *layout.text ? layout.text : "not recorded");
    print_fact("step", find_step(state, training).text);
    print_fact(training->model_count > 1 ? "models" : "model", describe_models(training).text);
    for (size_t i = 0; i < training->optimizer_count && i < MAX_BRANCHES_SHOWN; i++) {
        print_fact("optimizer", describe_optimizer(&training->optimizers[i]).text);
    }
    for (size_t i = 0; i < leaf_count(state); i++) {
        const leaf item = leaf_at(state, i);
        const char *part = item.tensor ? attribute_text(item.tensor, "table") : NULL;
        if (part && strcmp(part, "weight") == 0 && optstate_tensor_ndim(item.tensor) == 2) {
            print_table(state, item);
        }
    }
    printf("%-11s%s in %s tensor%s, and %s value%s\n", "size", format_bytes(sum.bytes).text,
           format_count(sum.tensors).text, PLURAL(sum.tensors), format_count(sum.values).text, PLURAL(sum.values));
    print_roles(state, training);
}
