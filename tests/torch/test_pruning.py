"""Assigning `_flat_weights`, or pruning weights and sizes, has the same effect as in torch.nn."""

import copy
import gc
import itertools
import weakref

import pytest
import torch
from torch import nn

from fastlstm import interop
from fastlstm.torch import accelerate
from tests.support.torch_modules import (
    CELL_KINDS,
    LAYER_KINDS,
    assert_tensors_close,
    compute_results,
    create_module_pair,
    create_random_tensor,
    force_fallback,
    uses_engine,
    wrap_compiled,
)


def halve_flat_weights(module):
    module._flat_weights = [weight / 2 for weight in module._flat_weights]


def halve_one_flat_weight(module):
    module._flat_weights[1] = module.weight_hh_l0 / 2


def unregister_parameter(module):
    module.raw = module._parameters.pop("weight_hh_l0")
    module._flat_weights[1] = module.raw / 2


def halve_then_replace_parameter(module):
    halve_flat_weights(module)
    module.bias_ih_l0 = nn.Parameter(-module.bias_ih_l0)


def replace_parameter_call_and_halve(module):
    module.bias_ih_l0 = nn.Parameter(-module.bias_ih_l0)
    module(torch.ones(1, 3, dtype=torch.float64))
    halve_flat_weights(module)


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize(
    ("kind", "wrap"),
    [
        *((kind, lambda module: module) for kind in LAYER_KINDS),
        ("GRU", force_fallback),
        ("LSTM", wrap_compiled),
    ],
)
@pytest.mark.parametrize(
    "change",
    [
        halve_flat_weights,
        halve_one_flat_weight,
        unregister_parameter,
        halve_then_replace_parameter,
        replace_parameter_call_and_halve,
    ],
)
def test_modified_flat_weights_match_torch_nn(kind, wrap, change):
    pytorch_module = create_module_pair(kind, 3, 5, 2)[1]
    x = create_random_tensor(4, 2, 3)
    fastlstm_module = accelerate(copy.deepcopy(pytorch_module))
    call = wrap(fastlstm_module)
    call(x)
    change(fastlstm_module)
    change(pytorch_module)
    assert_tensors_close(
        compute_results(fastlstm_module, x, call=call), compute_results(pytorch_module, x)
    )


def test_from_torch_reads_flat_weights():
    gru = create_module_pair("GRU", 3, 5)[1]
    x = create_random_tensor(4, 3).detach()
    halve_flat_weights(gru)
    assert_tensors_close(torch.tensor(interop.from_torch(gru)(x.numpy())[0]), gru(x)[0])


def assign_data(module, name, weight):
    getattr(module, name).data = weight


def assign_parameter(module, name, weight):
    setattr(module, name, nn.Parameter(weight))


@pytest.mark.parametrize("assign", [assign_data, assign_parameter])
@pytest.mark.parametrize(
    ("kind", "initial_options", "pruned_options"),
    [
        *((kind, {}, {}) for kind in CELL_KINDS),
        *((kind, *[{"num_layers": 2, "bidirectional": True}] * 2) for kind in LAYER_KINDS),
        ("LSTM", {"proj_size": 6}, {"proj_size": 2}),
    ],
)
def test_sizes_and_weights_can_be_pruned_in_any_order(
    assign, kind, initial_options, pruned_options
):
    sizes = {"input_size": 5, "hidden_size": 4, **pruned_options}
    pytorch_module = create_module_pair(kind, **sizes)[1]
    x = create_random_tensor(3, 5)
    size_names = [name for name in sizes if name.endswith("size")]
    for order in itertools.permutations([*size_names, "weights"]):
        fastlstm_module = create_module_pair(kind, 8, 7, **initial_options)[0]
        fastlstm_module(create_random_tensor(3, 8))
        for step in order:
            if step == "weights":
                for name, weight in pytorch_module.state_dict().items():
                    assign(fastlstm_module, name, weight.clone())
            else:
                setattr(fastlstm_module, step, sizes[step])
        assert_tensors_close(
            compute_results(fastlstm_module, x), compute_results(pytorch_module, x)
        )
        assert uses_engine(fastlstm_module)


CELL_CHANGES = {
    "fewer inputs": (True, lambda cell: assign_data(cell, "weight_ih", cell.weight_ih.data[:, :2])),
    "removed bias": (True, lambda cell: setattr(cell, "bias_hh", None)),
    "added bias": (
        False,
        lambda cell: assign_parameter(cell, "bias_ih", cell.weight_hh.data[:, 0]),
    ),
}


@pytest.mark.parametrize("kind", CELL_KINDS)
@pytest.mark.parametrize("name", CELL_CHANGES)
def test_cell_with_inconsistent_attributes_matches_torch_nn(kind, name):
    bias, change = CELL_CHANGES[name]
    fastlstm_module, pytorch_module = create_module_pair(kind, 3, 5, bias)
    change(fastlstm_module)
    change(pytorch_module)
    x = create_random_tensor(4, pytorch_module.weight_ih.shape[1])
    assert_tensors_close(compute_results(fastlstm_module, x), compute_results(pytorch_module, x))
    with pytest.raises(ValueError, match="but its attributes describe"):
        fastlstm_module(x, mask=[True] * 4)
    with pytest.raises(ValueError, match="but its attributes describe"):
        interop.from_torch(pytorch_module)


@pytest.mark.parametrize("has_own_flat_weights", [False, True])
def test_replaced_parameter_may_be_freed_during_compilation(has_own_flat_weights):
    fastlstm_module = create_module_pair("GRU", 3, 5)[0]
    x = create_random_tensor(4, 3)
    replaced = [fastlstm_module.weight_hh_l0]
    weak_reference = weakref.ref(replaced[0])
    fastlstm_module.weight_hh_l0 = torch.nn.Parameter(fastlstm_module.weight_hh_l0.detach() / 2)
    if has_own_flat_weights:
        fastlstm_module._flat_weights = [
            weight.detach() / 2 for weight in fastlstm_module._flat_weights
        ]

    def compile_graph(graph, inputs):
        replaced.clear()
        gc.collect()
        return graph

    torch.compiler.reset()
    call = torch.compile(fastlstm_module, backend=compile_graph, fullgraph=True)
    first_outputs = call(x)
    gc.collect()
    assert weak_reference() is None
    assert_tensors_close((first_outputs, call(x)), (fastlstm_module(x), fastlstm_module(x)))
