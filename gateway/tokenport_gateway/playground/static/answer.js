// One turn of the model: what has come of it, and how that is shown.

import { element } from "./dom.js";
import { Markdown, codeBlock } from "./markdown.js";
import { Tokens } from "./tokens.js";

function isFinished(call) {
  try {
    JSON.parse(call.arguments);
    return true;
  } catch {
    return false;
  }
}

export class Answer {
  #text = "";
  #reasoning = "";
  #calls = []; // { id, name, arguments, card, result }: the last two are nodes
  #finishReason = null;
  #usage = null;
  #sentAt = 0;
  #firstAt = null;
  #lastAt = null;
  #isJson;
  #tokens = null;
  #entries = []; // one for each token, if they are to be coloured
  #drawnEntries = 0;

  #thought = element("p", { dir: "auto" });
  #fold = element("details", { hidden: true }, element("summary", {}, "Reasoning"), this.#thought);
  #markdown = new Markdown();
  #json = codeBlock("");
  #callsForm = element("form", { className: "calls" });
  #figures = element("p", { className: "hint figures" });
  node = element("article", { className: "assistant", ariaLabel: "Answer", ariaBusy: "true" });

  /** `onResults` is called when the person has typed the results of its tool calls. */
  constructor(isJson, onResults) {
    this.#isJson = isJson;
    const body = element("div", { className: "body" }, this.#fold, isJson ? this.#json : this.#markdown.node);
    this.#json.hidden = true;
    this.node.append(body, this.#callsForm, this.#figures);
    this.#callsForm.addEventListener("submit", (event) => {
      event.preventDefault();
      onResults();
    });
  }

  /** Makes an ended answer from what `saved` gave. */
  static restored({ isJson, text, reasoning, calls, tokens, finishReason, figures }, onResults) {
    const answer = new Answer(isJson, onResults);
    answer.#text = text;
    answer.#reasoning = reasoning;
    answer.#calls = calls.map(({ result, ...call }) => call);
    answer.#entries = tokens;
    answer.#finishReason = finishReason;
    answer.end("");
    answer.#figures.textContent = figures;
    answer.#calls.forEach(({ result }, index) => result && (result.value = calls[index].result ?? ""));
    return answer;
  }

  saved() {
    return {
      isJson: this.#isJson,
      text: this.#text,
      reasoning: this.#reasoning,
      calls: this.#calls.map(({ card, result, ...call }) => ({ ...call, result: result?.value })),
      tokens: this.#entries,
      finishReason: this.#finishReason,
      figures: this.node.ariaBusy === "true" ? "Stopped" : this.#figures.textContent,
    };
  }

  get isEmpty() {
    return !(this.#text || this.#reasoning || this.#calls.length);
  }

  startClock() {
    this.#sentAt = performance.now();
  }

  take(chunk) {
    this.#usage = chunk.usage;
    for (const { delta, logprobs, finish_reason } of chunk.choices) {
      this.#lastAt = performance.now();
      this.#firstAt ??= this.#lastAt;
      this.#finishReason = finish_reason;
      this.#text += delta.content ?? "";
      this.#reasoning += delta.reasoning ?? "";
      for (const { index, id, function: piece } of delta.tool_calls ?? []) {
        this.#calls[index] ??= { id, name: piece.name, arguments: "" };
        this.#calls[index].arguments += piece.arguments;
      }
      this.#entries.push(...(logprobs?.content ?? []));
    }
  }

  draw() {
    this.#fold.hidden = !this.#reasoning;
    if (this.#thought.textContent !== this.#reasoning) this.#thought.textContent = this.#reasoning;
    if (this.#isJson) {
      this.#json.hidden = !this.#text;
      this.#json.firstChild.textContent = this.#text;
    } else {
      this.#markdown.show(this.#text);
    }
    for (const call of this.#calls) this.#drawCall(call);
    for (const entry of this.#entries.slice(this.#drawnEntries)) this.#drawToken(entry);
    this.#drawnEntries = this.#entries.length;
  }

  /** `note` says why it ended early, if it did. */
  end(note) {
    this.draw();
    this.node.ariaBusy = "false";
    const cut = this.#finishReason === "length" && "Cut off by the token limit or the context";
    this.#figures.textContent = [...this.#speed(), note, cut].filter(Boolean).join(" · ");
    const finished = this.#calls.filter(isFinished); // also in an answer that was stopped or cut off later
    if (!finished.length) return;
    for (const call of finished) {
      call.result = element("textarea", { className: "code", rows: 1, required: true });
      call.card.append(element("label", {}, `Result of ${call.name}`, call.result));
    }
    this.#callsForm.append(element("button", { className: "primary" }, "Send results"));
  }

  /** Only the last answer takes results. */
  set isLast(isLast) {
    for (const control of this.#callsForm.elements) control.disabled = !isLast;
  }

  /** The turn, and the results of its calls. A call with no result is left out: templates refuse one. */
  messages() {
    const answered = this.#calls.filter((call) => call.result?.value);
    const turn = { role: "assistant", content: this.#text };
    if (this.#reasoning) turn.reasoning = this.#reasoning;
    if (answered.length) {
      turn.tool_calls = answered.map((call) => ({
        id: call.id,
        type: "function",
        function: { name: call.name, arguments: call.arguments },
      }));
    }
    return [turn, ...answered.map((call) => ({ role: "tool", tool_call_id: call.id, content: call.result.value }))];
  }

  #drawCall(call) {
    if (!call.card) {
      const title = element("p", {}, "Calls ", element("code", {}, call.name));
      call.card = this.#callsForm.appendChild(element("div", { className: "call" }, title, codeBlock("")));
    }
    call.card.querySelector("pre code").textContent = call.arguments;
  }

  #drawToken(entry) {
    if (!this.#tokens) {
      this.#tokens = new Tokens();
      this.node.prepend(this.#tokens.node);
    }
    this.#tokens.add(entry);
  }

  /** As seen from here, so with the network. Only a whole answer says how many tokens it had. */
  #speed() {
    if (this.#firstAt === null) return [];
    const count = this.#usage?.completion_tokens;
    const seconds = (this.#lastAt - this.#firstAt) / 1000;
    return [
      `First token in ${Math.round(this.#firstAt - this.#sentAt)} ms`,
      count > 1 && seconds > 0 && `${((count - 1) / seconds).toFixed(1)} tokens/s`,
      count && `${count} ${count === 1 ? "token" : "tokens"}`,
    ];
  }
}
