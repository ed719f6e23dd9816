"""The private extension of fastlstm. Only `fastlstm._core.native` calls its layers and streams.

A method named try_* returns None, and changes nothing, if an argument needs converting.
"""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, TypedDict, overload, type_check_only

from numpy.typing import NDArray

type _Array = NDArray[Any]
type _State[Part] = Part | tuple[Part, Part]
# The int16 integers, the scale of each row, the bit count, and the smoothing scale of each column
type _QuantizedMatrix = tuple[_Array, _Array, int, _Array | None]

@type_check_only
class _LastCall(TypedDict):
    threads: int
    split: str
    crowded: bool

def get_available_isas() -> list[str]: ...
def get_l2_cache_bytes() -> int: ...
def has_openmp() -> bool: ...
def get_usable_thread_count() -> int: ...
def set_requested_thread_count(threads: int, /) -> None: ...
def set_torch_parallel_api(parallel_for: int, get_num_threads: int, /) -> None:
    """For a build without OpenMP. It takes the addresses of these C functions of PyTorch."""

def set_core_quota(cores: int, /) -> None: ...
def set_core_count_override(cores: int, /) -> None:
    """For tests: plans for this many cores, with no cost for threads. 0 removes the override."""

def get_last_plan() -> _LastCall:
    """How this thread's latest call of a layer was partitioned among threads."""

def free_idle_memory() -> None: ...

XLA_FORWARD: object  # Capsules of the handlers in csrc/jax
XLA_BACKWARD: object
MIN_TOKENS_TO_QUANTIZE: int  # With weights that may change, shorter calls stay in float32.
INT16_BLOCK_SIZE: int  # An int32 accumulator sums this many int16 products.
MAX_INT16_BLOCK_NORM: int  # Blocks with at most this L2 norm cannot overflow the accumulator.

def get_max_quantized_value(bits: int, /) -> int: ...
def compute_min_int8_scales(matrix: _Array, /) -> _Array:
    """The smallest scale of each row with which its int8 GEMM is exact on every ISA."""

def should_quantize(k: int, n: int, /) -> bool: ...
def get_max_relative_error(bits: int, /) -> float: ...
def get_quantization_tolerance(bits: int, /) -> float:
    """The RMS error that quantizing one operand of a GEMM may add to the pre-activations."""

class SequenceLayout(Enum):
    """How the axes of a caller's tensors relate to those that the layer's configuration gives."""

    PADDED = 0  # They are the same.
    BATCH_FIRST = 1  # The first two axes are swapped. Results are time-major in memory.
    ONE_STEP = 2  # Sequences have no time axis, states have no layer axis, and y is None.
    CONCATENATED = 3  # Sequences are (sum of lengths, width): one sequence after the other.

class ArrayFormat:
    """How a call reads its arguments and allocates its results: by default, as NumPy arrays.

    Tensors are read through DLPack's C exchange interface. That gives only an address, so a tensor
    must hold its values in its own memory. `allocate` takes a shape and strides, and returns a
    tensor of the layer's dtype. `mask` and `reset` are always arrays, with the configured axes.
    """

    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__[Tensor](
        self,
        layout: SequenceLayout,
        tensor_type: type[Tensor],
        allocate: Callable[[tuple[int, ...], tuple[int, ...]], Tensor],
    ) -> None: ...

class Cell(Enum):
    LSTM = 0
    GRU = 1
    RNN = 2

class Precision(Enum):
    FULL = 0
    INT16 = 1
    INT8 = 2

class Peephole(Enum):
    NONE = 0
    DIAGONAL = 1
    FULL = 2

class ActivationKind(Enum):
    IDENTITY = 0
    SIGMOID = 1
    TANH = 2
    RELU = 3
    AFFINE = 4
    LEAKY_RELU = 5
    THRESHOLDED_RELU = 6
    SCALED_TANH = 7
    HARD_SIGMOID = 8
    ELU = 9
    SOFTSIGN = 10
    SOFTPLUS = 11

class Activation:
    def __init__(self, kind: ActivationKind, alpha: float, beta: float) -> None: ...

class Config:
    """The C++ struct of fastlstm/engine.h. Without activations, the cell has its default ones."""

    cell: Cell
    input_size: int
    hidden_size: int
    num_layers: int
    bias: bool
    bidirectional: bool
    reverse: bool
    dropout: float
    recurrent_dropout: float
    zoneout: float
    gate_clip: float
    layer_norm: bool
    precision: Precision
    proj_size: int
    input_gate: bool
    forget_gate: bool
    output_gate: bool
    coupled: bool
    peephole: Peephole
    cell_clip: float
    reset_after: bool
    gate_masks: bool
    def append_activation(self, activation: Activation, /) -> None: ...

