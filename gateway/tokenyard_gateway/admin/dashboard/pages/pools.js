// Each pool: who holds its GPUs, who is asleep, what is idle and what that costs.

import { modelLink } from "../address.js";
import { bar } from "../charts.js";
import { badge, card, el, table } from "../dom.js";
import { count, money, number, sum } from "../format.js";
import { podState, podTone } from "../model_state.js";

export function poolsPage({ pools, models, gpu_faults: faults }) {
  const asleep = models.filter((it) => it.health === "resting" && !it.pods.length);
  const unready = sum(models, (it) => it.cost_per_hour && it.cost_per_hour - sum(it.pods, (pod) => pod.cost_per_hour));
  const findings = Object.entries(faults).flatMap(([node, found]) => found.map((it) => finding(node, it)));
  return [
    findings.length > 0 && card("GPU faults", findings),
    pools.length ? pools.map(poolCard) : card("No pool", el("p.muted", "Apply a GPUPool, and it appears here.")),
    unready >= 0.005 && card("Not ready", el("p", `Replicas that hold GPUs and do not serve cost another ${money(unready)}/h.`)),
    asleep.length > 0 && card("Scaled to zero, on no GPU", el(".row.wrap.names", asleep.map((it) => modelLink(it.name)))),
  ];
}

const finding = (node, it) =>
  el("p.entry", badge(it.drain ? "failing" : "degraded", it.action), " ", el("b", node), ` ${it.gpu}: ${it.code}, ${it.meaning}`);

const isFaulty = (holding) => Object.values(holding.models).some((state) => podTone(state) === "failing");

function poolCard(pool) {
  const held = sum(pool.holdings, (it) => it.gpus);
  const faulty = sum(pool.holdings.filter(isFaulty), (it) => it.gpus);
  const idle = sum(pool.holdings, (it) => it.is_idle && it.gpus);
  const parts = [
    ["working", held - idle - faulty, `${number(held - idle - faulty)} working`],
    ["idle", idle, `${number(idle)} idle${idle && pool.idle_cost_per_hour ? `, at ${money(pool.idle_cost_per_hour)}/h` : ""}`],
    ...(faulty ? [["lost", faulty, `${number(faulty)} faulty`]] : []),
    ...(pool.awaited_gpus ? [["awaited", pool.awaited_gpus, `${number(pool.awaited_gpus)} wanted, not ready`]] : []),
  ];
  const whole = Math.max(pool.max_gpus ?? 0, held + pool.awaited_gpus, 1);
  const seat = ([name, state]) => el("span.seat", modelLink(name), state !== "serving" && [" ", podState(state)]);
  const columns = [
    ["Model", (it) => Object.entries(it.models).map(seat), "text.lead"],
    ["Use", (it) => (isFaulty(it) ? badge("failing", "faulty") : it.is_idle ? badge("degraded", "idle") : badge("ok", "working")), "state"],
    ["Held by", (it) => `${it.name}${it.is_shared ? " (shared)" : ""}`, "text.holder"],
    ["GPUs", (it) => number(it.gpus)],
    ["$/h", (it) => money(it.cost_per_hour)],
  ];
  return el(
    "section.card.pool",
    { "data-key": `pool ${pool.name}` },
    el(
      ".row.wrap",
      el("h2", pool.name),
      pool.accelerator && badge("resting", pool.accelerator),
      el("span.push.muted", pool.max_gpus === null ? count(held, "GPU") : `${number(held)} of ${count(pool.max_gpus, "GPU")}`),
      pool.cost_per_hour !== null && el("b", `${money(pool.cost_per_hour)}/h`),
    ),
    bar(parts.map(([kind, gpus]) => [kind, gpus / whole])),
    el(".row.wrap.small", parts.map(([kind, , words]) => el("span.row", el(`span.swatch.fill.${kind}`), words))),
    pool.awaited_by.length > 0 && el(".row.wrap.names.small", el("span.muted", "Not ready:"), pool.awaited_by.map((name) => modelLink(name))),
    held > 0 && table(columns, pool.holdings.toSorted((a, b) => isFaulty(b) - isFaulty(a)), (it) => it.name),
  );
}
