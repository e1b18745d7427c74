"""The operator table: the one place that says what each operator does to the values that it reads.

Analyses and rules do not list operator names. They ask for a node's ``Effect``, such as "rearranges its input" or "sums
along axes", and for the roles of its inputs. So one row at the end of this file teaches all of them a new operator.

ONNX Runtime's contrib operators go by their plain names, unless a standard operator has the same name. An operator that
is not listed has the effect ``OTHER``, and no analysis follows a value through it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any

# The graph's boundaries are nodes too. See ``graph.py``.
INPUT, OUTPUT, CARRY = "Input", "Output", "Carry"
# The domain of composite operators. Such a node stands for ONNX's operator of that name where the opset or the target
# lacks it. It is planned as one node, and ``passes/norms.py`` then decomposes it.
COMPOSITE = "autocast"


class Effect(StrEnum):
    """What an operator does to its data inputs."""

    INTERFACE = auto()
    CARRY = auto()  # passes a value into or out of an If, Loop or Scan

    VIEW = auto()  # keeps the values and their order, so it costs nothing on a GPU
    REARRANGE = auto()  # outputs every element of its inputs, and nothing else
    SELECT = auto()  # outputs some elements of its inputs, and perhaps zeros
    SCATTER = auto()  # replaces some values of its first input
    CAST = auto()
    SHAPE = auto()  # reads a tensor's shape, and none of its values

    SIGN = auto()  # changes signs only
    BOUND = auto()  # limits each value by another
    EXTREME = auto()  # gives the largest or the smallest of several values

    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    POWER = auto()
    EXP = auto()
    LOG = auto()  # or any other function that is infinitely steep at the end of its domain
    PERIODIC = auto()
    SATURATE = auto()  # is flat far from zero

    ACTIVATE = auto()  # is close to a multiple of its input far above zero, and small or linear below
    MIX = auto()  # gives weighted sums of a few of its values, of about their size
    SUM = auto()  # adds up along axes
    AVERAGE = auto()
    REDUCE = auto()  # any other reduction that sums
    CUMULATE = auto()
    SOFTMAX = auto()
    NORMALIZE = auto()

    LINEAR = auto()  # a matrix product or convolution of its first two inputs, plus a bias
    MULTIPLY_ADD = auto()  # any other operator whose cost is its multiply-adds

    COMPARE = auto()
    ROUND = auto()
    CHOOSE = auto()  # turns floats into indices or flags

    QUANTIZE = auto()
    DEQUANTIZE = auto()
    INTEGER_PRODUCT = auto()
    OTHER = auto()


COMPUTE_BOUND = frozenset({Effect.LINEAR, Effect.MULTIPLY_ADD})
REARRANGING = frozenset({Effect.VIEW, Effect.REARRANGE})
MOVING = REARRANGING | {Effect.SELECT}
COPYING = MOVING | {Effect.CAST}  # each output value is an input value, apart from rounding
PASSING = COPYING | {Effect.CARRY}  # the same, and across the border of a subgraph
ADDING = frozenset({Effect.ADD, Effect.SUBTRACT})
SCALING = frozenset({Effect.MULTIPLY, Effect.DIVIDE})
TOTALLING = frozenset({Effect.SUM, Effect.AVERAGE})
QUANTIZING = frozenset({Effect.QUANTIZE, Effect.DEQUANTIZE})
EXACT = MOVING | {Effect.SIGN, Effect.BOUND, Effect.EXTREME, Effect.CARRY}  # these never round a value
_KEEPING_MAGNITUDE = PASSING | ADDING | {Effect.MULTIPLY, Effect.SIGN, Effect.ACTIVATE, Effect.BOUND, Effect.MIX}

# Positions of inputs that several operators share.
WEIGHT, BIAS = 1, 2  # of a LINEAR operator
NUMERATOR, DIVISOR = 0, 1
SKIP_SUM = 3  # the output of a skip norm that holds the sum of its inputs
SCALE, ZERO_POINT = 1, 2  # of QuantizeLinear and DequantizeLinear


@dataclass(frozen=True)
class Operator:
    """One row of the table. Its tuples hold positions of inputs."""

    effect: Effect = Effect.OTHER
    data: tuple[int, ...] | None = None  # the inputs whose values reach the output; None for all
    sizes: tuple[int, ...] = ()  # their values set the size of an output
    coordinates: tuple[int, ...] = ()  # they hold coordinates, so a rounding error moves what is sampled
    parameters: tuple[int, ...] = ()  # they have a type variable of their own, and stay FP32 beside 16-bit data
    tables: tuple[int, ...] = ()  # lookup tables, of which it reads only as many elements as it writes
    masks: tuple[int, ...] = ()  # additive masks, where a huge negative value gives a probability of zero
    states: Mapping[int, int] = field(default_factory=dict)  # input -> the output that holds its next value

    power: float | None = None  # the fixed exponent to which it raises its input
    epsilon: float | None = None  # the default epsilon of a norm that is invariant to its input's scale
    summands: tuple[int, ...] = ()  # a skip norm adds these up first, and may give the sum as its output SKIP_SUM
    type_attribute: str | None = None  # the attribute that sets the output's type, where no input does

    is_homogeneous: bool = False  # scaling every float input by a positive number scales the output alike
    is_filter: bool = False  # the size of its output depends on its data
    is_random: bool = False
    gives_probabilities: bool = False
    has_narrow_intermediates: bool = False  # 16-bit kernels store its squares or exponentials in 16 bits

    def reads_data_at(self, position: int) -> bool:
        return self.data is None or position in self.data

    def grows_with(self, position: int) -> bool:
        """Whether the output is large when this input is."""
        if self.effect is Effect.DIVIDE:
            return position == NUMERATOR
        return self.effect in _KEEPING_MAGNITUDE and self.reads_data_at(position)


_TABLE: dict[str, Operator] = {}
_UNKNOWN = Operator()
_FIRST = (0,)


def operator(op: str, domain: str = "") -> Operator:
    """Return the operator's row, or a row without properties if it is not listed."""
    return _TABLE.get(f"{domain}.{op}") or _TABLE.get(op, _UNKNOWN)


