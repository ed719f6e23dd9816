"""Heads, losses and optimizers, in the forward, tape and backward style of the recurrent layers."""

from fastlstm._core.saving.public_names import set_public_module as _set_public_module
from fastlstm.nn._elementwise import Activation, Dropout, Masking
from fastlstm.nn._embedding import Embedding
from fastlstm.nn._feedforward import Layer
from fastlstm.nn._linear import Linear
from fastlstm.nn._losses import cross_entropy, softmax, squared_error
from fastlstm.nn._optimizers import SGD, Adam, clip_grad_norm
from fastlstm.nn._pooling import Last, Pooled
from fastlstm.nn._sequential import Sequential

__all__ = [
    "SGD",
    "Activation",
    "Adam",
    "Dropout",
    "Embedding",
    "Last",
    "Layer",
    "Linear",
    "Masking",
    "Pooled",
    "Sequential",
    "clip_grad_norm",
    "cross_entropy",
    "softmax",
    "squared_error",
]

_set_public_module(__name__)
