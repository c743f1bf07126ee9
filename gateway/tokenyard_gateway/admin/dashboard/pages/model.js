// One model: its traffic, pods, caches, scaling decisions and troubled requests.

import { link, modelLink } from "../address.js";
import { bar, sparkline } from "../charts.js";
import { badge, card, el, table } from "../dom.js";
import { clock, count, duration, money, number, percent } from "../format.js";
import { read } from "../gateway.js";
import { isCallable, isOver, isShort, podState, problems, stateBadge } from "../model_state.js";
import { requestTable } from "./requests.js";

const TIERS = { gpu: "GPU", host: "Host memory", redis: "Redis" };
const REQUESTS_SHOWN = 8;

export async function modelPage({ models }, { name = "" }) {
  const model = models.find((it) => it.name === name);
  if (!model) return card("No such model", el("p.muted", `Nothing is served as ${name}.`));
  const prefill = models.find((it) => it.name === `${name}#prefill`);
  const rows = await read("requests/search", { model: name, limit: REQUESTS_SHOWN });
  const decision = (it) => el("p.entry", { "data-key": it.at }, el("span.muted", `${clock(it.at)} `), el("b", it.reason), ` ${it.message}`);
  return [
    summary(model),
    card("Pods", podTable(model.pods), lastStart(model), prefill && el("p", "Prefill: ", modelLink(prefill.name), " ", stateBadge(prefill))),
    isCallable(model) &&
      card("Slow, retried or failed", requestTable(rows), link("requests", { model: name, outcome: "any" }, "All its requests")),
    Object.keys(model.cache_hits).length > 0 && card("Prompt tokens found in a cache", cacheHits(model.cache_hits)),
    model.decisions.length > 0 && card("Scaling decisions", model.decisions.map(decision)),
  ];
}

function summary(model) {
  return el(
    "section.card",
    { "data-key": `model ${model.name}` },
    el(
      ".row.wrap",
      el("h2.large", model.name),
      stateBadge(model),
      badge(model.engine === "simulated" ? "simulated" : "resting", model.engine),
      model.adapters.length > 0 && badge("resting", count(model.adapters.length, "adapter")),
      el("span.push"),
      model.offerings.map((it) => badge(it.ready < it.wanted ? "degraded" : "resting", `${it.name} ${it.ready}/${it.wanted}`)),
      model.cost_per_hour !== null && el("b", `${money(model.cost_per_hour)}/h`),
    ),
    problems(model),
    model.health === "resting" && model.message && el("p.muted", model.message),
    isCallable(model) && tiles(model),
  );
}

function tiles(model) {
  const { traffic, history } = model;
  const tile = (title, figure, isBad, note, field, target) =>
    el(
      ".tile",
      el("h3", title),
      el(isBad ? ".figure.failing" : ".figure", figure),
      el("p.small.muted", note),
      sparkline(history.map((step) => step && step[field]), target),
    );
  const latency = (title, kind) => {
    const target = model[`slo_${kind}_s`];
    const note = `p50 ${duration(traffic[`${kind}_p50_s`])}${target ? ` · target ${duration(target)}` : ""}`;
    return tile(title, duration(traffic[`${kind}_p90_s`]), isOver(model, kind), note, `${kind}_p90_s`, target);
  };
  const goal = model.slo_ttft_s || model.slo_tpot_s ? model.slo_attainment : null;
  const load = `${number(traffic.failed)}\xa0failed · ${number(traffic.refused)}\xa0refused · ${number(model.queued)}\xa0queued`;
  return el(
    ".tiles",
    tile("Within SLO", percent(traffic.attainment), isShort(model), goal ? `target ${percent(goal)}` : "no SLO is set", "attainment", goal),
    tile("Requests a second", number(traffic.requests_per_s), false, load, "requests_per_s"),
    latency("First token, p90", "ttft"),
    latency("Each later token, p90", "tpot"),
  );
}

function podTable(pods) {
  if (!pods.length) return el("p.muted", "No pod is ready.");
  const columns = [
    ["Pod", (it) => it.name, "text.lead"],
    ["Health", (it) => podState(it.state), "state"],
    ["Runs on", (it) => it.offering ?? it.pool],
    ["Requests", (it) => number(it.requests)],
    pods.some((it) => it.adapters !== null) && ["Adapters", (it) => number(it.adapters)],
    pods.some((it) => it.wakes !== null) && ["Wakes", (it) => number(it.wakes)],
    ["KV", (it) => percent(it.kv_usage)],
  ];
  return table(columns.filter(Boolean), pods, (it) => it.name);
}

function lastStart({ last_start: start }) {
  if (!start) return null;
  const parts = Object.entries(start.parts_s).map(([name, seconds]) => ` · ${name} ${duration(seconds)}`);
  return el("p.small.muted", `The last start took ${duration(start.total_s)}`, parts);
}

function cacheHits(hits) {
  const parts = Object.entries(hits).filter(([tier]) => tier in TIERS);
  const legend = ([tier, share]) => [el(`span.swatch.fill.${tier}`), el("span", `${TIERS[tier]} ${percent(share)}`)];
  return [bar(parts), el(".row.wrap.small", parts.map(legend))];
}