def type_attributes() -> set[str]:
    """Return the names of the attributes that set an output's type, such as Cast's ``to``."""
    return {row.type_attribute for row in _TABLE.values() if row.type_attribute}


def _row(names: str, effect: Effect, **properties: Any) -> None:
    """Add the same row for each of the space-separated operator names."""
    properties.setdefault("is_homogeneous", effect in EXACT | ADDING | TOTALLING)
    for name in names.split():
        _TABLE[name] = Operator(effect, **properties)


_row(f"{INPUT} {OUTPUT}", Effect.INTERFACE)
_row(CARRY, Effect.CARRY, is_homogeneous=False)
_row("Loop", Effect.OTHER, sizes=(0,))
_row("Atan Asinh Softsign HardSigmoid", Effect.OTHER)  # large inputs give small outputs, so no rule is needed

_row("Identity Squeeze Unsqueeze Flatten", Effect.VIEW, data=_FIRST)
_row("Reshape", Effect.VIEW, data=_FIRST, sizes=(1,))
_row("Transpose DepthToSpace SpaceToDepth ReverseSequence", Effect.REARRANGE, data=_FIRST)
_row("Expand Tile", Effect.REARRANGE, data=_FIRST, sizes=(1,))
_row("Concat", Effect.REARRANGE)
_row("Gather GatherElements GatherND Trilu", Effect.SELECT, data=_FIRST)
_row("Slice", Effect.SELECT, data=_FIRST, sizes=(1, 2, 4))
_row("Split", Effect.SELECT, data=_FIRST, sizes=(1,))
_row("Pad", Effect.SELECT, data=(0, 2), sizes=(1,))
_row("Compress", Effect.SELECT, data=_FIRST, is_filter=True)
_row("Where", Effect.SELECT, data=(1, 2))
_row("ScatterND", Effect.SCATTER, data=(0, 2), states={0: 0})
_row("ScatterElements", Effect.SCATTER, data=(0, 2))
_row("TensorScatter", Effect.SCATTER, data=(0, 1), states={0: 0})
_row("Cast", Effect.CAST, type_attribute="to")
_row("CastLike", Effect.CAST, data=_FIRST)
_row("Shape Size", Effect.SHAPE, data=())

