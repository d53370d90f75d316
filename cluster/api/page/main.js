// Polls /status, hands it to each part of the page, and says how the connection is.

import { call, hasKey, setKey } from "./api.js";
import { showCharts } from "./charts.js";
import "./chat.js";
import { byId, setText } from "./dom.js";
import { History } from "./history.js";
import { count, plural, sum } from "./numbers.js";
import { showRequests } from "./requests.js";
import { showWires } from "./wires.js";
import { showWorkers } from "./workers.js";

const POLL_MS = 1000;
const GIVE_UP_MS = 10_000; // the server itself waits 3 s for a slow worker
const STATES = {
  live: "Live",
  paused: "Paused",
  locked: "Locked",
  unreachable: "Server unreachable, retrying",
};

const history = new History();
let isPaused = false;

function setState(state) {
  document.body.dataset.state = state;
  setText(byId("state"), STATES[state]);
}

function show({ model, workers, ingresses, requests }) {
  const load = [
    `${count(sum(ingresses, (ingress) => ingress.running))} running`,
    `${count(sum(ingresses, (ingress) => ingress.waiting))} waiting`,
    plural(ingresses.length, "ingress", "ingresses"),
  ];
  document.title = `Baton · ${model}`;
  setText(byId("model"), model);
  setText(byId("load"), load.join(" · "));
  showCharts(history);
  showWorkers(workers);
  showWires(workers);
  showRequests(requests);
}

function askForKey() {
  setState("locked");
  setText(byId("refusal"), hasKey() ? "The server refused that key." : "");
  byId("key").focus();
  return new Promise((resolve) => byId("unlock").addEventListener("submit", resolve, { once: true }));
}

async function poll() {
  let status;
  try {
    status = await (await call("status", AbortSignal.timeout(GIVE_UP_MS))).json();
  } catch (error) {
    if (error.code === 401) return askForKey().then(poll);
    setState("unreachable");
  }
  setTimeout(poll, POLL_MS);
  if (!status) return;
  history.add(performance.now() / 1000, status.ingresses);
  setState(isPaused ? "paused" : "live");
  if (!isPaused) show(status);
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  event.target.reset();
});

byId("pause").addEventListener("click", (event) => {
  isPaused = !isPaused;
  setText(event.target, isPaused ? "Resume" : "Pause");
});

poll();
