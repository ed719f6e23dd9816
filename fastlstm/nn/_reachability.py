"""Detects whether an unpickled optimizer holds the only reference to its model."""

import gc
import weakref
from collections.abc import Callable

from fastlstm.nn._pooling import unwrap_member
from fastlstm.nn._sequential import Sequential


def keep_if_referenced(holder: list[object]) -> object:
    """Empties `holder`, and returns its model if anything else refers to that, or else None.

    A Sequential whose members with weights are all referenced is rebuilt from those members.
    """
    model = holder.pop()
    if model is None or isinstance(model, dict):  # `params` is pickled as a dict.
        return None
    members = list(map(unwrap_member, model)) if isinstance(model, Sequential) else []
    model_reference = _make_weak_reference(model)
    member_references = [_make_weak_reference(member) for member in members]
    del model
    # Members without parameters keep a strong reference: the caller need not hold them.
    members = [member for member in members if not getattr(member, "params", None)]
    gc.collect()  # A model or an unpickler may be part of a reference cycle.
    if (model := model_reference()) is not None:
        return model
    live_members = [
        member for reference in member_references if (member := reference()) is not None
    ]
    is_complete = live_members and len(live_members) == len(member_references)
    return Sequential(*live_members) if is_complete else None


def _make_weak_reference[Target](target: Target) -> Callable[[], Target | None]:
    """Falls back to a strong reference if the class of `target` does not support weak ones."""
    try:
        return weakref.ref(target)
    except TypeError:
        return lambda: target
