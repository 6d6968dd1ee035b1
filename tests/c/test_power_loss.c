/* Cuts the power before every I/O call of an overwrite. A model of the disk keeps of each file only what was synced,
 * and of each name that changed since the folder's last sync either the old file or the new one. */
#include <string.h>

#include "io/folder.h"
#include "io/hook.h"
#include "support/sample_run.h"
#include "support/testing.h"

#define OLD_STEP 1
#define NEW_STEP 2
#define MOST_NAMES 32

typedef struct synced_bytes {
    const char *data;
    size_t size;
} synced_bytes;

typedef struct entry {
    const char *name;
    synced_bytes *on_disk; /* NULL where the name leads nowhere */
    synced_bytes *in_cache;
} entry;

static struct disk_model {
    ost_arena arena;
    const char *folder;
    const char *image;
    entry entries[MOST_NAMES];
    size_t count;
    uint64_t seed;
    int ignored; /* the ost_io_op that this disk only pretends to do, or -1 */
    int losses;
    int cuts;
} disk;

static entry *entry_of(const char *path) {
    const char *name = ost_path_name(&disk.arena, path);
    for (size_t i = 0; i < disk.count; i++) {
        if (strcmp(disk.entries[i].name, name) == 0) {
            return &disk.entries[i];
        }
    }
    assert_true(disk.count < MOST_NAMES);
    disk.entries[disk.count].name = name;
    return &disk.entries[disk.count++];
}

/* The step that a restart finds, or -1. Each bit of `reached` says whether an entry's change reached the disk. */
static int restart(uint64_t reached) {
    assert_ok(ost_path_remove_tree(disk.image, &test_error));
    assert_ok(ost_folder_create(disk.image, &test_error));
    for (size_t i = 0; i < disk.count; i++) {
        const synced_bytes *file = reached >> i & 1 ? disk.entries[i].in_cache : disk.entries[i].on_disk;
        if (file) {
            const char *path = ost_path_join(&disk.arena, disk.image, disk.entries[i].name);
            assert_ok(ost_file_store(path, file->data, file->size, &test_error));
        }
    }
    int step;
    return sample_load(disk.image, &step, NULL) == OPTSTATE_OK ? step : -1;
}

static void apply(const ost_io_call *call) {
    if (call->op == OST_IO_CREATE) {
        entry_of(call->path)->in_cache = OST_NEW(&disk.arena, synced_bytes, 1);
    } else if (call->op == OST_IO_SYNC) {
        synced_bytes *file = entry_of(call->path)->in_cache;
        assert_ok(ost_file_slurp(&disk.arena, call->path, UINT64_MAX, &file->data, &file->size, &test_error));
    } else if (call->op == OST_IO_RENAME) {
        entry_of(call->other_path)->in_cache = entry_of(call->path)->in_cache;
    }
    if (call->op == OST_IO_RENAME || call->op == OST_IO_REMOVE) {
        entry_of(call->path)->in_cache = NULL;
    }
    for (size_t i = 0; call->op == OST_IO_SYNC_FOLDER && i < disk.count; i++) {
        disk.entries[i].on_disk = disk.entries[i].in_cache;
    }
}

static int cut_power_and_go_on(ost_io_call *call) {
    ost_io_set_hook(NULL);
    for (int i = 0; i < test_repeats(6, 40); i++) {
        const int step = restart(i == 0 ? 0 : i == 1 ? UINT64_MAX : test_random(&disk.seed));
        disk.losses += step != OLD_STEP && step != NEW_STEP;
    }
    disk.cuts++;
    if ((int)call->op != disk.ignored) {
        apply(call);
    }
    ost_io_set_hook(cut_power_and_go_on);
    return 0;
}

/* How many restarts found less than they were promised. */
static int count_losses(int ignored) {
    disk = (struct disk_model){.folder = test_path("live%d", ignored), .image = test_path("image"), .ignored = ignored};
    assert_ok(sample_save(disk.folder, OLD_STEP, 2, &test_error));
    ost_value *names;
    assert_ok(ost_folder_list(&disk.arena, disk.folder, &names, &test_error));
    for (uint32_t i = 0; i < names->count; i++) {
        const char *path = ost_path_join(&disk.arena, disk.folder, names->keys[i]->text);
        apply(&(ost_io_call){OST_IO_CREATE, path});
        apply(&(ost_io_call){OST_IO_SYNC, path});
    }
    apply(&(ost_io_call){OST_IO_SYNC_FOLDER, disk.folder});

    ost_io_set_hook(cut_power_and_go_on);
    const optstate_status status = sample_save(disk.folder, NEW_STEP, 3, &test_error);
    ost_io_set_hook(NULL);
    assert_ok(status);
    assert_true(disk.cuts > 30);
    disk.losses += restart(0) != NEW_STEP;
    ost_arena_release(&disk.arena);
    return disk.losses;
}

static void power_loss_leaves_the_old_checkpoint_or_the_new(UNUSED void **state) {
    assert_int_equal(count_losses(-1), 0);
}

static void so_it_does_when_they_are_compressed(UNUSED void **state) {
    sample_settings = (struct sample_settings){.has_floats = true, .compress = true};
    test_clear_scratch();
    assert_int_equal(count_losses(-1), 0);
    sample_settings = (struct sample_settings){0};
}

static void the_model_would_notice_a_missing_sync(UNUSED void **state) {
    assert_true(count_losses(OST_IO_SYNC) > 0);
    assert_true(count_losses(OST_IO_SYNC_FOLDER) > 0);
}

int main(void) {
    test_prefer_ram();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(power_loss_leaves_the_old_checkpoint_or_the_new),
        cmocka_unit_test(the_model_would_notice_a_missing_sync),
        cmocka_unit_test(so_it_does_when_they_are_compressed),
    };
    return test_on_each_write_path(tests, OST_COUNT_OF(tests));
}
