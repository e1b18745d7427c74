"use strict";
// Names come from the model, so all text enters the page through textContent.
const byId = (id) => document.getElementById(id);
const whole = JSON.parse(byId("report").textContent);
// A folder's page shows the part whose number follows the # of its address.
const shownPart = whole.parts?.[Number(location.hash.slice(1))] ?? whole.parts?.[0];
const report = shownPart?.report ?? whole;
const { verification, totals, nodes, format_limits: limits } = report;
const LOW = limits.name.toUpperCase();
const ROWS_AT_ONCE = 100;
const SERIES = ["low", "fp32"];  // the colours of a target's runtimes

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const percent = (share) => (share === null ? "–" : `${(100 * share).toFixed(1)}%`);
const heading = (node) => (node.reason || "").split(": ")[0];

function figure(value, digits = 3) {
  if (value === null) return "–";
  const x = Number(value);
  if (!Number.isFinite(x)) return Number.isNaN(x) ? "NaN" : x > 0 ? "∞" : "-∞";
  const isPlain = x === 0 || (Math.abs(x) >= 1e-4 && Math.abs(x) < 1e6);
  return isPlain ? String(Number(x.toPrecision(digits))) : x.toExponential(1);
}

function size(bytes) {
  const step = Math.min(3, Math.floor(Math.log10(Math.max(bytes, 1)) / 3));
  return `${figure(bytes / 1000 ** step)} ${["B", "kB", "MB", "GB"][step]}`;
}

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

// A cell is its text, or its text and its class.
function fillTable(id, titles, rows) {
  const table = byId(id);
  table.replaceChildren();
  table.hidden = rows.length === 0;
  const head = add(table, "tr");
  titles.forEach((title) => add(head, "th", title));
  for (const cells of rows) {
    const row = add(table, "tr");
    cells.forEach((cell) => add(row, "td", ...[cell].flat()));
  }
}

function explanation() {
  if (report.passed === null) return `${report.not_verified[0].toUpperCase()}${report.not_verified.slice(1)}.`;
  const where = verification.method === "emulation"
    ? `by ${LOW} emulation, assuming ${verification.accumulation.toUpperCase()} sums inside MatMul and Conv, and TF32 ${verification.tf32 ? "on" : "off"}`
    : `on ${verification.method}`;
  const inputs = verification.random_inputs ? " of random inputs" : "";
  const count = verification.feeds.length;
  const total = verification.total_feeds;
  const sentences = [`Measured on ${count} of ${total} feed${total === 1 ? "" : "s"}${inputs}, ${where}.`];
  if (verification.metric) sentences.push(`The error is the mean of the metric ${verification.metric}.`);
  if (verification.run_failure) sentences.push(`The runtime cannot run it: ${verification.run_failure}.`);
  if (verification.longest_run) sentences.push(`The result ran on its own state, for up to ${verification.longest_run} steps.`);
  else if (verification.state.length) sentences.push("Outputs are fed back, and only single steps were verified.");
  const { divergence, needed_tolerance: needed } = verification;
  if (verification.not_loaded) sentences.push(`Loading it was not checked: ${verification.not_loaded}.`);
  if (!report.passed && Number(needed) <= Math.max(0.1, 10 * report.tolerance)) sentences.push(`It needs a tolerance above ${figure(needed)}.`);
  if (divergence) {
    const how = divergence.overflows ? "gives inf or NaN" : "diverges";
    sentences.push(`It first ${how} at '${divergence.tensor}', from the ${divergence.op_type} '${divergence.node}'.`);
  }
  return sentences.join(" ");
}

