"""The options that `to_onnx` records because ONNX's recurrent nodes have no attribute for them.

They are JSON in the `doc_string` of the node that consumes Y. Tools that merge, rename or quantize
models keep that node, whereas quantization replaces the recurrent node itself.
"""

import json

from fastlstm._core.config import Config
from fastlstm._core.json_type import JsonObject

_PREFIX = "fastlstm_options="
_RECORDED_OPTIONS = ("batch_first", "recurrent_dropout")


def encode_options(config: Config) -> str | None:
    """Returns the `doc_string`, or None if these options have their defaults."""
    arguments = config.get_arguments()
    options = {name: value for name, value in arguments.items() if name in _RECORDED_OPTIONS}
    return _PREFIX + json.dumps(options) if options else None


def decode_options(doc_string: str) -> JsonObject:
    if not doc_string.startswith(_PREFIX):
        return {}
    options = json.loads(doc_string.removeprefix(_PREFIX))
    return {name: options[name] for name in _RECORDED_OPTIONS if name in options}
