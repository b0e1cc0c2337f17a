// The first page: the project's jobs, and the nodes that it shares.

import { clusterCharts, sandboxCharts } from "./charts.js";
import { query, redraw, watch } from "./data.js";
import { h } from "./dom.js";
import { bytes, count, duration, percent } from "./format.js";
import { members } from "./members.js";
import { bar, card, ENDINGS, LIVE, loaded, quiet, sum, table, tagBar, tile } from "./parts.js";
import { jobLink, local, timeWindow } from "./route.js";

const FEW = 12;

export const watchOverview = (job) => watch(query("overview", { job, window: timeWindow() }), 2);

// `link` leads to the sandboxes with some tags.
export function tiles({ tags, start }, link) {
  const one = (title, tag, detail) => tile(title, count(tags[tag] ?? 0), detail, link(tag));
  const graded = sum(tags, ["passed", "not_passed"]);
  return h(
    ".tiles",
    null,
    one("Running", "running", `${count(tags.paused ?? 0)} paused`),
    one("Queued", "queued", `${count(tags.starting ?? 0)} starting`),
    tile("Time to start", duration(start.p50), `p99 ${duration(start.p99)}`),
    tile(tags.grader ? "Ended, graders too" : "Ended", count(sum(tags, ENDINGS)), `${count(sum(tags, ["failed", "lost"]))} failed or lost`),
    tile("Passed", percent((tags.passed ?? 0) / graded), `of ${count(graded)} graded`, link("passed")),
    one("With violations", "violations", `${count(tags.suspect ?? 0)} of them passed`),
  );
}

// A long table's first rows, until the user asks for all.
function shortened(name, headings, rows) {
  const all = local.get(name) || rows.length <= FEW;
  const more = h("button", { onclick: () => (local.set(name, true), redraw()) }, `Show all ${count(rows.length)}`);
  return [table(headings, all ? rows : rows.slice(0, FEW)), !all && h("footer", null, more)];
}

function jobs(overview) {
  const live = ({ tags }) => sum(tags, LIVE) > 0;
  const rows = Object.entries(overview.jobs)
    .sort(([, a], [, b]) => live(b) - live(a) || b.last - a.last)
    .map(([name, { tags }]) => [
      h("a", { href: jobLink(name) }, name || h("i", null, "no job")),
      tagBar(tags, [...LIVE, ...ENDINGS]),
      count(sum(tags, ["running", "paused"])),
      count(sum(tags, ["queued", "starting"])),
      count(sum(tags, ENDINGS)),
      percent((tags.passed ?? 0) / sum(tags, ["passed", "not_passed"])),
      tags.violations ? h("a.badge.red", { href: jobLink(name, { tags: "violations" }) }, count(tags.violations)) : 0,
    ]);
  const headings = ["Job", "States", "Live>", "Queued>", "Ended>", "Passed>", "Violations>"];
  const content = rows.length ? shortened("jobs", headings, rows) : quiet("No sandboxes yet. Try: dsec run python -- python -V");
  return card("Jobs", overview.more_jobs && "the live and the newest", content);
}

function nodes(overview) {
  const rows = Object.entries(overview.nodes)
    .sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }))
    .map(([name, node]) => [
      name,
      [bar([[node.memory, "violet"], [node.budget - node.memory, "empty"]]), h("small", null, `${bytes(node.memory)} of ${bytes(node.budget)}`)],
      count(node.sandboxes),
      h("span", { class: !node.room && "badge amber", title: node.nearest_limit }, node.room ? count(node.room) : "full"),
      percent(node.cpu_pressure / 100),
    ]);
  const headings = ["Node", "Memory", "Sandboxes>", "Can start>", "CPU wait>"];
  return card("Nodes", "shared by all projects", rows.length ? shortened("nodes", headings, rows) : quiet("No node has joined."));
}

export function projectPage() {
  return loaded(watchOverview(null), (overview) => [
    tiles(overview, (tags) => query("#/sandboxes", { tags })),
    h(".three", null, sandboxCharts(overview.series), clusterCharts(overview.series)),
    h(".two", null, jobs(overview), nodes(overview)),
  ]);
}

export const sandboxesPage = () => members(null, watchOverview(null).value?.tags ?? {});
