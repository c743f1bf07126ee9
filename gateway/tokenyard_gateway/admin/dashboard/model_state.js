// How the state of a model and of its pods is shown, on any page.

import { badge, el } from "./dom.js";

const RESTING = ["cold", "starting", "draining", "asleep", "waking"];
const FAULTS = { timeout: "hung", error: "failing", lost: "dropping requests", unauthorized: "wrong key" };

export const isCallable = (model) => !model.name.endsWith("#prefill");

export const stateBadge = (model) => badge(model.health, model.state);

export const problems = (model, most = Infinity) =>
  model.problems.slice(0, most).map((words) => el(`p.problem.${model.health}`, words));

export const podTone = (state) => (state === "serving" ? "ok" : RESTING.includes(state) ? "resting" : "failing");

export const podState = (state) => el(`span.${podTone(state)}`, FAULTS[state] ?? state);

export const isOver = (model, kind) =>
  Boolean(model[`slo_${kind}_s`]) && model.traffic[`${kind}_p90_s`] > model[`slo_${kind}_s`];

export const isShort = ({ traffic, slo_attainment: goal }) => traffic.attainment !== null && traffic.attainment < goal;
