"""The kernel probability mass estimate (Suykens 2013): normalized degrees."""

import operator
from dataclasses import replace
from functools import partial

import numpy as np

from bochner.data.blocks import Block
from bochner.features.kernels import Kernel
from bochner.features.maps import FeatureLinearModel
from bochner.features.nystroem import EmpiricalKernelMap
from bochner.preprocessing.training_data import TrainingData, get_sample_weight
from bochner.solvers.spectral.config import PmfConfig
from bochner.solvers.spectral.eigen import DegreeNormalizer


def _sum_degrees(degree: FeatureLinearModel, block: Block) -> float:
    return float(get_sample_weight(block) @ degree(block.X)[:, 0].clip(0))


def fit_pmf(data: TrainingData, config: PmfConfig) -> tuple[Kernel, FeatureLinearModel]:
    kernel, rows = config.build_kernel(config.gamma, data, config.seed), data.encode_rows(np.float64)
    if config.features == "exact":
        block = rows.collect()
        degree = EmpiricalKernelMap(kernel, block.X).build_linear_model(get_sample_weight(block)[:, None], np.zeros(1))
    else:
        features = config.build_feature_map(kernel, data, config.seed)
        degree = DegreeNormalizer.from_training_data(data, features).relative_degree_model
    step = partial(_sum_degrees, degree)
    total = rows.map_reduce(step, operator.add, flops_per_row=degree.features.flops_per_row, title="Masses")
    return kernel, replace(degree, weights=degree.weights / total)
