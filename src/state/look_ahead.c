#include "state/look_ahead.h"

#include "io/requests.h"
#include "state/planner.h"

#define DEFAULT_MEMORY_BYTES (128 * OST_MIB)
#define MOST_THREADS 32

typedef struct planning {
    ost_window *window;
    int depth;
} planning;

/* The bytes of its source from the piece's first element to its last, in whole blocks where those are checked. */
static void find_span(const ost_piece *piece, uint64_t *begin, uint64_t *end) {
    int64_t elems = 0;
    *begin = piece->byte_offset;
    *end = *begin + (ost_strided_span(&piece->box, piece->strides, &elems) ? (uint64_t)elems : 0) *
                        optstate_dtype_bytes(piece->dtype);
    const uint64_t block = piece->source->block_bytes, start = piece->blocks.data_offset;
    if (block) {
        *begin -= (*begin - start) % block;
        *end = start + OST_MIN(OST_ROUND_UP(*end - start, block), piece->blocks.data_bytes);
    }
}

/* Of a piece in a file at a URL. Where its blocks are compressed, their table says where they lie. */
static optstate_status find_stored_span(const ost_piece *piece, uint64_t *begin, uint64_t *end, optstate_error *error) {
    find_span(piece, begin, end);
    if (!piece->source->decoded_size || *begin == *end) {
        return OPTSTATE_OK;
    }
    const ost_file file = ost_source_url(piece->source);
    ost_block_entry first, last;
    OST_TRY(ost_file_read(&file, ost_block_entry_offset(piece, *begin), &first, sizeof first, error));
    OST_TRY(ost_file_read(&file, ost_block_entry_offset(piece, *end - 1), &last, sizeof last, error));
    *begin = first.offset;
    *end = OST_MIN(last.offset + last.size, file.size);
    return OPTSTATE_OK;
}

/* The axis whose slices lie too far apart to be fetched together, or -1. */
static int sparse_axis(const ost_piece *piece) {
    int widest = -1;
    int64_t elems = 1;
    for (int axis = 0; axis < piece->box.ndim; axis++) {
        const bool is_wider = widest < 0 || piece->strides[axis] > piece->strides[widest];
        widest = piece->box.extent[axis] > 1 && is_wider ? axis : widest;
        elems += (piece->box.extent[axis] - 1) * piece->strides[axis];
    }
    if (widest < 0) {
        return -1;
    }
    const int64_t gap = piece->strides[widest] - (elems - (piece->box.extent[widest] - 1) * piece->strides[widest]);
    return gap > (int64_t)(OST_JOINED_GAP_BYTES / optstate_dtype_bytes(piece->dtype)) ? widest : -1;
}

static optstate_status want_range(planning *plan, const ost_tensor *tensor, const ost_box *box, int64_t begin,
                                  int64_t end, optstate_error *error);

static optstate_status want_piece(void *context, const ost_piece *piece, optstate_error *error) {
    planning *plan = context;
    const ost_source *source = piece->source;
    const bool is_view = ost_source_input(source, 0) && plan->depth < OST_GATHER_DEPTH;
    if (!is_view && !source->store) {
        return OPTSTATE_OK;
    }
    const uint64_t elem_bytes = optstate_dtype_bytes(piece->dtype);
    const int axis = sparse_axis(piece);
    if (axis >= 0) {
        ost_piece slice = *piece;
        slice.box.extent[axis] = 1;
        for (int64_t i = 0; i < piece->box.extent[axis]; i++) {
            OST_TRY(want_piece(plan, &slice, error));
            slice.byte_offset += (uint64_t)piece->strides[axis] * elem_bytes;
        }
        return OPTSTATE_OK;
    }
    uint64_t begin, end;
    if (is_view) {
        find_span(piece, &begin, &end);
        for (size_t i = 0; ost_source_input(source, i); i++) {
            const ost_tensor *input = ost_source_input(source, i);
            const ost_box whole = ost_tensor_box(input);
            OST_TRY(want_range(&(planning){plan->window, plan->depth + 1}, input, &whole, (int64_t)(begin / elem_bytes),
                               OST_MIN((int64_t)(end / elem_bytes), input->elems), error));
        }
        return OPTSTATE_OK;
    }
    const ost_file file = ost_source_url(source);
    OST_TRY(find_stored_span(piece, &begin, &end, error));
    return ost_window_want(plan->window, &file, begin, end, error);
}