function showVerdict() {
  document.title = `autocast: ${report.converted}`;
  byId("subject").textContent = `${report.original} → ${report.converted}`;
  const warned = report.passed && report.warnings.length;
  byId("verdict").className = warned ? "warned" : report.passed === null ? "" : report.passed ? "passed" : "failed";
  byId("headline").textContent = report.passed === null
    ? "Not verified"
    : `${report.passed ? "Passed" : "Failed"}: error ${figure(report.error, 2)}, tolerance ${figure(report.tolerance)}`;
  if (warned) byId("headline").textContent += `, with ${warned} warning${warned === 1 ? "" : "s"}`;
  byId("explanation").textContent = explanation();
  const kept = nodes.filter((node) => node.precision === "fp32").length;
  const measured = verification?.measured_seconds;
  const figures = [
    ...report.speed.map((s) => [`Estimated speed-up, ${s.runtime.replace(/ONNX Runtime's | provider/g, "")}`, `${s.estimated_speedup.toFixed(2)}×`]),
    ...(measured ? [[`Measured speed-up, ${verification.method}`, `${(measured.before / measured.after).toFixed(2)}×`]] : []),
    [`Multiply-adds in ${LOW}`, percent(totals.low_share)],
    ["Nodes in FP32", `${kept.toLocaleString("en")} of ${nodes.length.toLocaleString("en")}`],
    ["Casts", totals.casts.toLocaleString("en")],
    [`Weights, from ${size(totals.weight_bytes.before)}`, size(totals.weight_bytes.after)],
  ];
  if (Object.keys(report.rescaling?.weights ?? {}).length) figures.push(["Weights rescaled", Object.keys(report.rescaling.weights).length]);
  for (const [label, value] of figures) {
    const card = add(byId("figures"), "div");
    add(card, "dt", label);
    add(card, "dd", value);
  }
  const [assumed] = report.speed;
  if (assumed) {
    const batch = assumed.batch_size ? `batch size ${assumed.batch_size}` : "the model's fixed batch size";
    byId("assumptions").textContent = `The speed-ups are estimates for NVIDIA's ${assumed.device}, at ${batch}.`;
  }
  // A folder's own warnings have no part's name before them.
  const shared = shownPart ? whole.warnings.filter((text) => !whole.parts.some((part) => text.startsWith(`${part.name}: `))) : [];
  [...shared, ...report.warnings].forEach((warning) => add(byId("warnings"), "li", warning));
}

function showFolder() {
  byId("folder").hidden = false;
  byId("folder").className = whole.passed === null ? "" : whole.passed ? "passed" : "failed";
  byId("folder-subject").textContent = `${whole.original} → ${whole.converted}`;
  byId("folder-headline").textContent = whole.passed === null
    ? "Not verified in full"
    : whole.passed ? "Every part passed" : "Failed in some parts";
  fillTable("parts", ["Part", "Verdict", "Error", "Estimated speed-up", LOW, "Weights", "Feeds"],
    whole.parts.map(({ name, borrowed_from: lender, report: own }) => [
      [name, "name"], own.passed ? "passed" : [own.passed === null ? "not verified" : "failed", "fp32"], figure(own.error, 2),
      own.speed.map((each) => `${each.estimated_speedup.toFixed(2)}× on ${each.runtime}`).join(", "), percent(own.totals.low_share), size(own.totals.weight_bytes.after),
      [lender ? `borrowed from ${lender}` : own.calibration ? "its own" : "none", "text"],
    ]));
  [...byId("parts").rows].slice(1).forEach((row, index) => {
    row.className = whole.parts[index] === shownPart ? "shown" : "";
    row.onclick = () => { location.hash = index; };
  });
  addEventListener("hashchange", () => location.reload());
}

function showReasons() {
  const reasons = report.reasons;
  byId("costs").hidden = reasons.length === 0;
  fillTable("reasons", ["Reason", "Nodes", "Time", "How to override it"],
    reasons.map((r) => [r.heading, r.nodes.toLocaleString("en"), percent(r.cost), [r.lift ?? "It follows from the others", "text"]]));
}

// Bars on a logarithmic axis from 10^first to 10^last, with dashed limits. Bars are {value, colour, tip}.
function plot(id, bars, first, last, marks, onPick = () => {}) {
  const canvas = byId(id);
  const LEFT = 56, RIGHT = 104, EDGE = 8;
  const slot = () => Math.min((canvas.clientWidth - LEFT - RIGHT) / bars.length, 48);

  function draw() {
    const { clientWidth: width, clientHeight: height } = canvas;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "12px system-ui, sans-serif";
    const level = (value) => {
      const power = Math.min(Math.max(Math.log10(value), first), last);
      return EDGE + (height - 2 * EDGE) * (last - power) / (last - first);
    };
    pen.textAlign = "right";
    for (let power = last; power >= first; power -= Math.ceil((last - first) / 8)) {
      pen.fillStyle = colour("line");
      pen.fillRect(LEFT, level(10 ** power), width - LEFT - RIGHT, 1);
      pen.fillStyle = colour("faint");
      pen.fillText(Math.abs(power) < 4 ? figure(10 ** power) : `1e${power}`, LEFT - 8, level(10 ** power) + 4);
    }
    // Where bars share a pixel, the colours that matter are drawn last.
    const each = slot();
    for (const name of ["low", "fp32", "bad"]) {
      pen.fillStyle = colour(name);
      bars.forEach((bar, index) => {
        const top = level(bar.value), thickness = Math.max(each > 4 ? each * 0.8 : each, 1);
        if (bar.colour === name) pen.fillRect(LEFT + index * each, top, thickness, height - EDGE - top + 1);
      });
    }
    Object.assign(pen, { textAlign: "left", fillStyle: colour("bad") });
    for (const [value, label] of marks.filter(([value]) => value >= 10 ** first && value <= 10 ** last)) {
      for (let x = LEFT; x < width - RIGHT; x += 9) pen.fillRect(x, level(value), 5, 1.2);
      pen.fillText(label, width - RIGHT + 8, level(value) + 4);
    }
  }

  const barAt = (event) => bars[Math.floor((event.offsetX - LEFT) / slot())];
  canvas.onmousemove = (event) => { byId(`${id}-tip`).textContent = barAt(event)?.tip ?? ""; };
  canvas.onclick = (event) => barAt(event) && onPick(barAt(event));
  addEventListener("resize", draw);
  draw();
}

