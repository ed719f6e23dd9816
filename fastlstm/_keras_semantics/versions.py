"""The behaviour that depends on the Keras version."""

import re


def parse_version(version: str) -> tuple[int, ...]:
    """Returns (2, 2, 4) for "2.2.4-tf"."""
    components = tuple(map(int, re.findall(r"\d+", version)[:3]))
    if not components:
        raise ValueError(f"keras_version is {version!r:.60}, expected a version such as '2.15.0'.")
    return components


def is_keras_3(version: str) -> bool:
    return parse_version(version) >= (3,)


def zeroes_bidirectional_padding(version: str | None) -> bool:
    """Whether Bidirectional sets `zero_output_for_mask`, as in tf.keras and from Keras 2.4 on."""
    return version is None or version.endswith("-tf") or parse_version(version) >= (2, 4)


def get_supports_masking(version: str | None) -> bool | None:
    """Returns `supports_masking` of recurrent and TimeDistributed layers, or None if unknown.

    The attribute is True before Keras 3.16.0 and False in 3.16.0. Files do not store it.
    """
    if not version or parse_version(version) > (3, 16, 0):
        return None
    return parse_version(version) < (3, 16, 0)
