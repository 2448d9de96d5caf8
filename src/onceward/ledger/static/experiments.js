// The experiments, and verdicts drawn from what the server really answered.

import { Failure, explain, leavesDoubt, randomHex } from "./api.js";

const COPIES = 5; // a browser opens six connections to a host

export const PROTECTIONS = {
  "new-key": { title: "A new key each time", key: true, forgetsKey: true },
  token: { title: "A token alone", token: true },
  "same-key": { title: "The same key", key: true },
  both: { title: "Both", key: true, token: true },
};

const newKey = () => randomHex(16);

// One intention to pay, however many attempts it takes.
class Payment {
  transfers = new Set();

  constructor(run, protection, fields) {
    Object.assign(this, { run, protection, fields });
  }

  // The same request again, unless the protection is the mistake of making up a new key.
  attempt(fields = this.fields) {
    const inRealDoubt = this.answer && leavesDoubt(this.answer);
    if (this.protection.key && (!this.key || (this.protection.forgetsKey && !inRealDoubt))) this.key = newKey();
    const headers = {};
    if (this.key) headers["Idempotency-Key"] = this.key;
    if (this.token) headers["Transfer-Precondition"] = this.token;
    this.run.latest = Object.assign(this, { fields });
    return this.run.api.send("POST", "/transfers", fields, headers);
  }

  async send(label, { lost = false, fields } = {}) {
    await this.settle([[label, await this.attempt(fields)]], lost);
  }

  async settle(attempts, lost = false) {
    const expected = ({ status, code }) => [201, 412, 422].includes(status) || code === "in-flight";
    const rows = attempts.map(([label, answer]) => {
      if (answer.status === 201) this.transfers.add(answer.json.id);
      return this.run.view.add(label, answer, lost && expected(answer));
    });
    const answers = attempts.map(([, answer]) => answer);
    const failed = answers.find(leavesDoubt) ?? answers.find((answer) => !expected(answer));
    Object.assign(this, { answer: failed ?? answers.at(-1), lost });
    if (failed) throw new Failure(explain(failed) + (leavesDoubt(failed) ? this.#wayOut() : ""), failed);
    await this.run.showBalances(rows.at(-1));
  }

  #wayOut() {
    const retry = this.key ? "finds out, under the same key" : "cannot pay twice, under the same token";
    return ` The money may or may not have moved. “Retry the last transfer” ${retry}.`;
  }

  get verdict() {
    const paid = this.transfers.size;
    const { status, replayed } = this.answer;
    if (paid > 1) {
      const headline = paid === 2 ? "Paid twice" : `Paid ${paid} times`;
      return ["bad", headline, "The server took each attempt for a new payment."];
    }
    if (this.lost) return ["doubt", "The client cannot tell", "It heard nothing. Now retry the last transfer."];
    if (status === 422) return ["good", "Paid once", "The other amount was refused: the key belongs to the first."];
    if (status === 409) return ["good", "Told to wait", "The first attempt was still running. Retry."];
    if (status === 412 && this.change) return ["good", "Stopped in time", this.change.noticed];
    if (status === 412 && paid) {
      return ["doubt", "Paid once, but in doubt", "The repeat is refused, and not told that the first one paid."];
    }
    if (status === 412) return ["doubt", "Refused, and in doubt", "The token is stale, whoever changed the accounts."];
    if (replayed) return ["good", "Paid once, and knows it", "The repeat got the first answer again."];
    if (this.change) return ["neutral", "Paid anyway", this.change.missed];
    return ["good", "Paid once", "The answer arrived."];
  }
}

// One experiment on one pair of accounts. `view` is its part of the timeline.
export class Run {
  constructor(api, view, protection, fields, onBalances) {
    Object.assign(this, { api, view, protection, fields, onBalances });
  }

  async showBalances(row) {
    const accounts = await this.api.accounts(this.fields.from, this.fields.to);
    row.showBalances(accounts);
    this.onBalances(accounts);
  }

  async decideToPay() {
    const payment = new Payment(this, this.protection, this.fields);
    const { from, to } = this.fields;
    const answer = this.protection.token && (await this.api.expect("POST", "/transfer-preconditions", { from, to }));
    if (answer) payment.token = answer.json.token;
    await this.showBalances(this.view.add(answer ? "Look, and get a token" : "Look at the accounts", answer));
    return payment;
  }

  interfere(label, from, to) {
    return new Payment(this, PROTECTIONS["same-key"], { from, to, amount: 1n }).send(label);
  }

  retry() {
    return this.latest.send("Retry");
  }
}

const pay = (payment, options) => payment.send(`Pay ${payment.fields.amount}`, options);

export const EXPERIMENTS = {
  plain: { title: "A transfer", steps: (payment) => pay(payment) },
  lost: { title: "Answer lost", steps: (payment) => pay(payment, { lost: true }) },
  lostAndRetried: {
    title: "Answer lost, then a retry",
    async steps(payment, run) {
      await pay(payment, { lost: true });
      await run.retry();
    },
  },
  race: {
    title: "Five copies at once",
    async steps(payment) {
      const answers = await Promise.all(Array.from({ length: COPIES }, () => payment.attempt()));
      const rank = ({ status, replayed }) => status + replayed; // the winner first
      const copies = answers.map((answer, index) => [`Copy ${index + 1}`, answer]);
      await payment.settle(copies.sort(([, one], [, other]) => rank(one) - rank(other)));
    },
  },
  otherAmount: {
    title: "A retry with another amount",
    async steps(payment) {
      await pay(payment);
      const amount = payment.fields.amount + 1n;
      await payment.send(`Retry, but with ${amount}`, { fields: { ...payment.fields, amount } });
    },
  },
  stale: {
    title: "Balance changed meanwhile",
    async steps(payment, run) {
      await run.interfere("Another client moves 1", run.fields.from, run.fields.to);
      payment.change = {
        noticed: "The token is stale, so the client can look again.",
        missed: "Fine, unless the old balance was the reason to pay.",
      };
      await pay(payment);
    },
  },
  restored: {
    title: "A balance changes, and changes back",
    async steps(payment, run) {
      await run.interfere("Another client moves 1", run.fields.from, run.fields.to);
      await run.interfere("It moves the 1 back", run.fields.to, run.fields.from);
      payment.change = {
        noticed: "The balances are as they were, but a token stands for versions, which only rise.",
        missed: "The balances look untouched. Only a token would notice the new versions.",
      };
      await pay(payment);
    },
  },
};
