// The open batches, and the last that ended.

import { bar } from "../charts.js";
import { badge, card, el, table } from "../dom.js";
import { moment, number } from "../format.js";

const TONES = { completed: "ok", failed: "failing", expired: "failing", cancelled: "resting" };

const tone = (it) => (it.status === "completed" && it.failed ? "degraded" : (TONES[it.status] ?? "starting"));

const progress = ({ completed, failed, total }) => [
  `${number(completed)} of ${number(total)} done`,
  failed > 0 && el("b.failing", ` · ${number(failed)} failed`),
  bar([["working", completed / (total || 1)], ["lost", failed / (total || 1)]]),
];

const COLUMNS = [
  ["Batch", (it) => [el("code", it.id), el("p.small.muted", it.models.join(", "))], "text.lead"],
  ["Status", (it) => badge(tone(it), it.status.replace("_", " ")), "state"],
  ["Tenant", (it) => it.tenant, "text.name"],
  ["Tokens", (it) => number(it.tokens)],
  ["Ends", (it) => (it.ended_at ? moment(it.ended_at) : `by ${moment(it.expires_at)}`)],
  ["Progress", progress, "text.prose"],
];

export function batchesPage({ batches }) {
  const none = el("p.muted", "None. Send one with tokenyard batch, or through OpenAI's Batch API.");
  return card("Batches", batches.length ? table(COLUMNS, batches, (it) => it.id) : none);
}
