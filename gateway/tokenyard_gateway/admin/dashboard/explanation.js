// One record of a request: the verdict, its targets, where its time went, and why that pod.

import { bar } from "./charts.js";
import { badge, el, table } from "./dom.js";
import { duration, number, percent } from "./format.js";

const TONES = { failed: "failing", ok: "ok", left: "resting", rejected: "resting" };

export const outcomeBadge = (outcome) => badge(TONES[outcome] ?? "degraded", outcome);

export function explanation(record) {
  const { prompt_tokens: prompt, cached_tokens: cached, output_tokens: output } = record;
  return [
    el("p.verdict", outcomeBadge(record.outcome), " ", record.verdict),
    record.latencies.length > 0 && el(".latencies", record.latencies.map(latency)),
    record.timeline.length > 0 && timeline(record),
    prompt > 0 && el("p.small.muted", `${number(cached)} of ${number(prompt)} tokens cached · ${number(output)} out`),
    record.tries.map(choice),
  ];
}

function latency({ name, took_s: took, target_s: target }) {
  const isOver = target !== null && took > target;
  const note = target === null ? "no target" : `${isOver ? `${duration(took - target)} over` : "within"} ${duration(target)}`;
  return el(".tile", el("h3", name), el(isOver ? "b.failing" : "b", duration(took)), el("p.small.muted", note));
}

function timeline({ timeline: spans, total_s: total }) {
  const whole = Math.max(total, ...spans.map((it) => it.end_s)) || 1;
  const row = ({ phase, start_s: start, end_s: end, label }) =>
    el(".span", el("span", label), el("span.muted", duration(end - start)), bar([[phase, (end - start) / whole, start / whole]]));
  return el(".timeline", spans.map(row));
}

function choice({ backend, why, candidates }) {
  const columns = [
    ["Pod", (it) => el(it.backend === backend ? "b" : "span", it.backend), "text"],
    ["Requests", (it) => number(it.requests)],
    ["TTFT", (it) => duration(it.ttft_s)],
    ["TPOT", (it) => duration(it.tpot_s)],
  ];
  // An engine may have more cached than the router knows of, so a column of 0% would mislead.
  if (candidates.some((it) => it.cached_share >= 0.005)) columns.push(["Cache", (it) => percent(it.cached_share)]);
  return el(
    ".choice",
    el("p", "Sent to ", el("b", backend), `. ${why}`),
    candidates.length > 1 && [el("h3", "What the router expected"), table(columns, candidates, (it) => it.backend)],
  );
}
