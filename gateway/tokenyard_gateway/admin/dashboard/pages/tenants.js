// Tenants' traffic, refusals and budgets. Those that are held back come first.

import { link } from "../address.js";
import { bar } from "../charts.js";
import { card, el, table } from "../dom.js";
import { money, number, percent } from "../format.js";

const NEARLY_SPENT = 0.8;

const spentShare = ({ budget }) => (budget?.spent == null ? 0 : budget.amount ? budget.spent / budget.amount : 1);

function budget(tenant) {
  if (!tenant.budget) return el("span.muted", "No budget");
  const { spent, amount, period, renews_on: renewal } = tenant.budget;
  const share = spentShare(tenant);
  return [
    el(share >= 1 ? "b.failing" : "span", `${money(spent)} of ${money(amount)} a ${period}`),
    el("span.muted", ` · renews ${renewal}`),
    bar([[share >= 1 ? "lost" : share >= NEARLY_SPENT ? "idle" : "working", share]]),
  ];
}

const COLUMNS = [
  ["Tenant", (it) => link("requests", { tenant: it.name, outcome: "any" }, it.name), "text.lead"],
  ["Req/s", (it) => number(it.requests_per_s)],
  ["Tokens/s", (it) => number(it.tokens_per_s)],
  ["Refused", (it) => el(it.limited ? "b.failing" : "span.muted", number(it.limited))],
  ["In SLO", (it) => percent(it.attainment)],
  ["Budget", budget, "text.prose"],
];

export function tenantsPage({ tenants }) {
  if (!tenants.length) return card("Tenants", el("p.muted", "None. Make one with tokenyard keys create."));
  const isHeld = (it) => it.limited > 0 || spentShare(it) >= 1;
  const sorted = tenants.toSorted((a, b) => isHeld(b) - isHeld(a) || b.tokens_per_s - a.tokens_per_s);
  const note = "Traffic is this gateway's last minute. Spending is that of all gateways.";
  return card("Tenants", table(COLUMNS, sorted, (it) => it.name), el("p.small.muted", note));
}
