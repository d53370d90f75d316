// A curve between the cards of each link. It moves while KV does.

import { byId, classes, svg, update } from "./dom.js";

const MOVING_MS = 2500; // a write is over long before the next poll

let wires = new Map();

export const isSlow = (path) => /\btcp\b/.test(path);

export function showWires(workers) {
  const now = performance.now();
  const entries = workers.flatMap(({ id: from, links }) =>
    links.map(({ to, path, bytes }) => {
      const name = `${from} ${to}`;
      const last = wires.get(name);
      const movedAt = last && bytes > last.bytes ? now : (last?.movedAt ?? -Infinity);
      return [name, { from, to, path, bytes, movedAt, isMoving: now - movedAt < MOVING_MS }];
    }),
  );
  wires = new Map(entries);
  draw();
}

function draw() {
  const map = byId("map").getBoundingClientRect();
  const cards = [...byId("roles").querySelectorAll(".worker")];
  const ports = new Map(cards.map((card) => [card.dataset.id, port(card, map)]));
  const curves = [...wires.values()]
    .filter(({ to }) => ports.has(to))
    .map(({ from, to, path, isMoving }) =>
      svg("path", {
        class: classes({ slow: isSlow(path), moving: isMoving }),
        d: curve(ports.get(from), ports.get(to)),
      }),
    );
  byId("wires").classList.toggle("many", curves.length > 16);
  update(byId("wires"), curves);
}

// Where wires meet a card: on the side of the gutter, and past the labels if they lie in it.
function port(card, map) {
  const box = card.getBoundingClientRect();
  const y = box.top + box.height / 2 - map.top;
  const facesLeft = box.left > map.left + map.width / 3;
  if (!facesLeft) return { x: box.right - map.left, y, facing: 1 };
  const labels = card.querySelector(".links").getBoundingClientRect();
  return { x: (labels.width ? labels.left : box.left) - map.left, y, facing: -1 };
}

function curve(from, to) {
  const reach = Math.max(36, Math.abs(to.x - from.x) / 2);
  const handle = ({ x, y, facing }) => `${x + facing * reach} ${y}`;
  return `M${from.x} ${from.y}C${handle(from)} ${handle(to)} ${to.x} ${to.y}`;
}

new ResizeObserver(draw).observe(byId("map"));