class Layer:
    def __init__(
        self, config: Config, *, isa: str, is_float64: bool, batch_first: bool
    ) -> None: ...
    def get_parameter_shapes(self) -> dict[str, tuple[int, ...]]: ...
    def get_tape_size(self, training: bool) -> tuple[int, int, int, int]:
        """The fields of native.TapeSize."""
    def get_tape_length(
        self, token_count: int, batch_size: int, training: bool, keeps_x: bool
    ) -> int: ...
    def allocate_tape(
        self, token_count: int, batch_size: int, training: bool, keeps_x: bool
    ) -> _Array: ...
    def encode_config(self) -> list[float]:
        """The configuration encoded as floats for the XLA FFI handlers."""
    def bind[Tensor](
        self,
        parameters: Sequence[Tensor | _QuantizedMatrix],
        may_change: bool,
        array_format: ArrayFormat,
    ) -> Weights:
        """Takes a list of contiguous parameters, and keeps the addresses that they have now.

        Unless they may change, they are packed only once.
        """

class Weights:
    """At run time, a union of one class for each dtype. `recording` is a native.Recording."""

    def try_infer(
        self,
        x: object,
        state: object,
        lengths: object,
        mask: object,
        reset: object,
        return_sequences: object,
    ) -> tuple[_Array, _State[_Array]] | None: ...
    def infer[Tensor](
        self,
        array_format: ArrayFormat,
        x: Tensor,
        state: object,
        lengths: _Array | None,
        mask: _Array | None,
        reset: _Array | None,
        return_sequences: bool,
    ) -> tuple[Tensor, _State[Tensor]]: ...
    def forward[Tensor](
        self, array_format: ArrayFormat, x: Tensor, state: object, recording: object
    ) -> tuple[Tensor, _State[Tensor]]: ...
    def backward[Tensor](
        self,
        array_format: ArrayFormat,
        recording: object,
        dy: Tensor | None,
        dstate: object,
        input_gradient: bool,
        step_norms: bool,
    ) -> tuple[Tensor | None, _State[Tensor], list[Tensor], _Array]:
        """Returns the gradients of x, the state and the parameters, and any step norms."""
    def read_tape(self, recording: object, layer_index: int, letter: str) -> _Array: ...

def create_stream(weights: Weights, batch_size: int, /) -> Stream: ...

@type_check_only
class Stream:
    def try_step(self, weights: Weights, x: object, rows: object, out: object) -> _Array | None: ...
    def try_advance(
        self,
        weights: Weights,
        x: object,
        rows: object,
        out: object,
        lengths: object,
        mask: object,
        reset: object,
    ) -> _Array | None: ...
    def reset(self, rows: _Array | None, /) -> None: ...
    def get_state(self) -> _State[_Array]: ...
    def set_state(self, state: _State[_Array] | None, /) -> None: ...
    def get_capsule(self, weights: Weights, /) -> object: ...

def create_linear(isa: str, weight: _Array, bias: _Array | None, /) -> Linear: ...

class Linear:
    """At run time, a union of one class for each dtype."""

    def forward(self, x: _Array, /) -> _Array: ...
    def backward(
        self, x: _Array, dy: _Array, input_gradient: bool, /
    ) -> tuple[_Array | None, _Array, _Array | None]:
        """Returns the gradients of x, the weight and the bias."""

def activate(
    isa: str, activation: Activation, flat: _Array, with_derivatives: bool, /
) -> tuple[_Array, _Array | None]: ...
def cross_entropy(
    isa: str, logits: _Array, targets: _Array, weights: _Array, /
) -> tuple[_Array, _Array]:
    """Each row's weighted loss, and its gradient. An int64 target out of range is skipped."""

def adam(
    isa: str,
    parameter: _Array,
    gradient: _Array,
    mean: _Array,
    square: _Array,
    beta1: float,
    beta2: float,
    rate: float,
    epsilon: float,
    decay_factor: float,
    /,
) -> _Array:
    """Updates the flat `mean` and `square`, and returns the new parameter."""

def compute_squared_norm(isa: str, flat: _Array, /) -> float: ...
def sum_by_label(isa: str, rows: _Array, labels: _Array, label_count: int, /) -> _Array:
    """Row n of the result is the sum of the rows whose int64 label is n."""
