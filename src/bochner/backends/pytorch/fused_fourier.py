"""Triton kernels for ΦW and EᵀΦ, which compute each panel of Fourier features in registers and never store Φ.

Products use three TF32 passes, which have the accuracy of float32. No sum is atomic, so results are reproducible.
"""

import threading
from typing import Any

import torch
import triton
import triton.language as tl

from bochner.serialization.file_format import FOURIER_PANEL_SIZE

_TILE_ROWS = 128
_SPAN_ROWS = 4096  # float32 sums run this long before they are added in float64
_MIN_DOT_SIZE = 16
_launch_lock = threading.Lock()  # Triton's interpreter patches global state


@triton.jit
def _load_rows(
    matrix: tl.tensor, indices: tl.tensor, is_valid: tl.tensor, width: tl.tensor, PADDED: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, PADDED)
    pointers = matrix + indices[:, None].to(tl.int64) * width + columns[None, :]
    return tl.load(pointers, mask=is_valid[:, None] & (columns[None, :] < width), other=0.0)


@triton.jit
def _compute_pairs(left: tl.tensor, right: tl.tensor, IS_CUDA: tl.constexpr) -> tl.tensor:
    """The cosines and sines of left rightᵀ cycles. Within half a cycle, the hardware's are accurate to 1e-6."""
    cycles = tl.dot(left, tl.trans(right), input_precision="tf32x3")
    radians = (cycles - tl.floor(cycles + 0.5)) * 6.283185307179586
    if IS_CUDA:
        cosines = tl.inline_asm_elementwise("cos.approx.ftz.f32 $0, $1;", "=f,f", [radians], tl.float32, True, 1)
        sines = tl.inline_asm_elementwise("sin.approx.ftz.f32 $0, $1;", "=f,f", [radians], tl.float32, True, 1)
    else:
        cosines, sines = tl.cos(radians), tl.sin(radians)
    return cosines, sines


@triton.jit
def _locate_panel(first: tl.tensor, pair_count: tl.tensor, PANEL: tl.constexpr) -> tl.tensor:
    """The frequency indices of a panel, which of them exist, and the feature indices of its cosines and sines."""
    pairs = first + tl.arange(0, PANEL)
    return pairs, pairs < pair_count, first + pairs, first + pairs + tl.minimum(PANEL, pair_count - first)


