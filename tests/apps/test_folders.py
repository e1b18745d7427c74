"""An export of several parts, converted together."""

import json
import os

import numpy as np
import onnx
import pytest

import autocast
from autocast.apps.folder_files import MANIFEST
from tests.cases.kit import Draw
from tests.support.commands import cli, posix_only, refusal
from tests.support.models import parse, rows, run, session, types

FP32, FP16 = 1, 10


def part(given, taken, body="", width=16, seed=0):
    text = f"g (float[1,{width}] {taken}) => (float[1,{width}] {given}) <float big = {{3e4}}> {{ {body or f'{given} = MatMul ({taken}, w)'} }}"
    return parse(text, {"w": Draw(seed).matrix(width, width)})


def application(folder, x):
    (hidden,) = session(f"{folder}/encoder.onnx").run(None, {"x": x})
    return session(f"{folder}/onnx/decoder.onnx").run(None, {"memory": np.copy(hidden)})[0]


def export(here, encoder="", decoder=""):
    (here / "export/onnx").mkdir(parents=True)
    (here / "export/tokenizer.json").write_text("{}")
    onnx.save(part("hidden", "x", encoder), "export/encoder.onnx")
    onnx.save(part("y", "memory", decoder, seed=1), "export/onnx/decoder.onnx")
    with autocast.record("feeds"):
        for x in rows()["x"]:
            application("export", x[None])


def mode_of(path):
    return os.stat(path).st_mode & 0o777


def listed(folder):
    return sorted(
        str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST
    )


def test_a_folder_gives_a_folder_with_the_same_names_and_one_report(here):
    export(here)
    ended = cli("--onnx_path", "export/", "-d", "feeds", "--report", "r.json")
    assert ended.code == 0 and "export.fp16: every part passed" in ended.out
    assert listed(here / "export.fp16") == listed(here / "export")
    x = rows(1)["x"]
    assert application("export.fp16", x.astype(np.float16)) == pytest.approx(application("export", x), abs=0.02)

    report = autocast.Report.load("r.json")
    assert report.passed and str(report) == ended.out.rstrip()
    assert report.to_dict()["links"] == [
        {"producer": "encoder.onnx", "output": "hidden", "consumer": "onnx/decoder.onnx", "input": "memory"}
    ]


@pytest.mark.parametrize(
    "bodies",
    [
        {"encoder": "h = MatMul (x, w)  hidden = Mul (h, big)", "decoder": "t = Tanh (memory)  y = MatMul (t, w)"},
        {"decoder": "f = Floor (memory)  y = MatMul (f, w)"},
    ],
)
def test_a_link_is_fp32_on_both_sides_if_one_needs_it(here, bodies):
    export(here, **bodies)
    autocast.convert("export", "feeds", output_path="out", data_max=1e4)
    ends = types(onnx.load("out/encoder.onnx"))["hidden"], types(onnx.load("out/onnx/decoder.onnx"))["memory"]
    assert ends == (FP32, FP32) and types(onnx.load("out/encoder.onnx"))["x"] == FP16


def test_a_link_through_a_slice_has_one_type(here):
    (here / "export").mkdir()
    onnx.save(parse("g (float[1,T,16] x) => (float[1,T,16] hidden) { hidden = Tanh (x) }"), "export/encoder.onnx")
    onnx.save(parse("g (float[1,1,16] last) => (float[1,1,16] y) { y = Floor (last) }"), "export/decoder.onnx")
    with autocast.record("feeds"):
        (hidden,) = session("export/encoder.onnx").run(None, {"x": Draw().normal(1, 8, 16)})
        session("export/decoder.onnx").run(None, {"last": hidden[:, -1:]})
    autocast.convert("export", "feeds", output_path="out", profile_shapes="x*:[1,99,16]")
    assert types(onnx.load("out/encoder.onnx"))["hidden"] == types(onnx.load("out/decoder.onnx"))["last"] == FP32


def test_parts_that_have_nothing_to_do_with_each_other_are_not_linked(here):
    (here / "export").mkdir()
    with autocast.record("feeds"):
        for seed, name in enumerate("abc"):
            onnx.save(part("y", "x", seed=seed), f"export/{name}.onnx")
            session(f"export/{name}.onnx").run(None, rows(1, seed=seed))
    assert autocast.convert("export", "feeds").report.to_dict()["links"] == []


