"""Prints codes.txt: the values of the narrow types, from independent implementations.

Needs the packages numpy, ml_dtypes and en-dtypes.
"""

import en_dtypes
import ml_dtypes
import numpy as np

TYPES = {
    "int4": (ml_dtypes.int4, 16),
    "e2m1": (ml_dtypes.float4_e2m1fn, 16),
    "e4m3": (ml_dtypes.float8_e4m3fn, 256),
    "e5m2": (ml_dtypes.float8_e5m2, 256),
    "hif8": (en_dtypes.hifloat8, 256),
    "e8m0": (ml_dtypes.float8_e8m0fnu, 256),
}

print("# Made by make_codes.py: each type, then the fp32 bits of its codes in order.")
for name, (dtype, count) in TYPES.items():
    values = np.arange(count, dtype=np.uint8).view(dtype).astype(np.float32)
    bits = np.where(np.isnan(values), 0x7FC00000, values.view(np.uint32))
    print(name)
    for row in bits.reshape(-1, 8):
        print(" ".join(f"{word:08x}" for word in row))
