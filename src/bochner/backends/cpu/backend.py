"""The back end for NumPy and SciPy arrays."""

from typing import Any

import numpy as np
from scipy import linalg

from bochner.backends.cpu import activations, blas, embeddings, fourier, skinny_matmul, tiles, trig, updates, workspace
from bochner.types import Array


class CpuBackend:
    xp: Any = np
    device: Any = "cpu"
    from_host: Any = staticmethod(np.copy)
    tile_scale = 1
    create_empty: Any = staticmethod(np.empty)
    create_zeros: Any = staticmethod(np.zeros)
    get_buffer = staticmethod(workspace.get_buffer)
    matmul = staticmethod(skinny_matmul.multiply_skinny)
    multiply_few: Any = staticmethod(np.dot)  # faster than np.matmul for a single row
    add_scores = staticmethod(skinny_matmul.add_scores)
    add_correlations = staticmethod(skinny_matmul.add_correlations)
    add_gram = add_approximate_gram = staticmethod(blas.add_gram)
    add_outer_product = staticmethod(blas.add_outer_product)
    factorize_cholesky = staticmethod(blas.factorize_cholesky)
    whiten = staticmethod(blas.whiten)
    flush_partial_sums = staticmethod(tiles.flush_partial_sums)
    center_and_scale_tile = staticmethod(tiles.center_and_scale_tile)
    transpose = staticmethod(tiles.transpose)
    expand_panels = staticmethod(fourier.expand_panels)
    can_fuse_fourier = staticmethod(fourier.can_fuse_fourier)
    compute_fourier_scores = staticmethod(fourier.compute_fourier_scores)
    compute_fourier_correlations = staticmethod(fourier.compute_fourier_correlations)
    compute_angle_gradient = staticmethod(trig.compute_angle_gradient)
    expand_inputs = staticmethod(activations.expand_inputs)
    apply_sincos = staticmethod(activations.apply_sincos)
    apply_relu = staticmethod(activations.apply_relu)
    mask_relu_gradient = staticmethod(activations.mask_relu_gradient)
    compute_cross_entropy = staticmethod(activations.compute_cross_entropy)
    compute_adam_direction = staticmethod(updates.compute_adam_direction)
    apply_axpby = staticmethod(updates.apply_axpby)
    apply_dropout = staticmethod(embeddings.apply_dropout)
    interpolate_rows = staticmethod(embeddings.interpolate_rows)
    add_row_gradients = staticmethod(embeddings.add_row_gradients)
    update_used_rows = staticmethod(embeddings.update_used_rows)

    def to_host(self, array: Array) -> Array:
        return array

    get_constant = to_host

    def asarray(self, array: Array, dtype: Any = None) -> Array:
        return array if dtype is None else array.astype(dtype, copy=False)

    def solve_triangular(self, upper: Array, right: Array, transposed: bool = False) -> Array:
        return linalg.solve_triangular(upper, right, trans=int(transposed), check_finite=False)

    def compute_l1_distances(self, Z: Array, X: Array) -> Array:
        from scipy.spatial.distance import cdist

        return cdist(Z, X, "cityblock")
