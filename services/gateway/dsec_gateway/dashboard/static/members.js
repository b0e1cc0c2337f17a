// A list of sandboxes. Lifecycle filters, sorts and pages it.

import { query, redraw, watch } from "./data.js";
import { h } from "./dom.js";
import { count, date, duration } from "./format.js";
import { badge, card, colour, ENDINGS, label, LIVE, loaded, quiet, table, TAGS, VIOLATIONS } from "./parts.js";
import { here, jobLink, local, sandboxLink, withFields } from "./route.js";

const ORDERS = { newest: "Newest first", oldest: "Oldest first", slowest_start: "Slowest start", longest_life: "Longest life" };

function chips(counts, chosen) {
  return Object.keys(TAGS)
    .filter((tag) => chosen.includes(tag) || (counts[tag] && (tag !== "episode" || counts.grader)))
    .map((tag) => {
      const on = chosen.includes(tag);
      const tags = on ? chosen.filter((other) => other !== tag) : [...chosen, tag];
      const props = { class: colour(tag), "aria-current": on && "true", href: withFields({ tags: tags.length ? tags : "" }) };
      return h("a.chip", props, label(tag), h("b", null, count(counts[tag] ?? 0)));
    });
}

function row(member, now, withJob) {
  const badges = (names) => member.tags.filter((tag) => names.includes(tag)).map(badge);
  return [
    h("a.mono", { href: sandboxLink(member.id) }, member.id),
    withJob ? member.job && h("a", { href: jobLink(member.job) }, member.job) : member.image,
    h("span.clipped", { title: member.key }, member.key),
    badges([...LIVE, ...ENDINGS, "grader"]),
    badges(["passed", "not_passed"]),
    badges(VIOLATIONS),
    date(member.created_at),
    duration((member.started_at ?? member.ended_at ?? now) - member.created_at),
    duration(member.started_at && (member.ended_at ?? now) - member.started_at),
  ];
}

// `job` is null for all of the project's. `counts` are its tags.
export function members(job, counts) {
  const { fields } = here();
  const tags = fields.has("tags") ? fields.getAll("tags").filter(Boolean) : ["episode"];
  const [search, order] = [fields.get("search"), fields.get("order") ?? "newest"];
  const filter = { job, tags, search, order };
  const key = query("pages", filter);
  const pages = local.get(key) ?? [];
  const source = watch(query("sandboxes", { ...filter, ...pages.at(-1) }), 3);
  const turn = (text, to) => h("button", { disabled: !to, onclick: () => (local.set(key, to), redraw()) }, text);
  const change = (name) => (event) => (location.hash = withFields({ [name]: event.target.value || null }));
  const controls = [
    h("input", { type: "search", value: search, placeholder: "Id, key, image or label", "aria-label": "Search", onchange: change("search") }),
    h("select", { "aria-label": "Order", onchange: change("order") }, Object.entries(ORDERS).map(([value, text]) => h("option", { value, selected: value === order }, text))),
  ];
  const list = (page) => {
    if (!page.total) return quiet("No sandbox matches.");
    const headings = ["Sandbox", job === null ? "Job" : "Image", "Key", "State", "Grade", "Violations", "Asked for", "To start>", "Life>"];
    const before = page.total - page.remaining;
    return [
      table(headings, page.items.map((member) => row(member, page.at, job === null))),
      h(
        "footer",
        null,
        h("span", null, `${count(before + 1)}–${count(before + page.items.length)} of ${count(page.total)}`),
        turn("Previous", pages.length && pages.slice(0, -1)),
        turn("Next", page.next && [...pages, { after: page.next, at: page.at }]),
      ),
    ];
  };
  return card("Sandboxes", controls, h(".chips", null, chips(counts, tags)), loaded(source, list));
}
