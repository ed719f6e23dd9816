"""The type of a JSON object, before encoding or after decoding."""

from typing import Any

type JsonObject = dict[str, Any]  # The type of each value depends on its key.
