// Requests to the service, and what their failures mean. The API key lives only in an Api object.

const TIMEOUT_MS = 30_000;
const STRING_OR_NUMBER = /"(?:[^"\\]|\\.)*"|-?\d[\d.eE+-]*/g;

const ADVICE = {
  unauthorized: "The API key is wrong or revoked. “onceward tenants rotate NAME” prints a new one.",
  "insufficient-funds":
    "The paying account holds too little, so this attempt moved nothing. " +
    "Lower the amount, swap the accounts, or open two demo accounts.",
  "unknown-account": "One of the accounts has been deleted. Choose another, or open two demo accounts.",
  "currency-mismatch": "The accounts hold different currencies. Choose two that hold the same one.",
  "balance-overflow": "The receiving account cannot hold that much. Lower the amount, or choose another.",
};

export class Failure extends Error {
  constructor(message, answer) {
    super(message);
    this.answer = answer;
  }
}

export function randomHex(bytes) {
  // Browsers withhold crypto.randomUUID from plain HTTP.
  const values = crypto.getRandomValues(new Uint8Array(bytes));
  return Array.from(values, (value) => value.toString(16).padStart(2, "0")).join("");
}

// Numbers come back as their digits, since a double would round those above 2^53.
function parseExactly(text) {
  try {
    return JSON.parse(text.replace(STRING_OR_NUMBER, (token) => (token[0] === '"' ? token : `"${token}"`)));
  } catch {
    return null;
  }
}

function encodeExactly(fields) {
  const encode = (value) => (typeof value === "bigint" ? value : JSON.stringify(value));
  return `{${Object.entries(fields).map(([name, value]) => `"${name}": ${encode(value)}`).join(", ")}}`;
}

export const leavesDoubt = (answer) => answer.status === 0 || answer.status >= 500;

export function explain(answer) {
  if (answer.status === 0) return "No answer came. See that the server is running and can be reached.";
  if (answer.status === 503) return "503: The server cannot use its database just now. Wait a moment.";
  const advice = ADVICE[answer.code] ?? answer.json?.detail ?? "That is not an answer that the service gives.";
  return `${answer.status}: ${advice}`;
}

export class Api {
  #apiKey;

  constructor(apiKey) {
    this.#apiKey = apiKey;
  }

  // Never throws: status 0 stands for no answer.
  async send(method, path, fields, headers = {}) {
    const body = fields && encodeExactly(fields);
    if (body) headers = { ...headers, "Content-Type": "application/json" };
    const request = { method, path, headers, body };
    try {
      const response = await fetch(`.${path}`, {
        method,
        body,
        headers: { ...headers, Authorization: `Bearer ${this.#apiKey}` },
        cache: "no-store",
        redirect: "error",
        signal: AbortSignal.timeout(TIMEOUT_MS),
      });
      const text = await response.text();
      const json = parseExactly(text);
      return {
        request,
        status: response.status,
        headers: [...response.headers],
        text,
        json,
        code: json?.type?.replace("urn:onceward:", ""),
        replayed: response.headers.get("Idempotent-Replayed") === "true",
      };
    } catch {
      return { request, status: 0 };
    }
  }

  async expect(...request) {
    const answer = await this.send(...request);
    if (answer.status >= 300 || !answer.json) throw new Failure(explain(answer), answer);
    return answer;
  }

  async accounts(...ids) {
    const answers = ids.map((id) => this.expect("GET", `/accounts/${encodeURIComponent(id)}`));
    return (await Promise.all(answers)).map((answer) => answer.json);
  }
}
