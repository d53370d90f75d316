// The charts of throughput, latency and hit rate.

import { byId, html, svg, update } from "./dom.js";
import { KEPT_S, quantile } from "./history.js";
import { count, duration, percent } from "./numbers.js";

const SHORTEST_S = 30;
const POINTS = 90;

const latency = (title, name) => ({
  title,
  unit: "median",
  format: duration,
  value: (rates, bounds) => quantile(0.5, rates[name], bounds[name]),
  tail: (rates, bounds) => quantile(0.95, rates[name], bounds[name]),
});

const CHARTS = [
  { title: "Output", unit: "tokens/s", format: count, value: ({ tokens: [made] }) => made },
  latency("First token", "first_token"),
  latency("Between tokens", "between_tokens"),
  {
    title: "Cache hit rate",
    unit: "of prompt tokens",
    format: percent,
    top: 1,
    value: ({ tokens: [, prompt, cached] }) => (prompt ? Math.min(1, cached / prompt) : null),
  },
];

export function showCharts(history) {
  const span = Math.min(KEPT_S, Math.max(SHORTEST_S, history.now - history.began));
  const rates = Array.from({ length: POINTS + 1 }, (_, point) =>
    history.ratesAt(history.now - span * (1 - point / POINTS)),
  );
  const series = (of) => rates.map((then) => (then && of ? of(then, history.bounds) : null));
  const figures = CHARTS.map((chart) => figure(chart, series(chart.value), series(chart.tail), span));
  update(byId("charts"), figures);
}

function figure({ title, unit, format, top }, values, tails, span) {
  const highest = Math.max(...values, ...tails);
  top ??= roundUp(highest || 1);
  const [value, tail] = [values.at(-1), tails.at(-1)];
  return html("figure", { class: "panel" },
    html("figcaption", { class: "heading" },
      html("h2", {}, title),
      tail !== null && html("span", { class: "p95" }, `p95 ${format(tail)}`),
    ),
    html("p", { class: "quiet" },
      html("strong", {}, value === null ? "–" : format(value)),
      ` ${unit}`,
    ),
    html("div", { class: "plot", "aria-hidden": true },
      svg("svg", { viewBox: `0 0 ${POINTS} 1`, preserveAspectRatio: "none" },
        svg("path", { class: "area", d: outline(values, top, true) }),
        svg("path", { class: "tail", d: outline(tails, top) }),
        svg("path", { class: "line", d: outline(values, top) }),
      ),
      html("span", {}, highest > 0 && format(top)),
      html("span", {}, `last ${Math.round(span)} s`),
    ),
  );
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 1.5, 2, 3, 5, 8, 10].find((step) => step * power >= value);
}

// A null leaves a gap.
function outline(values, top, isFilled = false) {
  const steps = values.map((value, x) => {
    if (value === null) return "";
    const y = (1 - value / top).toFixed(3);
    const [begins, ends] = [values[x - 1] == null, values[x + 1] == null];
    const move = begins ? `M${x} ${isFilled ? 1 : y}` : "";
    return `${move}L${x} ${y}${ends && isFilled ? "V1Z" : ""}`;
  });
  return steps.join("");
}
