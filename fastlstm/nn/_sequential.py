"""A container that runs layers in sequence."""

import copy
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from fastlstm._core.checks import call_checks, scalar_checks
from fastlstm._core.checks.array_checks import Array
from fastlstm._core.checks.call_checks import Axes, State, StateLike, check_tape
from fastlstm._core.gradients import Gradients
from fastlstm._core.json_type import JsonObject
from fastlstm._core.module import Module
from fastlstm._core.saving.pickled_state import PickledState
from fastlstm._core.saving.saveable import deserialize, serialize
from fastlstm.nn._embedding import Embedding
from fastlstm.nn._feedforward import Layer, LayerTape
from fastlstm.nn._joined_parameters import JoinedParameters, join_by_index, split_by_index
from fastlstm.nn._members import HasConfig, HasStateDict, Member, Quantizable, TrainableMember
from fastlstm.nn._pooling import get_batch_first, is_recurrent, unwrap_member
from fastlstm.nn._step_arguments import StepArguments, reverse_steps, zero_masked_steps

# 2**64 divided by the golden ratio, so that member seeds derived from consecutive seeds differ.
_SEED_STRIDE = 0x9E3779B97F4A7C15


class SequentialTape(NamedTuple):
    owner: Sequential
    member_tapes: list[object]


class Sequential(Module):
    """Runs layers in order, and is called like a recurrent layer: `y, state = model(x)`.

    The state is a list with one item per recurrent member. `lengths`, `mask` and `reset` are passed
    to every recurrent member. Parameters are named "<index>.<name>", as in PyTorch.

    A member is an `nn.Layer` or a recurrent layer: any object for which
    `member(x, state, lengths=, mask=, reset=)` returns `(y, state)`, in the layout that its
    `batch_first` or `config.batch_first` specifies. Training also requires `forward`, `backward`
    and `params`. If `ignores_mask` is true, the member receives the caller's mask but none from
    Embedding or Masking. If `go_backwards` is true, its y is time-reversed, and so are the caller's
    `lengths`, `mask` and `reset` for the later members. A nested Sequential is flattened.
    """

    _derived_attributes = (
        "_params",
        "_layers",
        "_recurrent_indices",
        "_untrainable_indices",
        "_batch_first",
    )

    def __init__(self, *layers: Member | Sequential) -> None:
        flattened: list[Member] = []
        for layer in layers:
            flattened += layer.layers if isinstance(layer, Sequential) else [layer]
        if not flattened:
            raise ValueError("layers is empty, expected at least one layer.")
        members = [_validate_member(index, member) for index, member in enumerate(flattened)]
        layouts = {get_batch_first(member) for member in members if not isinstance(member, Layer)}
        if len(layouts) > 1:
            batch_first_by_index = {
                index: get_batch_first(member)
                for index, member in enumerate(members)
                if not isinstance(member, Layer)
            }
            raise ValueError(
                f"batch_first is {batch_first_by_index} by layer index, expected one value for all "
                "recurrent layers."
            )
        self._set_members(members, batch_first=any(layouts))

    def _set_members(self, members: Sequence[Member], batch_first: bool) -> None:
        self._layers = tuple(members)
        self._batch_first = batch_first
        # Precomputed, because `isinstance` with a protocol is too slow to run in each call.
        self._recurrent_indices = [
            index for index, member in enumerate(members) if not isinstance(member, Layer)
        ]
        self._untrainable_indices = [
            index
            for index in self._recurrent_indices
            if not isinstance(unwrap_member(members[index]), TrainableMember)
        ]
        self._params = JoinedParameters([unwrap_member(member) for member in members])

    @property
    def layers(self) -> tuple[Member, ...]:
        return self._layers

    def __getitem__(self, index: int) -> Member:
        return self._layers[index]

    def __iter__(self) -> Iterator[Member]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def __call__(
        self,
        x: ArrayLike,
        state: Sequence[StateLike] | None = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
    ) -> tuple[Array, list[State]]:
        """Inference. Returns y and the final state of each recurrent member."""
        return self._run_members(x, state, {"lengths": lengths, "mask": mask, "reset": reset})

    def forward(
        self,
        x: ArrayLike,
        state: Sequence[StateLike] | None = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        seed: int | None = None,
    ) -> tuple[Array, list[State], SequentialTape]:
        """Training: like the call, but dropout applies, and a tape is returned too."""
        if self._untrainable_indices:
            index = self._untrainable_indices[0]
            class_name = type(unwrap_member(self._layers[index])).__name__
            raise TypeError(
                f"Layer {index} is a {class_name}, which cannot be trained: expected a layer with "
                "forward and backward."
            )
        tape = SequentialTape(self, [])
        steps: StepArguments = {"lengths": lengths, "mask": mask, "reset": reset}
        seed = scalar_checks.validate_seed(seed)
        y, final_states = self._run_members(x, state, steps, tape.member_tapes, seed)
        return y, final_states, tape

    def backward(
        self,
        tape: SequentialTape,
        dy: ArrayLike,
        dstate: Sequence[StateLike] | None = None,
        *,
        input_gradient: bool = True,
    ) -> Gradients:
        """Returns the gradients. `state` and `step_norms` list the recurrent members in order."""
        check_tape(self, tape, SequentialTape)
        dstates = self._index_states("dstate", dstate)
        by_member: list[Gradients] = []
        for index, member in reversed(list(enumerate(self._layers))):
            member_tape = tape.member_tapes[index]
            needs_dx = index > 0 or input_gradient
            if isinstance(member, Layer):
                grads = member.backward(cast(LayerTape, member_tape), dy, input_gradient=needs_dx)
            else:
                grads = cast(TrainableMember, member).backward(
                    member_tape, dy, dstates[index], input_gradient=needs_dx
                )
            by_member.append(grads)
            dy = grads.x
        by_member.reverse()
        d_params = join_by_index(enumerate([grads.params for grads in by_member]))
        d_states = [cast(State, by_member[index].state) for index in self._recurrent_indices]
        step_norms = [by_member[index].step_norms for index in self._recurrent_indices or [0]]
        return Gradients(by_member[0].x, d_states, d_params, np.concatenate(step_norms))

    def state_dict(self) -> dict[str, Array]:
        """Copies of all weights. A quantized member's are dequantized, and absent from `params`."""
        return join_by_index(
            (index, layer.state_dict())
            for index, layer in enumerate(map(unwrap_member, self._layers))
            if isinstance(layer, HasStateDict)
        )

    def quantize(self, precision: Literal["int16", "int8"]) -> Sequential:
        """Returns an inference-only copy in which only the recurrent members are quantized."""
        if not self._recurrent_indices:
            raise ValueError("The Sequential has no recurrent layer, expected one to quantize.")
        memo = {}
        for index in self._recurrent_indices:
            layer = unwrap_member(self._layers[index])
            is_quantized = getattr(layer, "precisions", None) is not None
            if is_quantized or not isinstance(layer, Quantizable):
                raise TypeError(f"Layer {index} is {layer!r}, expected a float LSTM, GRU or RNN.")
            memo[id(layer)] = layer.quantize(precision)
        # deepcopy substitutes each entry of `memo` for its original, also inside Last and Pooled.
        return Sequential(*copy.deepcopy(self._layers, memo))

    def _run_members(
        self,
        x: ArrayLike,
        state: Sequence[StateLike] | None,
        steps: StepArguments,
        tapes: list[object] | None = None,
        seed: int | None = None,
    ) -> tuple[Array, list[State]]:
        """Runs inference if `tapes` is None. Otherwise calls `forward`, and appends each tape."""
        initial_states = self._index_states("state", state)
        final_states = []
        if self._recurrent_indices and self._recurrent_indices[0]:
            x = self._zero_masked_steps(x, steps)
        # `steps` accumulates the masks of Embedding and Masking. `caller_steps` excludes them.
        caller_steps = steps.copy()
        tape: object
        for index, member in enumerate(self._layers):
            member_seed = None if seed is None else (seed + index * _SEED_STRIDE) % 2**64
            if isinstance(member, Layer):
                if (layer_mask := member.steps_kept(x)) is not None:
                    mask = steps["mask"]
                    steps["mask"] = layer_mask if mask is None else layer_mask & np.asarray(mask)
                if tapes is None:
                    y = member(x)
                else:
                    y, tape = member.forward(x, seed=member_seed)
                    tapes.append(tape)
            else:
                ignores_mask = getattr(unwrap_member(member), "ignores_mask", False)
                member_steps = caller_steps if ignores_mask else steps
                if getattr(member, "go_backwards", False) and index != self._recurrent_indices[-1]:
                    config = cast(HasConfig, member).config
                    axes = Axes.from_shape(config, call_checks.check_input(config, x).shape)
                    caller_steps, steps = reverse_steps(axes, caller_steps, steps)
                if tapes is None:
                    y, final_state = member(x, initial_states[index], **member_steps)
                else:
                    y, final_state, tape = cast(TrainableMember, member).forward(
                        x, initial_states[index], **member_steps, seed=member_seed
                    )
                    tapes.append(tape)
                final_states.append(final_state)
            x = y
        return y, final_states

    def _zero_masked_steps(self, x: ArrayLike, steps: StepArguments) -> ArrayLike:
        """The layers before the first recurrent one also read masked steps, which may hold NaN."""
        if steps["lengths"] is None and steps["mask"] is None:
            return x
        leading_layers = self._layers[: self._recurrent_indices[0]]
        has_embedding = any(isinstance(layer, Embedding) for layer in leading_layers)
        x, steps["mask"] = zero_masked_steps(
            x, steps, has_features=not has_embedding, batch_first=self._batch_first
        )
        return x

    def _index_states(self, name: str, state: object) -> dict[int, StateLike]:
        """Maps the index of each recurrent member to its item of `state`."""
        indices = self._recurrent_indices
        if state is None:
            return dict.fromkeys(indices)
        if not isinstance(state, list | tuple):
            actual = f"is a {type(state).__name__}"
        elif len(state) != len(indices):
            actual = f"has {len(state)} items"
        else:
            return dict(zip(indices, state, strict=True))
        raise TypeError(
            f"{name} {actual}, expected a list with one item for each of the {len(indices)} "
            "recurrent layers."
        )

    def _serialize_state(self) -> tuple[JsonObject, dict[str, Array]]:
        descriptions, tensor_groups = zip(*map(serialize, self._layers), strict=True)
        return {"layers": list(descriptions)}, join_by_index(enumerate(tensor_groups))

    def _deserialize_state(self, arguments: JsonObject, tensors: dict[str, Array]) -> None:
        tensor_groups = split_by_index(tensors)
        members = [
            deserialize(description, tensor_groups.pop(str(index), {}))
            for index, description in enumerate(arguments["layers"])
        ]
        if tensor_groups:
            raise ValueError(
                f"a tensor name has layer index {next(iter(tensor_groups))!r:.20}, expected an "
                f"index below {len(members)}."
            )
        Sequential.__init__(self, *members)

    def __getstate__(self) -> PickledState:
        """Unlike a file, a pickle holds the members themselves, so they may be of any class."""
        return {
            "layers": self._layers,
            "batch_first": self._batch_first,
            "attributes": self._get_extra_attributes(),
        }

    def __setstate__(self, state: PickledState) -> None:
        from fastlstm._migration.states import upgrade_sequential_state

        state = upgrade_sequential_state(state)
        self._set_members(state["layers"], state["batch_first"])
        vars(self).update(state["attributes"])

    def __repr__(self) -> str:
        return "Sequential(\n" + "".join(f"    {member!r},\n" for member in self._layers) + ")"


def _validate_member(index: int, member: object) -> Member:
    if isinstance(member, Layer) or is_recurrent(member):
        return member
    raise TypeError(f"Layer {index} is a {type(member).__name__}, expected a layer.")
