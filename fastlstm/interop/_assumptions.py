"""The `assume` argument: layer options that the caller supplies because the source omits them."""

from collections.abc import Callable, Iterable, Mapping

from fastlstm._core.checks import scalar_checks

Assumptions = Mapping[str, object] | None


class LayerOverrides:
    """The entries of `assume` for one layer. Records the requested keys, to detect unused ones."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self._values = values
        self.requested_keys: set[str] = set()

    def get_optional(self, keys: Iterable[str]) -> dict[str, object]:
        """Returns the entries for those `keys` that are present."""
        keys = list(keys)
        self.requested_keys.update(keys)
        return {key: self._values[key] for key in keys if key in self._values}

    def get_required(self, examples: Mapping[str, object]) -> dict[str, object]:
        """Returns the entry for each key of `examples`, or raises ValueError if one is missing.

        The values of `examples` are the source framework's defaults. Only the error uses them.
        """
        values = self.get_optional(examples)
        if missing_keys := [key for key in examples if key not in values]:
            raise ValueError(
                f"The source does not specify {', '.join(missing_keys)}. Pass the model's values "
                f"in assume=. The framework's defaults are assume={dict(examples)}."
            )
        return values

    def get_bool(self, key: str) -> bool:
        """Returns the boolean entry `key`, or False if it is absent."""
        value = self.get_optional([key]).get(key, False)
        return scalar_checks.validate_bool(f"{key} in assume", value)

    def require_caller_to_pass(self, argument_name: str, reason: str) -> None:
        """Raises ValueError unless `assume` confirms that each call passes `argument_name`.

        The source stores that state, mask or lengths, but a fastlstm layer takes it per call.
        """
        if not self.get_bool(f"passes_{argument_name}"):
            raise ValueError(
                f"{reason}, and a fastlstm layer stores only weights. Pass the {argument_name} in "
                f"each call, and confirm that with assume={{'passes_{argument_name}': True}}."
            )


def validate_assume(assume: object) -> Mapping[str, object]:
    if not isinstance(assume, Mapping | None):
        raise TypeError(f"assume is {assume!r:.60}, expected a dict.")
    return assume or {}


def convert_named_layers[SourceLayer, Result](
    sources: Iterable[tuple[str, SourceLayer]],
    convert: Callable[[SourceLayer, LayerOverrides], Result],
    assume: Assumptions,
    allow_skip: bool = False,
) -> dict[str, Result]:
    """Converts the (name, layer) pairs of `sources`. An unused key in `assume` is a ValueError.

    A dict in `assume` applies to the layer that its key names, and other values to all layers.
    """
    entries = validate_assume(assume)
    shared_values = {key: value for key, value in entries.items() if not isinstance(value, Mapping)}
    values_by_layer = {key: value for key, value in entries.items() if isinstance(value, Mapping)}
    unused_keys = dict.fromkeys(entries)
    results: dict[str, Result] = {}
    sources_by_name = _assign_unique_names(sources)
    for name, source in sources_by_name.items():
        layer_values = values_by_layer.get(name, {})
        overrides = LayerOverrides({**shared_values, **layer_values})
        if not (allow_skip and overrides.get_bool("skip")):
            try:
                results[name] = convert(source, overrides)
            except (ValueError, TypeError) as error:
                raise ValueError(f"Layer {name!r:.200}: {error}") from error
        for key in overrides.requested_keys:
            unused_keys.pop(key, None)
        if name in values_by_layer:
            unused_keys.pop(name, None)
        for key in layer_values:
            if key not in overrides.requested_keys:
                unused_keys[f"{key} for {name}"] = None
    if unused_keys:
        raise ValueError(
            f"assume has the unused keys {list(unused_keys)!r:.200}, expected only options that "
            "the source omits: the source already specifies the value, or the key is misspelled. "
            f"The layers are {list(sources_by_name)!r:.1000}."
        )
    return results


def _assign_unique_names[Item](sources: Iterable[tuple[str, Item]]) -> dict[str, Item]:
    """Appends _1, _2 and so on to duplicate names."""
    sources_by_name: dict[str, Item] = {}
    duplicate_counts: dict[str, int] = {}
    for base_name, source in sources:
        name = base_name
        while name in sources_by_name:
            duplicate_counts[base_name] = duplicate_counts.get(base_name, 0) + 1
            name = f"{base_name}_{duplicate_counts[base_name]}"
        sources_by_name[name] = source
    return sources_by_name