function showChoices() {
  const choices = report.choices;
  byId("frontier").hidden = choices.length === 0;
  if (choices.length === 0) return;
  const gains = (choice) => choice.speed.map((entry) => `${entry.estimated_speedup.toFixed(2)}×`).join(" and ");
  fillTable("choices", ["--tolerance", "Error", `Multiply-adds in ${LOW}`, "Bytes of weights", "Estimated speed-up", ""],
    choices.map((choice) => [
      figure(choice.tolerance), (choice.is_verified ? "" : "about ") + figure(choice.error), percent(choice.low_share),
      choice.weight_bytes.toLocaleString("en"), gains(choice), choice.is_chosen ? "this result" : "",
    ]));
  choices[0].speed.forEach((entry, index) => add(byId("tradeoff-legend"), "span", entry.runtime, SERIES[index]));
  addEventListener("resize", () => plotChoices(choices));
  plotChoices(choices);
}

// The error, on a logarithmic axis, against the speed-up. There is a line for each runtime.
function plotChoices(choices) {
  const canvas = byId("tradeoff");
  const { clientWidth: width, clientHeight: height } = canvas;
  const LEFT = 56, RIGHT = 64, TOP = 16, BOTTOM = 24;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "12px system-ui, sans-serif";

  const power = (choice) => Math.log10(Math.max(Number(choice.error), 1e-7));
  const speeds = choices.flatMap((choice) => choice.speed.map((entry) => entry.estimated_speedup));
  const first = Math.floor(Math.min(...choices.map(power))), last = Math.floor(Math.max(...choices.map(power))) + 1;
  const slowest = Math.min(1, ...speeds) - 0.02, fastest = Math.max(1, ...speeds) + 0.02;
  const x = (speed) => LEFT + (width - LEFT - RIGHT) * (speed - slowest) / (fastest - slowest);
  const y = (exponent) => TOP + (height - TOP - BOTTOM) * (last - exponent) / (last - first);

  for (let exponent = first; exponent <= last; exponent++) {
    pen.fillStyle = colour("line");
    pen.fillRect(LEFT, y(exponent), width - LEFT - RIGHT, 1);
    Object.assign(pen, { textAlign: "right", fillStyle: colour("faint") });
    pen.fillText(figure(10 ** exponent), LEFT - 8, y(exponent) + 4);
  }
  pen.textAlign = "center";
  for (let step = 0; step <= 4; step++) {
    const speed = slowest + (fastest - slowest) * step / 4;
    pen.fillText(`${speed.toFixed(2)}×`, x(speed), height - 6);
  }
  pen.textAlign = "left";
  choices[0].speed.forEach((_, index) => {
    const points = choices.map((choice) => [x(choice.speed[index].estimated_speedup), y(power(choice)), choice]);
    pen.strokeStyle = pen.fillStyle = colour(SERIES[index]);
    pen.beginPath();
    points.forEach(([left, top]) => pen.lineTo(left, top));
    pen.stroke();
    let labelled = -Infinity;  // the height of the last label, so that the next one does not cover it
    for (const [left, top, choice] of points.reverse()) {
      pen.beginPath();
      pen.arc(left, top, 3.5, 0, 2 * Math.PI);
      pen.fill();
      pen.beginPath();
      pen.arc(left, top, choice.is_chosen ? 7 : 0, 0, 2 * Math.PI);
      pen.stroke();
      if (Math.abs(top - labelled) < 12) continue;
      pen.fillText(figure(choice.tolerance), left + 10, top + 14);
      labelled = top;
    }
  });
}

function plotAgainstTolerance(id, bars) {
  const tolerance = Math.min(Number(report.tolerance), 1e3);
  const powers = bars.map((bar) => Math.log10(bar.value)).filter(Number.isFinite).concat(Math.log10(tolerance));
  const first = Math.floor(powers.reduce((a, b) => Math.min(a, b)) - 0.3);
  const last = Math.ceil(powers.reduce((a, b) => Math.max(a, b)) + 0.1);
  plot(id, bars, first, last, [[tolerance, "tolerance"]]);
}

function bounds(node) {
  const values = Object.values(node.outputs).flat().map(Number);
  return values.length ? [Math.min(...values), Math.max(...values)] : null;
}