static optstate_status want_range(planning *plan, const ost_tensor *tensor, const ost_box *box, int64_t begin,
                                  int64_t end, optstate_error *error) {
    for (ost_box part; ost_box_next_part(box, &begin, end, &part);) {
        OST_TRY(ost_plan_overlaps(tensor, &part, want_piece, plan, error));
    }
    return OPTSTATE_OK;
}

static optstate_status plan_step(ost_window *window, const ost_wanted *wanted, int64_t at, uint64_t most_bytes,
                                 bool *fits, optstate_error *error) {
    for (int side = 0; side < 2; side++) {
        const ost_tensor *tensor = wanted->tensors[side];
        if (tensor) {
            const ost_box box = side ? ost_tensor_box(tensor) : wanted->box;
            OST_TRY(
                want_range(&(planning){window}, tensor, &box, at, at + OST_MIN(wanted->step, wanted->end - at), error));
        }
    }
    return ost_window_plan_step(window, most_bytes, fits, error);
}

/* Where the plan begins with a step that no window holds, that step is read as it comes. */
static optstate_status plan(ost_window *window, ost_agenda *agenda, size_t item, int64_t at, optstate_error *error) {
    const uint64_t most_bytes = agenda->window_bytes + agenda->window_bytes / 16; /* for headers between tensors */
    for (size_t next = item; next < agenda->end; next++) {
        ost_wanted wanted = {0};
        agenda->describe(agenda->context, next, &wanted);
        for (int64_t step = next == item ? at : wanted.begin; step < wanted.end; step += wanted.step) {
            bool fits = false;
            agenda->planned_item = next;
            agenda->planned_at = step;
            OST_TRY(plan_step(window, &wanted, step, most_bytes, &fits, error));
            if (!fits) {
                return OPTSTATE_OK;
            }
        }
    }
    agenda->planned_item = agenda->end;
    return OPTSTATE_OK;
}

optstate_status ost_look_ahead(ost_gatherer *gatherer, ost_agenda *agenda, size_t item, int64_t at,
                               optstate_error *error) {
    if (!agenda || item < agenda->planned_item || (item == agenda->planned_item && at < agenda->planned_at)) {
        return OPTSTATE_OK;
    }
    ost_window *window = ost_source_window(&gatherer->reader);
    OST_NEED(window, error);
    ost_window_clear(window);
    optstate_status status = plan(window, agenda, item, at, error);
    status = status == OPTSTATE_OK ? ost_window_fetch(window, error) : status;
    /* Damage is left for the read that meets it, which knows whose it is. */
    return status == OPTSTATE_CORRUPT ? OPTSTATE_OK : status;
}

optstate_status ost_agenda_estimate(ost_agenda *agenda, uint64_t *requests, uint64_t *bytes, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    ost_window window = {0};
    for (size_t item = 0; item < agenda->end; item = OST_MAX(agenda->planned_item, item + 1)) {
        ost_wanted wanted = {0};
        agenda->describe(agenda->context, item, &wanted);
        ost_window_clear(&window);
        OST_TRY_CLEANUP(plan(&window, agenda, item, wanted.begin, error));
        /* What no window holds takes at least one. */
        *bytes += agenda->planned_item == item ? agenda->window_bytes : ost_window_join(&window);
        *requests += agenda->planned_item == item ? 1 : window.planned.count;
    }
cleanup:
    ost_window_release(&window);
    return status;
}

