// Connects the controls to the experiments.

import { Api, Failure, randomHex } from "./api.js";
import { EXPERIMENTS, PROTECTIONS, Run } from "./experiments.js";
import { RunView, balanceOf, element, showVerdict } from "./views.js";

const MAX_AMOUNT = 2n ** 63n - 1n;
const DEMO_BALANCES = { payer: 1000n, payee: 0n };

const find = (selector) => document.querySelector(selector);
const [from, to] = [find("#from"), find("#to")];
const slots = [...document.querySelectorAll(".cards [data-experiment]")];

let api = null;
let latestRun = null;
let busy = false;

// One action at a time. Buttons are never disabled, which would take the focus from a keyboard's user.
async function act(action) {
  if (busy) return;
  busy = true;
  find("main").ariaBusy = "true";
  find("#notice").hidden = true;
  try {
    await action();
  } catch (error) {
    if (error.answer?.status === 401) disconnect();
    find("#notice").hidden = false;
    find("#notice p").textContent = error instanceof Failure ? error.message : `The page failed: ${error}`;
  } finally {
    busy = false;
    find("main").ariaBusy = "false";
  }
}

function refuse(selector, message) {
  find(selector).focus();
  throw new Failure(message);
}

function showConnection() {
  find("#connect").hidden = Boolean(api);
  find("#connected").hidden = find("#tenant-actions").hidden = !api;
}

async function connect() {
  const apiKey = find("#api-key").value.trim().replace(/^bearer\s+/i, "");
  if (!/^[!-~]+$/.test(apiKey)) refuse("#api-key", "Paste an API key: one word, in ASCII, with nothing around it.");
  const candidate = new Api(apiKey);
  const { items } = (await candidate.expect("GET", "/accounts?limit=1000")).json;
  api = candidate;
  find("#api-key").value = "";
  showConnection();
  // A browser takes the ids "." and ".." for steps in a path, however they are encoded.
  offer(items.filter(({ id }) => id !== "." && id !== ".."));
}

function disconnect() {
  api = latestRun = null;
  find("#api-key").value = "";
  for (const node of [from, to, find("#balances"), find("#timeline")]) node.replaceChildren();
  clearComparison();
  showConnection();
  find("#api-key").focus();
}

function offer(accounts) {
  [from, to].forEach((select, side) => {
    select.prepend(...accounts.map(({ id, name }) => new Option(name ? `${id} (${name})` : id, id)));
    select.selectedIndex = side;
  });
  const enough = from.length >= 2;
  find("#pair").hidden = !enough;
  find("#no-accounts").hidden = enough;
  find("#open-accounts").classList.toggle("primary", !enough);
  find(enough ? "#from" : "#open-accounts").focus();
  if (enough) showBalances(accounts.slice(0, 2));
}

async function openAccounts() {
  const suffix = randomHex(2);
  const accounts = [];
  for (const [role, balance] of Object.entries(DEMO_BALANCES)) {
    const headers = { "Idempotency-Key": randomHex(16) };
    accounts.push((await api.expect("POST", "/accounts", { id: `${role}-${suffix}`, balance }, headers)).json);
  }
  offer(accounts);
}

function showBalances(accounts) {
  if (accounts[0].id !== from.value || accounts[1].id !== to.value) return;
  find("#balances").replaceChildren(...accounts.map(balanceOf));
}

function chosenTransfer() {
  if (!api) refuse("#api-key", "Connect with an API key first: these are real requests.");
  if (from.length < 2) refuse("#open-accounts", "Open two demo accounts first.");
  if (from.value === to.value) refuse("#to", "Choose two different accounts.");
  const text = find("#amount").value.trim();
  const amount = /^\d+$/.test(text) ? BigInt(text) : 0n;
  if (amount < 1n || amount > MAX_AMOUNT) {
    refuse("#amount", `The amount is in minor units, such as cents: digits only, from 1 to ${MAX_AMOUNT}.`);
  }
  return { from: from.value, to: to.value, amount };
}

function newRun(experiment, protection, fields) {
  const view = new RunView(`${protection.title} · ${experiment.title}`, fields);
  return (latestRun = new Run(api, view, protection, fields, showBalances));
}

async function conclude(run, steps) {
  let verdict;
  try {
    await steps();
    verdict = run.latest.verdict;
    find("#spoken").textContent = `${verdict[1]}. ${verdict[2]}`;
  } catch (error) {
    verdict = ["stopped", "Could not finish", error.message];
    throw error;
  } finally {
    run.view.conclude(verdict);
    run.onVerdict?.(verdict);
  }
}

const perform = (experiment, run) => conclude(run, async () => experiment.steps(await run.decideToPay(), run));

function foldTimeline() {
  for (const node of find("#timeline").children) node.open = false;
}

async function tryOut(experiment) {
  const run = newRun(experiment, PROTECTIONS[find("#protection :checked").value], chosenTransfer());
  foldTimeline();
  find("#timeline").prepend(run.view.node);
  run.view.node.open = true;
  await perform(experiment, run);
  run.view.reveal();
}

async function retry() {
  const run = latestRun;
  if (!run?.latest) throw new Failure("There is nothing to retry yet. Send a transfer, or lose its answer.");
  run.onVerdict = null; // the comparison keeps its own result
  await conclude(run, () => run.retry());
  run.view.reveal();
}

function clearComparison() {
  for (const slot of slots) slot.replaceChildren(slot.firstElementChild, element("p", "verdict", "Not run yet"));
}

async function compare() {
  const fields = chosenTransfer();
  clearComparison();
  foldTimeline();
  const earlier = find("#timeline").firstElementChild;
  for (const slot of slots) {
    const experiment = EXPERIMENTS[slot.dataset.experiment];
    const run = newRun(experiment, PROTECTIONS[slot.parentElement.dataset.protection], fields);
    find("#timeline").insertBefore(run.view.node, earlier);
    run.view.node.open = slot === slots[0];
    run.onVerdict = (verdict) => slot.lastElementChild.replaceWith(linkTo(run.view, verdict));
    await perform(experiment, run);
  }
  find("#spoken").textContent = "The comparison is done. Its eight results follow.";
}

function linkTo(view, verdict) {
  const button = element("button", "verdict");
  showVerdict(button, verdict);
  button.addEventListener("click", () => {
    foldTimeline();
    view.reveal();
    view.summary.focus();
  });
  return button;
}

const onClick = (node, action) => node.addEventListener("click", () => act(action));

find("#connect").addEventListener("submit", (event) => {
  event.preventDefault();
  act(connect);
});
for (const select of [from, to]) {
  // Not through `act`, which would drop the change that follows at once on an arrow key.
  select.addEventListener("change", () => {
    find("#balances").replaceChildren();
    api.accounts(from.value, to.value).then(showBalances, (error) => act(() => Promise.reject(error)));
  });
}
onClick(find("#disconnect"), disconnect);
onClick(find("#open-accounts"), openAccounts);
onClick(find("#compare"), compare);
onClick(find("#retry"), retry);
for (const button of document.querySelectorAll("#experiments [data-experiment]")) {
  onClick(button, () => tryOut(EXPERIMENTS[button.dataset.experiment]));
}
find("#notice button").addEventListener("click", () => (find("#notice").hidden = true));
window.addEventListener("pagehide", disconnect); // or the Back button would bring the API key back
clearComparison();