function showRanges() {
  byId("low-label").textContent = LOW;
  const bars = nodes.filter(bounds).map((node) => {
    const value = Math.max(...bounds(node).map(Math.abs));
    const tip = `${node.name} (${node.op_type}) reaches ${figure(value)}`;
    return { node, value, tip, colour: node.precision === "fp32" ? "fp32" : "low" };
  });
  byId("layers").hidden = bars.length === 0;
  // A mask near -3e38 would flatten all the rest.
  const highest = bars.reduce((most, bar) => (bar.value < 1e14 ? Math.max(most, bar.value) : most), 1e5);
  const marks = [[limits.largest, `largest ${LOW}`], [limits.smallest_normal, "smallest normal"]];
  plot("ranges", bars, -6, Math.ceil(Math.log10(highest) + 0.3), marks, ({ node }) => {
    byId("search").value = node.name;
    byId("filter").value = "";
    showNodes();
    byId("table").scrollIntoView({ behavior: "smooth" });
  });
}

function showAccuracy() {
  byId("accuracy").hidden = !verification;
  if (!verification) return;
  const tolerance = Math.min(Number(report.tolerance), 1e3);
  const bars = verification.feeds.map(({ source, error }) => ({
    value: Number(error), colour: Number(error) > tolerance ? "bad" : "low", tip: `${source}: ${figure(error)}`,
  }));
  plotAgainstTolerance("errors", bars);
  fillTable("outputs", ["Output", "Error", "Worst", "Worst sample", "Cosine", "Top-1 agreement"],
    verification.outputs.map((output) => [
      [output.name, "name"], figure(output.error), figure(output.worst_error),
      [output.worst_sample + (output.fault ? `: ${output.fault}` : ""), "text"],
      figure(output.cosine_similarity, 7), percent(output.top1_agreement),
    ]));
  const { atol, rtol } = report.options;
  const criteria = [verification.metric ? `the metric ${verification.metric}` : "the error of each output and of its parts"];
  if (atol != null || rtol != null) criteria.push(`each element, within atol ${JSON.stringify(atol)} or rtol ${JSON.stringify(rtol)}`);
  byId("criteria").textContent = `What was checked: ${criteria.join("; and ")}.`;
  fillTable("findings", ["Check", "Of", "Where", "Error", "Limit"],
    verification.findings.slice(0, 8).map((f) => [
      f.view, [f.subject, "name"], [f.detail, "text"], [figure(f.error), Number(f.severity) > 1 ? "fp32" : ""], figure(f.limit),
    ]));
  fillTable("decisions", ["Decision", "Falls the other way", "Error of its input"],
    verification.decisions.map((d) => [[d.node, "name"], `${d.flipped} of ${d.total}`, figure(d.input_error)]));
}

const searchable = nodes.map((node) => `${node.name}\n${node.op_type}\n${node.reason ?? ""}`.toLowerCase());
const groupsOf = (node) => [node.precision.toUpperCase(), ...(node.reason ? [`FP32: ${heading(node)}`] : [])];

function showNodes(most = ROWS_AT_ONCE) {
  const words = byId("search").value.toLowerCase().split(/\s+/), group = byId("filter").value;
  const found = nodes.filter((node, index) =>
    (!group || groupsOf(node).includes(group)) && words.every((word) => searchable[index].includes(word)));
  fillTable("nodes", ["Node", "Operator", "Type", "Output range", "Work", "Why FP32"],
    found.slice(0, most).map((node) => [
      [node.name, "name"], node.op_type, [node.precision.toUpperCase(), node.precision === "fp32" ? "fp32" : "low"],
      bounds(node)?.map((bound) => figure(bound)).join(" … ") ?? "–", node.work ? percent(node.work) : "",
      [node.reason ?? "", "text"],
    ]));
  byId("count").textContent = `${found.length.toLocaleString("en")} of ${nodes.length.toLocaleString("en")} nodes`;
  byId("more").hidden = found.length <= most;
  byId("more").onclick = () => showNodes(most * 3);
}

function showControls() {
  const counts = new Map();
  nodes.flatMap(groupsOf).forEach((group) => counts.set(group, (counts.get(group) ?? 0) + 1));
  add(byId("filter"), "option", "All nodes").value = "";
  for (const group of [...counts.keys()].sort()) add(byId("filter"), "option", `${group} (${counts.get(group)})`).value = group;
  byId("search").oninput = byId("filter").onchange = () => showNodes();
}

if (shownPart) showFolder();
showVerdict();
showReasons();
showChoices();
showRanges();
showAccuracy();
showControls();
showNodes();
byId("next").hidden = !report.trtexec;
byId("trtexec").textContent = report.trtexec;
const { options, versions, rescaling, renamed, calibration } = report;
byId("details").textContent = JSON.stringify({ options, versions, rescaling, renamed, calibration }, null, 2);
