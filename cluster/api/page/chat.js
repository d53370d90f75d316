// The chat box.

import { ApiError, call, events } from "./api.js";
import { byId, html, setText } from "./dom.js";
import { timeline, tokenCounts } from "./requests.js";

const COMPLETION_TOKENS = 128; // a model that is not tuned for chat seldom stops by itself
const STREAMED = { stream: true, return_timings: true };

const [turns, form, input] = ["turns", "ask", "message"].map(byId);
let messages = [];
let answering = null; // what stops the answer in progress

async function open(question, turn, signal) {
  try {
    return await call("v1/chat/completions", signal, { messages: [...messages, question], ...STREAMED });
  } catch (error) {
    if (!(error instanceof ApiError && error.message.includes("no chat template"))) throw error;
  }
  turn.prepend(note("This model has no chat template, so it continues your text."));
  const body = { prompt: question.content, max_tokens: COMPLETION_TOKENS, ...STREAMED };
  return call("v1/completions", signal, body);
}

async function answer(question, signal) {
  const thoughts = html("p", {});
  const reasoning = html("details", { open: "", hidden: "" }, html("summary", {}, "Reasoning"), thoughts);
  const text = html("p", { class: "text" });
  const turn = html("div", { class: "answer", "aria-busy": true }, reasoning, text);
  turns.append(html("p", { class: "question" }, question.content), turn);
  turns.scrollTop = turns.scrollHeight;
  try {
    for await (const { choices: [choice], timings } of events(await open(question, turn, signal))) {
      following(() => {
        thoughts.append(choice?.delta?.reasoning ?? "");
        reasoning.hidden &&= !choice?.delta?.reasoning;
        text.append(choice?.delta?.content ?? choice?.text ?? "");
        if (timings) turn.append(timeline(timings[0]), note(tokenCounts(timings[0])));
      });
    }
  } catch (error) {
    const failure = html("p", { class: "error" }, `Failed: ${error.message}`);
    following(() => turn.append(signal.aborted ? note("Stopped.") : failure));
  }
  turn.removeAttribute("aria-busy");
  // Templates want turns to alternate, so a question with no answer is forgotten.
  if (turn.isConnected && text.textContent) {
    messages.push(question, { role: "assistant", content: text.textContent });
  }
}

const note = (text) => html("p", { class: "quiet" }, text);

// Keeps the end in view, unless the reader has scrolled away from it.
function following(change) {
  const isAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (isAtEnd) turns.scrollTop = turns.scrollHeight;
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (answering) return answering.abort();
  const content = input.value;
  if (!content.trim()) return input.focus();
  form.reset();
  answering = new AbortController();
  setText(byId("send"), "Stop");
  await answer({ role: "user", content }, answering.signal);
  answering = null;
  setText(byId("send"), "Send");
});

input.addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (event.key === "Escape") answering?.abort();
  if (event.key === "Enter" && !event.shiftKey) {
    event.preventDefault();
    if (!answering) form.requestSubmit();
  }
});

byId("clear").addEventListener("click", () => {
  answering?.abort();
  messages = [];
  turns.replaceChildren();
});
