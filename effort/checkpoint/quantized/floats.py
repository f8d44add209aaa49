"""The one-byte floats that scales are stored in, as tables of their 256 values."""

import numpy as np

from effort.io.arrays import F16, F32, U16

_CODES = np.arange(256, dtype=U16)

# Powers of two.
E8M0 = np.append(np.exp2(np.arange(-127.0, 128.0)), np.nan).astype(F32)

E4M3 = (_CODES >> 7 << 15 | (_CODES & 0x7F) << 7).view(F16).astype(F32) * 2**8
E4M3[[0x7F, 0xFF]] = np.nan
