// The list of requests, with its filters and the box for an id.

import { link } from "../address.js";
import { el, option, table } from "../dom.js";
import { outcomeBadge } from "../explanation.js";
import { clock, number, shortId } from "../format.js";
import { read } from "../gateway.js";
import { isCallable } from "../model_state.js";

const FIRST_ROWS = 50;
const MAX_ROWS = 1000;
const OUTCOMES = new Map([
  ["trouble", "All trouble"],
  ["any", "Every request"],
  ["failed", "Failed"],
  ["slow", "Missed the SLO"],
  ["retried", "Retried"],
  ["refused", "Refused: model full"],
  ["limited", "Refused: tenant's limit"],
  ["rejected", "Other 4xx"],
]);

export async function requestsPage({ models, tenants }, query) {
  const { model = "", tenant = "" } = query;
  const outcome = OUTCOMES.has(query.outcome) ? query.outcome : "trouble";
  const limit = Math.min(Math.max(parseInt(query.limit) || 0, FIRST_ROWS), MAX_ROWS);
  const rows = await read("requests/search", { outcome, model, tenant, limit });
  const named = (all, names, chosen) => [["", all], ...[...new Set([...names, chosen])].filter(Boolean).sort().map((it) => [it, it])];
  const called = models.filter(isCallable).flatMap((it) => [it.name, ...it.adapters]);
  return el(
    "section.card",
    { id: "requests", "data-key": "requests" },
    el(".row.wrap", el("h2", "Requests"), idBox()),
    el(
      ".filters",
      menu("Outcome", [...OUTCOMES], outcome),
      menu("Model", named("All models", called, model), model),
      menu("Tenant", named("All tenants", tenants.map((it) => it.name), tenant), tenant),
    ),
    requestTable(rows),
    rows.length === limit && limit < MAX_ROWS && link("requests", { ...query, limit: Math.min(4 * limit, MAX_ROWS) }, "Show more"),
  );
}

export function idBox(value = "") {
  const box = { name: "id", value, required: "", autocomplete: "off", "aria-label": "Request id", placeholder: "Request id, or its start" };
  return el("form.row.push.filter", { "data-page": "request" }, el("input", box), el("button", "Find"));
}

function menu(label, choices, chosen) {
  const options = choices.map(([value, text]) => option(value, text));
  options.find((it) => it.value === chosen).defaultSelected = true;
  return el("select", { name: label.toLowerCase(), "aria-label": label }, options);
}

export function requestTable(rows) {
  if (!rows.length) return el("p.muted", "None that this gateway remembers.");
  const repeats = (it) =>
    it.repeats > 0 && [" ", link("requests", { outcome: "limited", tenant: it.tenant }, `${number(it.repeats)} more like it`)];
  const columns = [
    ["Request", (it) => el("code", link("request", { id: it.id }, shortId(it.id))), "text.lead.id"],
    ["Outcome", (it) => outcomeBadge(it.outcome), "state"],
    ["Ended", (it) => clock(it.ended_at), "time"],
    ["Model", (it) => it.model ?? "–", "text.name"],
    ["Tenant", (it) => it.tenant, "text.name"],
    ["Why", (it) => [it.verdict, repeats(it)], "text.prose"],
  ];
  return table(columns, rows, (it) => `${it.id} ${it.model}`);
}
