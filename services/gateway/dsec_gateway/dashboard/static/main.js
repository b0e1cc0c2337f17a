import { draws, redraw, token, watch } from "./data.js";
import { h, patch } from "./dom.js";
import { jobPage } from "./job.js";
import { projectPage, sandboxesPage } from "./project.js";
import { here, local, NO_JOB, timeWindow, withFields } from "./route.js";
import { sandboxPage } from "./sandbox.js";

const WINDOWS = { 300: "5 min", 900: "15 min", 3600: "1 h" };
const brand = () => h("a.brand", { href: "#/" }, h("img", { src: "icon.svg", alt: "" }), "dsec");

function signIn() {
  const onsubmit = (event) => {
    event.preventDefault();
    token.set(event.target.elements.token.value);
  };
  return h(
    "form.card.sign-in",
    { onsubmit },
    brand(),
    h("label", null, "Your project's token", h("input", { name: "token", type: "password", autocomplete: "current-password", required: true, autofocus: true })),
    token.refusal ? h("p.error", { role: "alert" }, token.refusal) : h("p.quiet", null, h("code", null, "dsec env"), " prints it, as DSEC_TOKEN."),
    h("button", null, "Sign in"),
  );
}

function navigation({ page, name }) {
  const link = (href, text, current) => h("a", { href, "aria-current": current && "page" }, text);
  const windows = Object.entries(WINDOWS).map(([seconds, text]) => link(withFields({ window: seconds }), text, seconds === timeWindow()));
  return h(
    "nav",
    null,
    brand(),
    link("#/", "Overview", !page),
    link("#/sandboxes", "Sandboxes", page === "sandboxes" && !name),
    h(".windows", null, page !== "sandboxes" && windows),
    h("span.project", null, watch("project", 30).value?.name),
    h("button", { onclick: () => token.set(null) }, "Sign out"),
  );
}

function content({ page, name }) {
  if (page === "jobs" && name) return jobPage(name === NO_JOB ? "" : name);
  if (page === "sandboxes") return name ? sandboxPage(name) : sandboxesPage();
  return projectPage();
}

let shown = null;

function arrive() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (given) {
    history.replaceState(null, "", "#/");
    token.set(given);
  }
  const { page, name } = here();
  const moved = shown !== (shown = `${page}/${name}`);
  if (moved) local.clear();
  document.title = name ? `${name} · dsec` : "dsec";
  redraw();
  if (moved) scrollTo(0, 0);
  else if (here().fields.has("tags")) document.querySelector(".chips")?.scrollIntoView({ block: "center" });
}

draws(() => {
  const place = here();
  const page = token.get() ? [navigation(place), h("main", { key: `${place.page}/${place.name}` }, content(place))] : [signIn()];
  patch(document.getElementById("app"), page);
});
addEventListener("hashchange", arrive);
arrive();
