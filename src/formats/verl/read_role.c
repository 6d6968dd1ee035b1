/* Which files a role has, and what lies in them beside the weights and the optimizer. */
#include "base/pool.h"
#include "formats/hf/hf.h"
#include "formats/verl/reader.h"
#include "io/folder.h"
#include "training/omissions.h"

#define MOST_FILES_AT_ONCE 16

/* A save at another size leaves the older files in place, and writes fsdp_config.json anew at its end. */
static optstate_status choose_ranks(ost_verl_reader *role, const ost_value *fsdp_config, optstate_error *error) {
    const int64_t recorded = ost_value_int_or(ost_map_get(fsdp_config, "world_size"), 0);
    int other = 0;
    for (size_t i = 0; i < role->entries->count; i++) {
        ost_verl_file kind;
        int ranks = 0, rank = 0;
        if (!ost_verl_parse_name(role->entries->keys[i]->text, &kind, &ranks, &rank)) {
            continue;
        }
        role->ranks = role->ranks || (recorded && ranks != recorded) ? role->ranks : ranks;
        role->has[kind] |= ranks == role->ranks;
        other = ranks == role->ranks ? other : ranks;
    }
    if (!role->ranks) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s has no rank's file for the world_size of its " OST_VERL_FSDP_CONFIG
                        ". Copy them from each node into this folder",
                        role->path);
    }
    if (other && !recorded) {
        return OST_FAIL(error, OPTSTATE_BAD_ARGUMENT,
                        "%s holds two saves, of %d and of %d ranks, and nothing tells which is the newer; move the "
                        "files of one away",
                        role->path, role->ranks, other);
    }
    return OPTSTATE_OK;
}

static optstate_status require_all_ranks(ost_verl_reader *role, optstate_error *error) {
    for (int kind = 0; kind < OST_VERL_FILE_KINDS; kind++) {
        for (int rank = 0; role->has[kind] && rank < role->ranks; rank++) {
            const char *name = ost_verl_file_name(&role->scratch, (ost_verl_file)kind, role->ranks, rank);
            OST_NEED(name, error);
            if (!ost_map_get(role->entries, name)) {
                return OST_FAIL(error, OPTSTATE_CORRUPT,
                                "%s lacks %s. The save or the copy did not finish, or each node saved to a disk of its "
                                "own: copy all ranks' files into one folder",
                                role->path, name);
            }
        }
    }
    return OPTSTATE_OK;
}

/* The other engines of verl also split experts or heads, and then a DTensor's shape may be that of one part. */
static optstate_status check_mesh(ost_verl_reader *role, const ost_torch_file *file, int rank, optstate_error *error) {
    const ost_torch_mesh *mesh = &file->mesh;
    if (mesh->is_mixed || (mesh->ranks && mesh->ranks < role->ranks)) {
        return OST_FAIL(error, OPTSTATE_UNSUPPORTED,
                        "%s has tensors on a mesh that is not FSDP's over all %d ranks, as under expert parallelism. "
                        "Have verl save whole weights, with hf_model in checkpoint.save_contents",
                        file->path, role->ranks);
    }
    if (mesh->ranks && (mesh->ranks != role->ranks || mesh->rank != rank)) {
        return OST_FAIL(error, OPTSTATE_CORRUPT,
                        "%s was saved by rank %d of %d, and then renamed or copied; restore the right file", file->path,
                        mesh->rank, mesh->ranks);
    }
    role->shards = role->shards || !mesh->shards || role->ranks % mesh->shards ? role->shards : mesh->shards;
    if (mesh->dialect && !ost_map_get(role->facts, "dtensor")) {
        OST_NEED(ost_map_set(role->arena, role->facts, "dtensor", ost_value_copy(role->arena, mesh->dialect)), error);
    }
    return OPTSTATE_OK;
}

static optstate_status visit_batch(ost_verl_reader *role, ost_arena *scratch, ost_verl_file kind, int first, int count,
                                   ost_verl_visit visit, void *context, optstate_error *error) {
    const char *paths[MOST_FILES_AT_ONCE] = {0};
    ost_torch_file files[MOST_FILES_AT_ONCE];
    for (int i = 0; i < count; i++) {
        paths[i] = ost_path_join(scratch, role->path, ost_verl_file_name(scratch, kind, role->ranks, first + i));
    }
    OST_TRY(ost_torch_load_shards(role->state, scratch, paths, (size_t)count, files, error));
    for (int i = 0; i < count; i++) {
        if (files[i].root->kind != OPTSTATE_MAP) {
            return OST_FAIL(error, OPTSTATE_CORRUPT, "%s holds no dictionary, so verl did not write it", paths[i]);
        }
        OST_TRY(check_mesh(role, &files[i], first + i, error));
        OST_TRY(visit(role, context, &files[i], first + i, error));
    }
    return OPTSTATE_OK;
}

