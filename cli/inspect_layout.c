/* `inspect --layout`: a picture of which rank holds which part of a tensor. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "checkpoint.h"
#include "print.h"

#define MAX_ROWS 24
#define MAX_COLUMNS 64

typedef struct part {
    int64_t offset[OPTSTATE_MAX_DIMS];
    int64_t extent[OPTSTATE_MAX_DIMS];
    const char *file;
    int rank;
    char symbol;
} part;

typedef struct picture {
    int ndim;
    const int64_t *shape;
    part *parts;
    size_t count;
    size_t capacity;
    bool failed;
} picture;

static void add_part(void *context, const optstate_place *place) {
    picture *all = context;
    if (all->count == all->capacity) {
        part *larger = realloc(all->parts, (2 * all->capacity + 16) * sizeof *larger);
        if (!larger) {
            all->failed = true;
            return;
        }
        all->parts = larger;
        all->capacity = 2 * all->capacity + 16;
    }
    part *added = &all->parts[all->count++];
    *added = (part){.file = place->file ? place->file : "", .rank = place->rank};
    for (int axis = 0; axis < all->ndim; axis++) {
        added->offset[axis] = place->offset[axis];
        added->extent[axis] = place->extent[axis];
    }
}

static int compare_holders(const part *a, const part *b) {
    return a->rank != b->rank ? (a->rank < b->rank ? -1 : 1) : a->rank < 0 ? strverscmp(a->file, b->file) : 0;
}

static int compare_parts(const void *left, const void *right) {
    const part *a = left;
    const part *b = right;
    int order = compare_holders(a, b);
    for (int axis = 0; axis < OPTSTATE_MAX_DIMS && !order; axis++) {
        order = (a->offset[axis] > b->offset[axis]) - (a->offset[axis] < b->offset[axis]);
    }
    return order;
}

/* A rank below ten is its digit. Where the files do not record ranks, each file gets a letter. */
static void assign_symbols(picture *all) {
    static const char symbols[] = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    size_t file = 10;
    for (size_t i = 0; i < all->count; i++) {
        part *item = &all->parts[i];
        file += i && compare_holders(item - 1, item) != 0;
        item->symbol = symbols[(item->rank < 0 ? file : (size_t)item->rank) % (sizeof symbols - 1)];
    }
}

static bool is_cut(const picture *all, int axis) {
    for (size_t i = 0; i < all->count; i++) {
        if (all->parts[i].extent[axis] != all->shape[axis]) {
            return true;
        }
    }
    return false;
}

/* The first two axes that are cut, or else the first two; -1 for the rows of a vector. */
static void choose_axes(const picture *all, int *down, int *across) {
    int chosen[2] = {0};
    int count = 0;
    for (int axis = 0; axis < all->ndim && count < 2; axis++) {
        if (is_cut(all, axis)) {
            chosen[count++] = axis;
        }
    }
    *down = all->ndim == 1 ? -1 : count == 2 ? chosen[0] : 0;
    *across = all->ndim == 1 ? 0 : count == 2 ? chosen[1] : chosen[0] ? chosen[0] : 1;
}

static char symbol_at(const picture *all, const int64_t *index) {
    for (size_t i = 0; i < all->count; i++) {
        const part *item = &all->parts[i];
        int axis = 0;
        while (axis < all->ndim && index[axis] >= item->offset[axis] &&
               index[axis] - item->offset[axis] < item->extent[axis]) {
            axis++;
        }
        if (axis == all->ndim) {
            return item->symbol;
        }
    }
    return '.';
}

static int64_t cell_start(int64_t cell, int64_t cells, int64_t length) {
    return length / cells * cell + length % cells * cell / cells;
}

static void draw(const picture *all) {
    int down = 0;
    int across = 0;
    choose_axes(all, &down, &across);
    const int64_t height = down < 0 ? 1 : all->shape[down];
    const int64_t width = all->shape[across];
    const int64_t rows = height < MAX_ROWS ? height : MAX_ROWS;
    const int64_t columns = width < MAX_COLUMNS ? width : MAX_COLUMNS;
    printf("\n%11s axis %d across", "", across);
    if (down >= 0) {
        printf(", axis %d down", down);
    }
    printf("%s\n", rows < height || columns < width || all->ndim > 2 ? "; each cell shows its first element" : "");
    for (int64_t row = 0; row < rows; row++) {
        int64_t index[OPTSTATE_MAX_DIMS] = {0};
        if (down >= 0) {
            index[down] = cell_start(row, rows, height);
        }
        printf("%10" PRId64 "  ", down >= 0 ? index[down] : 0);
        for (int64_t column = 0; column < columns; column++) {
            index[across] = cell_start(column, columns, width);
            putchar(symbol_at(all, index));
        }
        printf("\n");
    }
}

static short_text format_box(const part *item, int ndim) {
    short_text out = {"["};
    for (int axis = 0; axis < ndim; axis++) {
        text_append(&out, "%s%" PRId64 ":%" PRId64, axis ? ", " : "", item->offset[axis],
                    item->offset[axis] + item->extent[axis]);
    }
    text_append(&out, "]");
    return out;
}

static void list_parts(const picture *all) {
    printf("\n");
    for (size_t i = 0; i < all->count; i++) {
        const part *item = &all->parts[i];
        printf("  %c  ", item->symbol);
        if (item->rank >= 0) {
            printf("rank %-4d ", item->rank);
        }
        printf("%-24s  ", format_box(item, all->ndim).text);
        print_padded(*item->file ? item->file : "(in the metadata)", 0);
        printf("\n");
    }
}

/* The name may be given without "model/". */
static leaf find_tensor(const optstate_state *state, const char *name) {
    leaf found = {0};
    for (size_t i = 0; i < leaf_count(state); i++) {
        const leaf item = leaf_at(state, i);
        if (item.tensor && strcmp(item.name, name) == 0) {
            return item;
        }
        if (item.tensor && starts_with(item.name, "model/") && strcmp(item.name + strlen("model/"), name) == 0) {
            found = item;
        }
    }
    return found;
}

int print_tensor_layout(const optstate_state *state, const char *name) {
    const leaf found = find_tensor(state, name);
    if (!found.tensor) {
        print_error("there is no tensor '%s'; `optstate inspect` without --layout lists the names", name);
        return EXIT_TROUBLE;
    }
    picture all = {.ndim = optstate_tensor_ndim(found.tensor), .shape = optstate_tensor_shape(found.tensor)};
    optstate_error error = {OPTSTATE_NO_MEMORY, "out of memory"};
    if (optstate_tensor_places(found.tensor, add_part, &all, &error) != OPTSTATE_OK || all.failed) {
        free(all.parts);
        return print_failure(&error);
    }
    print_padded(found.name, 0);
    printf("  %s %s, in %zu piece%s\n", optstate_dtype_name(optstate_tensor_dtype(found.tensor)),
           format_shape(found.tensor).text, all.count, PLURAL(all.count));
    if (all.count) {
        qsort(all.parts, all.count, sizeof *all.parts, compare_parts);
        assign_symbols(&all);
        if (all.ndim) {
            draw(&all);
        }
        list_parts(&all);
    }
    free(all.parts);
    return 0;
}
