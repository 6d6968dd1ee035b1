#include "formats/native/files.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

#include "base/text.h"

optstate_status optstate_save_id_create(optstate_save_id *id, optstate_error *error) {
    OST_REQUIRE(id, "a place for the id", error);
    if (getentropy(id->bytes, sizeof id->bytes) != 0) {
        return OST_FAIL_ERRNO(error, errno, "cannot draw a random save id");
    }
    return OPTSTATE_OK;
}

ost_id_text ost_save_id_text(const optstate_save_id *id) {
    ost_id_text printed;
    for (size_t i = 0; i < sizeof id->bytes; i++) {
        snprintf(printed.text + 2 * i, 3, "%02x", id->bytes[i]);
    }
    return printed;
}

char *ost_shard_name(ost_arena *arena, const optstate_save_id *id, int rank, int number, bool is_compressed) {
    return ost_arena_printf(arena, "%s-rank%05d-%d%s", ost_save_id_text(id).text, rank, number,
                            is_compressed ? OST_COMPRESSED_ENDING : OST_PLAIN_ENDING);
}

char *ost_part_name(ost_arena *arena, const optstate_save_id *id, int rank) {
    return ost_arena_printf(arena, "%s-rank%05d.part", ost_save_id_text(id).text, rank);
}

char *ost_failure_name(ost_arena *arena, const optstate_save_id *id) {
    return ost_arena_printf(arena, "%s.failed", ost_save_id_text(id).text);
}

char *ost_pending_name(ost_arena *arena, const optstate_save_id *id) {
    return ost_arena_printf(arena, "%s.commit", ost_save_id_text(id).text);
}

static char *temporary_name(ost_arena *arena, const optstate_save_id *id, int rank) {
    return ost_arena_printf(arena, "%s-rank%05d.tmp", ost_save_id_text(id).text, rank);
}

bool ost_parse_save_name(const char *name, ost_id_text *id, int *rank) {
    static const char *const ENDINGS[] = {("-rank#-#" OST_PLAIN_ENDING),
                                          ("-rank#-#" OST_COMPRESSED_ENDING),
                                          "-rank#.part",
                                          "-rank#.tmp",
                                          ".commit",
                                          ".failed"};
    const size_t digits = sizeof id->text - 1;
    if (strspn(name, "0123456789abcdef") != digits) {
        return false;
    }
    for (size_t i = 0; i < OST_COUNT_OF(ENDINGS); i++) {
        int numbers[2] = {-1};
        if (ost_match_numbers(ENDINGS[i], name + digits, numbers)) {
            snprintf(id->text, sizeof id->text, "%.*s", (int)digits, name);
            *rank = numbers[0];
            return true;
        }
    }
    return false;
}

optstate_status ost_publish_file(ost_arena *arena, const char *folder, const optstate_save_options *options,
                                 const char *name, const ost_buffer *contents, optstate_error *error) {
    const char *temporary = ost_path_join(arena, folder, temporary_name(arena, &options->id, options->rank));
    const char *path = ost_path_join(arena, folder, name);
    OST_NEED(temporary && path && !contents->failed, error);
    return ost_file_store_whole(path, temporary, contents->data, contents->size, error);
}
