"""Records which kernel drew each call's dropout masks, for checkpoints that recompute the call.

The engine and PyTorch draw different masks, and `enable` may begin or end between a checkpoint's
forward and backward pass. A checkpoint restores the RNG state before it recomputes, so that state
identifies the original call. After reseeding, several calls have the same RNG state, and autograd's
sequence numbers distinguish them.
"""

import ctypes
from collections import OrderedDict
from typing import NamedTuple

import torch
from torch.utils.module_tracker import ModuleTracker

from fastlstm.torch import _internals

# Both far exceed the number of calls between a forward pass and its backward pass.
_MAX_RNG_STATES = 2**13
_MAX_CALLS_PER_RNG_STATE = 64

_module_tracker = ModuleTracker()


def hash_rng_state() -> int:
    state = torch.get_rng_state()
    # Tensor.numpy would fail under a torch.func transform or FakeTensorMode.
    return hash(ctypes.string_at(state.data_ptr(), state.nbytes))


def is_recomputing() -> bool:
    return bool(_module_tracker.is_bw)


class _LogEntry[Scope](NamedTuple):
    scope: Scope | None  # None if PyTorch's kernel ran the call
    next_sequence_number: int
    is_grad_enabled: bool


class DropoutCallLog[Scope]:
    """The `enable` scope of each recent call with dropout, since the log was created."""

    def __init__(self) -> None:
        self.has_engine_calls = False
        self._first_sequence_number = _internals.get_next_sequence_number()
        self._entries: OrderedDict[int, list[_LogEntry[Scope]]] = OrderedDict()

    def record_call(self, rng_hash: int, scope: Scope | None) -> None:
        self.has_engine_calls |= scope is not None
        entry = _LogEntry(scope, _internals.get_next_sequence_number(), torch.is_grad_enabled())
        entries = [*self._entries.pop(rng_hash, []), entry]
        self._entries[rng_hash] = entries[-_MAX_CALLS_PER_RNG_STATE:]
        if len(self._entries) > _MAX_RNG_STATES:
            self._entries.popitem(last=False)

    def find_scope(self, rng_hash: int, default: Scope | None) -> Scope | None:
        """Returns the scope of the call being recomputed, or None if PyTorch's kernel ran it."""
        sequence_number = _internals.get_current_sequence_number()
        entries = self._entries.get(rng_hash, [])
        # A reentrant checkpoint creates its node first, and then runs its function under no_grad.
        for entry in entries:
            if entry.next_sequence_number > sequence_number and not entry.is_grad_enabled:
                return entry.scope
        # A non-reentrant checkpoint is recomputed from a node that its function created.
        for entry in reversed(entries):
            if entry.next_sequence_number <= sequence_number:
                return entry.scope
        if entries:
            return entries[0].scope
        # The call preceded this log, or its checkpoint has preserve_rng_state=False.
        return None if sequence_number < self._first_sequence_number else default
