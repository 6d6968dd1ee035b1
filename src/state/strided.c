#include "state/strided.h"

#include <string.h>

#include "base/checked.h"
#include "kernels/cast.h"

#define BATCH_ELEMS 256
#define LARGEST_ELEM_BYTES 16
/* A transpose goes tile by tile, so that both sides stay in the cache. */
#define TILE_ELEMS 32

void ost_strided_plan(ost_strided *copy, const ost_box *box, const int64_t *from_strides, const int64_t *to_strides) {
    const int64_t from_bytes = (int64_t)optstate_dtype_bytes(copy->from);
    const int64_t to_bytes = (int64_t)optstate_dtype_bytes(copy->to);
    ost_axis sorted[OPTSTATE_MAX_DIMS];
    int count = 0;
    for (int i = 0; i < box->ndim; i++) {
        if (box->extent[i] == 1) {
            continue;
        }
        const ost_axis axis = {box->extent[i], from_strides[i] * from_bytes, to_strides[i] * to_bytes};
        int at = count++;
        for (; at > 0 && sorted[at - 1].from_step < axis.from_step; at--) {
            sorted[at] = sorted[at - 1];
        }
        sorted[at] = axis;
    }
    copy->ndim = 1;
    copy->axes[0] = count ? sorted[0] : (ost_axis){1, from_bytes, to_bytes};
    for (int i = 1; i < count; i++) {
        ost_axis *outer = &copy->axes[copy->ndim - 1];
        const ost_axis inner = sorted[i];
        if (outer->from_step == inner.length * inner.from_step && outer->to_step == inner.length * inner.to_step) {
            *outer = (ost_axis){outer->length * inner.length, inner.from_step, inner.to_step};
        } else {
            copy->axes[copy->ndim++] = inner;
        }
    }
}

static bool is_dense(const ost_strided *copy, const ost_axis *axis) {
    return axis->from_step == (int64_t)optstate_dtype_bytes(copy->from) &&
           axis->to_step == (int64_t)optstate_dtype_bytes(copy->to);
}

static bool keeps_bits(const ost_strided *copy) {
    return copy->from == copy->via && copy->via == copy->to;
}

bool ost_strided_ends_in_run(const ost_strided *copy) {
    return keeps_bits(copy) && is_dense(copy, &copy->axes[copy->ndim - 1]);
}

bool ost_strided_is_turned(const ost_strided *copy, int first) {
    return first == copy->ndim - 2 && copy->axes[first].to_step < copy->axes[first + 1].to_step;
}

static inline void move_sized(char *to, const char *from, ost_axis lines, ost_axis axis, size_t bytes) {
    for (int64_t line = 0; line < lines.length; line++, to += lines.to_step, from += lines.from_step) {
#pragma GCC unroll 8
        for (int64_t i = 0; i < axis.length; i++) {
            memcpy(to + i * axis.to_step, from + i * axis.from_step, bytes);
        }
    }
}

/* With the size a constant, each element is one load and one store. */
static void move_lines(char *to, const char *from, ost_axis lines, ost_axis axis, size_t bytes) {
    if (bytes == 4) {
        move_sized(to, from, lines, axis, 4);
    } else if (bytes == 2) {
        move_sized(to, from, lines, axis, 2);
    } else {
        move_sized(to, from, lines, axis, bytes);
    }
}

static void move(char *to, const char *from, ost_axis axis, int64_t bytes) {
    move_lines(to, from, (ost_axis){1, 0, 0}, axis, (size_t)bytes);
}

static void note_overflow(const ost_strided *copy, const char *from, int64_t count) {
    if (copy->overflow && *copy->overflow == 0) {
        *copy->overflow = ost_cast_find_overflow(copy->narrowest, from, copy->from, (size_t)count);
    }
}

