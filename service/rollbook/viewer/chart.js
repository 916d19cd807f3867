// Line charts by step. A series is {name, points: [{x, y, error}], kind, colour}. Its kind is "main",
// a line that is smoothed if it is long, or "second", a dot for each evaluation.

import { fill, h, hideTip, showTip, svg } from "./dom.js";
import { number, withError } from "./parts.js";

const SMOOTH_FROM = 30; // points
const MOST_DOTS = 60;
const REACH = 9; // pixels around a dot that count as the dot

/**
 * The options: `height`; `bare`, for no axes; `chosen`, a step to highlight; `onPick(source)`;
 * `events`, [{step, label}] to flag; `kept`, [{step, href}] to mark under the axis;
 * `unit`; and `isRaw`, for no smoothing.
 */
export function chart(series, options = {}) {
  options = { height: 130, events: [], kept: [], unit: "", ...options };
  const drawn = series
    .map((each) => ({ ...each, points: each.points.filter((point) => point.y != null) }))
    .filter((each) => each.points.length);
  const box = h(`div.chart.${options.onPick ? "pickable" : ""}`, { "--height": `${options.height}px` });
  box.isDrawn = true;
  if (!drawn.length) return fill(box, h("p.muted", "No steps yet"));
  const observer = new ResizeObserver(() => {
    if (box.clientWidth) fill(box, draw(drawn, box.clientWidth, options));
    else if (box.firstChild && !box.isConnected) observer.disconnect();
  });
  observer.observe(box);
  return box;
}

export const bySteps = (name, steps, value, kind = "main") =>
  ({ name, kind, points: steps.map((step) => ({ x: step.step, y: value(step), source: step })) });

/** A series for each held-out set, as `sets` of the route `eval-metrics` has them. */
export const heldOutSeries = (sets, value) => sets.map(({ eval_set: name, points }, i) =>
  ({ ...bySteps(sets.length > 1 ? name : "Held out", points, value, "second"), colour: i + 1 }));

export const rewardSeries = (steps, sets) =>
  [bySteps("Training", steps, (step) => step.reward), ...heldOutSeries(sets, (each) => each.reward)];

export const legend = (series, ...more) => h("span.legend",
  series.filter((each) => each.points.length).map((each) => key(each, each.name)), more);

export const key = (series, ...content) => h("span.key", tint(series), content);
const tint = ({ colour = 0 }) => ({ "--series": `var(--series-${colour % 8})` });

function draw(series, width, options) {
  const { height, bare, chosen, events, kept, unit } = options;
  const points = series.flatMap((each) => each.points.map((point) => ({ ...point, of: each })));
  const xs = extent([...points.map((point) => point.x), ...events.map((each) => each.step)], 1);
  const ys = extent(points.flatMap(({ y, error }) => [y - (error ?? 0), y + (error ?? 0)]));
  const yTicks = ticks(ys, height > 180 ? 5 : 3);
  const labels = 12 + 7 * Math.max(...yTicks.map((at) => (tickLabel(at) + unit).length));
  const [left, right, top, bottom] = bare ? [5, 5, 5, 5] : [labels, 16, events.length ? 24 : 10, kept.length ? 38 : 22];
  const floor = height - bottom;
  const x = scale(xs, left, width - right);
  const y = scale([yTicks[0], yTicks.at(-1)], floor, top);
  const xTicks = ticks(xs, width / 70).filter((at) => Number.isInteger(at) && at >= xs[0] && at <= xs[1]);
  const rule = (kind, at) => svg(`line.${kind}`, { x1: x(at), x2: x(at), y1: top, y2: floor });
  const label = series.map((each) => `${each.name}: ${number(each.points.at(-1).y)}${unit} at the end`).join(". ");
  const lines = series.filter((each) => each.kind === "main").map((each) => each.points.length);
  const reach = !options.isRaw && Math.max(...lines) >= SMOOTH_FROM && Math.ceil(Math.max(...lines) / 30);
  const picture = svg("svg", { width, height, role: kept.length ? "group" : "img", "aria-label": label },
    !bare && yTicks.map((at) => [
      svg("line.grid", { x1: left, x2: width - right, y1: y(at), y2: y(at) }),
      svg("text.y", { x: left - 8, y: y(at) + 4, "text-anchor": "end" }, tickLabel(at) + unit),
    ]),
    !bare && xTicks.map((at) => svg("text.x", { x: x(at), y: height - 5, "text-anchor": "middle" }, number(at))),
    chosen != null && chosen >= xs[0] && chosen <= xs[1] && rule("chosen", chosen),
    events.map(({ step }) => rule("event", step)),
    flags(events, x, width, top - 9),
    series.map((each) => curve(each, x, y, { reach, floor: lines.length === 1 && floor })),
    kept.filter(({ step }) => step >= xs[0] && step <= xs[1]).map((each) => keptMark(each, x(each.step), floor + 12)));
  if (!bare) followPointer(picture, points, { x, y, rule }, options);
  return picture;
}

