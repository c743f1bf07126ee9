// Every model in a row. The gateway sends the worst first.

import { link, modelLink } from "../address.js";
import { sparkline } from "../charts.js";
import { card, el, table } from "../dom.js";
import { count, duration, money, number, percent, sum } from "../format.js";
import { isOver, isShort, problems, stateBadge } from "../model_state.js";

const ALERTS_SHOWN = 3;
const PAGE_OF = { gpu: "pools", tenant: "tenants", fleet: "models" };

const figure = (text, isBad) => el(isBad ? "b.failing" : text === "–" || text === "0" ? "span.muted" : "span", text);
const latency = (kind) => (it) => figure(duration(it.traffic[`${kind}_p90_s`]), isOver(it, kind));
const tally = (kind) => (it) => figure(number(it.traffic[kind]), it.traffic[kind]);

function replicas({ offerings, pods }) {
  if (!offerings.length && pods.some((pod) => pod.host)) return "shared";
  return `${sum(offerings, (it) => it.ready)}/${sum(offerings, (it) => it.wanted)}`;
}

const COLUMNS = [
  ["Model", (it) => [modelLink(it.name), problems(it, 1)], "text.lead"],
  ["State", stateBadge, "state"],
  ["Replicas", replicas],
  ["", (it) => it.history.some((step) => step?.requests) && sparkline(it.history.map((step) => step && step.requests_per_s)), "minor.trend"],
  ["Req/s", (it) => figure(number(it.traffic.requests_per_s))],
  ["Failed", tally("failed"), "if-bad"],
  ["Refused", tally("refused"), "if-bad"],
  ["In SLO", (it) => figure(percent(it.traffic.attainment), isShort(it))],
  ["TTFT", latency("ttft"), "if-bad"],
  ["TPOT", latency("tpot"), "if-bad"],
  ["$/h", (it) => figure(money(it.cost_per_hour)), "minor"],
];

export function modelsPage({ models, alerts }, { filter = "" }) {
  const words = filter.toLowerCase().split(/\s+/);
  const about = (it) =>
    [it.name, it.state, it.health, ...it.adapters, ...it.pools.map((pool) => pool.name), ...it.pods.map((pod) => pod.offering)].join(" ");
  const shown = models.filter((it) => words.every((word) => about(it).toLowerCase().includes(word)));
  const box = { type: "search", name: "filter", value: filter, "aria-label": "Filter models", placeholder: "Filter by name, state or pool" };
  const list = el(
    "section.card",
    { id: "models", "data-key": "models" },
    el(".row.wrap", el("h2", "Models"), el("input.push.filter", box)),
    shown.length ? table(COLUMNS, shown, (it) => it.name) : el("p.muted", "No model matches."),
    el("p.small.muted", "Traffic is this gateway's last minute, and curves its last five. TTFT and TPOT are p90."),
  );
  return [
    alerts.length > 0 && alertList(alerts),
    models.length ? list : card("No model yet", el("p.muted", "Apply a Model, and it appears here.")),
  ];
}

function alertList(alerts) {
  const entry = (it) => el(`p.problem.${it.health}`, link(PAGE_OF[it.about], {}, it.message));
  const more = alerts.length - ALERTS_SHOWN;
  return el(
    "section.card.alerts",
    { "data-key": "alerts", "aria-label": "Alerts" },
    alerts.slice(0, ALERTS_SHOWN).map(entry),
    more > 0 && el("p.small.muted", `${count(more, "more alert")} under Pools and Tenants.`),
  );
}
