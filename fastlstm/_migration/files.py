"""Upgrades the JSON description in a file of an earlier format version."""

from fastlstm._core.json_type import JsonObject

# Files and pickles of format version 1 store these records as lists, in this order.
FIELDS_IN_VERSION_1 = {
    "Scaling": "mean scale has_gaps",
    "Framing": "window horizon targets known scaling relative least_spread context_range",
}


def upgrade_description(description: JsonObject, version: int) -> JsonObject:
    return _convert_positional_fields(description) if version == 1 else description


def _convert_positional_fields[Value](value: Value) -> Value | JsonObject:
    if not isinstance(value, dict):
        return value
    if names := FIELDS_IN_VERSION_1.get(value.get("type", "")):
        items = map(_convert_positional_fields, value["items"])
        return {"type": value["type"], "fields": dict(zip(names.split(), items, strict=True))}
    return {key: _convert_positional_fields(item) for key, item in value.items()}
