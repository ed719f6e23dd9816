"""PyTorch: the layers of torch.nn, and for a single step also its cells."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType

import torch
from torch import Tensor
from torch.ao.quantization import quantize_dynamic
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from benchmarks.cases import TRAINING_MODES, Mode
from benchmarks.machine import get_candidate_thread_counts
from benchmarks.problem import Problem, State, join_state, split_state
from benchmarks.timing import Results, Runner

type Converter = Callable[[torch.nn.Module], torch.nn.Module]  # Applied after loading the weights


@dataclass(frozen=True)
class Model:
    """A module with its inputs in its fastest layout. Layout conversions are not timed."""

    forward: Callable[[], tuple[Tensor, State[Tensor]]]  # Returns y and the final state.
    x: Tensor
    dy: Tensor
    parameters: dict[str, Tensor]
    to_padded: Callable[[Tensor], Tensor]  # From the layout of x and y to (T, B, features)


def create_runners(problem: Problem, mode: Mode) -> Iterator[Runner]:
    training = mode in TRAINING_MODES
    models = _build_models(problem)
    if mode == "int8":
        models += _build_models(problem, _quantize_module)
    for thread_count in get_candidate_thread_counts():
        for model in models:
            yield create_runner(problem, model, thread_count, training=training)
    if mode in ("int16", "int8") and supports_bfloat16():
        for model in _build_models(problem):
            for thread_count in get_candidate_thread_counts():
                yield create_autocast_runner(problem, model, thread_count, training=False)


def supports_bfloat16() -> bool:
    """If False, torch.nn.LSTM raises under autocast."""
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _quantize_module(module: torch.nn.Module) -> torch.nn.Module:
    """quantize_dynamic converts only child modules, and leaves torch.nn.RNN in float32."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch.ao.quantization is deprecated.
        parent: torch.nn.Sequential = quantize_dynamic(torch.nn.Sequential(module))  # type: ignore[no-untyped-call]
    return parent[0]


def create_runner(problem: Problem, model: Model, thread_count: int, *, training: bool) -> Runner:
    settings = partial(apply_settings, thread_count, training=training)
    if not training:
        return Runner(
            model.forward,
            lambda: _convert_outputs(problem, model, *model.forward()),
            thread_count,
            settings,
        )
    leaves = [model.x.requires_grad_(), *model.parameters.values()]

    def run_training_step() -> tuple[Tensor, State[Tensor], Sequence[Tensor]]:
        y, final_state = model.forward()
        # Unlike backward(), autograd.grad does not accumulate into .grad.
        return y, final_state, torch.autograd.grad(y, leaves, model.dy)

    return Runner(
        run_training_step,
        lambda: _convert_outputs(problem, model, *run_training_step()),
        thread_count,
        settings,
    )


def create_autocast_runner(
    problem: Problem, model: Model, thread_count: int, *, training: bool
) -> Runner:
    """Runs under bfloat16 autocast, which caches the converted weights until its context exits."""
    autocast = torch.autocast("cpu", torch.bfloat16)
    if training:
        forward = autocast(model.forward)
        model = replace(model, forward=forward, dy=model.dy.to(forward()[0].dtype))
        return create_runner(problem, model, thread_count, training=True)

    @contextmanager
    def apply_autocast_settings() -> Iterator[None]:
        # Under torch.inference_mode, autocast would convert the weights in every call.
        with use_thread_count(thread_count), torch.no_grad(), autocast:
            yield

    runner = create_runner(problem, model, thread_count, training=False)
    return replace(runner, apply_settings=apply_autocast_settings)


@contextmanager
def use_thread_count(thread_count: int) -> Iterator[None]:
    """Restores the count on exit, because fastlstm shares PyTorch's OpenMP runtime."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@contextmanager
def apply_settings(thread_count: int, *, training: bool) -> Iterator[None]:
    with use_thread_count(thread_count), torch.inference_mode(not training):
        yield


def _build_models(problem: Problem, convert: Converter | None = None) -> list[Model]:
    case = problem.case
    models = [build_layer_model(problem, torch.nn, convert)]
    if case.step_count == case.layer_count == case.direction_count == 1:
        models.append(build_cell_model(problem, torch.nn, convert))
    return models


def build_layer_model(
    problem: Problem, package: ModuleType, convert: Converter | None = None
) -> Model:
    case = problem.case
    module = getattr(package, case.cell)(
        case.input_size, case.hidden_size, case.layer_count, bidirectional=case.bidirectional
    )
    weights = problem.layer.state_dict()
    module.load_state_dict({name: torch.tensor(weight) for name, weight in weights.items()})
    module = convert(module) if convert else module
    parameters = dict(module.named_parameters())
    x = torch.tensor(problem.x)
    dy = torch.tensor(problem.dy)
    state = join_state([torch.tensor(part) for part in problem.state.values()])
    lengths = case.make_lengths()
    if lengths is None:
        return Model(partial(module, x, state), x, dy, parameters, lambda padded: padded)

    pack = partial(pack_padded_sequence, lengths=torch.tensor(lengths), enforce_sorted=False)
    packed_x = pack(x)

    def forward() -> tuple[Tensor, State[Tensor]]:
        packed_y, final_state = module(packed_x, state)
        return packed_y.data, final_state

    def to_padded(data: Tensor) -> Tensor:
        return pad_packed_sequence(packed_x._replace(data=data), total_length=case.step_count)[0]

    return Model(forward, packed_x.data, pack(dy).data, parameters, to_padded)


def build_cell_model(
    problem: Problem, package: ModuleType, convert: Converter | None = None
) -> Model:
    case = problem.case
    module = getattr(package, f"{case.cell}Cell")(case.input_size, case.hidden_size)
    weights = problem.layer.state_dict()
    module.load_state_dict(
        {name.removesuffix("_l0"): torch.tensor(weight) for name, weight in weights.items()}
    )
    module = convert(module) if convert else module
    parameters = {f"{name}_l0": parameter for name, parameter in module.named_parameters()}
    x = torch.tensor(problem.x[0])
    dy = torch.tensor(problem.dy[0])
    state = join_state([torch.tensor(part[0]) for part in problem.state.values()])

    def forward() -> tuple[Tensor, State[Tensor]]:
        final_state = module(x, state)
        h = final_state[0] if isinstance(final_state, tuple) else final_state
        return h, final_state

    return Model(forward, x, dy, parameters, lambda step: step[None])


def _convert_outputs(
    problem: Problem,
    model: Model,
    y: Tensor,
    final_state: State[Tensor],
    gradients: Sequence[Tensor] = (),
) -> Results:
    tensors = {"y": model.to_padded(y)}
    for name, initial_part in problem.state.items():
        tensors[name] = split_state(final_state)[name].reshape(initial_part.shape)
    if gradients:
        tensors["dx"] = model.to_padded(gradients[0])
        tensors.update(zip(model.parameters, gradients[1:], strict=True))
    return {name: tensor.detach().float().numpy() for name, tensor in tensors.items()}
