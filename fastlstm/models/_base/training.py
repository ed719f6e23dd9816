"""The training loop of all models.

It trains at a constant learning rate until early stopping, restores the best weights, and
anneals: the learning rate decays linearly to zero over a third as many additional epochs.
"""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from fastlstm import nn
from fastlstm._core.checks import scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm.models._base.batches import Epoch, Split
from fastlstm.models._base.losses import compute_loss, compute_mean_loss


class Duration(NamedTuple):
    """A minimum of epochs and of updates, since a small dataset has few updates per epoch."""

    epoch_count: int
    update_count: int


MAX_DURATION = Duration(40, 4000)
UNVALIDATED_DURATION = Duration(10, 600)
DEFAULT_PATIENCE = Duration(3, 300)
# A validation loss has improved if it is below IMPROVEMENT_RATIO * previous - MIN_DELTA.
IMPROVEMENT_RATIO = 0.995
MIN_DELTA = 1e-4  # The loss of an untrained network is about 1.
DIVERGENCE_RATIO = 20  # Of an epoch's loss to that of a network whose outputs are zero
PROGRESS_DELAY_SECONDS = 2  # A shorter fit shows no progress bar.
MAX_INT32 = 2**31 - 1


@dataclass(kw_only=True, repr=False, eq=False)
class TrainingSettings:
    """The settings of a model that control its training. docs/models.md explains them."""

    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float = 0.005
    weight_decay: float = 0.01
    clip_norm: float | None = 1.0
    early_stopping: bool = True
    validation_fraction: float = 0.15
    patience: int | None = None
    verbose: bool | None = None

    _min_updates = 800  # At the constant rate. Long-range tasks start on a plateau.
    _min_annealing_updates = 50  # A subclass's larger value applies only if patience is None.

    def _validate_settings(self) -> None:
        for name in ("epochs", "batch_size", "patience"):
            self._get_optional_count(name)
        scalar_checks.validate_positive("learning_rate", self.learning_rate)
        scalar_checks.validate_bool("early_stopping", self.early_stopping)
        if self.clip_norm is not None:
            scalar_checks.validate_positive("clip_norm", self.clip_norm)
        if scalar_checks.validate_real("validation_fraction", self.validation_fraction, 0, 1) == 1:
            raise ValueError(
                "validation_fraction is 1, expected less than 1: the training split would be empty."
            )

    def _get_count(self, name: str) -> int:
        """Returns the setting `name`, which must be a positive integer."""
        return scalar_checks.validate_integer(name, getattr(self, name), 1, MAX_INT32)

    def _get_optional_count(self, name: str) -> int | None:
        return None if getattr(self, name) is None else self._get_count(name)


