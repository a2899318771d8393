// Shows tokens a second and memory. The server gives only totals, so the rates come from this page's own polls.

import { Chart } from "./chart.js";
import { byId, fill } from "./dom.js";
import { clock, count, gibibytes } from "./format.js";

const POLLS_KEPT = 120;
// Tokens are counted when a request ends, so a rate is averaged over several polls.
const POLLS_AVERAGED = 5;

const chart = new Chart(byId("throughput"), { xTitle: "Time", formatX: clock, height: 170 });
let totals = [];

export function showThroughput({ model, time, tokens, usage }) {
  totals = [...totals.filter((each) => each.model === model), { model, time, ...tokens }].slice(-POLLS_KEPT);
  const times = totals.slice(1).map((each) => each.time);
  const curves = ["trained", "sampled"].map((kind, style) => ({ label: kind, style, x: times, y: rates(kind) }));
  for (const { label, y } of curves) fill(byId(label), count(y.at(-1)));
  chart.show(times.length > 1 ? curves : []);

  // vLLM reports no memory, so its limit is 0.
  const limit = usage?.memory_limit_bytes;
  fill(byId("memory"), limit ? gibibytes(usage.memory_bytes) : "–");
  fill(byId("memory-limit"), limit ? `of ${gibibytes(limit)} on ${usage.device}` : "memory");
  byId("memory-meter").value = limit ? usage.memory_bytes / limit : 0;
}

function rates(kind) {
  return totals.slice(1).map((later, index) => {
    const earlier = totals[Math.max(0, index + 1 - POLLS_AVERAGED)];
    // The totals start again from zero when the server does.
    return Math.round(Math.max(0, later[kind] - earlier[kind]) / (later.time - earlier.time));
  });
}
