"""Builds an ONNX graph from NumPy-like expressions."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from bochner.types import Array

_OPSETS, _IR_VERSION = {"": 19, "ai.onnx.ml": 3}, 9


@dataclass(frozen=True)
class Tensor:
    graph: "Graph"
    name: str
    dtype: np.dtype[Any]

    def apply(self, operator: str, *others: Any, dtype: Any = None, **attributes: Any) -> "Tensor":
        """Constants among `others` take this tensor's dtype."""
        inputs = [
            self,
            *(own if isinstance(own, Tensor) else self.graph.add_constant(own, self.dtype) for own in others),
        ]
        return self.graph.add_node(operator, inputs, dtype or self.dtype, **attributes)

    def __add__(self, other: Any) -> "Tensor":
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> "Tensor":
        return self.apply("Sub", other)

    def __mul__(self, other: Any) -> "Tensor":
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> "Tensor":
        return self.apply("Div", other)

    def __floordiv__(self, other: Any) -> "Tensor":
        return (self / other).apply("Floor")

    def __mod__(self, other: Any) -> "Tensor":
        return self - self // other * other

    def __matmul__(self, other: Any) -> "Tensor":
        return self.apply("MatMul", other)

    def compare(self, operator: str, other: Any) -> "Tensor":
        return self.apply(operator, other, dtype=bool)

    def cast(self, dtype: Any) -> "Tensor":
        if self.dtype == dtype:
            return self
        return self.apply("Cast", dtype=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def clip(self, low: Any, high: Any) -> "Tensor":
        return self.apply("Max", low).apply("Min", high)

    def replace_where(self, condition: "Tensor", value: Any) -> "Tensor":
        value = value if isinstance(value, Tensor) else self.graph.add_constant(value, self.dtype)
        return self.graph.add_node("Where", [condition, value, self], self.dtype)

    def take_columns(self, indices: Any) -> "Tensor":
        return self.apply("Gather", self.graph.add_constant(indices, np.int64), axis=1)

    def reshape_rows(self, *row_shape: int) -> "Tensor":
        return self.apply("Reshape", self.graph.add_constant([-1, *row_shape], np.int64))

    def sum_last_axis(self) -> "Tensor":
        return self.apply("ReduceSum", self.graph.add_constant([-1], np.int64), keepdims=0)

    def sort_rows(self, column_count: int) -> "Tensor":
        result = self.apply("TopK", self.graph.add_constant([column_count], np.int64), largest=0)
        self.graph.nodes[-1].output.append(f"{result.name}/indices")
        return result

    def look_up(self, table: Array) -> "Tensor":
        """The rows of `table` at these indices."""
        return self.graph.add_constant(table, table.dtype).apply("Gather", self.cast(np.int64))

    def map_keys(self, keys: list[Any], values: list[int], default: int) -> "Tensor":
        attributes = {"keys_strings" if self.dtype == object else "keys_int64s": keys, "values_int64s": values}
        return self.apply("LabelEncoder", dtype=np.int64, domain="ai.onnx.ml", default_int64=default, **attributes)


def concatenate_columns(parts: list[Tensor]) -> Tensor:
    return parts[0].apply("Concat", *parts[1:], axis=1) if len(parts) > 1 else parts[0]


@dataclass
class Graph:
    nodes: list[Any] = field(default_factory=list)
    constants: list[Any] = field(default_factory=list)
    inputs: list[Any] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)

    def add_input(self, name: str, dtype: Any) -> Tensor:
        self.inputs.append(_describe_tensor(name, np.dtype(dtype), (1,)))
        return Tensor(self, name, np.dtype(dtype))

    def add_output(self, name: str, tensor: Tensor, row_shape: tuple[int, ...]) -> None:
        self.nodes.append(helper.make_node("Identity", [tensor.name], [name]))
        self.outputs.append(_describe_tensor(name, tensor.dtype, row_shape))

    def add_constant(self, value: Any, dtype: Any) -> Tensor:
        name = f"/bochner/constant/{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return Tensor(self, name, np.dtype(dtype))

    def add_node(self, operator: str, inputs: list[Tensor], dtype: Any, **attributes: Any) -> Tensor:
        name = f"/bochner/{operator}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, [tensor.name for tensor in inputs], [name], **attributes))
        return Tensor(self, name, np.dtype(dtype))

    def build_model(self, name: str, metadata: dict[str, str]) -> ModelProto:
        graph = helper.make_graph(self.nodes, name, self.inputs, self.outputs, self.constants)
        opsets = [helper.make_opsetid(*item) for item in _OPSETS.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="bochner")
        helper.set_model_props(model, metadata)
        return model


def _describe_tensor(name: str, dtype: np.dtype[Any], row_shape: tuple[int, ...]) -> Any:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), ["N", *row_shape])
