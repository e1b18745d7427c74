import shutil

from benchmarks import probe_kernels, renew_targets

PAGE = """TensorRT 11.2 supports operators in the inclusive range of opset 9 to opset 24.

| Operator | Supported        | Supported Types  | Restrictions |
|----------|------------------|------------------|--------------|
| Abs      | Y                | FP32, FP16, BF16 |
| Det      | N                |
| NonZero  | Y [EXPERIMENTAL] | FP32, FP16       | Not in BF16 |
"""


def test_tensorrts_page_is_read():
    version, kernels = renew_targets.from_tensorrt_page(PAGE)
    assert version == "11.2"
    assert {op: list(types) for op, types in kernels.items()} == {
        "Abs": ["fp32", "fp16", "bf16"],
        "NonZero": ["fp32", "fp16"],
    }


def test_opsets_are_written_as_spans_that_are_open_at_both_ends():
    assert renew_targets.spans([13, 14, 15, 19, 27, 28], newest=28) == "1-15,19-19,27-"


def test_renewing_changes_only_the_version_and_the_kernels(tmp_path):
    path = shutil.copy(renew_targets.FOLDER / "tensorrt.json", tmp_path / "t.json")
    before = set(path.read_text().splitlines())
    version, kernels = renew_targets.from_tensorrt_page(PAGE)
    renew_targets.renew(path, version=version, kernels=kernels)
    after = path.read_text().splitlines()
    assert [line.split('"')[1] for line in after if line not in before] == ["version", "NonZero"]
    assert any("DequantizeLinear" in line for line in after) and not any("MatMul" in line for line in after)


def test_a_refusal_is_blamed_on_optional_inputs_only_if_they_explain_it():
    plain, with_lengths = frozenset({0, 1}), frozenset({0, 1, 4})
    assert probe_kernels.features_to_blame([plain], [with_lengths]) == [4]
    assert (
        probe_kernels.features_to_blame([with_lengths], [plain]) == probe_kernels.features_to_blame([], [plain]) == []
    )
