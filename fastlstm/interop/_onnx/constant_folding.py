"""Evaluates the values of an ONNX graph that depend only on constants."""

import math

import numpy as np

from fastlstm._core.checks.array_checks import Array
from fastlstm._core.extras import require_extra
from fastlstm.interop import _limits
from fastlstm.interop._limits import MemoryBudget
from fastlstm.interop._onnx.external_data import ExternalDataReader
from fastlstm.interop._onnx.graph import STANDARD_DOMAINS, GraphValue, get_subgraphs

with require_extra("interop"):
    import onnx
    from onnx import helper, numpy_helper

# Operators whose run time is linear in the sizes of their inputs and outputs.
_FOLDABLE_OPERATORS = {
    *("Constant", "ConstantOfShape", "Identity", "Cast", "CastLike", "Shape", "Size"),
    *("Slice", "Split", "Concat", "Gather", "Pad", "Expand", "Tile"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Add", "Sub", "Mul", "Div", "Neg", "Pow", "Sqrt", "ReduceL2", "ReduceSum"),
    *("QuantizeLinear", "DequantizeLinear"),
}
# Only inputs of few elements, such as axes and slice bounds, determine a shape by their values.
_MAX_SHAPE_INPUT_SIZE = 1024
# onnx.reference implements (De)QuantizeLinear from this opset on. It extends the earlier versions.
_MIN_QUANTIZATION_OPSET = 19


class ConstantFolder:
    """Evaluates values on demand, and charges each resulting array to `budget`."""

    def __init__(
        self, model: onnx.ModelProto, model_path: str | None, budget: MemoryBudget
    ) -> None:
        self.budget = budget
        self._external_data = ExternalDataReader(model_path, budget)
        versions = [
            opset.version for opset in model.opset_import if opset.domain in STANDARD_DOMAINS
        ]
        self._opset = max(versions, default=onnx.defs.onnx_opset_version())

    def evaluate_value(self, value: GraphValue, depth: int = 0) -> Array:
        """Raises ValueError if `value` depends on a graph input or on an unsupported operator."""
        _limits.check_depth(depth)
        if value.cached_array is None:
            value.cached_array = self._compute_array(value, depth)
        return value.cached_array

    def _compute_array(self, value: GraphValue, depth: int) -> Array:
        if value.initializer is not None:
            return self._read_tensor(value.initializer)
        node = value.producer
        if node is None:
            raise ValueError(
                f"The weights depend on the input {value.name!r:.200}, expected an initializer or "
                "a constant that the file stores."
            )
        if node.op_type not in _FOLDABLE_OPERATORS or node.domain not in STANDARD_DOMAINS:
            raise ValueError(
                f"The weights depend on a node with op_type {node.op_type!r:.60} and domain "
                f"{node.domain!r:.60}, expected one of the standard operators "
                f"{', '.join(sorted(_FOLDABLE_OPERATORS))}. Apply constant folding to the model "
                "first."
            )
        for attribute in node.attribute:
            if attribute.HasField("t"):
                array = self._read_tensor(attribute.t)
                if node.op_type == "Constant":
                    return array
                attribute.t.CopyFrom(numpy_helper.from_array(array))
            elif attribute.HasField("sparse_tensor") or get_subgraphs(attribute):
                kind = "sparse tensor" if attribute.HasField("sparse_tensor") else "graph"
                raise ValueError(
                    f"The weights depend on a {node.op_type} node whose attribute "
                    f"{attribute.name!r:.60} is a {kind}, expected a number, a string or a dense "
                    "tensor."
                )
        inputs = {
            operand.name: self.evaluate_value(operand, depth + 1)
            for operand in value.producer_inputs
            if operand
        }
        self._reserve_outputs(node, inputs)
        return self._run_node(node, inputs)[list(node.output).index(value.name)]

    def _reserve_outputs(self, node: onnx.NodeProto, inputs: dict[str, Array]) -> None:
        """Charges the outputs' inferred sizes to the budget, before they are allocated."""
        shape_inputs = {
            name: numpy_helper.from_array(array)
            for name, array in inputs.items()
            if array.size <= _MAX_SHAPE_INPUT_SIZE
        }
        schema = onnx.defs.get_schema(node.op_type, self._opset)
        output_types = onnx.shape_inference.infer_node_outputs(
            schema, node, _make_type_protos(inputs), shape_inputs
        )
        for output_type in output_types.values():
            tensor_type = output_type.tensor_type
            dims = tensor_type.shape.dim
            if not (tensor_type.HasField("shape") and all(d.HasField("dim_value") for d in dims)):
                raise ValueError(
                    f"The weights depend on a {node.op_type} node whose outputs "
                    f"{list(node.output)!r:.200} have a dynamic shape, expected a static shape. "
                    "Apply constant folding to the model first."
                )
            itemsize = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type).itemsize
            byte_count = itemsize * math.prod(abs(dim.dim_value) for dim in dims)
            self.budget.consume_bytes(byte_count, f"The output of a {node.op_type} node")

    def _run_node(self, node: onnx.NodeProto, inputs: dict[str, Array]) -> list[Array]:
        from onnx.reference import ReferenceEvaluator

        node.domain = ""
        graph = helper.make_graph(
            [node],
            "constants",
            [helper.make_value_info(*item) for item in _make_type_protos(inputs).items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output],
        )
        opset = self._opset
        if node.op_type.endswith("Linear"):
            opset = max(opset, _MIN_QUANTIZATION_OPSET)
        evaluator = ReferenceEvaluator(graph, opsets={"": opset})
        return [np.asarray(output) for output in evaluator.run(None, inputs)]

    def _read_tensor(self, tensor: onnx.TensorProto) -> Array:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            content = self._external_data.read_bytes(entries)
            tensor = onnx.TensorProto(
                name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=content
            )
        array = numpy_helper.to_array(tensor)
        self.budget.consume_bytes(array.nbytes, tensor.name)
        return array


def _make_type_protos(arrays: dict[str, Array]) -> dict[str, onnx.TypeProto]:
    return {
        name: helper.make_tensor_type_proto(
            helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
        )
        for name, array in arrays.items()
    }
