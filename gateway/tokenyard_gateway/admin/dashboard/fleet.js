// The overview, drawn anew from each reply.

import { bar, byId, clock, count, duration, el, money, percent, rate, sparkline, table } from "./dom.js";

const TIERS = { gpu: "GPU", host: "Host memory", redis: "Redis" };
const AT_REST = ["Ready", "Scaling", "RolloutQueued", "ScaledToZero", "Asleep"];
const ON_ITS_WAY = ["Starting", "Loading", "Downloading"];

export function showFleet(overview, explain) {
  const { models, tenants, gpu_faults: faults, notable } = overview;
  const sum = (figure) => models.reduce((total, model) => total + (figure(model) ?? 0), 0);
  const cost = sum((model) => model.cost_per_hour);
  byId("totals").textContent = [
    count(models.filter(isCallable).length, "model"),
    count(sum((model) => model.pods.length), "pod"),
    ...(cost ? [`${money(cost)} an hour`] : []),
  ].join(" · ");
  const none = el("section.card", el("h2", "No model yet"), el("p.muted", "Apply a Model, and it appears here."));
  fill("models", models.length ? models.map(modelCard) : [none]);
  fill("notable", [el("h2", "Slow, retried or failed"), notableTable(notable, explain)]);
  fill("tenants", [el("h2", "Tenants"), tenantTable(tenants)]);
  fill("gpus", [el("h2", "GPU health"), faultList(faults)]);
}

export const isCallable = (model) => !model.name.endsWith("#prefill");

// Keeps what the reader is doing: a selection, or a list that is scrolled.
function fill(id, children) {
  const parent = byId(id);
  const selection = getSelection();
  if (!selection.isCollapsed && parent.contains(selection.anchorNode)) return;
  const lists = () => [...parent.querySelectorAll(".scroll")];
  const offsets = lists().map((list) => list.scrollTop);
  parent.replaceChildren(...children);
  lists().forEach((list, at) => (list.scrollTop = offsets[at] ?? 0));
}

function modelCard(model) {
  const tone = AT_REST.includes(model.state) ? "good" : ON_ITS_WAY.includes(model.state) ? "warn" : "bad";
  const isSimulated = model.engine === "simulated";
  return el(
    "section.card",
    el(
      ".row.wrap",
      el("h2", model.name),
      el(`span.badge.${tone}`, model.state),
      el(`span.badge.${isSimulated ? "warn" : "muted"}`, model.engine),
      model.adapters.length > 0 && el("span.badge.muted", count(model.adapters.length, "adapter")),
      el("span.push"),
      model.offerings.map((it) => el("span.badge.muted", `${it.name} ${it.ready}/${it.wanted}`)),
      model.cost_per_hour !== null && el("b", `${money(model.cost_per_hour)}/h`),
    ),
    tone !== "good" && model.message && el(`p.entry.${tone}`, model.message),
    isCallable(model) && tiles(model),
    el(".halves", el("", podTable(model.pods)), el("", cacheHits(model.cache_hits), decisions(model.decisions))),
  );
}

function tiles(model) {
  const { traffic, history } = model;
  const tile = (title, figure, isBad, note, field, target) =>
    el(
      ".tile",
      el("h3", title),
      el(isBad ? ".figure.bad" : ".figure", figure),
      el("p.small.muted", note),
      sparkline(history.map((step) => step && step[field]), target),
    );
  const latency = (title, kind) => {
    const [median, tail, target] = [traffic[`${kind}_p50_s`], traffic[`${kind}_p90_s`], model[`slo_${kind}_s`]];
    const note = `p50 ${duration(median)}${target ? ` · target ${duration(target)}` : ""}`;
    return tile(title, duration(tail), target && tail > target, note, `${kind}_p90_s`, target);
  };
  const goal = model.slo_ttft_s || model.slo_tpot_s ? model.slo_attainment : null;
  const isShort = traffic.attainment !== null && traffic.attainment < goal;
  const load = `${rate(traffic.failed_per_s)} failing · ${model.queued} queued`;
  return el(
    ".tiles",
    tile("Within SLO", percent(traffic.attainment), isShort, goal ? `target ${percent(goal)}` : "no SLO is set", "attainment", goal),
    tile("Requests a second", rate(traffic.requests_per_s), false, load, "requests_per_s"),
    latency("First token, p90", "ttft"),
    latency("Each later token, p90", "tpot"),
  );
}

function podState(state) {
  if (state === "serving") return el("span.good", state);
  const isResting = ["cold", "starting", "draining", "asleep", "waking"].includes(state);
  return isResting ? el("span.muted", state) : el("span.bad", `out: ${state}`);
}

function podTable(pods) {
  if (!pods.length) return el("p.muted", "No pod is ready.");
  const adapts = pods.some((pod) => pod.adapters !== null);
  const rows = pods.map((pod) => [
    pod.name,
    pod.offering ?? pod.pool,
    podState(pod.state),
    `${pod.requests}`,
    ...(adapts ? [`${pod.adapters ?? "–"}`] : []),
    percent(pod.kv_usage),
  ]);
  return el(".scroll", table(["Pod", "Runs on", "Health", "Requests", ...(adapts ? ["Adapters"] : []), "KV"], rows));
}

function cacheHits(hits) {
  const parts = Object.entries(hits).filter(([tier]) => tier in TIERS);
  const legend = ([tier, share]) => [el(`span.key.${tier}`), el("span", `${TIERS[tier]} ${percent(share)}`)];
  return [el("h3", "Prompt tokens found in a cache"), bar(parts), el(".row.wrap.small", parts.flatMap(legend))];
}

function decisions(made) {
  const entry = (it) => el("p.entry", el("span.muted", `${clock(it.at)} `), el("b", it.reason), ` ${it.message}`);
  return made.length ? [el("h3", "Scaling decisions"), el(".scroll", made.map(entry))] : [];
}

function notableTable(records, explain) {
  if (!records.length) return el("p.muted", "None so far.");
  const row = (record) => {
    const link = el("button.plain.link", record.id.slice(0, 8));
    link.addEventListener("click", () => explain(record.id));
    const outcome = record.error ?? (record.status !== 200 ? `${record.status}` : record.met_slo === false ? "slow" : "retried");
    return [link, clock(record.at), outcome, duration(record.ttft_s)];
  };
  return el(".scroll", table(["Request", "At", "Outcome", "TTFT"], records.map(row)));
}

function tenantTable(tenants) {
  if (!tenants.length) return el("p.muted", "None. Make one with tokenyard keys create.");
  const busiest = tenants.toSorted((a, b) => b.tokens_per_s - a.tokens_per_s);
  const row = (it) => [it.name, rate(it.requests_per_s), rate(it.tokens_per_s), rate(it.limited_per_s), percent(it.attainment)];
  return el(".scroll", table(["Tenant", "Req/s", "Tokens/s", "Limited/s", "In SLO"], busiest.map(row)));
}

function faultList(faults) {
  const entries = Object.entries(faults).flatMap(([node, findings]) =>
    findings.map((it) =>
      el("p.entry", el(`span.badge.${it.drain ? "bad" : "warn"}`, it.action), " ", el("b", node), ` ${it.gpu}: ${it.code}, ${it.meaning}`),
    ),
  );
  return entries.length ? el(".scroll", entries) : el("p.muted", "No fault is reported.");
}
