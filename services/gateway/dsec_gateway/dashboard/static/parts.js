// What several pages are made of.

import { post, redraw } from "./data.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { local } from "./route.js";

// By tag: its label and its colour.
export const TAGS = {
  queued: ["queued", "amber"],
  starting: ["starting", "amber"],
  running: ["running", "green"],
  paused: ["paused", "violet"],
  stopping: ["stopping", "grey"],
  stopped: ["stopped", "grey"],
  idle: ["idled out", "blue"],
  failed: ["failed to start", "red"],
  lost: ["lost", "red"],
  passed: ["passed", "green"],
  not_passed: ["not passed", "grey"],
  suspect: ["passed with violations", "red"],
  violations: ["any violation", "red"],
  dropped: ["flagged change", "red"],
  network: ["refused connection", "red"],
  crash: ["wrecked itself", "red"],
  limit: ["hit a limit", "amber"],
  episode: ["episode", "grey"],
  grader: ["grader", "blue"],
};
export const LIVE = ["running", "paused", "starting", "queued", "stopping"];
export const ENDINGS = ["stopped", "idle", "failed", "lost"];
export const VIOLATIONS = ["dropped", "network", "crash", "limit"];

export const label = (tag) => TAGS[tag]?.[0] ?? tag;
export const colour = (tag) => TAGS[tag]?.[1] ?? "grey";
export const sum = (tags, names) => names.reduce((total, name) => total + (tags[name] ?? 0), 0);
export const badge = (tag) => h("span.badge", { class: colour(tag) }, label(tag));
export const quiet = (...text) => h("p.quiet", null, text);

export function card(title, aside, ...content) {
  return h("section.card", { "aria-label": title }, h("header", null, h("h2", null, title), h(".aside", null, aside)), content);
}

// `view` of a source's value, and any error. An old value stays while the gateway is away.
export function loaded(source, view) {
  const error = source.error && h("p.error", { role: "alert" }, source.error.message);
  return [error, source.value ? view(source.value) : !error && quiet("Loading…")];
}

// A heading that ends in ">" is of a column of numbers.
export function table(headings, rows) {
  const cell = (tag, content, column) => h(tag, { class: headings[column].endsWith(">") && "number" }, content);
  const head = h("tr", null, headings.map((heading, column) => cell("th", heading.replace(/>$/, ""), column)));
  const body = rows.map((row) => h("tr", null, row.map((content, column) => cell("td", content, column))));
  return h(".scroll", null, h("table", null, h("thead", null, head), h("tbody", null, body)));
}

// Parts are [amount, colour, title].
export function bar(parts) {
  const shown = parts.filter(([amount]) => amount > 0);
  const whole = shown.reduce((total, [amount]) => total + amount, 0);
  return h(".bar", null, shown.map(([amount, tint, title]) => h("i", { class: tint, title, style: `flex: ${(1000 * amount) / whole}` })));
}

export const tagBar = (tags, names) => bar(names.map((tag) => [tags[tag], colour(tag), `${count(tags[tag])} ${label(tag)}`]));

export function tile(title, value, detail, href) {
  return h(href ? "a.tile" : ".tile", { href }, h("span", null, title), h("strong", null, value), h("small", null, detail));
}

// Pause, resume and stop, for what is at `path`. `possible` says which make sense now.
export function actions(path, what, possible) {
  async function act(action) {
    if (action === "stop" && !confirm(`Stop ${what}? This cannot be undone.`)) return;
    const attempt = { action };
    local.set("attempt", attempt);
    redraw();
    await post(`${path}/${action}`).catch((error) => (attempt.error = error.message));
    attempt.action = null;
    redraw();
  }
  const { action: busy, error } = local.get("attempt") ?? {};
  const button = (action, text) =>
    h("button", { class: action, disabled: Boolean(busy) || !possible[action], onclick: () => act(action) }, text, busy === action && "…");
  return h(".actions", null, error && h("span.error", { role: "alert" }, error), button("pause", "Pause"), button("resume", "Resume"), button("stop", "Stop"));
}
