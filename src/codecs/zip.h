/* Zip and ZIP64 archives, as far as checkpoints use them. An archive may be a range of a larger file, and then its
 * offsets count from the start of that range. */
#ifndef OST_CODECS_ZIP_H
#define OST_CODECS_ZIP_H

#include "base/checked.h"
#include "state/output.h"
#include "state/state.h"

#define OST_ZIP_MAX_DIRECTORY_BYTES (256 * OST_MIB)

enum {
    OST_ZIP_LOCAL_SIGNATURE = 0x04034b50,
    OST_ZIP_CENTRAL_SIGNATURE = 0x02014b50,
    OST_ZIP_END_SIGNATURE = 0x06054b50,
    OST_ZIP_END64_SIGNATURE = 0x06064b50,
    OST_ZIP_LOCATOR_SIGNATURE = 0x07064b50,
    OST_ZIP_LOCAL_BYTES = 30,
    OST_ZIP_CENTRAL_BYTES = 46,
    OST_ZIP_END_BYTES = 22,
    OST_ZIP_END64_BYTES = 56,
    OST_ZIP_LOCATOR_BYTES = 20,
    OST_ZIP_FIELD_ZIP64 = 1,
};

typedef struct ost_zip_entry {
    const char *name;
    uint64_t header_offset;
    uint64_t stored_bytes;
    uint64_t bytes;
    uint32_t crc;
    uint16_t method;
    uint16_t flags;
    ost_extent *extent; /* in writing: the tensor whose CRC is not yet known */
} ost_zip_entry;

/* To read one, set the fields down to `size` and open it. It holds nothing but memory of the arena. */
typedef struct ost_zip {
    ost_arena *arena;
    ost_source_reader *reader;
    const ost_source *source;
    uint64_t offset;
    uint64_t size;
    ost_zip_entry *entries; /* sorted by name */
    size_t count;
    bool has_crcs; /* torch.save can be told to leave them all 0 */
    uint64_t directory_offset;
    const uint8_t *tail; /* the archive's last bytes, which for a small one are all */
    size_t tail_bytes;
} ost_zip;

OST_FALLIBLE ost_zip_open(ost_zip *zip, optstate_error *error);
const ost_zip_entry *ost_zip_find(const ost_zip *zip, const char *name);
/* Where the entry's stored bytes begin in the source. */
OST_FALLIBLE ost_zip_find_data(const ost_zip *zip, const ost_zip_entry *entry, uint64_t *offset, optstate_error *error);
/* Where the entry's bytes are: in the archive's own source or, if deflated, in a stream made in `lasting`. */
OST_FALLIBLE ost_zip_locate(const ost_zip *zip, ost_arena *lasting, const ost_zip_entry *entry,
                            const ost_source **source, uint64_t *offset, optstate_error *error);
/* Compares the entry's CRC, without reading again what the source's log has seen. `progress` may be NULL. */
OST_FALLIBLE ost_zip_check_entry(const ost_zip *zip, const ost_zip_entry *entry, ost_progress *progress,
                                 optstate_error *error);
/* A list of checks, in `lasting`, that do so for all entries. It is empty if they have no CRCs. */
OST_FALLIBLE ost_zip_checks(const ost_zip *zip, ost_arena *lasting, ost_check **checks, optstate_error *error);
/* Gives the range of the archive that the group of such a check belongs to, and whether it is that archive's first. */
bool ost_zip_starts_with(const ost_crc_group *group, uint64_t *offset, uint64_t *size);

/* A stream of the `size` bytes that a deflated range of `packed` gives. NULL when memory runs out. */
ost_source *ost_inflate_source(ost_arena *arena, const ost_source *packed, uint64_t packed_offset,
                               uint64_t packed_bytes, uint64_t size);

/* Writes stored entries, whose data is aligned to 64 bytes of the file. */
typedef struct ost_zip_writer {
    ost_arena *scratch;
    ost_output_file *file;
    uint64_t start;
    ost_zip_entry *entries;
    size_t count;
    size_t capacity;
} ost_zip_writer;

ost_zip_writer ost_zip_writer_start(ost_arena *scratch, ost_output_file *file);
/* Names are borrowed until the archive is finished. */
OST_FALLIBLE ost_zip_add_bytes(ost_zip_writer *writer, const char *name, const void *data, size_t size,
                               optstate_error *error);
/* Leaves the buffer empty. */
OST_FALLIBLE ost_zip_take_buffer(ost_zip_writer *writer, const char *name, ost_buffer *buffer, optstate_error *error);
OST_FALLIBLE ost_zip_add_tensor(ost_zip_writer *writer, const char *name, ost_tensor *tensor, optstate_error *error);
OST_FALLIBLE ost_zip_finish(ost_zip_writer *writer, optstate_error *error);

#endif
