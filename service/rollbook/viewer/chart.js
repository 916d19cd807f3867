// Line charts by step. A series is {name, points: [{x, y}], kind: "main" | "second"}.

import { fill, h, hideTip, showTip, svg } from "./dom.js";
import { number } from "./parts.js";

const SMOOTH_FROM = 30; // points
const REACH = 9; // pixels around a dot that count as the dot

export function chart(series, { height = 130, bare = false, chosen = null, onPick = null } = {}) {
  const drawn = series
    .map((each) => ({ ...each, points: each.points.filter((point) => point.y != null) }))
    .filter((each) => each.points.length);
  const box = h(`div.chart.${onPick ? "pickable" : ""}`, { "--height": `${height}px` });
  box.isDrawn = true;
  if (!drawn.length) return fill(box, h("p.muted", "No steps yet"));
  const observer = new ResizeObserver(() => {
    if (!box.isConnected) return observer.disconnect();
    fill(box, draw(drawn, box.clientWidth, height, { bare, chosen, onPick }));
  });
  observer.observe(box);
  return box;
}

export const bySteps = (name, steps, value, kind = "main") =>
  ({ name, kind, points: steps.map((step) => ({ x: step.step, y: value(step), source: step })) });

export const rewardSeries = (steps, evals) => [
  bySteps("Training", steps, (step) => step.reward),
  bySteps("Held out", evals, (each) => each.reward, "second"),
];

export const legend = (series) => h("span.legend",
  series.filter((each) => each.points.length).map((each) => h(`span.key.${each.kind}`, each.name)));

function draw(series, width, height, { bare, chosen, onPick }) {
  const points = series.flatMap((each) => each.points.map((point) => ({ ...point, of: each })));
  const xs = extent(points.map((point) => point.x), 1);
  const ys = extent(points.map((point) => point.y));
  const yTicks = ticks(ys, height > 180 ? 5 : 3);
  const labels = 12 + 7 * Math.max(...yTicks.map((at) => tickLabel(at).length));
  const [left, right, top, bottom] = bare ? [5, 5, 5, 5] : [labels, 16, 10, 22];
  const x = scale(xs, left, width - right);
  const y = scale([yTicks[0], yTicks.at(-1)], height - bottom, top);
  const xTicks = ticks(xs, width / 70).filter((at) => Number.isInteger(at) && at >= xs[0] && at <= xs[1]);
  const rule = (kind, at) => svg(`line.${kind}`, { x1: x(at), x2: x(at), y1: top, y2: height - bottom });
  const label = series.map((each) => `${each.name}: ${number(each.points.at(-1).y)} at the end`).join(". ");
  const cursor = svg("g");
  const picture = svg("svg", { width, height, role: "img", "aria-label": label },
    !bare && yTicks.map((at) => [
      svg("line.grid", { x1: left, x2: width - right, y1: y(at), y2: y(at) }),
      svg("text", { x: left - 8, y: y(at) + 4, "text-anchor": "end" }, tickLabel(at)),
    ]),
    !bare && xTicks.map((at) => svg("text", { x: x(at), y: height - 5, "text-anchor": "middle" }, number(at))),
    chosen != null && rule("chosen", chosen),
    series.map((each) => curve(each, x, y, height - bottom)),
    cursor);
  if (bare) return picture;

  // A dot is wider than a step of a long run, so within its reach it comes before the nearest step.
  const under = (event) => {
    const box = picture.getBoundingClientRect();
    const across = (point) => Math.abs(x(point.x) - (event.clientX - box.left));
    const away = (point) => Math.hypot(across(point), y(point.y) - (event.clientY - box.top));
    const dots = points.filter((point) => point.of.kind === "second" && away(point) <= REACH);
    if (dots.length) return least(dots, away);
    const step = least(points, across).x;
    return least(points.filter((point) => point.x === step), away);
  };
  picture.addEventListener("pointermove", (event) => {
    const step = under(event).x;
    const found = points.filter((point) => point.x === step);
    fill(cursor, rule("cursor", found[0].x),
      found.map((point) => svg(`circle.dot.${point.of.kind}`, { cx: x(point.x), cy: y(point.y), r: 4.5 })));
    showTip(event, h("b", `Step ${number(found[0].x)}`),
      found.map((point) => h(`div.key.${point.of.kind}`, point.of.name, h("b", number(point.y)))));
  });
  picture.addEventListener("pointerleave", () => [fill(cursor), hideTip()]);
  picture.addEventListener("click", (event) => onPick?.(under(event).source));
  return picture;
}

function curve({ points, kind }, x, y, floor) {
  const path = (list) => `M${list.map((p) => `${x(p.x).toFixed(1)},${y(p.y).toFixed(1)}`).join("L")}`;
  const isNoisy = kind === "main" && points.length >= SMOOTH_FROM;
  const line = path(isNoisy ? smoothed(points) : points);
  const area = `${line}L${x(points.at(-1).x)},${floor}L${x(points[0].x)},${floor}Z`;
  const dots = kind === "second" && points.length < 60 ? points : points.length === 1 ? points : [];
  return svg(`g.${kind}`,
    kind === "main" && svg("path.area", { d: area }),
    isNoisy && svg("path.line.raw", { d: path(points) }),
    svg("path.line", { d: line }),
    dots.map((point) => svg("circle.dot", { cx: x(point.x), cy: y(point.y), r: 3.5 })));
}

/** A centred moving average, so that the line neither lags nor leads. */
function smoothed(points) {
  const reach = Math.ceil(points.length / 30);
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