_row("Neg Abs", Effect.SIGN)
_row("Relu Max Min", Effect.BOUND)
_row("Clip", Effect.BOUND, is_homogeneous=False)  # before opset 11 its limits are attributes
_row("LeakyRelu", Effect.ACTIVATE, is_homogeneous=True)
_row("Gelu FastGelu BiasGelu QuickGelu Swish HardSwish Mish Softplus", Effect.ACTIVATE)
_row("Elu Selu Celu PRelu ThresholdedRelu", Effect.ACTIVATE)
_row("MaxPool GlobalMaxPool ReduceMax ReduceMin", Effect.EXTREME, data=_FIRST)

_row("Add Sum Mean", Effect.ADD)
_row("Sub", Effect.SUBTRACT)
_row("Mul", Effect.MULTIPLY)
_row("Div", Effect.DIVIDE)
_row("Pow", Effect.POWER)
_row("Sqrt", Effect.POWER, power=0.5)
_row("Reciprocal", Effect.POWER, power=-1)
_row("Exp Expm1 Sinh Cosh", Effect.EXP)
_row("Log Log1p Acos Asin Acosh Atanh", Effect.LOG)
_row("Sin Cos Tan Mod", Effect.PERIODIC)
_row("Tanh Erf", Effect.SATURATE)
_row("Sigmoid", Effect.SATURATE, gives_probabilities=True)

_row("ReduceSum ReduceL1", Effect.SUM, data=_FIRST)
_row("ReduceMean GlobalAveragePool AveragePool", Effect.AVERAGE, data=_FIRST)
_row("ReduceL2 ReduceLogSum ReduceProd LpPool GlobalLpPool", Effect.REDUCE, data=_FIRST)
_row("ReduceSumSquare", Effect.REDUCE, data=_FIRST, power=2)
_row("ReduceLogSumExp", Effect.REDUCE, data=_FIRST, has_narrow_intermediates=True)
_row("CumSum CumProd LogCumSumExp", Effect.CUMULATE, data=_FIRST)
_row("Softmax", Effect.SOFTMAX, masks=_FIRST, gives_probabilities=True)
_row("LogSoftmax", Effect.SOFTMAX)
_row("LayerNormalization SimplifiedLayerNormalization RMSNormalization", Effect.NORMALIZE, epsilon=1e-5)
_row("InstanceNormalization GroupNormalization", Effect.NORMALIZE, epsilon=1e-5)
_row("BatchNormalization LpNormalization GroupNorm", Effect.NORMALIZE)
_row("SkipLayerNormalization", Effect.NORMALIZE, epsilon=1e-12, summands=(0, 1, 4))
_row("SkipSimplifiedLayerNormalization", Effect.NORMALIZE, epsilon=1e-12, summands=(0, 1, 3))
_row("EmbedLayerNormalization", Effect.NORMALIZE, tables=(2, 3, 4))
_row("MeanVarianceNormalization", Effect.OTHER, has_narrow_intermediates=True)

