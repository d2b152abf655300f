"""Deep samples as the 8 bits that a detector takes, where their range is not in doubt."""

import numpy as np

_FULL_16_BITS = 1 << 14
"""Cameras store 10, 12 or 14 bits in a 16-bit file unscaled, and the file does not say which."""
_DIMMEST_FLOAT = 16
"""Floats that reach neither this nor stay within 1 may be on either scale."""


def to_8_bits(samples: np.ndarray) -> np.ndarray:
    """Scale integer or float samples of any shape to uint8.

    Raises:
        ValueError: The samples do not show which value is white.
    """
    low, high = samples.min(), samples.max()
    is_float = samples.dtype.kind == "f"
    if low >= 0 and is_float and high <= 1:
        return np.rint(samples * 255).astype(np.uint8)
    # Pillow's convert("F") and convert("I") keep 8-bit values as they are.
    if low >= 0 and high <= 255 and (high >= _DIMMEST_FLOAT if is_float else samples.dtype.itemsize != 2):
        return np.rint(samples).astype(np.uint8)
    remedy = "scale it to 8 bits as the training images were"
    if is_float or low < 0 or high > 0xFFFF:
        kind = f"{8 * samples.dtype.itemsize}-bit {'float' if is_float else 'integer'}"
        raise ValueError(f"its {kind} samples run from {low:g} to {high:g}, so white is unknown; {remedy}")
    was_8_bit = high < _FULL_16_BITS and not ((samples % 257).any() and (samples % 256).any())
    if high < _FULL_16_BITS and not was_8_bit:
        raise ValueError(
            f"it uses only the low {int(high).bit_length()} of its 16 bits (the largest sample is {high}), so it is "
            f"either nearly black or from a 10, 12 or 14-bit sensor; {remedy}"
        )
    return (samples >> 8).astype(np.uint8)
