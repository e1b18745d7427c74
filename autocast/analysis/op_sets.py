"""What operators do, as far as precision is concerned. Contrib operators go by their plain names."""

from __future__ import annotations

from onnx import TensorProto

from autocast.base.precision import FLOAT_TYPES
from autocast.ir.graph import Graph
from autocast.ir.node import Node
from autocast.ir.operators import CARRY


def _set(names: str) -> frozenset[str]:
    return frozenset(names.split())


LINEAR = _set("MatMul Gemm Conv ConvTranspose")
RECURRENT = _set("LSTM GRU RNN")
ATTENTION = _set("Attention MultiHeadAttention GroupQueryAttention")
HEAVY = LINEAR | RECURRENT | ATTENTION | _set("Einsum DeformConv FusedMatMul FusedConv NhwcConv MatMulNBits MatMulBnb4")

# These cost nothing on a GPU.
VIEWS = _set("Identity Reshape Squeeze Unsqueeze Flatten")
# The output holds every value of the float inputs, and no other.
REARRANGING = VIEWS | _set("Transpose Concat Expand Tile DepthToSpace SpaceToDepth ReverseSequence")
# The output holds some values of the float inputs, and perhaps zeros.
SELECTING = _set("Slice Split Gather GatherElements GatherND Compress Where Pad Trilu")
MOVING = REARRANGING | SELECTING
SCATTERS = _set("ScatterND ScatterElements")
LOOKUPS = _set("Gather GatherElements GatherND")
# Values pass through these without being rounded.
EXACT = MOVING | _set("Relu MaxPool GlobalMaxPool Neg Abs Max Min ReduceMax ReduceMin") | {CARRY}
# Scaling every float input by a positive number scales the output by the same.
HOMOGENEOUS = (EXACT - {CARRY}) | _set(
    "Add Sub Sum Mean LeakyRelu AveragePool GlobalAveragePool ReduceMean ReduceSum ReduceL1"
)

# Normalisations that ignore their first input's scale, once this epsilon (the default) is scaled with it.
SCALE_FREE = {
    "LayerNormalization": 1e-5,
    "SimplifiedLayerNormalization": 1e-5,
    "RMSNormalization": 1e-5,
    "InstanceNormalization": 1e-5,
    "GroupNormalization": 1e-5,
}
NORMS = frozenset(SCALE_FREE) | _set(
    "BatchNormalization LpNormalization GroupNorm SkipLayerNormalization "
    "SkipSimplifiedLayerNormalization EmbedLayerNormalization"
)
SOFTMAXES = _set("Softmax LogSoftmax")
SATURATING = _set("Tanh Sigmoid Erf")
AVERAGING = _set("ReduceMean ReduceSum GlobalAveragePool AveragePool")
CASTS = _set("Cast CastLike")
SHAPE_READERS = _set("Shape Size")
QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
RANDOM = _set("RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
DRAWING = RANDOM | _set("Bernoulli Multinomial")

ROUNDING = _set("Floor Ceil Round")
COMPARING = _set("Equal Greater GreaterOrEqual Less LessOrEqual")
_CHOOSING = _set("ArgMax ArgMin TopK NonZero NonMaxSuppression Hardmax Sign Multinomial")
_DECIDING = ROUNDING | COMPARING | _CHOOSING | CASTS
_WHOLE_TYPES = {number for name, number in TensorProto.DataType.items() if "INT" in name or name == "BOOL"}

# The attribute that sets the type of an output that no input binds.
TYPE_ATTRIBUTES = {
    "Cast": "to",
    DEQUANTIZE: "output_dtype",
    **dict.fromkeys(RANDOM | _set("EyeLike Bernoulli"), "dtype"),
    **dict.fromkeys(_set("BlackmanWindow HammingWindow HannWindow"), "output_datatype"),
}
# Inputs that steer an operator. They have a type variable of their own, and stay FP32 beside 16-bit data.
PARAMETERS = {"Resize": (1, 2), "Dropout": (1,), "OneHot": (0, 1)}
# Inputs that are positions, where an error is a shift and not a small change of value.
COORDINATES = {
    "GridSample": (1,),
    "AffineGrid": (0,),
    "RoiAlign": (1,),
    "MaxRoiPool": (1,),
    "Resize": (1, 2),
    "Upsample": (1,),
    "Range": (0, 1, 2),
    "OneHot": (0, 1),
}
# Inputs whose values set the size of an output.
SIZES = {
    "Reshape": (1,),
    "Expand": (1,),
    "Tile": (1,),
    "ConstantOfShape": (0,),
    "Range": (0, 1, 2),
    "Slice": (1, 2, 4),
    "Pad": (1,),
    "Split": (1,),
    "Resize": (2, 3),
    "Upsample": (1,),
    "TopK": (1,),
    "OneHot": (1,),
    "Loop": (0,),
}
# The size of these operators' outputs depends on their data.
FILTERS = _set("NonZero Compress NonMaxSuppression Unique")


def is_decision(graph: Graph, node: Node) -> bool:
    """Whether the node turns floats into a choice, which the smallest error can change."""
    if node.op not in _DECIDING or not node.inputs or graph.types.get(node.inputs[0]) not in FLOAT_TYPES:
        return False
    return node.op not in CASTS or graph.types.get(node.outputs[0]) in _WHOLE_TYPES


def power(graph: Graph, node: Node) -> float | None:
    """The exponent, if the node raises its first input to a fixed power."""
    if node.op == "Pow":
        return graph.scalar(node.inputs[1])
    if node.op == "Mul" and node.inputs[0] == node.inputs[1]:
        return 2
    return {"Sqrt": 0.5, "Reciprocal": -1}.get(node.op)
