"""ONNX Runtime's own operators: their kernels, their work and their subgraphs. Also the shapes that a result declares."""

import numpy as np
import onnx
import pytest

import autocast
from autocast.graph.work import Work
from autocast.passes.normalize import load_graph
from autocast.targets.target import runtime_named
from tests.cases.kit import Draw
from tests.support.models import low_nodes, parse, run


def contrib(text, weights=None):
    return parse(text, weights, opset=21, ir_version=10, domain="com.microsoft")


def between_matmuls(nodes, weights):
    """The nodes turn h, which is 3 tokens of width 64, into e."""
    d = Draw(5)
    text = f"g (float[1,3,64] x) => (float[1,3,64] y) {{ h = MatMul (x, w)  {nodes}  y = MatMul (e, v) }}"
    return contrib(text, weights | {"w": d.matrix(64, 64), "v": d.matrix(64, 64)})


def layers():
    """Each operator's nodes, weights and multiply-adds."""
    d = Draw()
    routing = "flat = Reshape (h, tokens)  route = MatMul (flat, router)"
    router = {"router": d.matrix(64, 4), "tokens": np.array([-1, 64])}
    mixing = 'k = 4, activation_type = "silu", normalize_routing_weights = 1'
    packed = {"up": d.integers(0, 256, 4, 128, 32).astype(np.uint8), "s1": d.uniform(0.01, 0.03, 4, 128)}
    packed |= {"down": d.integers(0, 256, 4, 64, 32).astype(np.uint8), "s2": d.uniform(0.01, 0.03, 4, 64)}
    heads = 'q_num_heads = 2, kv_num_heads = 2, update_rule = "linear"'
    return {
        "MoE": (
            f'{routing}  [it] e = com.microsoft.MoE <{mixing}> (h, route, up, "", down)',
            router | {"up": d.normal(4, 128, 64, scale=0.1), "down": d.normal(4, 64, 128, scale=0.1)},
            3 * 4 * 2 * 128 * 64,
        ),
        "QMoE": (
            f"""{routing}  [it] e = com.microsoft.QMoE <k = 2, activation_type = "swiglu", swiglu_fusion = 1>
            (h, route, up, s1, "", down, s2)""",
            router | packed,
            3 * 2 * (128 * 64 + 64 * 64),
        ),
        "LinearAttention": (f"[it] e, state = com.microsoft.LinearAttention <{heads}> (h, h, h)", {}, 2 * 3 * 64 * 32),
        "CausalConvWithState": (
            "[it] e, state = com.microsoft.CausalConvWithState (h, taps)",
            {"taps": d.normal(3, 1, 4)},
            3 * 64 * 4,
        ),
        "GroupQueryAttention": (
            """[it] e, keys, values = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 2>
            (h, h, h, "", "", last, total)""",
            {"last": np.array([2], np.int32), "total": np.array(3, np.int32)},
            2 * 3 * 64 * 3,
        ),
    }


@pytest.mark.parametrize("op", layers())
def test_a_compute_bound_contrib_operator_is_converted_and_counted(op):
    nodes, weights, multiply_adds = layers()[op]
    model, data = between_matmuls(nodes, weights), Draw(1).normal(8, 3, 64)
    result = autocast.convert(model, {"x": data}, keep_io_types=True).to_proto()
    (expected,), (actual,) = (run(each, {"x": data[:1]}) for each in (model, result))
    assert "it" in low_nodes(result) and np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)
    graph = load_graph(model)
    assert Work(graph, {"e": (1, 3, 64)}).multiply_adds(graph.by_name["it"]) == multiply_adds


def test_a_quantized_table_gets_16_bit_scales():
    d = Draw()
    text = """g (int64[1,4] ids) => (float[1,4,64] y) {
        [it] e = com.microsoft.GatherBlockQuantized <bits = 8, block_size = 32> (table, ids, scales)  y = MatMul (e, v) }"""
    weights = {"table": d.integers(0, 256, 500, 64).astype(np.uint8), "scales": d.uniform(0.01, 0.02, 500, 2)}
    model = contrib(text, weights | {"v": d.matrix(64, 64)})
    assert "it" in low_nodes(autocast.convert(model, {"ids": d.integers(0, 500, 8, 4)}))


@pytest.mark.parametrize("op", ["GroupQueryAttention", "QMoE"])
def test_the_table_knows_the_operators_without_an_fp32_kernel(op):
    cuda = runtime_named("cuda")
    assert [cuda.has_kernel(f"com.microsoft.{op}", name, 1) for name in ("fp32", "fp16")] == [False, True]


