"""The reference implementation with all GEMM operands rounded to TF32, as in cuDNN."""

from unittest import mock

import numpy as np

from fastlstm.reference import stack
from fastlstm.reference.weights import ALL_ROWS, Weights


def round_to_tf32(array):
    """Rounds to the nearest value with a 10-bit mantissa."""
    mantissa, exponent = np.frexp(array)
    return np.ldexp(np.rint(mantissa * 2**11), exponent - 11)


class TF32Weights(Weights):
    def __init__(self, arrays):
        self.matrix_names = {name for name, array in arrays.items() if array.ndim == 2}
        super().__init__(arrays | {name: round_to_tf32(arrays[name]) for name in self.matrix_names})

    def multiply(self, name, x, part=ALL_ROWS):
        if name in self.matrix_names:
            x = round_to_tf32(x)
        return super().multiply(name, x, part)

    def multiply_backward(self, name, d, x, part=ALL_ROWS):
        if name in self.matrix_names:
            d = round_to_tf32(d)
            x = round_to_tf32(x)
        return super().multiply_backward(name, d, x, part)


def train_in_tf32(problem):
    with mock.patch.object(stack, "Weights", TF32Weights):
        return problem.train_with_reference("float32")
