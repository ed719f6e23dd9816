"""The textbook LSTM: one layer, one direction, no options. Tests compare cells.py with it.

x is (steps, batch, I), and h and c are (batch, H). The weights are PyTorch's: w_ih is (4H, I), w_hh
is (4H, H), and b is bias_ih + bias_hh, (4H,). The gradient of the loss with respect to v is dv.
"""

import numpy as np

from fastlstm._core.checks.array_checks import Array
from fastlstm.reference.functions import sigmoid

Cache = list[tuple[Array, ...]]  # For each step, the values that `backward` needs


def forward(
    x: Array, h: Array, c: Array, w_ih: Array, w_hh: Array, b: Array
) -> tuple[Array, Array, Array, Cache]:
    """Returns y, which is every step's h, then the final h and c, and the cache."""
    y = []
    cache: Cache = []
    for x_t in x:
        h_prev, c_prev = h, c
        a_i, a_f, a_g, a_o = np.hsplit(x_t @ w_ih.T + h_prev @ w_hh.T + b, 4)
        i = sigmoid(a_i)  # Input gate
        f = sigmoid(a_f)  # Forget gate
        g = np.tanh(a_g)  # Candidate
        o = sigmoid(a_o)  # Output gate
        c = f * c_prev + i * g
        h = o * np.tanh(c)
        y.append(h)
        cache.append((x_t, h_prev, c_prev, i, f, g, o, c))
    return np.stack(y), h, c, cache


def backward(
    dy: Array, dh: Array, dc: Array, w_ih: Array, w_hh: Array, cache: Cache
) -> tuple[Array, Array, Array, Array, Array, Array]:
    """From the gradients of the results of `forward`, returns those of its six arguments."""
    dx = []
    dw_ih = np.zeros_like(w_ih)
    dw_hh = np.zeros_like(w_hh)
    db = np.zeros(len(w_ih))
    for t in reversed(range(len(cache))):
        x_t, h_prev, c_prev, i, f, g, o, c = cache[t]
        dh = dh + dy[t]
        dc = dc + dh * o * (1 - np.tanh(c) ** 2)
        da_i = dc * g * i * (1 - i)
        da_f = dc * c_prev * f * (1 - f)
        da_g = dc * i * (1 - g**2)
        da_o = dh * np.tanh(c) * o * (1 - o)
        da = np.hstack([da_i, da_f, da_g, da_o])
        dw_ih += da.T @ x_t
        dw_hh += da.T @ h_prev
        db += da.sum(0)
        dx.append(da @ w_ih)
        dh = da @ w_hh
        dc = dc * f
    return np.stack(dx[::-1]), dh, dc, dw_ih, dw_hh, db
