// Figures as text.

const dashOr = (format) => (value) => (value === null || value === undefined ? "–" : format(value));
const digits = (number, most, least = 0) =>
  number.toLocaleString("en", { maximumFractionDigits: most, minimumFractionDigits: least });

// Rounded down, so that 100% means all.
export const percent = dashOr((share) =>
  share > 0.9 && share < 1 ? `${(Math.floor(1000 * share) / 10).toFixed(1)}%` : `${(100 * share).toFixed(0)}%`,
);
export const money = dashOr((amount) => (amount > 0 && amount < 0.005 ? "<$0.01" : `$${digits(amount, 2, 2)}`));
export const number = dashOr((n) => digits(n, n < 0.1 ? 2 : n < 100 ? 1 : 0));
export const duration = dashOr((seconds) =>
  seconds >= 1 ? `${+seconds.toFixed(2)}\xa0s` : `${+(1000 * seconds).toFixed(seconds < 0.1 ? 1 : 0)}\xa0ms`,
);
export const clock = (at) => new Date(1000 * at).toLocaleTimeString("en-GB");
export const moment = (at) =>
  new Date(1000 * at).toLocaleString("en-GB", { day: "numeric", month: "short", hour: "2-digit", minute: "2-digit" });
export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
export const sum = (items, figure) => items.reduce((total, item) => total + (figure(item) ?? 0), 0);
// A client's own ids may all start alike, so only the gateway's random ones are cut.
export const shortId = (id) => (/^[0-9a-f]{24}$/.test(id) ? id.slice(0, 8) : id);
