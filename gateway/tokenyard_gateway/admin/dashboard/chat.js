// The chat box. It sends real requests, and explains the last.

import { link } from "./address.js";
import { byId, el, option } from "./dom.js";
import { explanation } from "./explanation.js";
import { shortId } from "./format.js";
import { call, read } from "./gateway.js";
import { isCallable } from "./model_state.js";
import { patch } from "./patch.js";

const MAX_ANSWER_TOKENS = 512;

export function offerModels({ models, routes }) {
  const menu = byId("model");
  const callable = models.filter(isCallable);
  const groups = { Models: callable.map((it) => it.name), Adapters: callable.flatMap((it) => it.adapters), Routes: routes };
  const chosen = menu.value || callable.find((it) => it.health === "ok")?.name;
  const group = ([label, names]) =>
    names.length > 0 && el("optgroup", { label, "data-key": label }, names.toSorted().map((name) => option(name)));
  patch(menu, Object.entries(groups).map(group));
  if (menu.value !== chosen && Object.values(groups).flat().includes(chosen)) menu.value = chosen;
}

export function startChat() {
  let conversation = { messages: [], ending: new AbortController() };
  byId("clear").addEventListener("click", () => {
    conversation.ending.abort();
    conversation = { messages: [], ending: new AbortController() };
    byId("turns").replaceChildren();
    byId("record").replaceChildren();
    byId("send").disabled = false;
  });
  byId("chat").addEventListener("submit", (event) => {
    event.preventDefault();
    takeTurn(conversation, byId("message").value);
    byId("message").value = "";
  });
}

async function takeTurn({ messages, ending: { signal } }, content) {
  // The id is made here, so that a turn that fails can be explained too.
  const id = [...crypto.getRandomValues(new Uint8Array(12))].map((it) => it.toString(16).padStart(2, "0")).join("");
  const question = { role: "user", content };
  const body = { model: byId("model").value, messages: [...messages, question], stream: true, max_tokens: MAX_ANSWER_TOKENS };
  const answer = el("p", "…");
  let text = "";
  show(el("p.user", content), answer);
  byId("record").replaceChildren();
  byId("send").disabled = true;
  try {
    const reply = await call("chat", { method: "POST", body: JSON.stringify(body), headers: { "x-request-id": id }, signal });
    for await (const piece of pieces(reply)) {
      if (piece) answer.textContent = text += piece;
      show();
    }
    if (!text) answer.textContent = "(The answer had no text.)";
    messages.push(question, { role: "assistant", content: text });
  } catch (error) {
    if (signal.aborted) return;
    if (!text) answer.remove();
    show(el("p.failing", { role: "alert" }, error instanceof TypeError ? "The gateway does not answer." : error.message));
  }
  byId("send").disabled = false;
  const records = await read("requests", { id }).catch(() => []);
  if (signal.aborted || !records.length) return;
  patch(byId("record"), el("h2", "Request ", link("request", { id }, shortId(id))), records.map(explanation));
}

function show(...turns) {
  byId("turns").append(...turns);
  byId("turns").scrollTop = byId("turns").scrollHeight;
}

async function* pieces(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let next; !(next = await reader.read()).done; ) {
    const lines = (unfinished + next.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk.choices?.[0]?.delta?.content ?? "";
    }
  }
}