void ost_expect_piece(ost_gatherer *gatherer, const ost_piece *piece) {
    ost_window *window = ost_source_window(&gatherer->reader);
    if (window) {
        window->piece = (ost_fetched){ost_source_url(piece->source)};
        const bool is_run = find_stored_span(piece, &window->piece.begin, &window->piece.end, NULL) == OPTSTATE_OK &&
                            sparse_axis(piece) < 0;
        window->piece.end = is_run ? window->piece.end : window->piece.begin;
    }
}

typedef struct origin_search {
    ost_origin found;
    int depth;
} origin_search;

static optstate_status take_origin(void *context, const ost_piece *piece, optstate_error *error) {
    origin_search *search = context;
    const ost_source *source = piece->source;
    if (ost_source_input(source, 0) && search->depth++ < OST_GATHER_DEPTH) {
        optstate_status status = OPTSTATE_OK;
        for (size_t i = 0; ost_source_input(source, i) && !search->found.file; i++) {
            const ost_box whole = ost_tensor_box(ost_source_input(source, i));
            status = ost_plan_overlaps(ost_source_input(source, i), &whole, take_origin, search, error);
        }
        return status;
    }
    search->found = (ost_origin){source->store ? source : NULL, piece->byte_offset};
    return source->kind == OST_SOURCE_FILE ? OPTSTATE_CANCELLED : OPTSTATE_OK;
}

ost_origin ost_origin_of(const ost_tensor *tensor, const ost_box *box) {
    origin_search search = {0};
    OST_IGNORE(ost_urls_were_used() ? ost_plan_overlaps(tensor, box, take_origin, &search, NULL) : OPTSTATE_OK);
    return search.found;
}

typedef struct seam_search {
    const ost_box *box;
    int64_t strides[OPTSTATE_MAX_DIMS];
    int64_t begin;
    int64_t end;
} seam_search;

/* Pieces that lie side by side have a seam in every row, and are fetched together. */
static optstate_status take_seam(void *context, const ost_piece *piece, optstate_error *error) {
    (void)error;
    seam_search *search = context;
    const int64_t first = ost_box_distance(search->box, &piece->box, search->strides);
    int64_t span = 0;
    if (first > search->begin && ost_strided_span(&piece->box, search->strides, &span) &&
        span == ost_box_elems(&piece->box) && span * optstate_dtype_bytes(piece->dtype) >= OST_SMALL_READ_BYTES) {
        search->end = OST_MIN(search->end, first);
    }
    return OPTSTATE_OK;
}

int64_t ost_next_seam(const ost_tensor *tensor, const ost_box *box, int64_t begin, int64_t end) {
    seam_search search = {box, .begin = begin, .end = end};
    ost_row_major_strides(box->ndim, box->extent, search.strides);
    for (ost_box part; ost_box_next_part(box, &begin, end, &part);) {
        OST_IGNORE(ost_plan_overlaps(tensor, &part, take_seam, &search, NULL));
        /* The parts of one piece follow each other, and only its first can be a seam. */
        search.begin = begin;
    }
    return search.end;
}

uint64_t ost_tensor_request_bytes(const ost_tensor *tensor) {
    if (!tensor || !ost_urls_were_used()) {
        return 0;
    }
    const ost_box whole = ost_tensor_box(tensor);
    const ost_source *file = ost_origin_of(tensor, &whole).file;
    return file ? file->store->request_bytes : 0;
}

uint64_t ost_request_memory(const optstate_work_options *options) {
    return options && options->memory_bytes ? options->memory_bytes : DEFAULT_MEMORY_BYTES;
}

/* They mostly wait, so the number of cores is no limit. Headers and gaps may add an eighth to a window. */
int ost_request_threads(const optstate_work_options *options, uint64_t window_bytes) {
    return (int)OST_MAX(OST_MIN(ost_request_memory(options) / (window_bytes + window_bytes / 8), MOST_THREADS), 1);
}
