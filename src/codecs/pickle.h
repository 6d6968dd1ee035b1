/* Python's pickles, protocols 2 to 5, as data. Nothing is imported or run.
 *
 * Dictionaries of any standard kind become maps; sets and frozensets, sets; torch.Size, a tuple; NumPy scalars,
 * numbers; NumPy arrays of numbers, tensors. Each remembers its class (base/python_class.h), and is written as that.
 * Anything else stays an OPTSTATE_OBJECT:
 *
 *   torch.float16     {module: "torch", name: "float16", call: "global"}
 *   ZeroStageEnum(2)  {module, name, call: "reduce", args: (2,)}
 *   a LossScaler      {module, name, call: "new", state: {"cur_scale": ...}}
 *
 * The result is a tree: what the pickle refers to twice is made twice. Only numbers and strings may be shared.
 */
#ifndef OST_CODECS_PICKLE_H
#define OST_CODECS_PICKLE_H

#include "state/output.h"

/* Whether a file that starts with these bytes may be a pickle that we read. */
bool ost_pickle_has_magic(const uint8_t *head, size_t size);

/* Reads the pickle at the start of `source`. Large arrays stay there, so it must outlive their views. Errors name the
 * source. Threads may read at once, each into its own arena. */
OST_FALLIBLE ost_pickle_read(ost_arena *arena, const ost_source *source, ost_value **root, optstate_error *error);

/* Appends a pickle of protocol 4. Tensors become NumPy arrays, with bf16 as uint16, and are not held in memory. */
OST_FALLIBLE ost_pickle_write(ost_output_file *file, const ost_value *root, optstate_error *error);

/* Whether `value` is an object of that class. A NULL `module` matches any. */
bool ost_object_is(const ost_value *value, const char *module, const char *name);
/* An attribute from the object's state, or NULL. */
ost_value *ost_object_field(const ost_value *object, const char *field);

/* Objects to write: module.name(argument), and an instance with that state. `argument` and `state` are not optional.
 * Both return NULL when memory runs out, or when given a NULL. */
ost_value *ost_object_call(ost_arena *arena, const char *module, const char *name, ost_value *argument);
ost_value *ost_object_instance(ost_arena *arena, const char *module, const char *name, ost_value *state);
/* Marks an object that is in a tree many times, so that it is pickled once. Returns it, or NULL. */
ost_value *ost_object_shared(ost_arena *arena, ost_value *object);

#endif
