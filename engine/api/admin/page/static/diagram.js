// Draws the runtime's states and the rules that lead between them, with a legend of those rules.

import { byId, fill, fillFacts, svg } from "./dom.js";

const BOX = { width: 156, height: 36 };
const CENTRES = { COLD: [80, 20], WARM_IDLE: [330, 20], SERVING_N_TENANTS: [330, 180], DRAINING: [80, 180] };
const RULES_PER_LINE = 2;
const LINE_HEIGHT = 13;

export function showDiagram({ state, edges, rules }) {
  fill(byId("diagram-parts"), ...edges.map(arrow), ...Object.keys(CENTRES).map((each) => box(each, each === state)));
  byId("diagram").ariaLabel = `The runtime is ${state}`;
  const ids = [...new Set(edges.flatMap((edge) => edge.rows))];
  ids.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  fillFacts(byId("legend"), ids.map((id) => [id, rules[id]]));
}

function box(state, isPresent) {
  const [x, y] = CENTRES[state];
  const outline = svg("rect", { x: x - BOX.width / 2, y: y - BOX.height / 2, rx: 8, ...BOX });
  return svg("g", { class: isPresent ? "lit" : "" }, outline, svg("text", { x, y }, state));
}

function arrow({ source, dest, rows }) {
  const [[x1, y1], [x2, y2]] = [CENTRES[source], CENTRES[dest]];
  const [dx, dy] = [x2 - x1, y2 - y1];
  const inset = Math.min((BOX.width / 2 + 3) / Math.abs(dx), (BOX.height / 2 + 3) / Math.abs(dy));
  // This keeps apart the two directions between a pair of states.
  const aside = dx ? 0 : 30 * Math.sign(dy);
  const at = (part) => ({ x: x1 + dx * part + aside, y: y1 + dy * part });
  const [from, to] = [at(inset), at(1 - inset)];
  const line = svg("line", { x1: from.x, y1: from.y, x2: to.x, y2: to.y });
  return svg("g", { class: "edge" }, line, ...label(rows, at(0.5)));
}

function label(ids, { x, y }) {
  const lines = Math.ceil(ids.length / RULES_PER_LINE);
  return Array.from({ length: lines }, (_, line) => {
    const text = ids.slice(line * RULES_PER_LINE, (line + 1) * RULES_PER_LINE).join(" ");
    return svg("text", { x, y: y + (line - (lines - 1) / 2) * LINE_HEIGHT }, text);
  });
}
