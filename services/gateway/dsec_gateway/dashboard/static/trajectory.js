// What a sandbox did, how that was graded, and what it changed.

import { query, redraw, reload, watch } from "./data.js";
import { h } from "./dom.js";
import { clock, count, duration } from "./format.js";
import { badge, card, loaded, quiet } from "./parts.js";
import { local } from "./route.js";

const FIRST_STEPS = 200;
const opens = (name, value = true) => () => (local.set(name, value), redraw());
const output = (name, text) => text && h("pre", { "data-name": name }, text);

// The pages of the trajectory that the user has asked for, as one source.
export function watchSteps(id, live) {
  const steps = [];
  for (let after = 0, number = 1; ; number++) {
    const path = query(`sandboxes/${id}/steps`, { after });
    const full = local.has(path);
    const source = watch(path, live && !full ? 3 : Infinity, live);
    const page = source.value;
    steps.push(...(page?.items ?? []).map((step) => ({ ...step, path: query(`sandboxes/${id}/steps/${step.index}`, { after }) })));
    if (page?.next) local.set(path, true);
    if (!page?.next || number >= (local.get("pages") ?? 20)) {
      const more = page?.next && opens("pages", number + 20);
      return { error: source.error, value: (page || after > 0) && { steps: steps.sort((a, b) => a.index - b.index), more } };
    }
    after = page.next;
  }
}

// A step with all of its body, which a page leaves out if it is long.
const whole = (step) => (step.partial ? watch(step.path) : { value: step });

function files({ files, more }, remark = () => null) {
  const tint = { "+": "plus", "-": "minus", "@": "hunk" };
  const one = (file) => {
    const head = [h("span.badge", { class: { added: "green", deleted: "red" }[file.kind] ?? "amber" }, file.kind), h("span.mono.path", null, file.path), remark(file.path), h("small", null, file.note)];
    const lines = file.hunks.split("\n");
    return file.hunks
      ? h("details.file", { key: file.path, open: files.length <= 8 || Boolean(remark(file.path)) }, h("summary", null, head), h("pre.diff", null, lines.map((line) => h("span", { class: tint[line[0]] }, line))))
      : h(".file", null, h(".summary", null, head));
  };
  return [files.length ? files.map(one) : quiet("Nothing has changed."), more > 0 && quiet(`And ${count(more)} more.`)];
}

function verdict(grade) {
  const tint = (outcome) => ({ passed: "green", skipped: "grey" })[outcome] ?? "red";
  const tests = Object.values(grade.counts).reduce((a, b) => a + b, 0);
  return [
    h("p.verdict", null, badge(grade.passed ? "passed" : "not_passed"), grade.reason),
    !grade.sealed && h("ul.findings", null, h("li", null, "The tests ran in the agent's own sandbox, where it can fake their result.")),
    grade.flagged.length > 0 && [
      h("h3", null, "Kept from the grader, for it could steer the tests"),
      h("ul.findings.red", null, grade.flagged.map(([path, reason]) => h("li", null, h("span.mono", null, path), `: ${reason}`))),
    ],
    tests > 0 && [
      h("h3", null, tests > grade.tests.length ? `${grade.tests.length} of ${count(tests)} tests` : "Tests"),
      h("ul.tests", null, grade.tests.map(([name, outcome]) => h("li", null, h("span.badge", { class: tint(outcome) }, outcome), h("span.mono", null, name)))),
    ],
    (grade.stdout || grade.stderr) && h("details", null, h("summary", null, "The test command's output"), output("stdout", grade.stdout), output("stderr", grade.stderr)),
  ];
}

export function reward(id, steps) {
  const grades = steps.filter((step) => step.kind === "grade");
  if (!grades.length) return null;
  const step = grades.at(-1);
  const graders = steps.some(({ kind }) => kind === "sieve") && h("a", { href: query("#/sandboxes", { search: id, tags: "grader" }) }, "Its graders");
  const aside = [grades.length > 1 && `the last of ${grades.length} grades`, graders];
  return card("Reward", aside, loaded(whole(step), ({ grade, error }) => (grade ? verdict(grade) : quiet(`Step ${step.index} holds no grade. `, error))));
}

