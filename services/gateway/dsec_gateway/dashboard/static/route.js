// Where the user is, in the address's fragment: `#/jobs/run-7?tags=violations`.

import { query } from "./data.js";

export function here() {
  const [path, search] = location.hash.slice(1).split("?");
  const [, page = "", name = ""] = path.split("/");
  return { page, name: /^[\w-]*$/.test(name) ? name : "_", fields: new URLSearchParams(search) };
}

// This page, with some fields changed.
export function withFields(changes) {
  const { page, name, fields } = here();
  const kept = Object.fromEntries([...fields.keys()].map((field) => [field, fields.getAll(field)]));
  return query(`#/${page}${name && `/${name}`}`, { ...kept, ...changes });
}

export const NO_JOB = "-";
export const timeWindow = () => here().fields.get("window") ?? "300";
export const jobLink = (job, fields = {}) =>
  query(`#/jobs/${job || NO_JOB}`, { window: here().fields.get("window"), ...fields });
export const sandboxLink = (id) => `#/sandboxes/${id}`;

// What the user has opened or begun on this page. It is emptied when they leave.
export const local = new Map();
