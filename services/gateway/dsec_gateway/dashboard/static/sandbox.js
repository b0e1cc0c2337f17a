// One sandbox. Its record goes an hour after its end, but its trajectory and events stay longer.

import { query, watch } from "./data.js";
import { h } from "./dom.js";
import { bytes, clock, date, duration } from "./format.js";
import { actions, badge, card, loaded, quiet } from "./parts.js";
import { jobLink, sandboxLink } from "./route.js";
import { changes, reward, trajectory, watchSteps } from "./trajectory.js";

function facts(info) {
  const { limits, usage } = info;
  const used = (name) => (usage ? `${bytes(usage[name])} of ${bytes(limits[name])}` : bytes(limits[name]));
  const rows = {
    Job: info.job && h("a", { href: jobLink(info.job) }, info.job),
    Key: info.key,
    Image: [info.image, ...info.layers].join(" + "),
    Backend: `${info.backend}, ${info.qos}`,
    Node: info.node,
    Parent: info.parent && h("a.mono", { href: sandboxLink(info.parent) }, info.parent),
    "Asked for": date(info.created_at),
    CPU: usage ? `${limits.cpu}; ${duration(usage.cpu_seconds)} used` : `${limits.cpu}`,
    Memory: used("memory"),
    Disk: used("disk"),
    Labels: Object.entries(info.labels).map((pair) => pair.join("=")).join(", "),
    Detail: info.detail,
  };
  const pairs = Object.entries(rows).filter(([, value]) => value);
  return h("dl", null, pairs.map(([name, value]) => [h("dt", null, name), h("dd", null, value)]));
}

function timeline({ moments, waited, left_out }) {
  const one = ({ at, kind, text }) =>
    h("li", { class: `at-${kind}` }, h("small", { title: clock(at) }, `+${duration(at - moments[0].at)}`), h("span", null, text));
  return [h("ol.timeline", null, moments.map(one)), left_out > 0 && quiet(`${left_out} events in the middle are left out.`), quiet(waited)];
}

function violations(found) {
  const one = ({ kind, detail, at }) => h("li", null, badge(kind), h("span.mono", null, detail), h("small", null, clock(at)));
  return found.length ? h("ul.tests", null, found.map(one)) : quiet("None.");
}

export function sandboxPage(id) {
  const record = watch(`sandboxes/${id}`, 2);
  const forgotten = record.error?.status === 404;
  const info = forgotten ? null : record.value;
  if (!info && !forgotten) return loaded(record);
  const live = Boolean(info && !info.ending);
  const history = watch(`sandboxes/${id}/timeline`, live ? 5 : Infinity, info?.state);
  const source = watchSteps(id, live);
  const steps = source.value?.steps ?? [];
  if (forgotten && !steps.length && !history.value) return loaded(history.error ? { error: record.error } : {});
  const possible = { pause: info?.state === "running", resume: info?.state === "paused", stop: live };
  const related = h("a", { href: query("#/sandboxes", { search: id, tags: "" }) }, "Forks and graders");
  return [
    h(".title", null, h("h1.mono", null, id), badge(info ? (info.ending ?? info.state) : "ended"), actions(`sandboxes/${id}`, `sandbox ${id}`, possible)),
    h(
      ".sides",
      null,
      h(".stack", null, reward(id, steps), trajectory(source), changes(id, info, steps)),
      h(
        ".stack",
        null,
        card("Violations", null, loaded(history, (value) => violations(value.violations))),
        card("Timeline", null, loaded(history, timeline)),
        info && card("Sandbox", related, loaded(record, facts)),
      ),
    ),
  ];
}