// A live container's files are read only when the user asks, for it stands still meanwhile.
export function changes(id, info, steps) {
  const path = `sandboxes/${id}/changes`;
  const possible = info?.backend === "container" && ["running", "paused"].includes(info.state);
  const look = possible && h("button", { onclick: () => (reload(path), opens("look")()) }, "Read its files now");
  if (possible && local.get("look")) return card("Changed files", look, loaded(watch(path), files));
  const sieve = steps.findLast((step) => step.kind === "sieve" && step.ok);
  if (!sieve) return card("Changed files", look, quiet(possible ? "It has not been graded yet." : "Its changes are kept only by a sealed grade."));
  const graded = steps.findLast((step) => step.kind === "grade" && step.index < sieve.index);
  const flagged = new Map(graded && whole(graded).value?.grade?.flagged);
  const view = ({ preview, keep }) => {
    const kept = (file) => keep.some((place) => `${file}/`.startsWith(`${place.replace(/\/$/, "")}/`) || place.startsWith(file));
    return files(preview, (file) => (flagged.has(file.replace(/\/$/, "")) ? badge("dropped") : !kept(file) && h("span.badge.grey", null, "outside keep")));
  };
  return card("Changed files", [`when it was graded, at ${clock(sieve.started_at)}`, look], loaded(whole(sieve), (step) => step.preview && view(step)));
}

function body(step) {
  const rest = step.partial && h("button", { onclick: opens(step.path) }, "Show more");
  const parts = [
    (step.command?.includes("\n") || step.command?.length > 80) && output("command", step.command),
    output(step.kind === "record" ? "value" : "input", step.input),
    output("stdout", step.stdout),
    output("stderr", step.stderr),
    step.error && h("p.error", null, step.error),
    step.grade && verdict(step.grade),
    step.preview && files(step.preview),
    step.truncated && quiet("The log has only a part of this."),
    rest,
  ];
  return parts.some(Boolean) ? parts : quiet("No output.");
}

function stepRow(step, from, span) {
  const name = `step ${step.index}`;
  const open = local.get(name);
  const took = step.ended_at - step.started_at;
  const place = `margin-left: ${(100 * (step.started_at - from)) / span}%; width: ${(100 * took) / span}%`;
  return h(
    "li.step",
    null,
    h(
      "button",
      { "aria-expanded": String(Boolean(open)), onclick: opens(name, !open) },
      h("small", null, step.index),
      h("span.mono.clipped", null, step.command ? `$ ${step.command}` : { grade: "grade", sieve: "hand the changes to a grader" }[step.kind] ?? step.call),
      h("span.badge", { class: step.ok ? "grey" : "red" }, step.outcome),
      h("span.track", null, h("i", { class: step.kind === "run" ? "blue" : "violet", style: place })),
      h("small", null, duration(took)),
    ),
    open && h(".body", null, local.get(step.path) || !("stdout" in step) ? loaded(whole(step), body) : body(step)),
  );
}

export function trajectory(source) {
  return card(
    "Trajectory",
    source.value && `${count(source.value.steps.length)}${source.value.more ? "+" : ""} steps`,
    loaded(source, ({ steps, more }) => {
      if (!steps.length) return quiet("No step has ended yet, or none was recorded.");
      const shown = steps.slice(0, local.get("steps") ?? FIRST_STEPS);
      const from = steps[0].started_at;
      const span = shown.reduce((end, step) => Math.max(end, step.ended_at), from + 0.001) - from;
      const next = shown.length < steps.length ? opens("steps", shown.length + FIRST_STEPS) : more;
      return [h("ol.steps", null, shown.map((step) => stepRow(step, from, span))), next && h("footer", null, h("button", { onclick: next }, "More steps"))];
    }),
  );
}
