"""The HTML report, in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import onnx
import pytest

import autocast
from tests.support.models import SAMPLE, SAMPLE_DATA, STORED, dense, rows

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = [pytest.mark.browser, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")]

HELPERS = """
const text = (id) => document.getElementById(id).textContent;
const names = () => [...document.querySelectorAll("#nodes td.name")].map((cell) => cell.textContent);
const enter = (id, value, event) => { byId(id).value = value; byId(id).dispatchEvent(new Event(event)); return names(); };
const painted = (id) => byId(id).getContext("2d").getImageData(0, 0, 600, 140).data.filter(Boolean).length;
"""


def with_its_norm_apart():
    return autocast.convert(SAMPLE, SAMPLE_DATA, plan=STORED / "plan-2.json")


def evaluate(report, folder, expression):
    """The value of a JavaScript expression, once the page's own script has run to its end."""
    report.save(page := folder / "r.html")
    script = f"{HELPERS} document.title = JSON.stringify(text('details') && ({expression}));"
    page.write_text(page.read_text("utf-8").replace("</body>", f"<script>{script}</script></body>"), "utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [
        CHROMIUM,
        *flags.split(),
        "--disable-component-update",
        *as_root,
        f"--user-data-dir={folder / 'profile'}",
    ]
    dom = subprocess.run(
        [*command, "--dump-dom", page.as_uri()], capture_output=True, encoding="utf-8", timeout=120
    ).stdout
    return json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))


def test_the_page_shows_the_verdict_and_plots_and_its_table_can_be_searched_and_filtered(tmp_path):
    steps = "text('headline'), painted('ranges'), painted('errors'), enter('search', 'gemm', 'input')"
    steps += ", enter('search', '', 'input').length, enter('filter', 'FP32: variance', 'change').length"
    headline, ranges, errors, *tables = evaluate(with_its_norm_apart().report, tmp_path, f"[{steps}]")
    assert headline.startswith("Passed: error") and min(ranges, errors) > 1000
    assert tables == [["dense_0", "dense_1", "dense_2"], 14, 5]


def test_names_from_the_model_stay_text(tmp_path):
    model = dense()
    model.graph.node[0].name = name = "</script><img src=x><!-- $data"
    shown, images = evaluate(autocast.convert(model, rows()).report, tmp_path, "[names(), document.images.length]")
    assert name in shown and images == 0


def test_ten_thousand_nodes_make_a_small_table_that_still_finds_each_one(tmp_path):
    record = autocast.convert(dense(), rows(), verify_samples=0).report.to_dict()
    record["nodes"] = [{**record["nodes"][1], "name": f"layer{number}"} for number in range(10_000)]
    found = evaluate(
        autocast.Report(record), tmp_path, "[text('headline'), names().length, enter('search', 'layer9999', 'input')]"
    )
    assert found == ["Not verified", 100, ["layer9999"]]


def test_a_failed_comparison_says_where_it_breaks(tmp_path):
    report = autocast.compare(dense(), autocast.convert(dense(), rows()), rows(scale=1e6))
    headline, why = evaluate(report, tmp_path, "[text('headline'), text('explanation')]")
    assert headline.startswith("Failed: error ∞") and "first gives inf or NaN at 'h'" in why


def test_the_page_leads_with_the_estimate_and_prices_each_reason(tmp_path):
    figures, reasons = evaluate(with_its_norm_apart().report, tmp_path, "[text('figures'), text('reasons')]")
    assert figures.startswith("Estimated speed-up") and re.search(r"variance5\d+\.\d%.*--nodes_to_include", reasons)


def test_a_folders_page_lists_its_parts(tmp_path):
    (tmp_path / "export").mkdir()
    for name in "ab":
        onnx.save(dense(), tmp_path / "export" / f"{name}.onnx")
    report = autocast.convert(tmp_path / "export", rows()).report
    headline, parts, shown = evaluate(report, tmp_path, "[text('folder-headline'), text('parts'), text('subject')]")
    assert headline == "Every part passed" and "b.onnxpassed" in parts and shown.endswith("a.onnx")
