"""Under enable(), the six modules pass the checks of PyTorch's `module_db`."""

import pytest
import torch
from torch.testing._internal.common_modules import ModuleErrorEnum, module_db

import fastlstm.torch
from fastlstm.torch._dispatcher import ON_ENGINE
from tests.support.torch_modules import (
    CELL_KINDS,
    LAYER_KINDS,
    assert_tensors_close,
    dispatch_counts,
    flatten_tensors,
)

MODULE_INFOS = {
    info.module_cls.__name__: info
    for info in module_db
    if info.name[3:] in LAYER_KINDS + CELL_KINDS
}

pytestmark = [
    pytest.mark.parametrize("kind", LAYER_KINDS + CELL_KINDS),
    pytest.mark.filterwarnings("ignore:LSTM with projections"),
]


def build_module(info, arguments, dtype):
    return info.module_cls(*arguments.args, **arguments.kwargs).to(dtype)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-11)])
def test_sample_outputs_and_gradients_match_pytorch(kind, dtype, tolerance, training):
    info = MODULE_INFOS[kind]
    samples = info.module_inputs_func(info, "cpu", dtype, requires_grad=True, training=training)
    assert samples
    for sample in samples:
        module = build_module(info, sample.constructor_input, dtype).train(training)
        arguments = sample.forward_input.args
        keywords = sample.forward_input.kwargs

        def run_sample(module=module, arguments=arguments, keywords=keywords):
            outputs = flatten_tensors(module(*arguments, **keywords))
            loss = sum(output.sin().sum() for output in outputs)
            return outputs, torch.autograd.grad(loss, list(module.parameters()))

        expected = run_sample()
        dispatch_counts.clear()
        with fastlstm.torch.enable():
            actual = run_sample()
            assert dispatch_counts == {ON_ENGINE: 1}
            assert_tensors_close(actual, expected, tolerance)
            assert [t.stride() for t in actual[0]] == [t.stride() for t in expected[0]]
            if sample.reference_fn:
                reference = sample.reference_fn(module, *arguments, **keywords)
                assert_tensors_close(actual[0], flatten_tensors(reference), tolerance)


def test_samples_pass_gradcheck(kind):
    info = MODULE_INFOS[kind]
    samples = info.module_inputs_func(info, "cpu", torch.float64, requires_grad=True, training=True)
    for sample in samples[:: max(1, len(samples) // 6)]:
        module = build_module(info, sample.constructor_input, torch.float64)
        forward_input = sample.forward_input

        def run_sample(*weights, module=module, forward_input=forward_input):
            return tuple(flatten_tensors(module(*forward_input.args, **forward_input.kwargs)))

        with fastlstm.torch.enable():
            for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
                assert check(run_sample, tuple(module.parameters()), fast_mode=True)


def test_errors_match_pytorch(kind):
    info = MODULE_INFOS[kind]
    errors = info.module_error_inputs_func(info, "cpu", torch.float32, False, False)
    assert errors
    for error in errors:
        sample = error.module_error_input
        raises = pytest.raises(error.error_type, match=error.error_regex)
        with fastlstm.torch.enable():
            if error.error_on == ModuleErrorEnum.CONSTRUCTION_ERROR:
                with raises:
                    build_module(info, sample.constructor_input, torch.float32)
                continue
            constructor_input = sample.constructor_input
            module = info.module_cls(*constructor_input.args, **constructor_input.kwargs)
            with raises:
                module(*sample.forward_input.args, **sample.forward_input.kwargs)
