"""The network, batches and training step of a fastlstm model, reimplemented in PyTorch."""

from collections.abc import Callable
from typing import NamedTuple, NoReturn
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import clone
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fastlstm
from fastlstm import nn
from fastlstm.models._base.batches import Batch, Split
from fastlstm.models._base.estimator import Estimator

type LstmState = tuple[Tensor, Tensor]


class TensorBatch(NamedTuple):
    x: Tensor
    targets: Tensor
    lengths: Tensor | None
    weights: Tensor | None
    keeps_state: bool


class TrainingInterceptedError(Exception):
    """Aborts a fit at the start of training. Its arguments are the network and the batches."""


class TorchNetwork(torch.nn.Module):
    """A copy, with the same weights, of an nn.Sequential that contains one LSTM."""

    def __init__(self, network: nn.Sequential) -> None:
        super().__init__()
        self.source_layers = list(network)
        self.layers = torch.nn.ModuleList(map(_convert_layer, network))
        weights = network.state_dict()
        self.layers.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})

    def forward(
        self, x: Tensor, state: LstmState | None, lengths: Tensor | None
    ) -> tuple[Tensor, LstmState | None]:
        for layer, source_layer in zip(self.layers, self.source_layers, strict=True):
            if isinstance(layer, torch.nn.LSTM):
                y, state = _run_lstm(layer, x, state, lengths)
                x = _pool_outputs(source_layer, y, state[0], lengths)
            else:
                x = layer(x)
        return x, state


def _run_lstm(
    lstm: torch.nn.LSTM, x: Tensor, state: LstmState | None, lengths: Tensor | None
) -> tuple[Tensor, LstmState]:
    if lengths is None:
        y, final_state = lstm(x, state)
        return y, final_state
    packed_x = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    packed_y, final_state = lstm(packed_x, state)
    return pad_packed_sequence(packed_y, batch_first=True)[0], final_state


def _pool_outputs(source_layer: object, y: Tensor, h: Tensor, lengths: Tensor | None) -> Tensor:
    if isinstance(source_layer, nn.Last):
        return torch.cat(list(h), -1)
    if isinstance(source_layer, nn.Pooled):
        features = [*h, y.mean(1) if lengths is None else y.sum(1) / lengths[:, None]]
        if source_layer.maximum:
            features.append(y.amax(1))
        return torch.cat(features, -1)
    return y


def _convert_layer(layer: object) -> torch.nn.Module:
    if isinstance(layer, nn.Embedding):
        return torch.nn.Embedding(layer.num_embeddings, layer.embedding_dim)
    if isinstance(layer, nn.Linear):
        return torch.nn.Linear(layer.in_features, layer.out_features)
    if isinstance(layer, nn.Dropout):
        return torch.nn.Dropout(layer.p)
    lstm = layer.layer if isinstance(layer, nn.Last | nn.Pooled) else layer
    assert isinstance(lstm, fastlstm.LSTM)
    return torch.nn.LSTM(**lstm.config.get_arguments())


def _compute_loss(y: Tensor, batch: TensorBatch) -> Tensor:
    if not batch.targets.is_floating_point():
        return functional.cross_entropy(y.flatten(0, -2), batch.targets.flatten(), ignore_index=-1)
    assert batch.weights is not None
    weights = batch.weights * ~batch.targets.isnan()
    squared_errors = (y - batch.targets.nan_to_num()).square()
    return (weights * squared_errors).sum() / weights.sum() * batch.weights.mean()


def _convert_array(array: NDArray[np.generic]) -> Tensor:
    dtype = torch.float32 if array.dtype.kind == "f" else torch.int64
    return torch.tensor(np.ascontiguousarray(array), dtype=dtype)


def _convert_batch(batch: Batch) -> TensorBatch:
    return TensorBatch(
        _convert_array(batch.x),
        _convert_array(batch.targets),
        None if batch.lengths is None else _convert_array(batch.lengths),
        None if batch.weights is None else _convert_array(batch.weights),
        batch.keeps_state,
    )


def _capture_training_inputs(
    model: Estimator, data: tuple[object, ...]
) -> tuple[nn.Sequential, list[TensorBatch]]:
    """Returns the float32 network and the batches of one epoch that `model.fit(*data)` builds."""

    def intercept_training(
        network: nn.Sequential, split: Split, rng: np.random.Generator
    ) -> NoReturn:
        batches = list(map(_convert_batch, split.training.generate_batches(rng)))
        raise TrainingInterceptedError(network, batches)

    try:
        with patch.object(type(model), "_train", side_effect=intercept_training):
            clone(model).set_params(precision=None).fit(*data)
    except TrainingInterceptedError as interception:
        network, batches = interception.args
        return network, batches
    raise RuntimeError(f"{type(model).__name__}.fit returned without calling _train.")


def create_epoch_function(model: Estimator, data: tuple[object, ...]) -> Callable[[], float]:
    """Returns a function that trains one epoch on prebuilt batches and returns the mean loss."""
    network, batches = _capture_training_inputs(model, data)
    torch_network = TorchNetwork(network)

    first_batch = batches[0]
    expected = network(first_batch.x, lengths=first_batch.lengths)[0]
    actual = torch_network.eval()(first_batch.x, None, first_batch.lengths)[0].detach()
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    torch_network.train()
    optimizer = torch.optim.AdamW(
        torch_network.parameters(), model.learning_rate, weight_decay=model.weight_decay, fused=True
    )
    max_norm = model.clip_norm
    assert max_norm is not None

    def train_epoch() -> float:
        state = None
        loss_sum = 0.0
        for batch in batches:
            y, state = torch_network(batch.x, state if batch.keeps_state else None, batch.lengths)
            state = tuple(part.detach() for part in state)
            loss = _compute_loss(y, batch)
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            torch.nn.utils.clip_grad_norm_(torch_network.parameters(), max_norm)
            optimizer.step()
            loss_sum += loss.item()
        return loss_sum / len(batches)

    return train_epoch
