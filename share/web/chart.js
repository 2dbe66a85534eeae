// A line chart over steps.

import { h, show, svg } from "./dom.js";
import { number } from "./format.js";

const MARGIN = { left: 66, right: 10, top: 8, bottom: 20 };

/** A few round values between the two. */
function ticks(low, high, count, unit = 1) {
  const rough = (high - low) / unit / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = unit * power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, index) => (first + index) * step);
}

/** A moving average, for curves that are mostly noise. */
export function smoothed(points) {
  const keep = 1 - 1 / Math.max(1, points.length / 25);
  let sum = 0;
  let weight = 0;
  return points.map(([step, value]) => {
    sum = keep * sum + value;
    weight = keep * weight + 1;
    return [step, sum / weight];
  });
}

function draw(series, width, { height, fromZero, format, unit }) {
  const values = series.flatMap(({ points }) => points.map(([, value]) => value));
  const last = Math.max(2, ...series.map(({ points }) => points.at(-1)[0]));
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const room = (most - least || Math.abs(most) || 1) * 0.08;
  const [low, high] = [fromZero ? 0 : least - room, most + room];
  const x = (step) => MARGIN.left + (step / last) * (width - MARGIN.left - MARGIN.right);
  const y = (value) => MARGIN.top + ((high - value) / (high - low)) * (height - MARGIN.top - MARGIN.bottom);
  const line = ({ points, colour = 0, faint, dots }) =>
    svg("g", { class: `line colour-${colour}${faint ? " faint" : ""}` },
      svg("polyline", { points: points.map(([step, value]) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`).join(" ") }),
      (dots || points.length === 1) && points.length < 60 && points.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 3 })));
  const picture = svg("svg", { width, height, "aria-hidden": "true" },
    ticks(low, high, height / 38, unit(high)).map((value) => [
      svg("line", { x1: MARGIN.left, x2: width - MARGIN.right, y1: y(value), y2: y(value) }),
      svg("text", { x: MARGIN.left - 6, y: y(value) + 4, "text-anchor": "end" }, format(value)),
    ]),
    ticks(0, last, width / 100).filter(Number.isInteger).map((step) =>
      svg("text", { x: x(step), y: height - 4, "text-anchor": x(step) > width - 30 ? "end" : "middle" }, number(step))),
    series.map(line));
  return { picture, stepAt: (offset) => ((offset - MARGIN.left) / (width - MARGIN.left - MARGIN.right)) * last };
}

/** Each series has `points` of step and value, and perhaps a `label`, a `colour`, `dots`, or is `faint`.
 * The legend reads out the values under the pointer, or else at the step `rest`. */
export function chart(title, allSeries, options = {}) {
  const settings = { height: 170, format: number, unit: () => 1, heading: "h2", rest: Infinity, ...options };
  const series = allSeries.filter(({ points }) => points.length);
  const named = series.filter(({ faint }) => !faint);
  const legend = h("ul", { class: "legend" });
  const plot = h("div", { class: "plot", style: { height: `${settings.height}px` } });
  const readOut = (step) =>
    show(legend, named.map(({ points, label = "", colour = 0 }) => {
      const [at, value] = points.find(([own]) => own >= step) ?? points.at(-1);
      return h("li", { class: `colour-${colour}` }, `${label} ${settings.format(value)} at ${number(at)}`);
    }));
  readOut(settings.rest);
  if (!series.length) show(plot, h("p", { class: "help" }, "Nothing yet"));
  else {
    const observer = new ResizeObserver(() => {
      if (!plot.isConnected) return observer.disconnect();
      const { picture, stepAt } = draw(series, plot.clientWidth, settings);
      plot.onpointermove = (event) => readOut(stepAt(event.clientX - plot.getBoundingClientRect().left));
      plot.onpointerleave = () => readOut(settings.rest);
      show(plot, picture);
    });
    observer.observe(plot);
  }
  return h("figure", {}, h("figcaption", { class: "row spread" }, h(settings.heading, {}, title), legend), plot);
}
