"""The Triton kernels against dense formulas. Without a GPU they run in Triton's interpreter."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from bochner.features.fourier import FourierMap
from bochner.features.kernels import Kernel


@pytest.mark.parametrize(
    ("row_count", "column_count", "width", "output_count"), [(300, 18, 200, 1), (131, 3, 10, 7), (4200, 64, 64, 16)]
)
def test_scores_and_correlations_match_dense_products(backend, row_count, column_count, width, output_count):
    rng, features = np.random.default_rng(0), FourierMap.draw(Kernel("rbf", 0.5), column_count, width, 0)
    X = rng.standard_normal((row_count, column_count), np.float32)
    Y, v, weights = (
        rng.random((row_count, output_count)),
        rng.random(row_count),
        rng.normal(size=(width + 1, output_count)),
    )
    Phi = np.column_stack([features(X.astype(float)), np.ones(row_count)])
    X, *others = map(backend.from_host, (X, Y, v, weights))
    if torch.cuda.is_available() and not X.is_cuda:
        pytest.skip("beside a GPU, Triton compiles the kernels instead of interpreting them")
    assert backend.can_fuse_fourier(X, output_count)
    scores, gradient = features.compute_scores(X, others[-1][:-1]), features.compute_negative_gradient(X, *others)
    np.testing.assert_allclose(backend.to_host(scores), Phi[:, :-1] @ weights[:-1], atol=5e-5)
    expected = Phi.T @ (v[:, None] * (Y - Phi @ weights))
    np.testing.assert_allclose(backend.to_host(gradient), expected, atol=2e-5 * np.abs(expected).max())


COMPILE_PROGRAM = """
import triton
from triton.backends.compiler import GPUTarget
from bochner.backends.pytorch import fused_fourier as module

for kernel, extra in [(module.compute_scores_kernel, {}), (module.compute_correlations_kernel, {"SPAN": 4096})]:
    for column_count, output_count in [(18, 1), (16, 7)]:
        constants = module.get_kernel_constants(column_count, output_count, is_cuda=True) | extra
        types = ["*fp32"] * 4 + ["i32"] * 4 + ["constexpr"] * len(constants)
        source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants)
        compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"enable_fp_fusion": True})
        assert "sin.approx" in compiled.asm["ptx"]
"""


def test_the_kernels_compile_for_hopper(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    subprocess.run([sys.executable, "-c", COMPILE_PROGRAM], check=True)
