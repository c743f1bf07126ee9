// Follows the gateway, and shows the page that the address names.

import { address, here } from "./address.js";
import { offerModels, startChat } from "./chat.js";
import { byId } from "./dom.js";
import { read, Refusal, takeKeyFromAddress, useKey } from "./gateway.js";
import { showLive, showLost, showSignedOut, showTabs } from "./header.js";
import { batchesPage } from "./pages/batches.js";
import { modelPage } from "./pages/model.js";
import { modelsPage } from "./pages/models.js";
import { poolsPage } from "./pages/pools.js";
import { requestPage } from "./pages/request.js";
import { requestsPage } from "./pages/requests.js";
import { tenantsPage } from "./pages/tenants.js";
import { patch } from "./patch.js";

const REFRESH_MS = 2000;
const PAGES = new Map([
  ["models", modelsPage],
  ["model", modelPage],
  ["requests", requestsPage],
  ["request", requestPage],
  ["pools", poolsPage],
  ["tenants", tenantsPage],
  ["batches", batchesPage],
  ["chat", () => []],
]);

let overview = null;
let heardAt = null;
let latestDrawing = 0;

async function draw() {
  const drawing = ++latestDrawing;
  const { page, query } = here();
  const content = await (PAGES.get(page) ?? modelsPage)(overview, query);
  if (drawing !== latestDrawing) return;
  document.body.dataset.page = page;
  showTabs(page);
  patch(byId("page"), content);
}

// `isFresh` asks the gateway for the overview again. Without it, the last one is drawn.
async function refresh(isFresh = true) {
  try {
    if (isFresh || !overview) {
      overview = await read("overview");
      heardAt = Date.now() / 1000;
      document.body.classList.remove("stale");
      showLogin(null);
      showLive(overview);
      offerModels(overview);
    }
    await draw();
  } catch (error) {
    if (error instanceof Refusal && [401, 403].includes(error.status)) return showLogin(error);
    document.body.classList.add("stale");
    showLost(heardAt, error instanceof Refusal && error);
  }
}

function showLogin(refusal) {
  byId("login").hidden = !refusal;
  document.querySelector("main").hidden = Boolean(refusal);
  if (!refusal) return;
  overview = null;
  showSignedOut();
  const advice = "Paste the address that tokenyard dashboard prints, or the gateway's TOKENYARD_ADMIN_KEY.";
  byId("login-problem").textContent = refusal.code === "missing_api_key" ? advice : refusal.message;
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(byId("key").value);
  refresh();
});
// A page's filters are fields of its address, and its forms lead to the page that they name.
byId("page").addEventListener("input", ({ target }) => {
  if (target.form) return;
  const { page, query } = here();
  history.replaceState(null, "", address(page, { ...query, [target.name]: target.value }));
  refresh(false);
});
byId("page").addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = address(event.target.dataset.page, Object.fromEntries(new FormData(event.target)));
});
addEventListener("hashchange", () => {
  const { page, query } = here();
  takeKeyFromAddress();
  for (const field of byId("page").querySelectorAll("input")) field.value = query[field.name] ?? "";
  if (!query.limit) scrollTo(0, 0);
  refresh(page.startsWith("key="));
});
// A link to the page that is already shown changes no address, and should still lead to its top.
document.querySelector("header").addEventListener("click", ({ target }) => target.closest("a") && scrollTo(0, 0));
document.addEventListener("visibilitychange", () => document.hidden || refresh());

takeKeyFromAddress();
startChat();
for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resume) => setTimeout(resume, REFRESH_MS));
}
