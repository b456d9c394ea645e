// One chart, drawn by uPlot.
import { count, number, percent } from "../lib/format.js";
import { colour, useTheme } from "../lib/theme.js";
import { html, useLayoutEffect, useRef } from "../lib/ui.js";
import uPlot from "../vendor/uplot/uPlot.esm.js";

const FONT = "11px Inter, system-ui, sans-serif";
const WHOLE_STEPS = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));
// Curves with more points than this are drawn without dots.
const MOST_DOTS = 40;

/** For each line, its mean, greatest and least. A logarithmic axis has no place for 0. */
function table(lines, isLogarithmic) {
  const shown = (values) => (isLogarithmic ? values.map((value) => (value > 0 ? value : null)) : values);
  return uPlot.join(lines.map(({ curve }) => [curve.step, ...[curve.mean, curve.max, curve.min].map(shown)]));
}

/** Lines have their points at different steps, so the legend gives each one's nearest. */
function nearestPoint(all, series, index) {
  const [steps, values] = [all[0], all[series]];
  let [before, after] = [index, index];
  while (before >= 0 && values[before] == null) before -= 1;
  while (after < values.length && values[after] == null) after += 1;
  if (before < 0 || after >= values.length) return before < 0 && after < values.length ? after : Math.max(0, before);
  return steps[index] - steps[before] <= steps[after] - steps[index] ? before : after;
}

/** The legend reads `latest.values`, which has the zeros that a logarithmic axis leaves out. */
function seriesOf({ label, colour: name }, format, latest) {
  const valueAt = (values, index) => (index == null ? values?.findLast((value) => value != null) : values[index]);
  const isSparse = (plot, series) => plot.data[series].filter((value) => value != null).length <= MOST_DOTS;
  const mean = {
    label,
    stroke: colour(name),
    width: 1.75,
    spanGaps: true,
    points: { show: isSparse, size: 5, fill: colour(name) },
    value: (plot, value, series, index) => format(valueAt(latest.values[series], index)),
  };
  const extreme = { class: "extreme", width: 0, stroke: "transparent", spanGaps: true, points: { show: false } };
  return [mean, { ...extreme }, { ...extreme }];
}

/** uPlot would pad a share past 100%, and give one that is always 0 an axis up to 100, which reads 10,000%. */
function shareRange(least, most) {
  if (!most) return [0, 1];
  const [low, high] = uPlot.rangeNum(least, most, 0.1, true);
  return [Math.max(0, low), Math.min(high, Math.max(1, most))];
}

function yScale({ isLogarithmic, isShare, startsAtZero }) {
  if (isLogarithmic) return { distr: 3 };
  if (isShare) return { range: (plot, least, most) => shareRange(startsAtZero ? 0 : least, most) };
  return startsAtZero ? { range: (plot, least, most) => [0, 1.1 * most || 1] } : {};
}

function options({ lines, format, y }, latest) {
  const rule = { stroke: colour("line", 0.7), width: 1 };
  const axis = { font: FONT, stroke: colour("muted"), gap: 7, grid: rule, ticks: { show: false } };
  const labels = (show) => (_, values) => values.map((value) => (value == null ? "" : show(value)));
  function zoom(plot) {
    const { left, width } = plot.select;
    const [first, last] = [left, left + width].map((position) => Math.round(plot.posToVal(position, "x")));
    if (first < last) latest.onZoom([first, last]);
    plot.setSelect({ width: 0, height: 0 }, false);
  }
  // The extremes are hidden and shown with their line.
  function toggleBand(plot, series, { show }) {
    if (show === undefined || series % 3 !== 1) return;
    for (const extreme of [series + 1, series + 2]) plot.setSeries(extreme, { show });
  }
  return {
    padding: [10, 14, 0, 0],
    scales: { x: { time: false, range: () => latest.steps }, y },
    axes: [
      { ...axis, size: 26, space: 64, incrs: WHOLE_STEPS, values: labels(number) },
      { ...axis, size: 62, values: labels(format) },
    ],
    series: [
      { label: "Step", value: (plot, step) => count(step ?? plot.data[0]?.at(-1)) },
      ...lines.flatMap((line) => seriesOf(line, format, latest)),
    ],
    bands: lines.map((line, index) => ({ series: [3 * index + 2, 3 * index + 3], fill: colour(line.colour, 0.16) })),
    legend: { markers: { width: 0, fill: (plot, series) => plot.series[series].stroke() } },
    cursor: {
      y: false,
      sync: { key: "steps", filters: { pub: (type) => ["mousemove", "mouseleave"].includes(type) } },
      drag: { setScale: false, dist: 4 },
      dataIdx: (plot, series, index) => (series && index != null ? nearestPoint(latest.values, series, index) : index),
      bind: { dblclick: () => () => latest.onZoom([]) },
    },
    hooks: { setSelect: [zoom], setSeries: [toggleBand] },
  };
}

function moveCursor(plot, event) {
  const [steps] = plot.data;
  const [now, stride] = [plot.cursor.idx ?? steps.length - 1, event.shiftKey ? 10 : 1];
  const wanted = { ArrowLeft: now - stride, ArrowRight: now + stride, Home: 0, End: steps.length }[event.key];
  if (wanted === undefined) return;
  event.preventDefault();
  plot.setCursor({ left: plot.valToPos(steps[Math.max(0, Math.min(wanted, steps.length - 1))], "x"), top: 1 });
}

/** Each of `lines` has a `label`, a `colour` and a `curve`. `steps` are the two ends of the axis. */
export function Chart({ title, lines, steps, isShare, format = isShare ? percent : number, isLarge, onZoom, ...scale }) {
  const isLogarithmic = scale.isLogarithmic && !isShare && !lines.some(({ curve }) => curve.min.some((value) => value < 0));
  const holder = useRef();
  const latest = Object.assign(useRef({}).current, { steps, onZoom });
  const { isDark } = useTheme();
  const look = JSON.stringify([isDark, isLogarithmic, lines.map((line) => [line.label, line.colour])]);
  function tabulate() {
    latest.values = table(lines, false);
    return isLogarithmic ? table(lines, true) : latest.values;
  }

  useLayoutEffect(() => {
    const size = () => ({ width: holder.current.clientWidth, height: isLarge ? 280 : 170 });
    const y = yScale({ ...scale, isLogarithmic, isShare });
    const settings = { ...size(), ...options({ lines, format, y }, latest) };
    const plot = (latest.plot = new uPlot(settings, tabulate(), holder.current));
    const observer = new ResizeObserver(() => requestAnimationFrame(() => holder.current && plot.setSize(size())));
    observer.observe(holder.current);
    return () => {
      observer.disconnect();
      plot.destroy();
    };
  }, [look]);

  const drawn = [...steps, ...lines.map((line) => line.curve)];
  useLayoutEffect(() => latest.plot.setData(tabulate()), drawn);

  return html`
    <figure class="card chart ${isLarge ? "large" : ""}" aria-label=${title}>
      <figcaption>${title}</figcaption>
      <div
        ref=${holder}
        tabindex="0"
        role="group"
        aria-label="${title} by step. The arrow keys go through its values."
        onKeyDown=${(event) => moveCursor(latest.plot, event)}
        onBlur=${() => latest.plot.setCursor({ left: -10, top: -10 })}
      ></div>
    </figure>
  `;
}
