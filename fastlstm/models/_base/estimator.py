"""The base class of the models: their settings, their network, and the call of the trainer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.random import Generator
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from fastlstm import GRU, LSTM, RNN, Recurrent, nn
from fastlstm._core.checks import scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.json_type import JsonObject
from fastlstm._core.saving.pickled_state import PickledState
from fastlstm._core.saving.saveable import Saveable
from fastlstm.models._base import serialization
from fastlstm.models._base.batches import Dataset, Split, make_shuffled_epoch
from fastlstm.models._base.training import MAX_INT32, Trainer, TrainingSettings

type RandomState = int | np.random.RandomState | None
type Pooling = Callable[[Recurrent], nn.Last | nn.Pooled] | None

CELLS = {"lstm": LSTM, "gru": GRU, "rnn": RNN}
MIN_INT16_HIDDEN_SIZE = 128  # Below it, quantizing costs about as much time as it saves.
_RESERVED_CELL_OPTIONS = frozenset(
    ["input_size", "hidden_size", "num_layers", "bidirectional", "batch_first", "precision", "seed"]
)


@dataclass(kw_only=True, repr=False, eq=False)
class Estimator(TrainingSettings, BaseEstimator, Saveable):  # type: ignore[misc]
    """The settings of all models, which docs/models.md explains."""

    cell: str = "lstm"
    cell_options: Mapping[str, object] | None = None
    hidden_size: int = 64
    num_layers: int = 1
    bidirectional: bool = False
    dropout: float = 0.0
    precision: Literal["auto", "int16", "int8"] | None = "auto"
    random_state: RandomState = None

    # The named tuples among the fitted attributes. A file can name no other class.
    _record_types: ClassVar[tuple[type, ...]] = ()

    @contextmanager
    def _start_fit(self) -> Iterator[Generator]:
        """Removes the fitted attributes, and restores them if the block raises."""
        self._validate_settings()
        rng = create_generator(self.random_state)
        previous_state = dict(vars(self))
        try:
            for name in filter(_is_fitted_name, previous_state):
                delattr(self, name)
            yield rng
        except BaseException as error:
            # KeyboardInterrupt keeps the new weights, unless it aborts a refit's first epoch.
            is_usable = "network_" in vars(self) and (
                self.history_["loss"] or "network_" not in previous_state
            )
            if not (isinstance(error, KeyboardInterrupt) and is_usable):
                self.__dict__.clear()
                self.__dict__.update(previous_state)
            raise

    def _is_reversed(self) -> bool:
        return isinstance(self.cell_options, Mapping) and bool(self.cell_options.get("reverse"))

    def _get_validation_fraction(self, validation_data: object) -> float:
        return self.validation_fraction if self.early_stopping and validation_data is None else 0

    def _build_network(
        self,
        input_size: int,
        output_size: int,
        rng: Generator,
        pooling: Pooling = None,
        vocabulary_size: int = 0,
    ) -> nn.Sequential:
        """An embedding if `vocabulary_size` is set, the recurrent layer, `pooling`, and a head."""
        dropout_rate = scalar_checks.validate_real("dropout", self.dropout, 0, 1)
        layer_seed, head_seed, embedding_seed = rng.integers(2**63, size=3)
        layer = self._build_recurrent_layer(input_size, dropout_rate, layer_seed)
        body = pooling(layer) if pooling else layer
        body_output_size = body(np.zeros((1, 1, input_size)))[0].shape[-1]
        head = nn.Linear(body_output_size, output_size, dtype=layer.dtype, seed=head_seed)
        dropout = [nn.Dropout(dropout_rate)] if dropout_rate else []
        if not vocabulary_size:
            return nn.Sequential(body, *dropout, head)
        embedding = nn.Embedding(
            vocabulary_size, input_size, dtype=layer.dtype, seed=embedding_seed
        )
        return nn.Sequential(embedding, *dropout, body, *dropout, head)

    def _build_recurrent_layer(self, input_size: int, dropout_rate: float, seed: int) -> Recurrent:
        cell_name = self.cell.lower() if isinstance(self.cell, str) else self.cell
        cell = CELLS[scalar_checks.validate_choice("cell", cell_name, list(CELLS))]
        options: Mapping[str, Any] = {} if self.cell_options is None else self.cell_options
        if not isinstance(options, Mapping):
            raise TypeError(
                f"cell_options is {options!r:.60}, expected a dict of the layer's options."
            )
        if reserved := sorted(_RESERVED_CELL_OPTIONS.intersection(options)):
            raise ValueError(
                f"cell_options has the reserved key {reserved[0]!r}, expected none of "
                f"{sorted(_RESERVED_CELL_OPTIONS)}: the model sets these options."
            )
        is_wide = self._get_count("hidden_size") >= MIN_INT16_HIDDEN_SIZE
        is_float32 = scalar_checks.validate_float_dtype(options.get("dtype")) == "float32"
        fastest_precision: Literal["int16"] | None = "int16" if is_wide and is_float32 else None
        layer: Recurrent = cell(
            input_size,
            self.hidden_size,
            self.num_layers,
            batch_first=True,
            bidirectional=self.bidirectional,
            precision=fastest_precision if self.precision == "auto" else self.precision,
            seed=seed,
            **{"dropout": 0.0 if self.num_layers == 1 else dropout_rate, **options},
        )
        return layer

    def _make_split(
        self, dataset: Dataset, is_training: Array, is_validation: Array, validation: Dataset | None
    ) -> Split:
        """`is_validation` selects the validation split only if `validation` is None."""
        layout, make_batch = dataset
        training = make_shuffled_epoch(np.flatnonzero(is_training), self.batch_size, make_batch)
        if validation is not None:
            batches = list(validation.layout.group_by_length())
            return Split(training, lambda: map(validation.make_batch, batches))
        if not is_validation.any():
            return Split(training)
        batches = list(layout.group_by_length(np.flatnonzero(is_validation)))
        combined = make_shuffled_epoch(np.arange(len(layout)), self.batch_size, make_batch)
        return Split(training, lambda: map(make_batch, batches), combined)

    def _train(self, network: nn.Sequential, split: Split, rng: Generator) -> dict[str, Array]:
        trainer = Trainer(network, split, self, rng)
        self.network_ = network
        self.history_ = trainer.history
        return trainer.run()

    def _serialize_state(self) -> tuple[JsonObject, dict[str, Array]]:
        check_is_fitted(self)
        settings = self.get_params(deep=False)
        if isinstance(self.random_state, np.random.RandomState):
            settings["random_state"] = None
        fitted = {name: value for name, value in vars(self).items() if _is_fitted_name(name)}
        encoder = serialization.Encoder(self._record_types)
        arguments = {
            "settings": encoder.encode_attributes(settings),
            "fitted": encoder.encode_attributes(fitted),
        }
        return arguments, encoder.tensors

    def _deserialize_state(self, arguments: JsonObject, tensors: dict[str, Array]) -> None:
        settings = serialization.decode_attributes(arguments["settings"], tensors)
        fitted = serialization.decode_attributes(arguments["fitted"], tensors)
        type(self).__init__(self, **settings)  # Rejects unknown settings
        if not isinstance(network := fitted.get("network_"), nn.Sequential):
            raise ValueError(
                f"network_ is {network!r:.60}, expected the Sequential of a fitted model."
            )
        if invalid_names := [name for name in fitted if not _is_fitted_name(name)]:
            raise ValueError(
                f"a fitted attribute is named {invalid_names[0]!r:.60}, expected a public name "
                "with a trailing underscore."
            )
        self.__dict__.clear()
        self.__setstate__(settings | fitted)

    def __getstate__(self) -> PickledState:
        return {
            name: serialization.unwrap_records(value, self._record_types)
            for name, value in super().__getstate__().items()
        }

    def __setstate__(self, state: PickledState) -> None:
        from fastlstm._migration.models import upgrade_state

        attributes = upgrade_state(type(self), state)
        for name, value in attributes.items():
            attributes[name] = serialization.wrap_records(value, self._record_types)
        super().__setstate__(attributes)


def _is_fitted_name(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def unpack_validation_data[Item](validation_data: Sequence[Item]) -> tuple[Item, Item]:
    if not isinstance(validation_data, tuple | list):
        type_name = type(validation_data).__name__
        raise TypeError(f"validation_data is a {type_name}, expected the tuple (X, y).")
    if len(validation_data) != 2:
        raise TypeError(f"validation_data has length {len(validation_data)}, expected 2: (X, y).")
    X, y = validation_data
    return X, y


def create_generator(random_state: RandomState) -> Generator:
    try:
        return np.random.default_rng(check_random_state(random_state).randint(MAX_INT32))
    except ValueError as error:
        raise ValueError(
            f"random_state is {random_state!r:.60}, expected None, an integer from 0 to 2**32 - 1 "
            "or a numpy.random.RandomState."
        ) from error