class Trainer:
    def __init__(
        self,
        network: nn.Sequential,
        split: Split,
        settings: TrainingSettings,
        rng: np.random.Generator,
    ) -> None:
        self.history: dict[str, list[float]] = {"loss": [], "validation_loss": []}
        self._network = network
        self._split = split
        self._settings = settings
        self._rng = rng
        self._optimizer = nn.Adam(network, weight_decay=settings.weight_decay)
        has_validation = split.generate_validation_batches is not None
        self._stops_early = settings.early_stopping and has_validation
        self._best_loss = math.inf
        self._best_epoch = 0
        self._best_weights: dict[str, Array] = {}
        self._progress_bar: tqdm | None = None

    def run(self) -> dict[str, Array]:
        """Trains the network in place. KeyboardInterrupt restores the best weights.

        Returns the last weights that were not trained on the validation split.
        """
        self._progress_bar = _create_progress_bar(self._settings.verbose)
        params = self._network.params
        try:
            annealing_epoch_count = self._train_at_constant_rate()
            params.set_unchecked(self._best_weights)
            weights_before_annealing = params.snapshot.arrays
            self._anneal_learning_rate(annealing_epoch_count)
        finally:
            if self._progress_bar is not None:
                self._progress_bar.close()
            params.set_unchecked(self._best_weights)
        return weights_before_annealing if self._split.combined else params.snapshot.arrays

    def _train_at_constant_rate(self) -> int:
        """Returns the number of epochs to anneal for."""
        settings = self._settings
        default_duration = MAX_DURATION if self._stops_early else UNVALIDATED_DURATION
        max_epoch_count = int(settings.epochs or self._count_epochs(default_duration))
        if settings.patience is None:
            patience_epoch_count = self._count_epochs(DEFAULT_PATIENCE)
            min_epoch_count = self._count_epochs(Duration(1, settings._min_updates))
            min_annealing_updates = settings._min_annealing_updates
        else:
            patience_epoch_count = int(settings.patience)
            min_epoch_count = 0
            min_annealing_updates = TrainingSettings._min_annealing_updates

        constant_rate_epoch_count = max_epoch_count * 3 // 4
        improved_loss = math.inf
        improved_epoch = 0
        for epoch in range(1, constant_rate_epoch_count + 1):
            self._train_epoch(self._split.training, repeat(1.0))
            loss = self._run_validation()
            if loss < IMPROVEMENT_RATIO * improved_loss - MIN_DELTA:
                improved_loss = loss
                improved_epoch = epoch
            if self._stops_early and epoch >= max(
                improved_epoch + patience_epoch_count, min_epoch_count
            ):
                annealing = Duration(math.ceil(self._best_epoch / 3), min_annealing_updates)
                return min(self._count_epochs(annealing), max_epoch_count - epoch)
        return max_epoch_count - constant_rate_epoch_count

    def _anneal_learning_rate(self, epoch_count: int) -> None:
        combined = self._split.combined
        data = combined or self._split.training
        rate_factors = iter(np.linspace(1, 0, epoch_count * data.update_count, endpoint=False))
        for _ in range(epoch_count):
            self._train_epoch(data, rate_factors)
            if combined is None:
                self._run_validation()
        if combined is not None:
            self._best_weights = {}

    def _count_epochs(self, duration: Duration) -> int:
        updates_per_epoch = self._split.training.update_count
        return max(duration.epoch_count, math.ceil(duration.update_count / updates_per_epoch))

    def _train_epoch(self, data: Epoch, rate_factors: Iterator[float]) -> None:
        network = self._network
        state = None
        loss_sum = 0.0
        baseline_loss_sum = 0.0
        target_count = 0
        for batch in data.generate_batches(self._rng):
            state = state if batch.keeps_state else None
            seed = self._rng.bit_generator.random_raw()
            y, state, tape = network.forward(batch.x, state, lengths=batch.lengths, seed=seed)
            loss = compute_loss(y, batch)
            grads = network.backward(tape, loss.gradient, input_gradient=False)
            del tape  # The next batch reuses its memory.
            norm = nn.clip_grad_norm(grads, self._settings.clip_norm or sys.float_info.max)
            if not math.isfinite(loss.mean + norm):
                raise self._make_divergence_error(
                    f"the loss is {loss.mean:.3g} and the gradient norm is {norm:.3g}, "
                    "expected finite values"
                )
            self._optimizer.lr = self._settings.learning_rate * next(rate_factors)
            self._optimizer.step(grads)

            # An outlier among the targets makes every loss large, also that of zero outputs.
            baseline_loss = compute_loss(0 * y, batch).mean if loss.mean > DIVERGENCE_RATIO else 1
            baseline_loss_sum += max(baseline_loss, 1) * loss.target_count
            loss_sum += loss.mean * loss.target_count
            target_count += loss.target_count
            if self._progress_bar is not None:
                self._progress_bar.update()

        mean_loss = loss_sum / max(target_count, 1)
        if loss_sum > DIVERGENCE_RATIO * baseline_loss_sum:
            max_loss = DIVERGENCE_RATIO * baseline_loss_sum / max(target_count, 1)
            raise self._make_divergence_error(
                f"the loss is {mean_loss:.3g}, expected at most {max_loss:.3g}"
            )
        self.history["loss"].append(mean_loss)
        if self._progress_bar is not None:
            latest_losses = {name: losses[-1] for name, losses in self.history.items() if losses}
            self._progress_bar.set_postfix(
                epoch=len(self.history["loss"]), **latest_losses, refresh=False
            )

    def _run_validation(self) -> float:
        if self._split.generate_validation_batches is None:
            return math.inf
        loss = compute_mean_loss(self._network, self._split.generate_validation_batches())
        self.history["validation_loss"].append(loss)
        if self._stops_early and loss < self._best_loss:
            self._best_loss = loss
            self._best_epoch = len(self.history["loss"])
            self._best_weights = self._network.params.snapshot.arrays  # Immutable
        return loss

    def _make_divergence_error(self, reason: str) -> ValueError:
        return ValueError(
            f"Training diverged in epoch {len(self.history['loss']) + 1}: {reason}. Lower "
            f"learning_rate (now {self._settings.learning_rate:g}) or clip_norm (now "
            f"{self._settings.clip_norm}), or use a cell with bounded activations."
        )


def _create_progress_bar(verbose: bool | None) -> tqdm | None:
    is_interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (is_interactive if verbose is None else verbose):
        return None  # Even a disabled bar would start a thread.
    return tqdm(desc="Training", unit=" updates", delay=0 if verbose else PROGRESS_DELAY_SECONDS)
