/* What it takes to load the Python objects of a torch.save file. */
#ifndef OST_CODECS_TORCH_OBJECTS_H
#define OST_CODECS_TORCH_OBJECTS_H

#include "codecs/pickle.h"

/* Each includes those before it. */
typedef enum ost_torch_trust {
    OST_TORCH_WEIGHTS_ONLY, /* torch.load's default */
    OST_TORCH_PLAIN_DATA,   /* classes of Python and NumPy that only hold data, such as deque and ndarray */
    OST_TORCH_ANY_CODE,
} ost_torch_trust;

/* What the value's own class takes, and the most that it and anything inside it take. */
ost_torch_trust ost_torch_class_trust(const ost_value *value);
ost_torch_trust ost_torch_tree_trust(const ost_value *value);

/* A copy that weights_only=True takes. Other objects become marked dictionaries, which we read back as the objects,
 * arrays become tensors, and other classes their plain kinds. */
OST_FALLIBLE ost_torch_as_data(ost_arena *arena, const ost_value *value, ost_value **data, optstate_error *error);

#endif
