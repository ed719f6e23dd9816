"""Prepares tensors for the extension, which reads them through DLPack and has PyTorch allocate."""

import torch
from torch import Tensor

from fastlstm._core.native import ArrayFormat, SequenceLayout

DTYPE_NAMES = {torch.float32: "float32", torch.float64: "float64"}  # Those of the engine


def make_array_formats(layout: SequenceLayout) -> dict[torch.dtype, ArrayFormat]:
    templates = {dtype: torch.empty(0, dtype=dtype, device="cpu") for dtype in DTYPE_NAMES}
    return {
        dtype: ArrayFormat(layout, Tensor, template.new_empty_strided)
        for dtype, template in templates.items()
    }


# DLPack describes neither the negative bit nor a storage with a null data pointer. The next two
# functions test for both inline, because they run for each input of each call.


def as_contiguous(tensor: Tensor) -> Tensor:
    """Returns a contiguous tensor whose memory holds its values."""
    offset = tensor.storage_offset()
    if tensor.is_neg() or tensor.data_ptr() == (offset and offset * tensor.itemsize):
        tensor = _materialize_values(tensor)
    return tensor.contiguous()


def as_contiguous_features(tensor: Tensor) -> Tensor:
    """Like `as_contiguous`, but only for the last axis: the engine accepts other strides."""
    offset = tensor.storage_offset()
    if tensor.is_neg() or tensor.data_ptr() == (offset and offset * tensor.itemsize):
        tensor = _materialize_values(tensor)
    if tensor.is_contiguous() or tensor.stride(-1) == 1:
        return tensor
    # Axes of stride 0, as in the gradient of a sum, keep stride 0 in the copy.
    unbroadcast_index = tuple(slice(None if stride else 1) for stride in tensor.stride()[:-1])
    return tensor.detach()[unbroadcast_index].contiguous().expand(tensor.shape)


def _materialize_values(tensor: Tensor) -> Tensor:
    """Resolves the negative bit, and allocates a ZeroTensor, such as the gradient of `sgn`."""
    if tensor.untyped_storage().nbytes() or not tensor.numel():
        return tensor.detach().clone()
    raise ValueError(
        f"A tensor of shape {tuple(tensor.shape)} has no memory: its storage has 0 bytes, expected "
        f"{tensor.numel()} elements. The storage may have been resized to 0."
    )