_row("MatMul Gemm Conv ConvTranspose", Effect.LINEAR)
_row("Einsum DeformConv FusedMatMul FusedGemm FusedConv NhwcConv MatMulNBits MatMulBnb4", Effect.MULTIPLY_ADD)
_row("TransposeMatMul MatMulPacked MatMulBlockQuantizedFp4Weight MatMulBlockQuantizedFp8Weight", Effect.MULTIPLY_ADD)
_row("GemmFloat8", Effect.MULTIPLY_ADD, type_attribute="dtype")
_row("MoE QMoE MoEPacked", Effect.MULTIPLY_ADD)
_row("LinearAttention CausalConvWithState", Effect.MULTIPLY_ADD, states={3: 1})
_row("VarlenCausalConvWithState", Effect.MULTIPLY_ADD, states={4: 1})
_row("GatedDeltaNet", Effect.MULTIPLY_ADD, states={6: 1})
_row("LSTM", Effect.MULTIPLY_ADD, states={5: 1, 6: 2})
_row("GRU RNN", Effect.MULTIPLY_ADD, states={5: 1})
_row("Attention", Effect.MULTIPLY_ADD, masks=(3,), states={4: 1, 5: 2})
_row("com.microsoft.Attention", Effect.MULTIPLY_ADD, masks=(5,), states={4: 1})
_row("MultiHeadAttention", Effect.MULTIPLY_ADD, masks=(5,), states={6: 1, 7: 2})
_row("GroupQueryAttention", Effect.MULTIPLY_ADD, masks=(10,), states={3: 1, 4: 2})
_row(
    "PagedAttention SparseAttention SparsePagedAttention DynamicSparseAttention",
    Effect.MULTIPLY_ADD,
    states={3: 1, 4: 2},
)
_row("DecoderMaskedSelfAttention PackedAttention", Effect.MULTIPLY_ADD, masks=(5,))
_row("DecoderMaskedMultiHeadAttention", Effect.MULTIPLY_ADD, masks=(4,), states={5: 1, 6: 2})
_row("PackedMultiHeadAttention", Effect.MULTIPLY_ADD, masks=(6,))
_row("LongformerAttention DecoderAttention QAttention", Effect.MULTIPLY_ADD)
_row("GatherPacked", Effect.OTHER, tables=(0,), type_attribute="output_dtype")
_row("DequantizeWithOrder", Effect.OTHER, type_attribute="to")
_row("GatherBlockQuantized", Effect.OTHER, tables=(0, 2, 3))

_row("Equal Greater GreaterOrEqual Less LessOrEqual", Effect.COMPARE)
_row("Floor Ceil Round", Effect.ROUND)
_row("ArgMax ArgMin Hardmax Sign", Effect.CHOOSE)
_row("TopK", Effect.CHOOSE, sizes=(1,))
_row("NonZero NonMaxSuppression", Effect.CHOOSE, is_filter=True)
_row("Multinomial", Effect.CHOOSE, is_random=True)
_row("Unique", Effect.OTHER, is_filter=True)

_row("QuantizeLinear trt.QuantizeLinear trt.TRT_FP8QuantizeLinear trt.TRT_INT4QuantizeLinear", Effect.QUANTIZE)
_row("trt.TRT_FP4DynamicQuantize trt.TRT_MXFP8DynamicQuantize", Effect.QUANTIZE)
_row("DequantizeLinear trt.DequantizeLinear", Effect.DEQUANTIZE, type_attribute="output_dtype")
_row("trt.TRT_FP8DequantizeLinear trt.TRT_INT4DequantizeLinear", Effect.DEQUANTIZE, type_attribute="output_dtype")
_row("trt.TRT_MXFP8DequantizeLinear", Effect.DEQUANTIZE, type_attribute="output_dtype")
_row("MatMulInteger ConvInteger", Effect.INTEGER_PRODUCT)

_row("Resize", Effect.MIX, data=_FIRST, sizes=(2, 3), coordinates=(1, 2), parameters=(1, 2))
_row("Upsample", Effect.MIX, data=_FIRST, sizes=(1,), coordinates=(1,))
_row("GridSample RoiAlign MaxRoiPool", Effect.MIX, data=_FIRST, coordinates=(1,))
_row("RotaryEmbedding Col2Im MaxUnpool CenterCropPad Shrink LRN", Effect.MIX, data=_FIRST)
_row("AffineGrid", Effect.OTHER, coordinates=(0,))
_row("Range", Effect.OTHER, sizes=(0, 1, 2), coordinates=(0, 1, 2))
_row("OneHot", Effect.OTHER, sizes=(1,), coordinates=(0, 1), parameters=(0, 1))
_row("ConstantOfShape", Effect.OTHER, sizes=(0,))
_row("Dropout", Effect.MIX, data=_FIRST, parameters=(1,))
_row("EyeLike", Effect.OTHER, type_attribute="dtype")
_row("BlackmanWindow HammingWindow HannWindow", Effect.OTHER, type_attribute="output_datatype")
_row("RandomNormal RandomNormalLike Bernoulli", Effect.OTHER, is_random=True, type_attribute="dtype")
_row("RandomUniform RandomUniformLike", Effect.OTHER, is_random=True, type_attribute="dtype")
