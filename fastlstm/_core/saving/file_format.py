"""The file format: safetensors, with a description, a version and a checksum in the metadata."""

import hashlib
import json

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.json_type import JsonObject
from fastlstm._core.saving.reading import open_input
from fastlstm._core.saving.safetensors_io import SafetensorsReader, serialize_tensors
from fastlstm._core.saving.writing import Path, write_file

__all__ = ["FORMAT", "Path", "read", "write"]

FORMAT = "fastlstm"
# A file has the last version that changed its kind's format, so that older releases can read it.
VERSION = 2
VERSION_BY_KIND = dict.fromkeys(
    ["Forecaster", "LanguageModel", "SequenceClassifier", "SequenceRegressor", "Tagger"], 3
)
_FIRST_VERSION_WITH_CHECKSUM = 2


def write(path: Path, description: JsonObject, tensors: dict[str, Array]) -> None:
    description_json = json.dumps(description)
    metadata = {
        "format": FORMAT,
        "format_version": str(VERSION_BY_KIND.get(description.get("kind", ""), VERSION)),
        "model": description_json,
        "sha256": _compute_checksum(description_json, tensors),
    }
    write_file(path, *serialize_tensors(tensors, metadata))


def read(path: Path) -> tuple[JsonObject, dict[str, Array]]:
    """Returns the description and the tensors. The message of a ValueError omits the path."""
    with open_input(path) as file:
        reader = SafetensorsReader(file, file.size)
        metadata = reader.metadata
        version = _validate_version(metadata)
        tensors = {name: reader.read_tensor(name) for name in reader.entries}
    has_checksum = "sha256" in metadata or version >= _FIRST_VERSION_WITH_CHECKSUM
    if has_checksum and metadata.get("sha256") != _compute_checksum(metadata["model"], tensors):
        raise ValueError(
            "the file is corrupt: its SHA-256 checksum is "
            f"{_compute_checksum(metadata['model'], tensors)}, expected "
            f"{metadata.get('sha256')!s:.64} from its metadata."
        )
    from fastlstm._migration.files import upgrade_description

    return upgrade_description(json.loads(metadata["model"]), version), tensors


def _compute_checksum(description_json: str, tensors: dict[str, Array]) -> str:
    """Returns the SHA-256 digest that docs/layers.md specifies."""
    digest = hashlib.sha256(description_json.encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"\n{name} {array.dtype.name} {list(array.shape)}\n".encode())
        digest.update(array.ravel().data)
    return digest.hexdigest()


def _validate_version(metadata: dict[str, str]) -> int:
    if metadata.get("format") != FORMAT or not {"format_version", "model"} <= set(metadata):
        raise ValueError(
            f"the safetensors metadata has format {metadata.get('format')!r:.60} and keys "
            f"{list(metadata)!r:.100}, expected format {FORMAT!r} and the keys 'format_version' "
            "and 'model'. fastlstm.interop.read_layers reads the weights of other libraries."
        )
    version = metadata["format_version"]
    max_version = VERSION
    if version in map(str, VERSION_BY_KIND.values()):
        max_version = VERSION_BY_KIND.get(json.loads(metadata["model"]).get("kind"), VERSION)
    if version not in map(str, range(1, max_version + 1)):
        raise ValueError(
            f"format_version is {version!r:.20}, expected 1 to {max_version} for this model class. "
            "Upgrade fastlstm."
        )
    return int(version)
