"""Converts a Keras model whose layers form a linear chain to an `nn.Sequential`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fastlstm import nn
from fastlstm._core.checks import scalar_checks
from fastlstm._keras_semantics import versions
from fastlstm.interop._assumptions import Assumptions, LayerOverrides, convert_named_layers
from fastlstm.interop._keras.calls import TensorRef
from fastlstm.interop._keras.chain_checks import MASK_OPERATIONS, check_topology, get_mask_value
from fastlstm.interop._keras.convert import convert_recurrent
from fastlstm.interop._keras.feedforward import FEEDFORWARD_SETTINGS, convert_feedforward
from fastlstm.interop._keras.layer import (
    MODEL_CLASSES,
    RECURRENT_CLASSES,
    KerasLayer,
    iterate_members,
)
from fastlstm.nn._members import Member


class _ChainItem(NamedTuple):
    layer: KerasLayer
    # `supports_masking` of the recurrent and TimeDistributed layers between the mask and `layer`
    upstream_support: frozenset[bool | None]


def convert_chain(model: KerasLayer, assume: Assumptions) -> nn.Sequential:
    if model.config is None:
        raise ValueError(
            "The file is weights-only, expected a model configuration too. Save the model with "
            "model.save, or get its recurrent layers from read_layers."
        )
    layers = list(_flatten_model(model))
    _check_layer_classes(layers)
    check_topology(model, layers[0])
    for index, layer in enumerate(layers[1:], start=1):
        # Keras would discard the earlier mask, whereas a Sequential combines both.
        if layer.class_name in ("Embedding", "Masking"):
            raise ValueError(
                f"Layer {layer.name!r:.200} ({layer.class_name}) has index {index}, expected 0: it "
                "must be the first layer."
            )
    named_items = [(item.layer.name, item) for item in _trace_mask(layers)]
    converted = convert_named_layers(named_items, _convert_item, assume)
    return nn.Sequential(*(member for members in converted.values() for member in members))


def _flatten_model(layer: KerasLayer) -> Iterator[KerasLayer]:
    if layer.class_name in MODEL_CLASSES:
        leaves = [leaf for member in iterate_members(layer) for leaf in _flatten_model(member)]
        # A model forwards its mask to its first layer.
        yield from (leaf._replace(calls=layer.calls + leaf.calls) for leaf in leaves[:1])
        yield from leaves[1:]
    elif layer.class_name not in ("InputLayer", *MASK_OPERATIONS):
        yield layer


def _check_layer_classes(layers: list[KerasLayer]) -> None:
    if not layers:
        raise ValueError("The model has 0 layers, expected at least 1.")
    for layer in layers:
        if layer.class_name not in (*RECURRENT_CLASSES, *FEEDFORWARD_SETTINGS):
            raise ValueError(
                f"Layer {layer.name!r:.200} is a {layer.class_name:.120}, expected a recurrent "
                f"layer or one of {', '.join(FEEDFORWARD_SETTINGS)}. read_layers returns the "
                "recurrent layers of any model."
            )


def _trace_mask(layers: list[KerasLayer]) -> Iterator[_ChainItem]:
    """Follows the first layer's mask along the chain."""
    has_mask = get_mask_value(layers[0]) is not None
    upstream_support: set[bool | None] = set()
    for layer in layers:
        masks = [value for call in layer.calls for value in call.arguments.get("mask", [])]
        if any(isinstance(mask, TensorRef) for mask in masks):
            upstream_support.clear()  # An explicit mask argument bypasses the upstream layers.
        yield _ChainItem(layer, frozenset(upstream_support))
        if has_mask and (layer.class_name in RECURRENT_CLASSES or layer.is_time_distributed):
            upstream_support.add(layer.supports_masking)


def _receives_mask(item: _ChainItem, overrides: LayerOverrides) -> bool:
    if None not in item.upstream_support:
        return all(item.upstream_support)
    if (supports_masking := versions.get_supports_masking(item.layer.version)) is not None:
        return supports_masking
    assumed_value = overrides.get_required({"supports_masking": True})["supports_masking"]
    return scalar_checks.validate_bool("supports_masking in assume", assumed_value)


def _convert_item(item: _ChainItem, overrides: LayerOverrides) -> Sequence[Member]:
    if item.layer.class_name not in RECURRENT_CLASSES:
        return convert_feedforward(item.layer, overrides)
    if item.layer.is_time_distributed:
        raise ValueError(
            f"The {item.layer.class_name} is inside TimeDistributed, whose input has 4 axes, "
            "expected 3. Use read_layers."
        )
    recurrent = convert_recurrent(item.layer, overrides)
    if recurrent.merge_mode is None:
        raise ValueError(
            "merge_mode is None, expected 'concat', 'sum', 'mul' or 'ave': a layer of a "
            "Sequential must have 1 output, not 2."
        )
    if not _receives_mask(item, overrides):
        recurrent.habits = replace(recurrent.habits, ignores_mask=True)
    return [recurrent]