function followPointer(picture, points, { x, y, rule }, { onPick, unit }) {
  const cursor = picture.appendChild(svg("g.pointed"));
  // A dot is wider than a step of a long run, so within its reach it comes before the nearest step.
  const under = (event) => {
    const box = picture.getBoundingClientRect();
    const across = (point) => Math.abs(x(point.x) - (event.clientX - box.left));
    const away = (point) => Math.hypot(across(point), y(point.y) - (event.clientY - box.top));
    const dots = points.filter((point) => point.of.kind === "second" && away(point) <= REACH);
    if (dots.length) return least(dots.reverse(), away); // of two in one place, the one on top
    const step = least(points, across).x;
    return least(points.filter((point) => point.x === step), away);
  };
  picture.addEventListener("pointermove", (event) => {
    const mark = event.target.closest("a");
    if (mark) return [fill(cursor), showTip(event, mark.getAttribute("aria-label"))];
    const step = under(event).x;
    const found = points.filter((point) => point.x === step);
    fill(cursor, rule("cursor", step),
      found.map((point) => svg("circle.dot", { ...tint(point.of), cx: x(step), cy: y(point.y), r: 4.5 })));
    showTip(event, h("b", `Step ${number(step)}`),
      found.map((point) => key(point.of, point.of.name, h("b", withError(point.y, point.error) + unit))));
  });
  picture.addEventListener("pointerleave", () => [fill(cursor), hideTip()]);
  picture.addEventListener("click", (event) => event.target.closest("a") || onPick?.(under(event).source));
}

/** Either may be false: the `reach` of a line's smoothing, and the `floor` down to which it is filled. */
function curve(series, x, y, { reach, floor }) {
  const { points, kind } = series;
  const path = (list) => `M${list.map((p) => `${x(p.x).toFixed(1)},${y(p.y).toFixed(1)}`).join("L")}`;
  const shifted = (sign) => points.map((point) => ({ x: point.x, y: point.y + sign * (point.error ?? 0) }));
  const isNoisy = kind === "main" && reach;
  const line = path(isNoisy ? smoothed(points, reach) : points);
  const hasDots = points.length === 1 || (kind === "second" && points.length < MOST_DOTS);
  return svg(`g.${kind}`, tint(series),
    kind === "main" && floor && svg("path.area", { d: `${line}L${x(points.at(-1).x)},${floor}L${x(points[0].x)},${floor}Z` }),
    points.some((point) => point.error) && svg("path.band", { d: `${path([...shifted(1), ...shifted(-1).reverse()])}Z` }),
    isNoisy && svg("path.line.raw", { d: path(points) }),
    svg("path.line", { d: line }),
    hasDots && points.map((point) => svg("circle.dot", { cx: x(point.x), cy: y(point.y), r: 3.5 })));
}

/** Label the events, the first before the others, and leave out a label that would cover another. */
function flags(events, x, width, y) {
  const taken = [];
  return events.map(({ step, label }) => {
    const half = 3.2 * label.length + 4;
    const middle = Math.max(half, Math.min(width - half, x(step)));
    if (taken.some((other) => Math.abs(other.middle - middle) < other.half + half)) return null;
    taken.push({ middle, half });
    return svg("text.flag", { x: middle, y, "text-anchor": "middle" }, label);
  });
}

const keptMark = ({ step, href }, x, y) =>
  svg("a.kept-step", { href, "aria-label": `Branch from step ${step}` },
    svg("circle", { cx: x, cy: y, r: 8 }), svg("path", { d: `M${x} ${y - 5}l5 5l-5 5l-5 -5z` }));

/** A centred moving average, so that the line neither lags nor leads. */
function smoothed(points, reach) {
  const sums = [0];
  for (const point of points) sums.push(sums.at(-1) + point.y);
  return points.map((point, i) => {
    const [from, to] = [Math.max(0, i - reach), Math.min(points.length, i + reach + 1)];
    return { x: point.x, y: (sums[to] - sums[from]) / (to - from) };
  });
}

const least = (items, measure) => items.reduce((a, b) => (measure(b) < measure(a) ? b : a));
const scale = ([low, high], from, to) => (value) => from + ((value - low) / (high - low)) * (to - from);

function extent(values, margin = null) {
  const [low, high] = [least(values, (value) => value), least(values, (value) => -value)];
  if (high - low > Math.abs(high) * 1e-9) return [low, high];
  const around = margin ?? (Math.abs(low) / 2 || 1);
  return [low === 0 ? 0 : low - around, high + around];
}

/** With every digit that it has, since neighbours may differ only in the last. */
function tickLabel(at) {
  return at !== 0 && Math.abs(at) < 0.001 ? at.toExponential() : (at + 0).toLocaleString("en", { maximumSignificantDigits: 12 });
}

/** Round numbers that enclose the extent. */
function ticks([low, high], about) {
  const rough = (high - low) / Math.max(1, about);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((each) => each * power >= rough * 0.999);
  const [first, last] = [Math.floor(low / gap + 1e-9), Math.ceil(high / gap - 1e-9)];
  return Array.from({ length: last - first + 1 }, (_, i) => +((first + i) * gap).toPrecision(12));
}
