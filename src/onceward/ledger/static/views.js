// Builds the page's changing parts. Whatever came from the server goes in as text, never as markup.

const MARKS = { good: "✓", bad: "✕", doubt: "?", neutral: "–", stopped: "!" };
const SPACING = { "{": "{\n  ", ",": ",\n  ", ":": ": ", "}": "\n}" };

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

const digits = (number) => BigInt(number).toLocaleString("en");

export function showVerdict(node, [tone, headline, reason]) {
  node.dataset.tone = tone;
  const mark = element("span", "mark", MARKS[tone]);
  mark.ariaHidden = "true";
  node.replaceChildren(element("strong", "", mark, headline), " ", element("span", "reason", reason));
}

export function balanceOf({ id, balance, currency, version }) {
  const money = element("b", "", digits(balance), currency ? ` ${currency}` : "");
  return element("div", "", element("dt", "", element("bdi", "", id)), element("dd", "", money, ` version ${version}`));
}

function summaryOf({ status, replayed, code }) {
  if (status === 0) return "No answer";
  const words = replayed ? "replayed" : { 200: "OK", 201: "created" }[status];
  return `${status} ${words ?? code?.replaceAll("-", " ") ?? ""}`;
}

// By text, so that long numbers keep their digits.
const oneMemberALine = (json) => json.replace(/"(?:[^"\\]|\\.)*"|[{,:}]/g, (token) => SPACING[token] ?? token);

function wireOf({ request, status, headers, text }) {
  const message = (first, fields, body) => [first, ...fields.map((field) => field.join(": ")), "", body].join("\n");
  const sent = [["Authorization", "Bearer (hidden)"], ...Object.entries(request.headers)];
  return element(
    "div",
    "wire",
    element("pre", "", message(`${request.method} ${request.path}`, sent, request.body)),
    element("pre", "", status ? message(`HTTP ${status}`, headers, oneMemberALine(text)) : "No answer came."),
  );
}

function chipsOf({ request: { headers } }) {
  const chip = (kind, value) => (value ? [element("code", `chip ${kind}`, `${kind} …${value.slice(-4)}`)] : []);
  return [...chip("key", headers["Idempotency-Key"]), ...chip("token", headers["Transfer-Precondition"])];
}

// One experiment in the timeline: a row for each attempt, beside the balances that followed it.
export class RunView {
  #rows = element("ol", "");
  #verdict = element("p", "verdict");
  #headline = element("span", "headline");
  #seen = [];

  constructor(title, { from, to }) {
    this.ids = [from, to];
    this.summary = element("summary", "", element("span", "", title), this.#headline);
    const names = this.ids.map((id) => element("bdi", "balance", id));
    const head = element("div", "row head", element("span", "", "Step"), element("span", "", "Answer"), ...names);
    this.node = element("details", "run", this.summary, head, this.#rows, this.#verdict);
  }

  add(label, answer, lost = false) {
    const step = element("span", "step", element("span", "label", label), ...(answer ? chipsOf(answer) : []));
    const result = element("span", "answer");
    if (lost) result.append(element("b", "lost", "Lost"), " ", element("s", "", summaryOf(answer)));
    else if (answer) result.append(summaryOf(answer));
    const cells = this.ids.map(() => element("span", "balance"));
    const row = element(answer ? "summary" : "div", "row", step, result, ...cells);
    this.#rows.append(element("li", "", answer ? element("details", "", row, wireOf(answer)) : row));
    return { showBalances: (accounts) => accounts.forEach((each, side) => this.#fill(cells[side], each, side)) };
  }

  #fill(cell, { balance, version }, side) {
    const change = BigInt(balance) - BigInt(this.#seen[side] ?? balance);
    this.#seen[side] = balance;
    if (change) cell.append(element("span", "change", change > 0 ? `+${digits(change)}` : `−${digits(-change)}`), " ");
    cell.append(element("b", "", digits(balance)), " ", element("small", "", `v${version}`));
  }

  conclude(verdict) {
    showVerdict(this.#verdict, verdict);
    [this.#headline.dataset.tone, this.#headline.textContent] = verdict;
  }

  reveal() {
    this.node.open = true;
    this.node.scrollIntoView({ block: "nearest" });
  }
}
