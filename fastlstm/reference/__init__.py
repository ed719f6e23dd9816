"""The specification: every cell and option in plain NumPy, forward and backward.

Start with `lstm.py`, the textbook LSTM. The other files add the other cells and the options:
`cells.py` has the equations of one step, `sublayer.py` the loop over time, and `stack.py` the
loop over layers and directions. None of them uses the engine, which is tested against them.

    y, state = reference.run(layer, x)             # like layer(x)
    y, state, tape = reference.forward(layer, x)   # like layer.forward(x)
    grads = reference.backward(tape, dy)           # like layer.backward(tape, dy)

The functions take the layer's keywords, and compute in float64 unless `dtype` says otherwise.
"""

from fastlstm.reference.stack import Tape, backward, forward, run

__all__ = ["Tape", "backward", "forward", "run"]
