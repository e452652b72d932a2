// The conversation, and the page's controls.

import { Answer } from "./answer.js";
import { listModels, streamChat } from "./api.js";
import { Attachments, thumbnail } from "./attachments.js";
import { showCode } from "./code-dialog.js";
import { byId, element } from "./dom.js";
import { keep, recall } from "./memory.js";
import { SettingError, buildRequest, fillSettings, readSettings } from "./settings.js";

const RETRY_MS = 2000;
const NEAR_THE_END_PX = 60;
const message = byId("message");
const touch = matchMedia("(pointer: coarse)");
const attachments = new Attachments(report);
const recalled = recall();

class Question {
  constructor(text, images = []) {
    this.text = text;
    this.images = images;
    this.node = element("article", { className: "user", ariaLabel: "You", dir: "auto" }, ...images.map(thumbnail), text);
  }

  saved() {
    return { text: this.text, images: this.images };
  }

  messages() {
    const parts = this.images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
    return [{ role: "user", content: parts.length ? [...parts, { type: "text", text: this.text }] : this.text }];
  }
}

/** What is in the box, if anything. */
function draft() {
  return message.value.trim() || attachments.images.length ? new Question(message.value, attachments.images) : null;
}

/** The box as it is with a question that got no answer put back in it. */
function givenBack({ text, images } = { text: "", images: [] }) {
  return { text: [text, message.value].filter(Boolean).join("\n"), images: [...images, ...attachments.images] };
}

class Conversation {
  #turns = [];
  #running = null; // the AbortController of the answer that is coming

