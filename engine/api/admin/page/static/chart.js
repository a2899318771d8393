// Draws curves with uPlot, on common axes and with their values in the legend.

import { count, figure } from "./format.js";

const HEIGHT_PX = 280;
const AXIS_DIGITS = 8;
const DIGIT_WIDTH_PX = 8;
// Far beyond these, uPlot draws no axis or hangs while it looks for ticks. A run that has diverged does get there, and
// its curve then leaves the chart.
const SMALLEST = 1e-12;
const LARGEST = 1e21;
// These read equally well on the light and the dark background.
const AXIS = { stroke: "#80848c", grid: { stroke: "#80848c26", width: 1 }, ticks: { show: false } };
const COLOURS = ["#e8590c", "#1c7ed6", "#2f9e44", "#ae3ec9", "#d9a400", "#0ca6b0", "#e64980", "#8d6e4f"];
// Further curves repeat the colours with these dashes.
const DASHES = [[], [8, 4], [2, 3]];

export const colour = (index) => COLOURS[index % COLOURS.length];

export class Chart {
  #element;
  #options;
  #plot = null;
  #layout = null;

  /** `xTitle` and `formatX` describe the horizontal axis. `onZoom`, if given, gets a dragged range, or null. */
  constructor(element, options) {
    this.#element = element;
    this.#options = { height: HEIGHT_PX, formatX: count, ...options };
    new ResizeObserver(() => element.clientWidth && this.#plot?.setSize(this.#size())).observe(element);
    element.addEventListener("dblclick", () => options.onZoom?.(null));
  }

  /** Draws curves, each with a `label`, the index of its `style`, and lists `x` and `y`. A null in `y` is a gap. */
  show(curves, { logarithmic = false } = {}) {
    const layout = JSON.stringify([logarithmic, curves.map(({ label, style }) => [label, style])]);
    const drawable = (value) => (Number.isFinite(value) && (value > 0 || !logarithmic) ? value : null);
    const data = curves.length ? uPlot.join(curves.map(({ x, y }) => [x, y.map(drawable)])) : null;
    if (layout === this.#layout) {
      this.#plot?.setData(data);
      return;
    }
    this.#layout = layout;
    this.#plot?.destroy();
    this.#plot = data && new uPlot(this.#plotOptions(curves, logarithmic), data, this.#element);
  }

  #size() {
    return { width: this.#element.clientWidth, height: this.#options.height };
  }

  #plotOptions(curves, logarithmic) {
    const { xTitle, formatX, onZoom } = this.#options;
    const wholeTicks = (_, ticks) => ticks.map((tick) => (Number.isInteger(tick) ? formatX(tick) : ""));
    const figures = (_, ticks) => ticks.map((tick) => (tick == null ? "" : figure(tick, AXIS_DIGITS)));
    return {
      ...this.#size(),
      padding: [12, 24, 0, 0],
      scales: { x: { time: false }, y: logarithmic ? { distr: 3, range: logarithmicRange } : { range: linearRange } },
      axes: [
        { ...AXIS, values: wholeTicks, space: 80, size: 28 },
        { ...AXIS, values: figures, size: widthOfLabels },
      ],
      series: [{ label: xTitle, value: legendValue(formatX) }, ...curves.map(seriesOptions)],
      focus: { alpha: 0.3 },
      cursor: { y: false, focus: { prox: 16 }, dataIdx: nearestPoint, drag: { x: Boolean(onZoom), setScale: false } },
      hooks: { setSelect: [(plot) => this.#zoom(plot)] },
    };
  }

  #zoom(plot) {
    const { left, width } = plot.select;
    if (width < 1) return;
    plot.setSelect({ width: 0, height: 0 }, false);
    this.#options.onZoom([plot.posToVal(left, "x"), plot.posToVal(left + width, "x")]);
  }
}

const clamp = (value, lowest) => Math.min(Math.max(value, lowest), LARGEST);

function linearRange(_, min, max) {
  const [low, high] = [clamp(min, -LARGEST), clamp(max, -LARGEST)];
  // uPlot also hangs on a range that is tiny beside its values, so a flat curve gets a margin too.
  const margin = Math.max(0.05 * (high - low), 1e-3 * Math.abs(high), SMALLEST);
  return low || high ? [low - margin, high + margin] : [0, 1];
}

function logarithmicRange(_, min, max) {
  return uPlot.rangeLog(clamp(min, SMALLEST) / 1.05, clamp(max, SMALLEST) * 1.05, 10, false);
}

function widthOfLabels(_, labels) {
  return DIGIT_WIDTH_PX * (1 + Math.max(2, ...(labels ?? []).map((label) => label.length)));
}

function seriesOptions({ label, style }) {
  const dash = DASHES[Math.floor(style / COLOURS.length) % DASHES.length];
  return { label, stroke: colour(style), dash, width: 1.5, value: legendValue(figure) };
}

/** Returns a formatter for the legend, which shows the value under the pointer, or else the curve's last. */
function legendValue(format) {
  return (plot, value, series, index) => {
    const isPointing = plot.cursor.idx != null && index != null;
    return format(isPointing ? value : plot.data[series].findLast((each) => each !== undefined));
  };
}

/** Returns the index of a curve's nearest earlier point, since thinned curves do not all have the same steps. */
function nearestPoint(plot, series, index) {
  const values = plot.data[series];
  const hasEnded = index > values.findLastIndex((value) => value !== undefined);
  return hasEnded ? index : Math.max(0, values.findLastIndex((value, at) => at <= index && value !== undefined));
}