@pytest.mark.parametrize("calls", [{"en": 5, "de": 3}, {"en": 5, "de": 0}])
def test_parts_that_differ_only_in_their_data_files_have_feeds_of_their_own(here, calls):
    for seed, name in enumerate(calls):
        (here / "export" / name).mkdir(parents=True)
        saving = {"save_as_external_data": True, "location": "model.onnx_data"}
        onnx.save(part("y", "x", width=32, seed=seed), f"export/{name}/model.onnx", **saving)
    with autocast.record("feeds"):
        for name, count in calls.items():
            for x in Draw(count).normal(count, 1, 32):
                session(f"export/{name}/model.onnx").run(None, {"x": x})
    german, english = autocast.convert("export", "feeds").report.to_dict()["parts"]
    assert english["report"]["verification"]["total_feeds"] == 5
    assert german["report"]["verification"]["total_feeds"] == (calls["de"] or 5)
    assert german["borrowed_from"] == (None if calls["de"] else "en/model.onnx")


def test_a_part_that_never_ran_borrows_feeds_or_is_marked(here):
    export(here, decoder="f = Floor (memory)  y = MatMul (f, w)")
    onnx.save(part("z", "memory", seed=2), "export/sibling.onnx")
    onnx.save(part("b", "a", width=8), "export/stranger.onnx")
    result = autocast.convert("export", "feeds")
    parts = {entry["name"]: entry for entry in result.report.to_dict()["parts"]}
    assert parts["sibling.onnx"]["borrowed_from"] == "onnx/decoder.onnx" and parts["sibling.onnx"]["report"]["passed"]
    assert parts["stranger.onnx"]["report"]["passed"] is None and result.report.passed is None
    assert "NOT VERIFIED in full: stranger.onnx" in str(result.report)
    result.save("out")
    assert types(onnx.load("out/sibling.onnx"))["memory"] == FP32 and types(onnx.load("out/stranger.onnx"))["w"] == FP16


def test_options_reach_the_part_that_they_name(here):
    export(here)
    parts = autocast.convert("export", "feeds", tolerance={"y": 1e-9}).report.to_dict()["parts"]
    assert [entry["report"]["totals"]["low_share"] for entry in parts] == [1, 0]
    assert "no output 'z'" in refusal("--onnx_path", "export", "-d", "feeds", "--tolerance", "z:0.1")


def test_external_data_keeps_its_name(here):
    (here / "export").mkdir()
    onnx.save(part("y", "x", width=64), "export/m.onnx", save_as_external_data=True, location="m.onnx_data")
    autocast.convert("export", rows(width=64), output_path="out")
    assert listed(here / "out") == ["m.onnx", "m.onnx_data"] and os.path.getsize("out/m.onnx_data") == 64 * 64 * 2
    assert run("out/m.onnx", rows(1, 64))[0].dtype == np.float16


