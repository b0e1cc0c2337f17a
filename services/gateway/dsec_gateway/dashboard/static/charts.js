import { redraw } from "./data.js";
import { h } from "./dom.js";
import { bytes, clock, count, duration, percent, rate } from "./format.js";
import { card } from "./parts.js";
import { local } from "./route.js";

// The next round number, which halves well.
function ceiling(value, binary) {
  if (binary) return 2 ** Math.ceil(Math.log2(value));
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((factor) => factor * power >= value * 0.999999);
}

// Runs of known values, as points. A lone one becomes a dot.
function runs(values, top) {
  const found = [[]];
  values.forEach((value, x) => (value == null ? found.push([]) : found.at(-1).push([x, 100 - (100 * value) / top])));
  return found.filter((run) => run.length);
}

function plot({ values, tint, filled }, top) {
  const parts = runs(values, top);
  const line = parts.map((run) => `M${[run[0], ...run].join("L")}`).join("");
  const area = parts.map((run) => `M${run[0][0]},100L${run.join("L")}V100Z`).join("");
  return [filled && h("path.area", { class: tint, d: area }), h("path.line", { class: tint, d: line })];
}

function point(bin) {
  if (local.get("bin") === bin) return;
  local.set("bin", bin);
  redraw();
}

// The legend has the values under the pointer, or else the latest.
function chart(title, times, format, least, lines) {
  const last = times.length - 1;
  const bin = local.get("bin");
  const top = ceiling(Math.max(least, ...lines.flatMap((line) => line.values)), format === bytes);
  const legend = lines.map(({ name, values, tint }) =>
    h("span.key", { class: tint }, name, h("b", null, format(bin == null ? values.findLast((value) => value != null) : values[bin]))),
  );
  const onpointermove = ({ clientX, currentTarget }) => {
    const box = currentTarget.getBoundingClientRect();
    point(Math.max(0, Math.min(last, Math.round((last * (clientX - box.left)) / box.width))));
  };
  const picture = h(
    "svg",
    { viewBox: `0 0 ${last} 100`, preserveAspectRatio: "none", role: "img", "aria-label": title, onpointermove, onpointerleave: () => point(null) },
    [0, 50, 100].map((y) => h("line.rule", { x1: 0, x2: last, y1: y, y2: y })),
    lines.map((line) => plot(line, top)),
    bin != null && h("line.cursor", { x1: bin, x2: bin, y1: 0, y2: 100 }),
  );
  const axis = (name, labels) => h(name, null, labels.map((text) => h("span", null, text)));
  const marks = [clock(times[0]), bin == null ? "" : clock(times[bin]), "now"];
  return card(title, legend, h(".chart", null, axis(".y", [top, top / 2, 0].map(format)), picture, axis(".x", marks)));
}

// Of a project or a job.
export function sandboxCharts(series) {
  const line = (name, tint, filled) => ({ name, values: series[name], tint, filled });
  return [
    chart("Creation rate", series.times, rate, 1, [line("asked", "grey"), line("started", "blue", true)]),
    chart("Queue", series.times, count, 2, [{ ...line("queued", "amber", true), name: "not yet started" }]),
    chart("Time to start", series.times, duration, 0.01, [line("p50", "blue", true), line("p99", "violet")]),
  ];
}

export function clusterCharts(series) {
  const total = (values) => values.reduce((a, b) => a + b, 0);
  const share = percent(total(series.hits) / (total(series.hits) + total(series.misses)));
  return [
    chart("Live sandboxes", series.times, count, 2, [{ name: "live", values: series.live, tint: "green", filled: true }]),
    chart("Memory on all nodes", series.times, bytes, 2 ** 26, [{ name: "used", values: series.memory, tint: "violet", filled: true }]),
    chart(`Layer cache hits: ${share}`, series.times, rate, 1, [
      { name: "hits", values: series.hits, tint: "green", filled: true },
      { name: "misses", values: series.misses, tint: "amber" },
    ]),
  ];
}
