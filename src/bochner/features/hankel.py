"""Fourier features of wide sparse rows, whose frequency matrix is never stored.

Each column's frequencies are a window, at a random offset, into one sequence of random numbers. The entries of a
frequency are still independent, so the kernel estimate is unbiased. Two frequencies are correlated only through pairs
of a row's columns whose windows overlap, and those are rare.
"""

from dataclasses import dataclass
from functools import cached_property
from math import tau

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bochner.backends.cpu import csr
from bochner.backends.cpu.fourier import expand_panels
from bochner.features.fourier import FourierMap
from bochner.features.kernels import Kernel
from bochner.features.maps import FeatureMap
from bochner.types import Array, Matrix

_MIN_OFFSET_COUNT = 1 << 18  # 1 MB of float32, which stays in a core's cache


@dataclass(frozen=True)
class HankelFourierMap(FeatureMap):
    """Entry j of frequency k is `frequency_factors[k] * pool[offsets[j] + k] * column_factors[j]`, in cycles."""

    pool: Array
    offsets: Array
    frequency_factors: Array
    column_factors: Array
    row_cell_count: int  # of the training rows; it only sizes tasks

    @classmethod
    def draw(cls, kernel: Kernel, input_count: int, row_cell_count: int, width: int, seed: int) -> "HankelFourierMap":
        rng, count, offset_count = np.random.default_rng(seed), (width + 1) // 2, max(input_count, _MIN_OFFSET_COUNT)
        return cls(
            kernel.sample_spectrum_entries(offset_count + count - 1, rng).astype(np.float32),
            rng.permutation(offset_count)[:input_count].astype(np.int32),
            (kernel.sample_frequency_factors(count, rng) / tau).astype(np.float32),
            np.full(input_count, kernel.column_factors, np.float32),
            row_cell_count,
        )

    @property
    def n_components(self) -> int:
        return 2 * len(self.frequency_factors)

    @property
    def flops_per_row(self) -> float:
        return self.n_components * (self.row_cell_count + 25.0)

    @property
    def column_scales(self) -> Array:
        return np.square(self.column_factors, dtype=np.float64)

    @cached_property
    def _dense_map(self) -> FourierMap:
        return self.build_dense_map()

    def build_dense_map(self) -> FourierMap:
        """The same features from a stored matrix, which devices and ONNX need."""
        frequencies = sliding_window_view(self.pool, len(self.frequency_factors))[self.offsets].T.copy()
        frequencies *= self.frequency_factors[:, None]
        frequencies *= self.column_factors
        return FourierMap(frequencies)

    def fill(self, X: Matrix, out: Array) -> None:
        if not isinstance(out, np.ndarray):
            return self._dense_map.fill(X, out)
        X = csr.from_dense(X) if isinstance(X, np.ndarray) else X
        values = np.multiply(X.data, self.column_factors[X.indices], dtype=out.dtype)
        angles = np.empty((len(self.frequency_factors), X.shape[0]), out.dtype)
        csr.multiply_windows(self.pool, self.offsets[X.indices].astype(np.int64), X.indptr, values, angles)
        angles *= self.frequency_factors[:, None]
        expand_panels(angles, len(angles) ** -0.5, out)
