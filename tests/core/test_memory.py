"""Bounds on peak memory, and the release of memory after a call."""

import sys

import pytest

from tests.support.frameworks import import_or_skip
from tests.support.platforms import IS_X86, get_python_output

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PRELUDE = """
import fastlstm, numpy as np
def get_megabytes(field="VmRSS"):
    return int(next(line for line in open("/proc/self/status") if field in line).split()[1]) / 1024
def make_ones(step_count, batch_size):
    return np.broadcast_to(np.ones(8, np.float32), (step_count, batch_size, 8))
lstm = fastlstm.LSTM(8, 64)
lstm.backward(lstm.forward(make_ones(50, 50))[2], None)
"""


def measure_script(code):
    return [float(field) for field in get_python_output(PRELUDE + code).split()]


@pytest.mark.parametrize("num_layers", [1, 3])
def test_scratch_memory_does_not_grow_with_step_count(num_layers):
    before, after = measure_script(f"""
lstm = fastlstm.LSTM(8, 64, {num_layers})
for step_count in (20_000, 400_000):
    lstm(make_ones(step_count, 1), return_sequences=False)
    print(get_megabytes("VmHWM"))
""")
    assert after - before < 1


@pytest.mark.parametrize(
    ("options", "dtype", "keywords"),
    [
        ("", "float32", ""),
        ("", "float64", "lengths=np.arange(len(x)) % 65"),
        ("bidirectional=True", "float32", "mask=np.broadcast_to(True, x.shape[:2])"),
    ],
)
def test_scratch_memory_does_not_grow_with_batch_size(options, dtype, keywords):
    before, after, output_megabytes = measure_script(f"""
lstm = fastlstm.LSTM(8, 32, 3, batch_first=True, {options})
x = np.lib.stride_tricks.sliding_window_view(np.ones((30_000, 8), "{dtype}"), (64, 8))[:, 0]
print(get_megabytes("VmHWM"))
y, (h, c) = lstm(x, return_sequences=False, {keywords})
print(get_megabytes("VmHWM"), (y.nbytes + h.nbytes + c.nbytes) / 2**20)
""")
    assert after - before < output_megabytes + 20


def test_memory_is_released_after_large_call():
    before, after, peak = measure_script("""
print(get_megabytes())
lstm.backward(lstm.forward(make_ones(3000, 100))[2], None, input_gradient=False)
print(get_megabytes(), get_megabytes("VmHWM"))
""")
    assert peak - before > 400
    assert after - before < 20


@pytest.mark.parametrize(
    "release", ["fastlstm.release_memory()", "[lstm(make_ones(1, 1)) for _ in range(300)]"]
)
def test_idle_memory_is_bounded_and_can_be_freed(release):
    before, retained, after = measure_script(f"""
print(get_megabytes())
outputs = [lstm(make_ones(160, 100))[0] for _ in range(80)]
del outputs
print(get_megabytes())
{release}
print(get_megabytes())
""")
    assert retained - before < 140
    assert after - before < 10


def test_memory_stops_growing_over_calls_of_changing_shape():
    first, last = measure_script("""
rng = np.random.default_rng(0)
for _ in range(2):
    for step_count, batch_size in rng.integers(1, 50, (1500, 2)):
        lengths = rng.integers(0, step_count, batch_size)
        tape = lstm.forward(make_ones(step_count, batch_size), lengths=lengths)[2]
        lstm.backward(tape, None)
        lstm.params["bias_ih_l0"] = rng.random(256)
    print(get_megabytes("VmHWM"))
""")
    assert last - first < 10


def test_out_of_memory_raises_and_layer_stays_usable():
    (error_count,) = measure_script("""
import resource
expected = lstm(make_ones(9, 9))[0]
limit = int(get_megabytes("VmSize") + 500) << 20
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
error_count = 0
for call in (lstm, lstm.forward):
    for shape in [(10**6, 100), (10**8, 10**9), (0, 10**16)]:
        try:
            call(make_ones(*shape))
        except MemoryError:
            error_count += 1
assert np.array_equal(lstm(make_ones(9, 9))[0], expected)
print(error_count)
""")
    assert error_count == 6


def test_packed_batch_allocates_no_padding():
    import_or_skip("torch")
    before, after = measure_script("""
import torch, fastlstm.torch
layer = fastlstm.torch.LSTM(32, 64, 2, bidirectional=True)
for max_length in (2, 2000):
    sequences = [torch.ones(n, 32, requires_grad=True) for n in [max_length] + [1] * 499]
    sizes = torch.tensor([500] + [1] * (max_length - 1))
    layer(torch.nn.utils.rnn.PackedSequence(torch.cat(sequences), sizes))[0].data.sum().backward()
    print(get_megabytes("VmHWM"))
""")
    assert after - before < 60


FASTLSTM_TRAINING_STEP = """
fastlstm.set_num_threads(2)
lstm = fastlstm.LSTM(64, 128, precision={precision!r})
def train(x, dy):
    y, _, tape = lstm.forward(x)  # y stays allocated during the backward pass, as in PyTorch.
    lstm.backward(tape, dy)
"""
PYTORCH_TRAINING_STEP = """
import torch
torch.set_num_threads(2)
lstm = torch.nn.LSTM(64, 128)
def train(x, dy):
    lstm(torch.from_numpy(x).requires_grad_())[0].backward(torch.from_numpy(dy))
"""


def measure_training_peak(setup):
    before, after = measure_script(f"""{setup}
x = np.ones((500, 32, 64), np.float32)
dy = np.ones((500, 32, 128), np.float32)
train(x[:20], dy[:20])
print(get_megabytes("VmHWM"))
train(x, dy)
print(get_megabytes("VmHWM"))
""")
    return after - before


def test_training_peak_is_half_of_pytorch_in_float32_and_one_third_in_int16():
    import_or_skip("torch")
    pytorch_peak = measure_training_peak(PYTORCH_TRAINING_STEP)
    float32_peak = measure_training_peak(FASTLSTM_TRAINING_STEP.format(precision=None))
    int16_peak = measure_training_peak(FASTLSTM_TRAINING_STEP.format(precision="int16"))
    assert float32_peak <= pytorch_peak / 2
    assert int16_peak <= pytorch_peak / (3 if IS_X86 else 2)
