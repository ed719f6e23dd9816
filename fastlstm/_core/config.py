"""The configuration of a recurrent layer, and the table of its options."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from fastlstm._core import activation_names
from fastlstm._core.activation_names import Activation
from fastlstm._core.checks import scalar_checks
from fastlstm._core.json_type import JsonObject

MAX_INPUT_SIZE = 2**24
MAX_HIDDEN_SIZE = 2**15
MAX_LAYER_COUNT = 2**10

DEFAULT_ACTIVATIONS = {
    "LSTM": (Activation("sigmoid"), Activation("tanh"), Activation("tanh")),
    "GRU": (Activation("sigmoid"), Activation("tanh")),
    "RNN": (Activation("tanh"),),
}
CELL_TYPES = tuple(DEFAULT_ACTIVATIONS)
_ACTIVATION_ROLES = {
    "LSTM": "gates, candidate, cell output",
    "GRU": "gates, candidate",
    "RNN": "output",
}
_GATE_ORDERS = {"LSTM": "ifgo", "GRU": "rzn", "RNN": "h"}

Shape = tuple[int, ...]

# Takes an option's name, its value, and the Config, whose earlier fields are already validated.
# Returns the normalized value.
type Validator = Callable[[str, object, Config], object]


class Option(NamedTuple):
    """The rules for one field of Config."""

    validate: Validator
    cells: tuple[str, ...] = CELL_TYPES  # Other cells accept only the default value.
    is_training_only: bool = False  # Whether inference ignores the option


def _declare_option[Value](
    default: Value,
    validate: Validator,
    *,
    cells: tuple[str, ...] = CELL_TYPES,
    is_training_only: bool = False,
) -> Value:
    """Returns a dataclass field that has a default value, and an Option in its metadata."""
    return field(default=default, metadata={"option": Option(validate, cells, is_training_only)})


def _make_size_validator(max_size: int) -> Validator:
    return lambda name, value, config: scalar_checks.validate_integer(name, value, 1, max_size)


def _make_choice_validator(*choices: str | None) -> Validator:
    return lambda name, value, config: scalar_checks.validate_choice(name, value, choices)


def _validate_bool(name: str, value: object, config: Config) -> bool:
    return scalar_checks.validate_bool(name, value)


def _validate_probability(name: str, value: object, config: Config) -> float:
    return scalar_checks.validate_real(name, value, 0, 1)


def _validate_clip(name: str, value: object, config: Config) -> float | None:
    return None if value is None else scalar_checks.validate_positive(name, value)


def _validate_dtype(name: str, value: object, config: Config) -> str:
    return scalar_checks.validate_float_dtype(value)


def _validate_proj_size(name: str, value: object, config: Config) -> int:
    return scalar_checks.validate_integer(name, value, 0, config.hidden_size - 1)


def _validate_gates(name: str, value: object, config: Config) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} is {value!r:.60}, expected a string such as 'ifo' or 'io'.")
    ordered_gates = "".join(gate for gate in "ifo" if gate in value)
    if len(ordered_gates) != len(value):
        raise ValueError(f"{name} is {value!r:.60}, expected letters of 'ifo', each at most once.")
    return ordered_gates


def _validate_activations(name: str, value: object, config: Config) -> tuple[Activation, ...]:
    """Returns the activations of one direction, or of both if they differ."""
    defaults = DEFAULT_ACTIVATIONS[config.cell]
    count = len(defaults)
    items = (value,) if isinstance(value, str) else value
    if not isinstance(items, tuple | list):
        raise TypeError(f"{name} is {items!r:.60}, expected a list or tuple of names.")
    if len(items) not in (0, count, count * config.directions):
        raise ValueError(
            f"{name} has {len(items)} items, expected {count} ({_ACTIVATION_ROLES[config.cell]}), "
            f"or {count} per direction."
        )
    activations = tuple(map(activation_names.parse_activation, items)) or defaults
    return activations[:count] if activations[:count] == activations[-count:] else activations


@dataclass(frozen=True)
class Config:
    """A layer's `config`: its cell type and the validated arguments of its constructor.

    `cell` is "LSTM", "GRU" or "RNN". The docstrings of those classes explain the other fields.
    """

    # The option table: each field's type, default value, validator and other rules
    cell: str = field(metadata={"option": Option(_make_choice_validator(*CELL_TYPES))})
    input_size: int = field(metadata={"option": Option(_make_size_validator(MAX_INPUT_SIZE))})
    hidden_size: int = field(metadata={"option": Option(_make_size_validator(MAX_HIDDEN_SIZE))})
    num_layers: int = _declare_option(1, _make_size_validator(MAX_LAYER_COUNT))
    bias: bool = _declare_option(True, _validate_bool)
    batch_first: bool = _declare_option(False, _validate_bool)
    dropout: float = _declare_option(0.0, _validate_probability, is_training_only=True)
    bidirectional: bool = _declare_option(False, _validate_bool)
    reverse: bool = _declare_option(False, _validate_bool)
    proj_size: int = _declare_option(0, _validate_proj_size, cells=("LSTM",))
    reset_after: bool = _declare_option(True, _validate_bool, cells=("GRU",))
    gates: str = _declare_option("ifo", _validate_gates, cells=("LSTM",))
    coupled: bool = _declare_option(False, _validate_bool, cells=("LSTM",))
    peephole: str | None = _declare_option(
        None, _make_choice_validator(None, "diagonal", "full"), cells=("LSTM",)
    )
    cell_clip: float | None = _declare_option(None, _validate_clip, cells=("LSTM",))
    gate_clip: float | None = _declare_option(None, _validate_clip)
    activations: tuple[Activation, ...] = _declare_option((), _validate_activations)
    layer_norm: bool = _declare_option(False, _validate_bool, cells=("LSTM", "GRU"))
    recurrent_dropout: float = _declare_option(0.0, _validate_probability, is_training_only=True)
    zoneout: float = _declare_option(0.0, _validate_probability)
    dtype: str = _declare_option("float32", _validate_dtype)
    precision: str | None = _declare_option(None, _make_choice_validator(None, "int16", "int8"))
    # Set only by fastlstm.keras. The engine validates its combinations with the other options.
    gate_masks: bool = _declare_option(False, _validate_bool)

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            object.__setattr__(self, name, option.validate(name, getattr(self, name), self))
        self._check_combinations()

    def __getstate__(self) -> JsonObject:
        return vars(self) | {"activations": self.serialize_activations()}

    def __setstate__(self, state: JsonObject) -> None:
        vars(self).update({name: state[name] for name in OPTIONS if name in state})
        self.__post_init__()

    def _check_combinations(self) -> None:
        if self.precision and self.dtype != "float32":
            raise ValueError(
                f"dtype is {self.dtype}, expected float32 because precision={self.precision!r}."
            )
        if self.reverse and self.bidirectional:
            raise ValueError("reverse=True requires bidirectional=False, but bidirectional=True.")
        if self.coupled and not {"i", "f"} <= set(self.gates):
            raise ValueError(f"coupled=True requires the gates i and f, but gates={self.gates!r}.")
        if self.peephole and not self.gates:
            raise ValueError(f"peephole={self.peephole!r} requires a gate, but gates=''.")
        for name, option in OPTIONS.items():
            if self.cell not in option.cells and getattr(self, name) != DEFAULTS[name]:
                cells = " and ".join(option.cells)
                raise ValueError(
                    f"{name} is {getattr(self, name)!r:.60}, expected {DEFAULTS[name]!r} for "
                    f"{self.cell}: {name} applies only to {cells}."
                )

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def output_size(self) -> int:
        """The size of h, which is also that of one direction's output."""
        return self.proj_size or self.hidden_size

    @property
    def state_widths(self) -> dict[str, int]:
        """The size of each component of the state: h, and c for an LSTM."""
        cell_state = {"c": self.hidden_size} if self.cell == "LSTM" else {}
        return {"h": self.output_size, **cell_state}

    @property
    def gate_order(self) -> str:
        """One letter per block of `hidden_size` weight rows, in the order of the blocks."""
        if self.cell != "LSTM":
            return _GATE_ORDERS[self.cell]
        weighted_gates = self.gates.replace("f", "") if self.coupled else self.gates
        return "".join(gate for gate in _GATE_ORDERS["LSTM"] if gate in weighted_gates + "g")

    @property
    def is_random(self) -> bool:
        """Whether training samples dropout or zoneout masks."""
        return bool(self.dropout or self.recurrent_dropout or self.zoneout)

    @property
    def has_default_activations(self) -> bool:
        return self.activations == DEFAULT_ACTIVATIONS[self.cell]

    def get_activations(self, direction: int) -> tuple[Activation, ...]:
        count = len(DEFAULT_ACTIVATIONS[self.cell])
        return self.activations[-count:] if direction else self.activations[:count]

    def iter_sublayers(self) -> Iterator[tuple[int, int, str]]:
        """Yields each sublayer's layer index, direction and name suffix, in the state's order."""
        for layer_index in range(self.num_layers):
            for direction in range(self.directions):
                direction_suffix = "_reverse" if direction else ""
                yield layer_index, direction, f"_l{layer_index}{direction_suffix}"

    def serialize_activations(self) -> list[activation_names.ActivationLike]:
        return [activation.to_argument() for activation in self.activations]

    def get_arguments(self) -> JsonObject:
        """Returns the constructor's required and non-default arguments, as JSON values."""
        arguments = {
            name: getattr(self, name)
            for name in OPTIONS
            if name not in DEFAULTS or getattr(self, name) != DEFAULTS[name]
        }
        del arguments["cell"]
        if self.has_default_activations:
            del arguments["activations"]
        else:
            arguments["activations"] = self.serialize_activations()
        return arguments

    def format_call(self, class_name: str) -> str:
        """Returns the source text of the constructor call for this configuration."""
        arguments = self.get_arguments()
        sizes = [str(arguments.pop(name)) for name in ("input_size", "hidden_size")]
        keywords = [f"{name}={value!r:.60}" for name, value in arguments.items()]
        return f"{class_name}({', '.join(sizes + keywords)})"


OPTIONS: dict[str, Option] = {entry.name: entry.metadata["option"] for entry in fields(Config)}
DEFAULTS: dict[str, object] = {
    name: getattr(Config, name) for name in OPTIONS if hasattr(Config, name)
}
