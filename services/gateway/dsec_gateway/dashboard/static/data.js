// Requests to the gateway. A view says what it needs with `watch`, and is drawn again when that changes.

const sources = new Map();
let listener = () => {};

export const token = {
  get: () => sessionStorage.getItem("token"),
  set(value, refusal = null) {
    if (value) sessionStorage.setItem("token", value.trim());
    else sessionStorage.removeItem("token");
    token.refusal = refusal;
    for (const path of sources.keys()) drop(path);
    redraw();
  },
};

export function query(path, fields) {
  const pairs = Object.entries(fields).flatMap(([name, value]) => [value ?? []].flat().map((item) => [name, item]));
  return pairs.length ? `${path}?${new URLSearchParams(pairs)}` : path;
}

async function request(path, options) {
  const used = token.get();
  const headers = { Authorization: `Bearer ${encodeURI(used)}` };
  const reply = await fetch(`api/${path}`, { headers, ...options }).catch(() => {
    throw new Error("The gateway does not answer.");
  });
  const body = await reply.json().catch(() => ({ message: `The gateway answered with ${reply.status}.` }));
  if (reply.status === 401 && used === token.get()) token.set(null, body.message);
  if (!reply.ok) throw Object.assign(new Error(body.message), { status: reply.status });
  return body;
}

async function load(path, source) {
  const began = performance.now();
  source.abort?.abort();
  const { signal } = (source.abort = new AbortController());
  const outcome = await request(path, { signal }).then((value) => ({ value, error: null }), (error) => ({ error }));
  if (signal.aborted) return;
  Object.assign(source, outcome, { abort: null, loadedAt: performance.now() });
  source.took = source.loadedAt - began;
  redraw();
}

function drop(path) {
  sources.get(path).abort?.abort();
  sources.delete(path);
}

// Gives {value, error}. It is asked for again `every` so many seconds, and whenever `version` changes.
export function watch(path, every = Infinity, version = null) {
  const source = sources.get(path) ?? {};
  const stale = !sources.has(path) || source.version !== version;
  sources.set(path, Object.assign(source, { every, version, wanted: true }));
  if (stale) load(path, source);
  return source;
}

export function reload(path) {
  if (sources.has(path)) load(path, sources.get(path));
}

export async function post(path) {
  await request(path, { method: "POST" });
  for (const [watched, source] of sources) if (source.every < Infinity) load(watched, source);
}

// A hidden tab asks for nothing, and what is slow to answer is asked for less often.
setInterval(() => {
  for (const [path, source] of document.hidden ? [] : sources) {
    const due = source.loadedAt + Math.max(source.every * 1000, Math.min(5 * source.took, 60000));
    if (!source.abort && performance.now() > due) load(path, source);
  }
}, 250);

export function redraw() {
  for (const source of sources.values()) source.wanted = false;
  listener();
  for (const [path, source] of sources) if (!source.wanted) drop(path);
}

export function draws(view) {
  listener = view;
}
