const NONE = "–";
const digits = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 1 ? 2 : value < 100 ? 1 : 0 });

export const count = (value) => (value == null ? NONE : digits(value));
export const rate = (value) => (value == null ? NONE : `${digits(value)}/s`);
export const percent = (share) => (Number.isFinite(share) ? `${Math.round(share * 100)}%` : NONE);
export const clock = (at) => new Date(at * 1000).toLocaleTimeString("en-GB");
export const date = (at) => new Date(at * 1000).toLocaleString("sv");

export function duration(seconds) {
  if (seconds == null) return NONE;
  if (seconds < 1) return `${digits(Math.max(0, seconds) * 1000)} ms`;
  if (seconds < 120) return `${digits(seconds)} s`;
  return seconds < 7200 ? `${digits(seconds / 60)} min` : `${digits(seconds / 3600)} h`;
}

export function bytes(size) {
  if (size == null) return NONE;
  const power = Math.min(5, Math.floor(Math.log2(Math.max(1, size)) / 10));
  return `${digits(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}
