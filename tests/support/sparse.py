"""A large checkpoint that takes no space."""

import json
import os
import struct


def sparse_safetensors(path, elems):
    """One fp32 tensor, model/w: zeros, and 1.5 as the last element."""
    header = json.dumps({"model/w": {"dtype": "F32", "shape": [elems], "data_offsets": [0, 4 * elems]}}).encode()
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.seek(4 * elems - 4, os.SEEK_CUR)
        file.write(struct.pack("<f", 1.5))
    return path
