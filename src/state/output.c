#include "state/output.h"

#include "base/alloc.h"
#include "base/checked.h"
#include "io/folder.h"

#define LARGEST_COPY_BYTES (64 * OST_KIB)

static void add_to_list(ost_output *output, ost_output_file *file) {
    *(output->last ? &output->last->next : &output->first) = file;
    output->last = file;
}

optstate_status ost_output_add_file(ost_output *output, const char *name, ost_output_file **file,
                                    optstate_error *error) {
    ost_output_file *made = OST_NEW(output->arena, ost_output_file, 1);
    const char *copy = ost_arena_strdup(output->arena, name);
    OST_NEED(made && copy, error);
    /* A name may come from the source, as a tag does. */
    const char *inside;
    OST_TRY(*copy ? ost_path_inside(output->arena, "the destination", copy, &inside, error) : OPTSTATE_OK);
    *made = (ost_output_file){output->arena, copy};
    add_to_list(output, made);
    *file = made;
    return OPTSTATE_OK;
}

static void keep_files(ost_output *output, const ost_output *described) {
    output->kept_bytes += described->arena->total_bytes;
    ost_arena_adopt(output->arena, described->arena);
    for (ost_output_file *file = described->first; file; file = file->next) {
        file->arena = output->arena;
        add_to_list(output, file);
    }
}

static optstate_status keep_sizes(ost_output *output, const ost_output *described, const ost_output_group *group,
                                  optstate_error *error) {
    OST_NEED(group = ost_arena_copy(output->arena, group, sizeof *group), error);
    for (const ost_output_file *file = described->first; file; file = file->next) {
        ost_output_file *kept = NULL;
        OST_TRY(ost_output_add_file(output, file->name, &kept, error));
        kept->size = file->size;
        kept->is_marker = file->is_marker;
        kept->group = group;
    }
    return OPTSTATE_OK;
}

optstate_status ost_output_add_group(ost_output *output, ost_output_group group, optstate_error *error) {
    optstate_status status = OPTSTATE_OK;
    ost_arena scratch = {0};
    ost_output described = {.arena = &scratch};
    OST_TRY_CLEANUP(group.describe(group.context, group.index, &described, error));
    if (output->kept_bytes < OST_OUTPUT_GROUP_BYTES) {
        keep_files(output, &described);
    } else {
        status = keep_sizes(output, &described, &group, error);
    }
cleanup:
    ost_arena_release(&scratch);
    return status;
}

static optstate_status append(ost_output_file *file, ost_extent contents, ost_extent **extent, optstate_error *error) {
    ost_extent *made = OST_NEW(file->arena, ost_extent, 1);
    OST_NEED(made, error);
    *made = contents;
    made->offset = file->size;
    if (!ost_range_fits(file->size, made->size, INT64_MAX)) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED, "%s: no file can be as large as these tensors", file->name);
    }
    file->size += made->size;
    *(file->last ? &file->last->next : &file->first) = made;
    file->last = made;
    if (extent) {
        *extent = made;
    }
    return OPTSTATE_OK;
}

optstate_status ost_output_borrowed(ost_output_file *file, const void *data, size_t size, ost_extent **extent,
                                    optstate_error *error) {
    OST_NEED(data, error);
    return append(file, (ost_extent){.size = size, .bytes = data}, extent, error);
}

optstate_status ost_output_bytes(ost_output_file *file, const void *data, size_t size, optstate_error *error) {
    return ost_output_borrowed(file, ost_arena_copy(file->arena, data, size), size, NULL, error);
}

optstate_status ost_output_buffer(ost_output_file *file, const ost_buffer *buffer, optstate_error *error) {
    OST_TRY(ost_buffer_check(buffer, error));
    return ost_output_bytes(file, buffer->data, buffer->size, error);
}

optstate_status ost_output_take(ost_output_file *file, ost_buffer *buffer, optstate_error *error) {
    if (buffer->failed || buffer->size <= LARGEST_COPY_BYTES) {
        OST_TRY(ost_output_buffer(file, buffer, error));
        ost_buffer_truncate(buffer, 0);
        return OPTSTATE_OK;
    }
    const ost_buffer taken = *buffer;
    *buffer = (ost_buffer){0};
    OST_NEED(ost_arena_defer(file->arena, ost_free, taken.data), error);
    file->arena->total_bytes += taken.size;
    return ost_output_borrowed(file, taken.data, taken.size, NULL, error);
}

optstate_status ost_output_tensor(ost_output_file *file, const ost_tensor *tensor, ost_extent **extent,
                                  optstate_error *error) {
    OST_TRY(ost_tensor_sealed_copy(file->arena, &tensor, error));
    OST_TRY(ost_tensor_check_coverage(tensor, error));
    return append(file, (ost_extent){.size = ost_tensor_bytes(tensor), .tensor = tensor}, extent, error);
}

optstate_status ost_output_copy(ost_output_file *file, const char *path, optstate_error *error) {
    ost_source *source;
    ost_tensor *bytes;
    OST_TRY(ost_source_file(file->arena, path, &source, error));
    OST_TRY(ost_tensor_stored(file->arena, OPTSTATE_U8, 1, &(int64_t){(int64_t)source->size}, NULL, source, 0, &bytes,
                              error));
    return ost_output_tensor(file, bytes, NULL, error);
}

optstate_status ost_output_crc32_at(ost_output_file *file, ost_extent *extent, uint64_t offset, optstate_error *error) {
    ost_crc_slot *slot = OST_NEW(file->arena, ost_crc_slot, 1);
    OST_NEED(slot, error);
    *slot = (ost_crc_slot){offset, extent->crc_slots};
    extent->crc_slots = slot;
    return OPTSTATE_OK;
}

uint64_t ost_output_size(const ost_output *output) {
    uint64_t size = 0;
    for (const ost_output_file *file = output->first; file; file = file->next) {
        size = OST_CHECKED_ADD(size, file->is_left_out ? 0 : file->size, &size) ? size : UINT64_MAX;
    }
    return size;
}
