// Requests as timelines.

import { byId, html, update } from "./dom.js";
import { count, duration, plural, sum } from "./numbers.js";

const STAGES = ["queue", "prefill", "transfer", "decode"];
const OUTCOMES = { abort: "aborted", error: "failed" };

const length = ({ spans }) => sum(spans, (span) => span.seconds);

export function showRequests(requests) {
  const longest = Math.max(...requests.map(length));
  update(byId("requests"), requests.map((request) => row(request, longest)));
}

export function tokenCounts({ prompt_tokens, cached_tokens, completion_tokens }) {
  return `${count(prompt_tokens)} in (${count(cached_tokens)} cached), ${count(completion_tokens)} out`;
}

// The bar is as wide as its place when the request took `fullSeconds`.
export function timeline(request, fullSeconds = length(request)) {
  const parts = request.spans.map(({ stage, worker, seconds }) =>
    html("i", {
      class: `${stage} some`,
      style: `width: ${(100 * seconds) / fullSeconds}%`,
      title: `${stage} ${duration(seconds)}${worker ? ` on ${worker}` : ""}`,
    }),
  );
  const stages = STAGES.filter((stage) => request.spans.some((span) => span.stage === stage));
  return html("div", { class: "timeline" },
    html("div", { class: "bar" }, parts),
    html("p", { class: "legend" },
      stages.map((stage) =>
        html("span", { class: `key ${stage}` }, `${stage} ${duration(request[`${stage}_s`])}`),
      ),
    ),
  );
}

function row(request, longest) {
  const { id, label, outcome, recoveries } = request;
  const workers = new Set([request.prefill_worker, request.decode_worker].filter(Boolean));
  const route = [...workers].join(" → ");
  return html("li", {},
    html("div", { class: "who" },
      html("div", { class: "name" },
        html("bdi", { title: label ? `${label}\n${id}` : id }, label || id),
        OUTCOMES[outcome] && html("span", { class: `badge ${outcome}` }, OUTCOMES[outcome]),
        recoveries && html("span", { class: "badge" }, plural(recoveries, "recovery", "recoveries")),
      ),
      html("p", { class: "quiet", title: route }, route),
    ),
    timeline(request, longest),
    html("div", { class: "total" },
      html("p", {},
        html("time", { class: "quiet" }, new Date(1000 * request.began_at).toLocaleTimeString()),
        html("b", {}, duration(length(request))),
      ),
      html("p", { class: "quiet" }, tokenCounts(request)),
    ),
  );
}