  /** With no question, it goes on from the results of tool calls. */
  async ask(question) {
    if (this.#running) return;
    const asked = question ? [question] : [];
    const request = tryRequest([...this.#turns, ...asked].flatMap((turn) => turn.messages()));
    if (!request) return;
    const answer = new Answer(Boolean(request.response_format), () => this.ask());
    const before = this.#turns;
    this.#show([...before, ...asked, answer]);
    if (question) setDraft({ text: "", images: [] });
    byId("scroller").scrollTop = byId("scroller").scrollHeight;

    const note = await this.#stream(request, answer);
    if (!this.#turns.includes(answer)) return; // a new chat has begun
    if (note && answer.isEmpty) {
      this.#show(before);
      if (question) setDraft(givenBack(question));
    } else {
      following(() => answer.end(note));
    }
  }

  stop() {
    this.#running?.abort();
  }

  clear() {
    this.stop();
    this.#show([]);
    report("");
  }

  /** The turns and the draft, as they would be if the answer that is coming were stopped. */
  saved() {
    const turns = [...this.#turns];
    if (this.#running && turns.at(-1)?.isEmpty) turns.pop();
    const unanswered = turns.at(-1) instanceof Question ? turns.pop() : undefined;
    return { turns: turns.map((turn) => turn.saved()), draft: givenBack(unanswered) };
  }

  restore({ turns, draft }) {
    const restored = (turn) => (turn.calls ? Answer.restored(turn, () => this.ask()) : new Question(turn.text, turn.images));
    following(() => this.#show(turns.map(restored)));
    setDraft(draft);
  }

  /** What Send would ask now; or with no draft, what the last answer replied to. */
  nextMessages() {
    const question = draft();
    const turns = question ? [...this.#turns, question] : this.#turns.slice(0, -1);
    return (turns.length ? turns : [new Question("Name three rivers.")]).flatMap((turn) => turn.messages());
  }

  /** Resolves to why the answer ended early, if it did. */
  async #stream(request, answer) {
    const { signal } = (this.#running = new AbortController());
    let frame = null;
    showRunning(true);
    try {
      for await (const chunk of streamChat(request, signal, () => answer.startClock())) {
        answer.take(chunk);
        frame ??= requestAnimationFrame(() => {
          frame = null;
          following(() => answer.draw());
        });
      }
      return "";
    } catch (error) {
      if (signal.aborted) return "Stopped";
      report(error.message);
      return "Failed";
    } finally {
      cancelAnimationFrame(frame);
      this.#running = null;
      showRunning(false);
    }
  }

  #show(turns) {
    for (const turn of this.#turns) if (!turns.includes(turn)) turn.node.remove();
    for (const turn of turns) {
      if (!turn.node.isConnected) byId("turns").append(turn.node);
      if (turn instanceof Answer) turn.isLast = turn === turns.at(-1);
    }
    this.#turns = turns;
  }
}

function report(problem) {
  byId("problem").textContent = problem;
}

/** Null if a setting is wrong, which is then reported. */
function tryRequest(messages) {
  report("");
  try {
    return buildRequest(messages);
  } catch (error) {
    if (!(error instanceof SettingError)) throw error;
    report(error.message);
    error.field.focus();
    return null;
  }
}

function setDraft({ text, images }) {
  attachments.images = images;
  message.value = text;
  fitDraft();
}

function fitDraft() {
  message.style.height = "auto";
  if (message.scrollHeight) message.style.height = `${message.scrollHeight}px`; // it has none while hidden
}

function showRunning(running) {
  const leaving = running ? [byId("send"), document.body] : [byId("stop")];
  const { activeElement } = document;
  const hadFocus = leaving.includes(activeElement) || activeElement.disabled; // as "Send results" is, once pressed
  byId("send").hidden = running;
  byId("stop").hidden = !running;
  // On Stop, a space of the next message would press it. But on a phone, the box would bring up the keyboard.
  if (hadFocus) (touch.matches ? byId(running ? "stop" : "send") : message).focus();
}

function showSettings(shown) {
  byId("show-settings").ariaExpanded = String(shown);
  document.body.classList.toggle("settings-shown", shown);
}

/** The view follows a growing answer, until the reader scrolls away from its end. */
function following(change) {
  const scroller = byId("scroller");
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END_PX;
  change();
  if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

/** A gateway answers before its model has loaded, so this keeps trying. */
async function fillModels(lastProblem) {
  try {
    const models = await listModels();
    if (!models.length) throw new Error("This server has no model that this key may use.");
    const chatting = models.filter(({ kind }) => !kind || kind === "generation"); // an unloaded one has no kind yet
    byId("model").replaceChildren(...chatting.map(({ id }) => new Option(id, id, false, id === recalled.settings?.model)));
    if (!chatting.length) report(`${models[0].id} is for ${models[0].kind}. This server has no model to chat with.`);
    else if (byId("problem").textContent === lastProblem) report("");
  } catch (error) {
    if (error.message !== lastProblem) report(error.message);
    const retry = () => fillModels(error.message);
    if (error.code === "invalid_api_key") document.addEventListener("keygiven", retry, { once: true });
    else setTimeout(retry, RETRY_MS);
  }
}

/** Whether a key is for an input method. Safari tells of the key that ends a composition only by its code. */
const isComposing = (event) => event.isComposing || event.keyCode === 229;

const conversation = new Conversation();

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = draft();
  if (question) conversation.ask(question);
});
message.addEventListener("input", fitDraft);
message.addEventListener("keydown", (event) => {
  // A touch keyboard has no Shift+Enter, so there Enter adds a line.
  if (event.key !== "Enter" || event.shiftKey || isComposing(event) || touch.matches) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !isComposing(event) && !document.querySelector("dialog[open]")) conversation.stop();
});
byId("stop").addEventListener("click", () => conversation.stop());
byId("new-chat").addEventListener("click", () => {
  conversation.clear();
  showSettings(false);
  message.focus();
});
byId("show-code").addEventListener("click", () => {
  const request = tryRequest(conversation.nextMessages());
  if (request) showCode(request);
  else showSettings(false); // on a phone they cover the problem
});
byId("show-settings").addEventListener("click", (event) => showSettings(event.target.ariaExpanded !== "true"));
if (recalled.turns) {
  fillSettings(recalled.settings);
  conversation.restore(recalled);
  if (recalled.lightened) report("The chat was too large to keep whole, so it is without its images and token colours.");
}
addEventListener("beforeunload", () => conversation.stop()); // or its broken connection would read as a failure
keep(() => {
  const settings = readSettings();
  settings.model ||= recalled.settings?.model; // the list has yet to come
  return { ...conversation.saved(), settings };
});
fillModels();
