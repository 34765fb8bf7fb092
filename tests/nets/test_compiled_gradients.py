"""The compiled passes give the gradient that the layers give one by one."""

from dataclasses import replace

import numpy as np
import pytest

from bochner.nets.compiled_gradients import CompiledBackpropagation, create_backpropagation
from bochner.nets.embeddings import Embeddings
from bochner.nets.gradients import Backpropagation, Dropout
from bochner.nets.layers import FourierLayer, InputLayer
from bochner.nets.network import NeuralNetwork


@pytest.mark.parametrize("row_count", [1, 50])
@pytest.mark.parametrize("frozen_count", [0, 2])
@pytest.mark.parametrize("embeddings", [None, Embeddings((4, 6), ()), Embeddings((), (5,)), Embeddings((6,), (5, 5))])
def test_compiled_passes_equal_the_layers(embeddings, frozen_count, row_count):
    rng = np.random.default_rng(0)
    positions = rng.integers(0, 4, (50, embeddings.input_count if embeddings else 0))
    X = np.column_stack([rng.standard_normal((50, 3)), positions])
    inputs = replace(InputLayer.from_columns(3, np.array([0]), 2), embeddings=embeddings, compressed_columns=(1,))
    network = NeuralNetwork.create_constant(inputs, np.zeros(2), np.float64)
    for width in (10, 70, 6):
        network = network.append_block(FourierLayer.draw(80, width, 1, rng, float), X, np.ones(50), np.zeros(2), rng)
    parameters = network.parameters + 0.2 * rng.standard_normal(len(network.parameters))

    def compute_gradients(propagation):
        dropout = Dropout(0.2, 0.3, seeds=(5, 6, 7, 8))
        scores, shard = propagation.compute_shard(0, X[:row_count], np.copy, dropout), propagation.shards[0]
        by_embedding = shard.embeddings if embeddings and not frozen_count else ()
        return [scores, *shard.matrices[frozen_count:], *by_embedding]

    compiled, layered = (
        create(network, parameters, 4096, 1, frozen_count) for create in (create_backpropagation, Backpropagation)
    )
    assert isinstance(compiled, CompiledBackpropagation)
    for actual, expected in zip(compute_gradients(compiled), compute_gradients(layered), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-10)
