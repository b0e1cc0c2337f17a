// One job: why it is slow, how its sandboxes ended, and which they are.

import { sandboxCharts } from "./charts.js";
import { query, watch } from "./data.js";
import { h } from "./dom.js";
import { bytes, count, duration, percent } from "./format.js";
import { members } from "./members.js";
import { actions, bar, card, colour, ENDINGS, label, LIVE, loaded, quiet, sum, tagBar } from "./parts.js";
import { tiles, watchOverview } from "./project.js";
import { sandboxLink, timeWindow, withFields } from "./route.js";

const PARTS = { start: "amber", commands: "blue", grading: "violet", recorded: "green", between: "grey" };
const MEANINGS = {
  stopped: "by a client",
  idle: "unused or paused for too long",
  failed: "it never ran",
  lost: "by the platform: mask these",
};

const only = (tags) => withFields({ tags, search: null });
const line = (tint, ...cells) => h("li", null, h("span.key", { class: tint }, cells[0]), cells.slice(1).map((cell) => h("b", null, cell)));

function timeSpent({ time, sampled, slowest }) {
  if (!sampled) return quiet("No episode has a trajectory yet.");
  const whole = time.reduce((total, part) => total + part.seconds, 0);
  const parts = time.filter((part) => part.seconds).sort((a, b) => b.seconds - a.seconds);
  return [
    h("h3", null, `An episode's time, the mean of ${sampled} sampled`),
    bar(parts.map(({ part, text, seconds }) => [seconds, PARTS[part], text])),
    h("ul.legend", null, parts.map(({ part, text, seconds }) => line(PARTS[part], text, duration(seconds), percent(seconds / whole)))),
    h("h3", null, "Their slowest calls"),
    h("ul.legend", null, slowest.map(([seconds, id, call]) => h("li", null, h("a.mono.clipped", { href: sandboxLink(id) }, call), h("b", null, duration(seconds))))),
  ];
}

function whySlow(job) {
  const source = watch(query("diagnosis", { job, window: timeWindow() }), 10);
  const usage = source.value?.usage;
  const finding = ({ text, tag }) => h("li", null, text, tag && [" ", h("a", { href: only(tag) }, "Show")]);
  return card(
    "Where the time goes",
    usage && `now using ${bytes(usage.memory)} of memory and ${bytes(usage.disk)} of disk`,
    loaded(source, (diagnosis) => [
      diagnosis.findings.length ? h("ul.findings", null, diagnosis.findings.map(finding)) : h("p.fine", null, "Nothing waits for the platform."),
      timeSpent(diagnosis),
    ]),
  );
}

function endings({ tags, causes }) {
  const ended = sum(tags, ENDINGS);
  const one = (tag) =>
    line(colour(tag), [h("a", { href: only(tag) }, label(tag)), h("small", null, MEANINGS[tag])], count(tags[tag] ?? 0), percent((tags[tag] ?? 0) / ended));
  const cause = ([text, number]) => h("li", null, h("span", null, text), h("b", null, count(number)));
  return card(
    "Endings",
    `${count(ended)} ended`,
    tagBar(tags, ENDINGS),
    h("ul.legend", null, ENDINGS.map(one)),
    Object.keys(causes).length > 0 && [h("h3", null, "Causes"), h("ul.legend.causes", null, Object.entries(causes).map(cause))],
  );
}

export function jobPage(job) {
  const source = watchOverview(job);
  const tags = source.value?.tags ?? {};
  const possible = { pause: tags.running, resume: tags.paused, stop: sum(tags, LIVE) };
  return [
    h(".title", null, h("h1", null, job || "Sandboxes without a job"), job && actions(`jobs/${job}`, `every sandbox of ${job}`, possible)),
    loaded(source, (overview) => [
      tiles(overview, only),
      h(".three", null, sandboxCharts(overview.series)),
      h(".two", null, whySlow(job), endings(overview)),
    ]),
    members(job, tags),
  ];
}
