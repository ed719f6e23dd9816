"""Packages from PyPI that are built on torch.nn.LSTM, with their default networks."""

import copy
import logging
import os
import runpy
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch

import fastlstm.torch
from benchmarks.command_line import get_test_data_directory
from benchmarks.programs.job import BASELINE, PRECISIONS, Job, create_runner
from benchmarks.timing import Runner
from fastlstm._core.extras import require_extra
from fastlstm.torch._dispatcher import ON_ENGINE, observers

# Resemblyzer imports webrtcvad, which fails on its import of pkg_resources, a module that
# setuptools no longer has. Only the audio preprocessing, which is not timed, calls webrtcvad.
sys.modules["webrtcvad"] = ModuleType("webrtcvad")

with require_extra("programs"):
    from neuralforecast import NeuralForecast
    from neuralforecast.models import LSTM
    from pytorch_forecasting import DeepAR, TimeSeriesDataSet
    from resemblyzer import VoiceEncoder
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env

PPO_EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "recurrent_ppo.py"
NO_LOGGING_OPTIONS = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
CONTEXT_LENGTH = 96
HORIZON = 24


def _assert_no_fallback(call: Callable[[], object]) -> None:
    outcomes: set[str] = set()
    observers.append(outcomes.add)
    with fastlstm.torch.enable():
        call()
    observers.remove(outcomes.add)
    if outcomes != {ON_ENGINE}:
        raise RuntimeError(f"The routing outcomes are {outcomes}, expected only {ON_ENGINE!r}.")


def _create_enable_runners(call: Callable[[], object]) -> dict[str, Runner]:
    _assert_no_fallback(call)
    runners = {BASELINE: create_runner(call)}
    for variant, precision in PRECISIONS.items():
        runners[variant] = create_runner(call, partial(fastlstm.torch.enable, precision))
    return runners


def _create_inference_job(name: str, model: torch.nn.Module, x: object) -> Job:
    """The variant float32 uses `enable`, and int16 and int8 use `quantize`."""

    def run_inference(model: torch.nn.Module) -> torch.Tensor:
        with torch.inference_mode():
            return torch.as_tensor(model(x))

    runners = _create_enable_runners(partial(run_inference, model.eval()))
    for precision in ("int16", "int8"):
        quantized_model = fastlstm.torch.quantize(copy.deepcopy(model), precision)
        runners[precision] = create_runner(partial(run_inference, quantized_model))
    return Job(name, "inference", runners)


def _create_recurrent_ppo_job() -> Job:
    def create_training_call(policy: object) -> Callable[[], None]:
        agent = RecurrentPPO(policy, make_vec_env("CartPole-v1", 4, seed=0), seed=0)

        def train_agent() -> None:
            agent.learn(512)

        return train_agent

    fast_policy = runpy.run_path(str(PPO_EXAMPLE_PATH))["FastPolicy"]
    runners = _create_enable_runners(create_training_call("MlpLstmPolicy"))
    runners["reset="] = create_runner(create_training_call(fast_policy))
    return Job("sb3-contrib, RecurrentPPO", "training", runners)


def _create_neuralforecast_training_job(series: pd.Series) -> Job:
    frame = pd.DataFrame({"unique_id": 0, "ds": np.arange(len(series)), "y": series})

    def fit_model() -> None:
        # The default, num_lr_decays=-1, passes StepLR a float step_size, which PyTorch rejects.
        # A single decay comes after the last step, so the learning rate is constant either way.
        model = LSTM(
            h=HORIZON,
            input_size=CONTEXT_LENGTH,
            max_steps=20,
            num_lr_decays=1,
            **NO_LOGGING_OPTIONS,
        )
        NeuralForecast([model], freq=1).fit(frame)

    return Job("neuralforecast, LSTM", "training", _create_enable_runners(fit_model))


def _create_neuralforecast_inference_job(series: pd.Series) -> Job:
    model = LSTM(h=HORIZON, input_size=CONTEXT_LENGTH)
    standardized = (series - series.mean()) / series.std()
    values = torch.tensor(standardized.to_numpy(), dtype=torch.float32)
    windows = values.unfold(0, CONTEXT_LENGTH, HORIZON)[: model.inference_windows_batch_size]
    unused_inputs = dict.fromkeys(["insample_mask", "futr_exog", "hist_exog", "stat_exog"])
    inputs = {"insample_y": windows[..., None].contiguous(), **unused_inputs}
    return _create_inference_job("neuralforecast, LSTM", model, inputs)


def _create_deep_ar_job(series: pd.Series) -> Job:
    frame = pd.DataFrame({"id": 0, "time": np.arange(len(series)), "y": series})
    dataset = TimeSeriesDataSet(
        frame,
        "time",
        "y",
        ["id"],
        time_varying_unknown_reals=["y"],
        max_encoder_length=CONTEXT_LENGTH,
        max_prediction_length=HORIZON,
    )
    model = DeepAR.from_dataset(dataset)
    x, targets = next(iter(dataset.to_dataloader(batch_size=64)))
    optimizer = torch.optim.Adam(model.parameters())

    def run_training_step() -> None:
        optimizer.zero_grad()
        model.loss(model(x)["prediction"], targets).backward()
        optimizer.step()

    return Job("pytorch-forecasting, DeepAR", "training", _create_enable_runners(run_training_step))


def _create_resemblyzer_job(data_directory: Path) -> Job:
    spectrograms = torch.tensor(np.load(data_directory / "librispeech_mel.npz")["x"])
    # The package's checkpoint has the legacy format, which torch.load rejects by default.
    with patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
        encoder = VoiceEncoder("cpu", verbose=False)
    return _create_inference_job("Resemblyzer", encoder, spectrograms.swapaxes(0, 1).contiguous())


def generate_jobs() -> Iterator[Job]:
    warnings.simplefilter("ignore")
    logging.disable()
    data_directory = get_test_data_directory() / "data"
    series = pd.read_csv(data_directory / "beijing_pm25.csv")["pm2.5"]
    series = series.interpolate(limit_direction="both")
    yield _create_recurrent_ppo_job()
    yield _create_neuralforecast_training_job(series)
    yield _create_neuralforecast_inference_job(series)
    yield _create_deep_ar_job(series)
    yield _create_resemblyzer_job(data_directory)