optstate_status ost_verl_visit_files(ost_verl_reader *role, ost_verl_file kind, ost_verl_visit visit, void *context,
                                     optstate_error *error) {
    const int at_once = OST_MIN(ost_pool_threads(0), MOST_FILES_AT_ONCE);
    optstate_status status = OPTSTATE_OK;
    for (int first = 0; first < role->ranks && status == OPTSTATE_OK; first += at_once) {
        ost_arena scratch = {0};
        status = visit_batch(role, &scratch, kind, first, OST_MIN(at_once, role->ranks - first), visit, context, error);
        ost_arena_release(&scratch);
    }
    return status;
}

optstate_status ost_verl_note_two_saves(ost_verl_reader *role, const char *path, const char *count, double first,
                                        double other, optstate_error *error) {
    return ost_state_note_damage(role->state, false, error,
                                 "%s is at %.0f in %s, and at %.0f on a lower rank: the files are from two saves",
                                 count, other, path, first);
}

static optstate_status add_extra(ost_verl_reader *role, void *context, const ost_torch_file *file, int rank,
                                 optstate_error *error) {
    ost_arena *arena = role->arena;
    ost_value *trainer = context, *kept = NULL;
    for (size_t i = 0; i < file->root->count; i++) {
        const char *key = ost_value_as_string(file->root->keys[i]);
        const ost_value *item = file->root->items[i];
        const bool is_rng = key && strcmp(key, "rng") == 0;
        if (!key || item->kind == OPTSTATE_NONE || (rank && !is_rng)) {
            continue;
        }
        OST_TRY(ost_torch_keep(arena, item, &kept, error));
        if (is_rng) {
            ost_value *by_rank = ost_map_branch(arena, role->facts, key);
            OST_NEED(ost_map_put(arena, by_rank, ost_value_int(arena, rank), kept), error);
            by_rank->per_rank = true;
        } else {
            const bool is_usual = ost_is_among(key, OST_WORDS("lr_scheduler", "global_steps"));
            OST_NEED(ost_map_set(arena, is_usual ? trainer : ost_map_branch(arena, role->facts, "extra"), key, kept),
                     error);
        }
    }
    const int64_t first = ost_value_int_or(ost_tree_find(trainer, "lr_scheduler/last_epoch"), -1);
    const int64_t own = ost_value_int_or(ost_tree_find(file->root, "lr_scheduler/last_epoch"), -1);
    return own == first ? OPTSTATE_OK
                        : ost_verl_note_two_saves(role, file->path, "the scheduler", (double)first, (double)own, error);
}

static optstate_status read_configs(ost_verl_reader *role, ost_value **fsdp_config, optstate_error *error) {
    ost_value *config = NULL, *lora = NULL;
    OST_TRY(ost_hf_read_config(role->arena, role->path, OST_VERL_FSDP_CONFIG, fsdp_config, error));
    OST_TRY(ost_hf_read_config(role->arena, role->path, OST_VERL_LORA_META, &lora, error));
    OST_TRY(ost_hf_read_config(role->arena, role->path, OST_VERL_HF_FOLDER "/config.json", &config, error));
    role->config = config;
    role->version = ost_value_int_or(ost_map_get(*fsdp_config, "FSDP_version"), 0) == 2 ? 2 : *fsdp_config != NULL;
    OST_NEED(!lora || ost_map_set(role->arena, role->facts, "lora", lora), error);
    return OPTSTATE_OK;
}

static optstate_status note_layout(ost_verl_reader *role, optstate_error *error) {
    ost_arena *arena = role->arena;
    const int fsdp_size = role->shards && role->shards < role->ranks ? role->shards : -1;
    OST_NEED(ost_map_set(arena, role->facts, "ranks", ost_value_int(arena, role->ranks)) &&
                 ost_map_set(arena, role->facts, "fsdp_size", ost_value_int(arena, fsdp_size)) &&
                 (!role->version || ost_map_set(arena, role->facts, "strategy",
                                                ost_value_string(arena, role->version == 2 ? "fsdp2" : "fsdp"))),
             error);
    return OPTSTATE_OK;
}

optstate_status ost_verl_read_role(ost_verl_reader *role, optstate_error *error) {
    ost_arena *arena = role->arena;
    ost_value *fsdp_config = NULL, *trainer = ost_value_new(arena, OPTSTATE_MAP);
    OST_NEED(trainer && (role->facts = ost_value_new(arena, OPTSTATE_MAP)), error);
    OST_TRY(read_configs(role, &fsdp_config, error));
    OST_TRY(choose_ranks(role, fsdp_config, error));
    OST_TRY(require_all_ranks(role, error));
    OST_TRY(role->has[OST_VERL_MODEL] ? ost_verl_read_weights(role, error) : OPTSTATE_OK);
    OST_TRY(role->has[OST_VERL_OPTIM] ? ost_verl_read_optimizer(role, error) : OPTSTATE_OK);
    OST_TRY(role->has[OST_VERL_EXTRA] ? ost_verl_visit_files(role, OST_VERL_EXTRA, add_extra, trainer, error)
                                      : OPTSTATE_OK);
    OST_TRY(note_layout(role, error));
    OST_NEED(ost_map_set(arena, ost_map_branch(arena, trainer, "framework"), "verl", role->facts) &&
                 ost_map_set(arena, role->root, OST_TRAINER, trainer),
             error);
    return OPTSTATE_OK;
}