def test_a_failure_leaves_the_older_folder_and_nothing_else(here, monkeypatch):
    export(here)
    autocast.convert("export", "feeds", output_path="out", keep_io_types=True)
    before, names = (here / "out/encoder.onnx").read_bytes(), sorted(os.listdir())

    def full_disk(model, weights, path, **_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("autocast.graph.save.save", full_disk)
        assert "No space" in refusal(
            "--onnx_path", "export", "-d", "feeds", "--output_path", "out", "--log_level", "ERROR"
        )
    assert (here / "out/encoder.onnx").read_bytes() == before and sorted(os.listdir()) == names
    autocast.convert("export", "feeds", output_path="out", report="out/report.html")
    assert (here / "out/encoder.onnx").read_bytes() != before and sorted(os.listdir()) == names


def test_no_file_of_the_users_is_replaced(here):
    export(here)
    (here / "out").mkdir()
    (here / "out/notes.txt").write_text("mine")
    flags = ["--onnx_path", "export", "-d", "feeds", "--output_path"]
    assert "would lose 'notes.txt'" in refusal(*flags, "out")
    assert "overlaps" in refusal(*flags, "export/fp16") and "overlaps" in refusal(*flags, ".")
    assert "overwrite the input" in refusal(*flags, "new", "--report", "export/tokenizer.json")
    assert "no .onnx file" in refusal("--onnx_path", "out")


def test_a_batch_converts_a_folder_once(here):
    export(here)
    (here / "jobs.toml").write_text('[[job]]\nonnx_path = "export"\ncalibration_data = "feeds"')
    for status in ("done", "skipped"):
        assert cli("batch", "jobs.toml", "--report", "b.json").code == 0
        assert json.loads((here / "b.json").read_text())["jobs"][0]["status"] == status


@posix_only
def test_originals_edited_copies_and_linked_inputs_are_not_replaced(here):
    export(here)
    autocast.convert("export", "feeds", output_path="out")
    assert "would lose 'encoder.onnx'" in refusal("emulate", "out", "--output_path", "export")
    (here / "view").mkdir()
    (here / "view/encoder.onnx").symlink_to(here / "out/encoder.onnx")
    assert "overlaps" in refusal("--onnx_path", "view", "--output_path", "out")
    (here / "out/tokenizer.json").write_text('{"edited": true}')
    assert "would lose 'tokenizer.json'" in refusal("--onnx_path", "export", "-d", "feeds", "--output_path", "out")


def test_a_folder_is_compared_on_data_and_replayed_by_its_plan(here):
    export(here)
    result = autocast.convert("export", "feeds", output_path="out", save_plan="plan.json", low_precision_type="bf16")
    assert autocast.compare("export", result, "feeds").passed
    assert "Compared export with out: every part passed" in cli("compare", "export", "out", "-d", "feeds").out
    assert cli("compare", "export", "out", "-d", "feeds", "--tolerance", "1e-5").code == 3
    assert cli("--onnx_path", "export", "--plan", "plan.json").code == 0
    for name in listed(here / "out"):
        assert (here / "export.bf16" / name).read_bytes() == (here / "out" / name).read_bytes()
    assert "plan of a folder" in refusal("--onnx_path", "export/encoder.onnx", "--plan", "plan.json")
    (here / "out/encoder.onnx").unlink()
    assert "lacks 'encoder.onnx'" in refusal("compare", "export", "out", "-d", "feeds")


def test_the_applications_speedup_weighs_each_part_by_its_calls(here):
    (here / "export").mkdir()
    onnx.save(part("y", "x", width=1024), "export/large.onnx")
    onnx.save(part("y", "x"), "export/small.onnx")
    with autocast.record("feeds"):
        session("export/large.onnx").run(None, rows(1, 1024))
        for x in rows(50)["x"]:
            session("export/small.onnx").run(None, {"x": x[None]})
    report = autocast.convert("export", "feeds", target="cuda").report
    record = report.to_dict()
    large, small = (each["report"]["speed"][0]["estimated_seconds"] for each in record["parts"])
    whole = (large["before"] + 50 * small["before"]) / (large["after"] + 50 * small["after"])
    assert record["speed"][0]["estimated_speedup"] == pytest.approx(whole)
    assert f"{whole:.2f}x" in str(report).splitlines()[1]


def test_min_speedup_judges_the_whole_folder(here):
    (here / "export").mkdir()
    onnx.save(part("y", "x", width=2048), "export/large.onnx")
    onnx.save(part("y", "x"), "export/small.onnx")
    flags = ["--onnx_path", "export", "--target", "cuda", "--output_path", "out", "--report", "out/r.json"]
    assert cli(*flags, "--min_speedup", 100).code == 4 and os.listdir("out") == ["r.json"]
    record = json.loads((here / "out/r.json").read_text())
    whole = record["speed"][0]["estimated_speedup"]
    _, small = (each["report"]["speed"][0]["estimated_speedup"] for each in record["parts"])
    assert small < whole
    assert cli(*flags, "--min_speedup", (small + whole) / 2).code == 0


def test_the_report_of_a_folder_with_a_failing_part_holds_every_part(here):
    export(here)
    limits = ["--tolerance", "hidden:1e-9", "--op_types_to_include", "MatMul"]
    ended = cli("--onnx_path", "export", "-d", "feeds", *limits, "--report", "r.json", "--report", "r.html")
    assert ended.code == 3 and "error: encoder.onnx: " in ended.err and not (here / "export.fp16").exists()
    report = autocast.Report.load("r.json")
    assert [each["report"]["passed"] for each in report.to_dict()["parts"]] == [False, True]
    assert report.passed is False and "FAILED in some parts" in str(report)


def test_a_comparison_names_the_part_that_the_data_does_not_fit(here):
    export(here)
    onnx.save(part("b", "a", width=8), "export/stranger.onnx")
    autocast.convert("export", "feeds", output_path="out")
    ended = cli("compare", "export", "out", "-d", "feeds", "--report", "r.html")
    assert ended.code == 3 and "NOT VERIFIED in full: stranger.onnx" in ended.out


@pytest.mark.parametrize(("current", "output"), [("out", "."), ("out/onnx", "..")])
def test_the_current_folder_is_never_replaced(here, monkeypatch, current, output):
    export(here)
    result = autocast.convert(here / "export", "feeds", output_path="out")
    monkeypatch.chdir(current)
    assert "current folder" in refusal("--onnx_path", here / "export", "--output_path", output)
    with pytest.raises(autocast.UsageError, match="current folder"):
        result.save(output)


@posix_only
def test_a_folder_and_its_files_keep_their_permissions_and_the_draft_is_private(here, monkeypatch):
    export(here)
    options = {"output_path": "out", "report": "out/reports/r.json"}
    autocast.convert("export", "feeds", **options)
    assert mode_of("out") == mode_of("export")
    modes = {"out": 0o750, "out/onnx": 0o700, "out/encoder.onnx": 0o600, "out/tokenizer.json": 0o640}
    modes["out/reports/r.json"] = 0o600
    for path, mode in modes.items():
        os.chmod(path, mode)

    draft_modes, save = set(), autocast.graph.save.save

    def watched_save(*arguments, **keywords):
        draft_modes.update(map(mode_of, here.glob(".out*/")))
        save(*arguments, **keywords)

    monkeypatch.setattr("autocast.graph.save.save", watched_save)
    autocast.convert("export", "feeds", external_data=True, **options)
    assert {path: mode_of(path) for path in modes} == modes
    assert mode_of("out/encoder.onnx.data") == 0o600 and draft_modes == {0o700}


def test_a_recorded_call_with_nan_is_skipped(here, caplog):
    export(here)
    with autocast.record("feeds"):
        application("export", np.full((1, 16), np.nan, np.float32))
    assert autocast.convert("export", "feeds").report.passed and "that hold NaN" in caplog.text


def test_a_folder_without_a_manifest_is_refused_even_if_it_looks_like_a_result(here):
    export(here)
    autocast.convert("export", "feeds", output_path="out")
    (here / "out" / MANIFEST).unlink()
    message = refusal("--onnx_path", "export", "-d", "feeds", "--output_path", "out")
    assert f"has no {MANIFEST}" in message and "Choose a new or empty folder" in message


def test_only_what_we_wrote_is_replaced(here):
    export(here)
    flags = ["--onnx_path", "export", "-d", "feeds", "--output_path", "out"]
    assert cli(*flags, "--tolerance", "1e-9").code == 0
    (here / "export/tokenizer.json").write_text('{"newer": true}')
    assert cli(*flags).code == 0
    ours = (here / "out/encoder.onnx").read_bytes()
    onnx.save(part("hidden", "x", seed=5), "out/encoder.onnx")
    assert "would lose 'encoder.onnx'" in refusal(*flags)
    (here / "out/encoder.onnx").write_bytes(ours)
    (here / "out/tokenizer.json").write_text('{"edited": true}')
    assert "would lose 'tokenizer.json'" in refusal(*flags)


@posix_only
def test_a_dangling_link_is_named(here):
    export(here)
    (here / "export/vocab.txt").symlink_to("gone.txt")
    assert "vocab.txt: this is a link to gone.txt" in refusal("--onnx_path", "export", "-d", "feeds")


@pytest.mark.parametrize("flags", [("--save_plan", "out/encoder.onnx"), ("--report", "out/tokenizer.json")])
def test_no_document_takes_the_place_of_a_file_of_the_folder(here, flags):
    export(here)
    assert "another output" in refusal("--onnx_path", "export", "-d", "feeds", "--output_path", "out", *flags)


@posix_only
def test_a_link_to_a_folder_is_not_lost(here):
    export(here)
    autocast.convert("export", "feeds", output_path="out")
    (here / "out/mine").symlink_to(here / "feeds")
    assert "would lose 'mine'" in refusal("--onnx_path", "export", "-d", "feeds", "--output_path", "out")
