// The header, which stays in view: what is wrong, the totals, the connection and the tabs.

import { address } from "./address.js";
import { badge, byId, el } from "./dom.js";
import { clock, count, money, sum } from "./format.js";
import { isCallable } from "./model_state.js";
import { patch } from "./patch.js";

const TABS = ["Models", "Requests", "Pools", "Tenants", "Batches", "Chat"];
const TAB_OF = { model: "models", request: "requests" };

export function showTabs(page) {
  const tab = (title) => {
    const name = title.toLowerCase();
    const current = name === (TAB_OF[page] ?? page) ? "page" : null;
    return el(`a.to-${name}`, { href: address(name), "aria-current": current }, title);
  };
  patch(byId("tabs"), TABS.map(tab));
}

export function showLive({ models, alerts, pools }) {
  const among = (health) => models.filter((it) => it.health === health).length;
  const worst = alerts[0]?.health;
  const notes = [
    ...["failing", "degraded", "starting"].filter(among).map((it) => [it, `${among(it)} ${it}`, it]),
    ...(worst ? [[worst, count(alerts.length, "alert")]] : []),
  ];
  const calm = models.length ? ["ok", "All healthy"] : ["resting", "No models"];
  const shown = (notes.length ? notes : [calm]).map(([tone, text, filter]) =>
    el(`a.badge.${tone}`, { href: address("models", { filter }), "data-key": tone + text.replace(/\d/g, "") }, text),
  );
  const gpus = sum(pools.flatMap((pool) => pool.holdings), (it) => it.gpus);
  const cost = sum(models, (it) => it.cost_per_hour);
  const totals = [count(models.filter(isCallable).length, "model"), gpus && count(gpus, "GPU"), cost && `${money(cost)}/h`];
  const simulated = models.filter((it) => it.engine === "simulated").length;
  const label = simulated === models.length ? "simulated" : "partly simulated";
  patch(byId("health"), shown);
  patch(byId("totals"), el("span", totals.filter(Boolean).join(" · ")), simulated > 0 && badge("simulated", label));
  patch(byId("connection"), el("span", "Live"));
  document.title = `${notes.length ? `${notes[0][1]} · ` : ""}tokenyard`;
}

export function showLost(heardAt, refusal) {
  patch(byId("health"), badge("failing", refusal ? `The gateway gives status ${refusal.status}` : "The gateway does not answer"));
  patch(byId("connection"), el("span", `${heardAt ? `Figures are from ${clock(heardAt)}. ` : ""}Reconnecting…`));
  document.title = "No answer · tokenyard";
}

export function showSignedOut() {
  for (const id of ["health", "totals", "connection", "tabs"]) patch(byId(id));
  document.title = "tokenyard";
}