static void copy_line(const ost_strided *copy, ost_axis axis, char *to, const char *from) {
    const int64_t from_bytes = (int64_t)optstate_dtype_bytes(copy->from);
    const int64_t to_bytes = (int64_t)optstate_dtype_bytes(copy->to);
    if (is_dense(copy, &axis) && (copy->via == copy->from || copy->via == copy->to)) {
        ost_cast(to, copy->to, from, copy->from, (size_t)axis.length);
        note_overflow(copy, from, axis.length);
        return;
    }
    if (keeps_bits(copy)) {
        move(to, from, axis, to_bytes);
        return;
    }
    char packed[BATCH_ELEMS * LARGEST_ELEM_BYTES];
    char rounded[BATCH_ELEMS * LARGEST_ELEM_BYTES];
    for (int64_t done = 0; done < axis.length; done += BATCH_ELEMS) {
        const int64_t count = OST_MIN(axis.length - done, BATCH_ELEMS);
        move(packed, from + done * axis.from_step, (ost_axis){count, axis.from_step, from_bytes}, from_bytes);
        note_overflow(copy, packed, count);
        ost_cast(rounded, copy->via, packed, copy->from, (size_t)count);
        ost_cast(packed, copy->to, rounded, copy->via, (size_t)count);
        move(to + done * axis.to_step, packed, (ost_axis){count, to_bytes, axis.to_step}, to_bytes);
    }
}

typedef uint32_t quad __attribute__((vector_size(16), aligned(1), may_alias));

/* Transposes 4-byte elements in squares of 4 x 4. Both lengths are multiples of 4. */
static void turn_quads(char *to, const char *from, ost_axis rows, ost_axis columns) {
    for (int64_t column = 0; column < columns.length; column += 4) {
        for (int64_t row = 0; row < rows.length; row += 4) {
            const char *in = from + row * rows.from_step + column * 4;
            const quad a = *(const quad *)in, b = *(const quad *)(in + rows.from_step);
            const quad c = *(const quad *)(in + 2 * rows.from_step), d = *(const quad *)(in + 3 * rows.from_step);
            const quad ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
            const quad cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
            char *out = to + column * columns.to_step + row * 4;
            *(quad *)out = (quad){ab_low[0], ab_low[1], cd_low[0], cd_low[1]};
            *(quad *)(out + columns.to_step) = (quad){ab_low[2], ab_low[3], cd_low[2], cd_low[3]};
            *(quad *)(out + 2 * columns.to_step) = (quad){ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
            *(quad *)(out + 3 * columns.to_step) = (quad){ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
        }
    }
}

static ost_axis shortened(ost_axis axis, int64_t length) {
    return (ost_axis){length, axis.from_step, axis.to_step};
}

static void move_tile(char *to, const char *from, ost_axis rows, ost_axis columns, size_t bytes) {
    if (bytes != 4 || rows.to_step != 4 || columns.from_step != 4) {
        move_lines(to, from, columns, rows, bytes);
        return;
    }
    const int64_t height = rows.length / 4 * 4, width = columns.length / 4 * 4;
    turn_quads(to, from, shortened(rows, height), shortened(columns, width));
    move_lines(to + width * columns.to_step, from + width * 4, shortened(columns, columns.length - width), rows, 4);
    move_lines(to + height * 4, from + height * rows.from_step, shortened(rows, rows.length - height),
               shortened(columns, width), 4);
}

static void copy_turned(const ost_strided *copy, ost_axis rows, ost_axis columns, char *to, const char *from) {
    for (int64_t row = 0; row < rows.length; row += TILE_ELEMS) {
        const ost_axis tile = shortened(rows, OST_MIN(rows.length - row, TILE_ELEMS));
        if (keeps_bits(copy)) {
            move_tile(to + row * rows.to_step, from + row * rows.from_step, tile, columns,
                      optstate_dtype_bytes(copy->to));
            continue;
        }
        for (int64_t column = 0; column < columns.length; column++) {
            copy_line(copy, tile, to + row * rows.to_step + column * columns.to_step,
                      from + row * rows.from_step + column * columns.from_step);
        }
    }
}

void ost_strided_copy(const ost_strided *copy, int first, char *to, const char *from) {
    const ost_axis axis = copy->axes[first];
    if (first == copy->ndim - 1) {
        copy_line(copy, axis, to, from);
    } else if (ost_strided_is_turned(copy, first)) {
        copy_turned(copy, axis, copy->axes[first + 1], to, from);
    } else {
        for (int64_t i = 0; i < axis.length; i++) {
            ost_strided_copy(copy, first + 1, to + i * axis.to_step, from + i * axis.from_step);
        }
    }
}
