"""The libraries that are timed, each behind an adapter module.

An adapter has a function `create_runners(problem, mode)`, which yields a Runner for each calling
convention and thread count that may be the fastest. A peer may compute in 16 or 32 bits in the
mode `int16`, and at any precision in `int8`. In training it computes in float32.
A training step must repack its weights, as it would after an optimizer update.

A runner's results are "y" (T, B, D·H), the final "h" and "c" if the problem has a state, and in
training "dx" and the gradient of each parameter under that parameter's name.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

from benchmarks.cases import INFERENCE_MODES, MODES, Mode
from benchmarks.problem import Problem
from benchmarks.timing import Runner, select_fastest
from benchmarks.verification import TOLERANCES, assert_results_close


@dataclass(frozen=True)
class Backend:
    name: str
    title: str
    adapter_name: str
    packages: tuple[str, ...]  # The first one is timed, and the others are its requirements.
    modes: tuple[Mode, ...] = MODES
    tolerance: float = 0.0  # Applies if it exceeds the mode's tolerance.

    def is_installed(self) -> bool:
        return all(find_spec(package) for package in self.packages)

    def get_version(self) -> str:
        return str(import_module(self.packages[0]).__version__).partition("-")[0]

    def create_fastest_runner(self, problem: Problem, mode: Mode) -> Runner:
        adapter = import_module(f"{__name__}.{self.adapter_name}")
        return select_fastest(list(adapter.create_runners(problem, mode)))


FASTLSTM = Backend("fastlstm", "fastlstm", "native", ("fastlstm",))
NUMPY = Backend(
    "numpy", "NumPy", "numpy_reference", ("numpy", "threadpoolctl"), ("inference", "training")
)
PYTORCH = Backend("torch", "PyTorch", "pytorch", ("torch",))
BACKENDS = (
    FASTLSTM,
    NUMPY,
    PYTORCH,
    Backend(
        "onnxruntime", "ONNX Runtime", "onnx_runtime", ("onnxruntime", "onnx"), INFERENCE_MODES
    ),
    Backend("openvino", "OpenVINO", "open_vino", ("openvino", "onnx"), INFERENCE_MODES),
)


def create_verified_runners(
    backends: Sequence[Backend], problem: Problem, mode: Mode
) -> list[Runner]:
    """Returns each backend's fastest runner. Raises if its results differ from the first one's."""
    runners = [backend.create_fastest_runner(problem, mode) for backend in backends]
    expected = runners[0].collect_results()
    for backend, runner in zip(backends[1:], runners[1:], strict=True):
        label = f"{problem.case.name}, {mode}, {backend.title} against {backends[0].title}"
        tolerance = max(TOLERANCES[mode], backend.tolerance)
        assert_results_close(runner.collect_results(), expected, tolerance, label)
    return runners
