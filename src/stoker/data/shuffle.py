"""Random permutations with random access and constant memory."""

import hashlib

import numpy as np

FEISTEL_ROUNDS = 6


def derive_seed(*parts: object) -> int:
    """Returns a 63-bit seed that depends on `parts` alone."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


def mix(values: np.ndarray) -> np.ndarray:
    """Hashes each uint64 with SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def permute(indices: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Returns `permutation[indices]` for a random permutation of range(size), without building it.

    A Feistel network permutes a range whose size is a power of four. Values past `size` go through
    it again.
    """
    half_bits = np.uint64(max(((size - 1).bit_length() + 1) // 2, 1))
    half_mask = (np.uint64(1) << half_bits) - np.uint64(1)
    keys = mix(np.uint64(seed) + np.arange(FEISTEL_ROUNDS, dtype=np.uint64))
    values = indices.astype(np.uint64)
    pending = np.ones(len(values), bool)
    while pending.any():
        left, right = values[pending] >> half_bits, values[pending] & half_mask
        for key in keys:
            left, right = right, left ^ (mix(right ^ key) & half_mask)
        values[pending] = (left << half_bits) | right
        pending = values >= size
    return values.astype(np.int64)
