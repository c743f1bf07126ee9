// Builds elements from values. Strings only ever become text nodes, so no name or answer is markup.

export const byId = (id) => document.getElementById(id);

// `spec` is a tag and classes, as in "p.muted". A plain object among the rest gives attributes.
export function el(spec, ...rest) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag || "div");
  node.classList.add(...classes.filter(Boolean));
  for (const each of rest.flat(Infinity).filter(Boolean)) {
    if (each.constructor !== Object) node.append(each);
    else for (const [name, value] of Object.entries(each)) if (value != null) node.setAttribute(name, value);
  }
  return node;
}

export const card = (title, ...children) => el("section.card", { "data-key": title }, el("h2", title), children);

export const badge = (tone, text) => el(`span.badge.${tone}`, text);

export const option = (value, text = value) => el("option", { value, "data-key": value }, text);

// A column is [title, cell, classes]. On a phone a row wraps, and `minor` cells are left out.
export function table(columns, items, keyOf) {
  const head = columns.map(([title, , classes = ""]) => el(`th.${classes}`, { scope: "col" }, title));
  const cells = (item) =>
    columns.map(([title, cell, classes = ""]) => el(`td.${classes}`, { "data-label": title }, cell(item)));
  const rows = items.map((item) => el("tr", { "data-key": keyOf(item) }, cells(item)));
  return el("table", el("thead", el("tr", head)), el("tbody", rows));
}