@pytest.mark.parametrize("tolerance", [6e-4, 5e-4, 4e-4])
def test_the_search_does_not_promote_a_node_without_an_fp32_kernel(tolerance):
    model = between_matmuls(*layers()["GroupQueryAttention"][:2])
    result = autocast.convert(model, {"x": Draw(1).normal(8, 3, 64)}, target="cuda", tolerance=tolerance)
    assert "it" in low_nodes(result) or not low_nodes(result)


# Generation inside the graph


def decoder():
    """One step of a language model, with the names that the generation operators demand."""
    d = Draw()
    text = """step (int32[B,S] input_ids, int32[B,S] position_ids, int32[B,T] attention_mask, float[2,B,2,P,32] past_0)
    => (float[B,S,200] logits, float[2,B,2,T,32] present_0) {
        e = Gather (words, input_ids)  p = Gather (places, position_ids)  x = Add (e, p)
        [attend] a, present_0 = com.microsoft.Attention <num_heads = 2, unidirectional = 1> (x, qkv, bias, attention_mask, past_0)
        r = Add (x, a)
        [dense] u = MatMul (r, up)  g = Relu (u)  [head] logits = MatMul (g, out)
    }"""
    weights = {"words": d.normal(200, 64), "places": d.normal(64, 64), "out": d.matrix(256, 200, 4)}
    weights |= {"qkv": d.matrix(64, 192), "bias": d.normal(192, scale=0.1), "up": d.matrix(64, 256)}
    return contrib(text, weights).graph


def generator(op, bodies):
    beams = ", beams, one, penalty" if op == "BeamSearch" else ""
    text = f"""g (int32[B,S] input_ids) => (int64[B,{"N," if beams else ""}L] tokens)
    <int32[1] most = {{12}}, int32[1] one = {{1}}, int32[1] beams = {{2}}, float[1] penalty = {{1}}> {{
        sequences = com.microsoft.{op} <eos_token_id = 1, pad_token_id = 1, model_type = 0> (input_ids, most, one{beams})
        tokens = Cast <to = 7> (sequences)
    }}"""
    model = contrib(text)
    model.graph.node[0].attribute.extend(onnx.helper.make_attribute(name, decoder()) for name in bodies)
    return model


PROMPTS = [{"input_ids": Draw(seed).integers(2, 200, 1, 6).astype(np.int32)} for seed in range(8)]


def changed_sequences(model, result):
    return sum(not np.array_equal(run(model, feed)[0], run(result, feed)[0]) for feed in PROMPTS)


@pytest.mark.parametrize("bodies", [("decoder",), ("decoder", "init_decoder")])
@pytest.mark.parametrize("op", ["GreedySearch", "BeamSearch"])
def test_the_subgraphs_of_a_generation_operator_are_converted_and_keep_their_interface(op, bodies, tmp_path):
    model = generator(op, bodies)
    autocast.convert(model, PROMPTS).save(tmp_path / "m.onnx")
    result = onnx.load(tmp_path / "m.onnx")
    assert "attend" in low_nodes(result) and changed_sequences(model, result) <= 1
    before, after = ({a.name: (a.g.input, a.g.output) for a in m.graph.node[0].attribute} for m in (model, result))
    assert before == after


def test_two_decoders_may_read_a_shared_weight_in_different_types():
    model = generator("GreedySearch", ("decoder", "init_decoder"))
    model.graph.initializer.extend(decoder().initializer)
    for attribute in model.graph.node[0].attribute[-2:]:
        del attribute.g.initializer[:]
    result = autocast.convert(model, PROMPTS, nodes_to_exclude=["^dense$"]).to_proto()
    assert low_nodes(result) & {"dense", "dense_1"} == {"dense_1"} and changed_sequences(model, result) <= 1


# Declared shapes


def test_an_inner_tensor_with_an_unnamed_axis_is_declared_without_a_shape():
    text = """g (float[B,16] x, int64[2] size) => (float[B,16] y) {
        h = MatMul (x, w)  row = Reshape (h, size)  wide = Expand (row, size)  y = MatMul (wide, w) }"""
    feeds = [{"x": Draw(seed).normal(1, 16), "size": np.array([1, 16])} for seed in range(4)]
    result = autocast.convert(parse(text, {"w": Draw().matrix()}), feeds, keep_io_types=True).to_proto()
    declared = {value.name: value.type.tensor_type for value in result.graph.value_info}
    assert all(axis.dim_param or axis.dim_value for each in declared.values() for axis in each.shape.dim)
    assert declared["wide"].elem_type and [axis.dim_param or axis.dim_value for axis in declared["h"].shape.dim] == [
        "B",
        16,
    ]
