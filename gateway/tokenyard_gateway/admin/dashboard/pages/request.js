// One request. It has a record for each model that it tried.

import { modelLink } from "../address.js";
import { el } from "../dom.js";
import { explanation } from "../explanation.js";
import { clock } from "../format.js";
import { read, Refusal } from "../gateway.js";
import { idBox } from "./requests.js";

export async function requestPage(_, { id = "" }) {
  const page = (...children) =>
    el("section.card", { id: "request", "data-key": "request" }, el(".row.wrap", el("h2", "Request"), idBox(id)), children);
  try {
    return page((await read("requests", { id: id.trim() })).map((record) => [facts(record), explanation(record)]));
  } catch (error) {
    if (!(error instanceof Refusal) || ![404, 409].includes(error.status)) throw error;
    return page(el("p", error.message), el("p.muted", "tokenyard explain asks every gateway."));
  }
}

function facts({ id, at, tenant, model, adapter, status }) {
  const called = model && [" · ", adapter && `${adapter} on `, modelLink(model)];
  return el("p.entry.muted", el("code", id), ` · ${clock(at)} · status ${status} · tenant ${tenant}`, called);
}
