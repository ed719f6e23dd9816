"""Test data, comparisons and ONNX runtimes for the tests of fastlstm.interop."""

import sys
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

from tests.support.assertions import assert_close
from tests.support.frameworks import import_or_skip

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"

# The ONNX name of each activation, with its alpha and beta
ONNX_GATE_ACTIVATIONS = [("Sigmoid",), ("HardSigmoid", 0.3, 0.4), ("Softsign",)]
ONNX_ACTIVATIONS = [
    *ONNX_GATE_ACTIVATIONS,
    *[("Tanh",), ("Relu",), ("Affine", 0.5, 0.1), ("LeakyRelu", 0.2), ("ThresholdedRelu", 0.3)],
    *[("ScaledTanh", 0.9, 1.2), ("Elu", 0.8), ("Softplus",)],
]


def draw_choice(data, *values):
    return data.draw(st.sampled_from(values))


def as_array(value):
    return value.detach().numpy() if hasattr(value, "detach") else np.asarray(value)


def assert_values_close(actual, expected, tolerance=1e-5):
    assert_close({"y": as_array(actual)}, {"y": as_array(expected)}, tolerance)


def run_onnx(model, inputs):
    """Returns the outputs of ONNX Runtime by name."""
    onnxruntime = import_or_skip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def run_onnx_reference(model, inputs):
    """Returns the outputs of the onnx package's reference evaluator by name."""
    evaluator = import_or_skip("onnx.reference").ReferenceEvaluator(model)
    return dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))


def run_openvino(model, inputs):
    """Returns OpenVINO's outputs by name. With dynamic shapes it would ignore sequence_lens."""
    sys.modules["openvino_telemetry"] = None  # Otherwise importing OpenVINO sends usage data.
    core = import_or_skip("openvino").Core()
    converted = core.read_model(model.SerializeToString())
    if "lengths" in inputs:
        converted.reshape({name: list(array.shape) for name, array in inputs.items()})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    outputs = core.compile_model(converted, "CPU", settings)(inputs)
    return {output.name: outputs[output.name] for output in model.graph.output}


def randomize_weights(model, seed=0):
    """Randomizes a Keras layer's or model's weights, since zero biases would hide bugs."""
    rng = np.random.default_rng(seed)
    model.set_weights([0.5 * rng.standard_normal(array.shape) for array in model.get_weights()])
    return model