@triton.jit
def compute_scores_kernel(
    X: tl.tensor, frequencies: tl.tensor, weights: tl.tensor, out: tl.tensor,
    row_count: tl.tensor, pair_count: tl.tensor, column_count: tl.tensor, output_count: tl.tensor,
    COLUMNS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, PANEL: tl.constexpr, IS_CUDA: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    x = _load_rows(X, rows, rows < row_count, column_count, COLUMNS)
    total = tl.zeros((ROWS, PANEL if OUTPUTS == 1 else OUTPUTS), tl.float32)
    for first in range(0, pair_count, PANEL):
        pairs, exists, cosine_indices, sine_indices = _locate_panel(first, pair_count, PANEL)
        cosines, sines = _compute_pairs(x, _load_rows(frequencies, pairs, exists, column_count, COLUMNS), IS_CUDA)
        by_cosine = _load_rows(weights, cosine_indices, exists, output_count, OUTPUTS)
        by_sine = _load_rows(weights, sine_indices, exists, output_count, OUTPUTS)
        if OUTPUTS == 1:
            total += cosines * tl.trans(by_cosine) + sines * tl.trans(by_sine)
        else:
            total += tl.dot(cosines, by_cosine, input_precision="tf32x3")
            total += tl.dot(sines, by_sine, input_precision="tf32x3")
    scores = tl.sum(total, 1, keep_dims=True) if OUTPUTS == 1 else total
    outputs = tl.arange(0, OUTPUTS)[None, :]
    mask = (rows[:, None] < row_count) & (outputs < output_count)
    tl.store(out + rows[:, None].to(tl.int64) * output_count + outputs, scores, mask=mask)


@triton.jit
def compute_correlations_kernel(
    X: tl.tensor, frequencies: tl.tensor, errors: tl.tensor, out: tl.tensor,
    row_count: tl.tensor, pair_count: tl.tensor, column_count: tl.tensor, output_count: tl.tensor,
    COLUMNS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, PANEL: tl.constexpr, IS_CUDA: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:  # fmt: skip
    span = tl.program_id(1)
    pairs, exists, cosine_indices, sine_indices = _locate_panel(tl.program_id(0) * PANEL, pair_count, PANEL)
    panel = _load_rows(frequencies, pairs, exists, column_count, COLUMNS)
    by_cosine = tl.zeros((PANEL, ROWS if OUTPUTS == 1 else OUTPUTS), tl.float32)
    by_sine = tl.zeros_like(by_cosine)
    for first in range(span * SPAN, tl.minimum(row_count, (span + 1) * SPAN), ROWS):
        rows = first + tl.arange(0, ROWS)
        cosines, sines = _compute_pairs(panel, _load_rows(X, rows, rows < row_count, column_count, COLUMNS), IS_CUDA)
        own_errors = _load_rows(errors, rows, rows < row_count, output_count, OUTPUTS)
        if OUTPUTS == 1:
            by_cosine += cosines * tl.trans(own_errors)
            by_sine += sines * tl.trans(own_errors)
        else:
            by_cosine += tl.dot(cosines, own_errors, input_precision="tf32x3")
            by_sine += tl.dot(sines, own_errors, input_precision="tf32x3")
    cosine_sums = tl.sum(by_cosine, 1, keep_dims=True) if OUTPUTS == 1 else by_cosine
    sine_sums = tl.sum(by_sine, 1, keep_dims=True) if OUTPUTS == 1 else by_sine
    outputs = tl.arange(0, OUTPUTS)[None, :]
    target = out + span.to(tl.int64) * 2 * pair_count * output_count + outputs
    mask = exists[:, None] & (outputs < output_count)
    tl.store(target + cosine_indices[:, None] * output_count, cosine_sums, mask=mask)
    tl.store(target + sine_indices[:, None] * output_count, sine_sums, mask=mask)


def get_kernel_constants(column_count: int, output_count: int, is_cuda: bool) -> dict[str, Any]:
    return {
        "COLUMNS": max(_MIN_DOT_SIZE, triton.next_power_of_2(column_count)),
        "OUTPUTS": 1 if output_count == 1 else _MIN_DOT_SIZE,
        "ROWS": _TILE_ROWS,
        "PANEL": FOURIER_PANEL_SIZE,
        "IS_CUDA": is_cuda,
    }


def _launch_kernel(kernel: Any, X: Any, frequencies: Any, operand: Any, out: Any, **constants: int) -> None:
    sizes = len(X), len(frequencies), X.shape[1], operand.shape[1]
    constants |= get_kernel_constants(X.shape[1], operand.shape[1], X.is_cuda)
    with _launch_lock:
        kernel(
            X.contiguous(),
            frequencies.contiguous(),
            operand.contiguous(),
            out,
            *sizes,
            **constants,
            enable_fp_fusion=True,
        )


def compute_scores(X: Any, frequencies: Any, weights: Any) -> Any:
    """Φ weightsᵀ."""
    out = torch.empty((len(X), len(weights)), dtype=X.dtype, device=X.device)
    _launch_kernel(compute_scores_kernel[(triton.cdiv(len(X), _TILE_ROWS),)], X, frequencies, weights.T, out)
    return out


def compute_correlations(X: Any, frequencies: Any, errors: Any) -> Any:
    """errorsᵀ Φ, in float64."""
    grid = triton.cdiv(len(frequencies), FOURIER_PANEL_SIZE), triton.cdiv(len(X), _SPAN_ROWS)
    out = torch.empty((grid[1], 2 * len(frequencies), errors.shape[1]), dtype=X.dtype, device=X.device)
    _launch_kernel(compute_correlations_kernel[grid], X, frequencies, errors, out, SPAN=_SPAN_ROWS)
    return out.sum(0, dtype=torch.float64).T
