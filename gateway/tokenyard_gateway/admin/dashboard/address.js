// Which page is shown is kept in the address's fragment, as in #model?name=chat.

import { el } from "./dom.js";

export function here() {
  const [, page, query] = location.hash.match(/^#?([^?]*)\??(.*)$/s);
  return { page: page || "models", query: Object.fromEntries(new URLSearchParams(query)) };
}

export function address(page, query = {}) {
  const given = `${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`;
  return `#${page}${given && `?${given}`}`;
}

export const link = (page, query, ...children) => el("a", { href: address(page, query) }, children);

export const modelLink = (name) => link("model", { name }, name);
