// Lines over steps. A line is {label, colour, points, hasDots}, where the colour is a CSS class. A point is
// {step, value}, with {least, most} where it stands for several samples.

import { card, compact, div, empty, legend, region, short, svg, whole } from './parts.js';

const HEIGHT = 230;
const MARGIN = { left: 56, right: 14, top: 18, bottom: 24 };
const MARK_LABEL_WIDTH = 64;
const LEAST_PIXELS_PER_DOT = 8;

// Round numbers from `low` to `high`.
function ticks(low, high, count, leastGap = 0) {
  const rough = (high - low) / count;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(leastGap, [1, 2, 5, 10].find((factor) => factor * unit >= rough) * unit);
  const first = Math.ceil(low / gap);
  const length = Math.min(20, Math.floor(high / gap) - first + 1);
  return Array.from({ length }, (_, index) => (first + index) * gap || 0);
}

function scales({ lines, marks, fromZero }, width) {
  const all = lines.flatMap((line) => line.points);
  const values = all.flatMap((point) => [point.least ?? point.value, point.most ?? point.value]);
  const steps = all.map((point) => point.step);
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const room = 0.08 * (most - (fromZero ? 0 : least) || Math.abs(most) || 1);
  const [low, high] = [fromZero ? 0 : least - room, most + room];
  const last = Math.max(...steps, ...marks.map((mark) => mark.step), 1);
  // A job that resumed from a checkpoint starts far from 0.
  const first = Math.min(...steps) > last / 2 && steps.length > 1 ? Math.min(...steps) - 1 : 0;
  const x = (step) => MARGIN.left + ((step - first) / (last - first)) * (width - MARGIN.left - MARGIN.right);
  const y = (value) => HEIGHT - MARGIN.bottom - ((value - low) / (high - low)) * (HEIGHT - MARGIN.top - MARGIN.bottom);
  return { x, y, first, xTicks: ticks(first, last, Math.max(2, width / 100), 1), yTicks: ticks(low, high, 5) };
}

function restartMarks(marks, x, width) {
  let freeFrom = 0;
  return marks.flatMap(({ step, label }) => {
    const line = svg('line',
      { class: 'restart', x1: x(step), x2: x(step), y1: MARGIN.top - 4, y2: HEIGHT - MARGIN.bottom });
    const at = Math.min(x(step), width - MARK_LABEL_WIDTH / 2);
    if (at < freeFrom) return [line];
    freeFrom = at + MARK_LABEL_WIDTH;
    return [line, svg('text', { class: 'restart', x: at, y: 9, 'text-anchor': 'middle' }, label)];
  });
}

function drawLine({ colour, points, hasDots }, x, y, width) {
  const along = (key) => points.map((point) => `${x(point.step).toFixed(1)},${y(point[key]).toFixed(1)}`);
  const dots = hasDots && points.length * LEAST_PIXELS_PER_DOT < width ? points : points.slice(-1);
  return svg('g', { class: colour },
    'least' in points[0]
      && svg('polygon', { class: 'spread', points: [...along('most'), ...along('least').reverse()].join(' ') }),
    svg('polyline', { class: 'curve', points: along('value').join(' ') }),
    dots.map((point) => svg('circle', { cx: x(point.step), cy: y(point.value), r: 3 })));
}

function draw(data, width) {
  const { lines, marks } = data;
  const { x, y, first, xTicks, yTicks } = scales(data, width);
  const picture = svg('svg', { width, height: HEIGHT, role: 'img', 'aria-label': data.name },
    yTicks.map((value) =>
      svg('line', { class: 'rule', x1: MARGIN.left, x2: width - MARGIN.right, y1: y(value), y2: y(value) })),
    yTicks.map((value) => svg('text', { x: MARGIN.left - 8, y: y(value) + 4, 'text-anchor': 'end' }, short(value))),
    xTicks.map((step) =>
      svg('text', { x: x(step), y: HEIGHT - 6, 'text-anchor': 'middle' }, first ? whole(step) : compact(step))),
    restartMarks(marks.filter((mark) => mark.step >= first), x, width),
    lines.map((line) => drawLine(line, x, y, width)));
  return { picture, x, y };
}

function plot(format) {
  const element = div('plot');
  const cursor = div('cursor');
  const readout = div('readout');
  let data, drawing, pointer;

  function point() {
    cursor.hidden = !drawing || !pointer;
    readout.hidden = cursor.hidden;
    if (cursor.hidden) return;
    const distance = ({ step, value }) =>
      Math.abs(drawing.x(step) - pointer.x) + Math.abs(drawing.y(value) - pointer.y) / 10;
    const nearest = data.lines.flatMap(({ label, points }) => points.map((each) => ({ ...each, label })))
      .reduce((a, b) => (distance(b) < distance(a) ? b : a));
    const [left, top] = [drawing.x(nearest.step), drawing.y(nearest.value)];
    Object.assign(cursor.style, { left: `${left}px`, top: `${top}px` });
    Object.assign(readout.style, { left: `${left}px`, top: `${top}px` });
    readout.classList.toggle('leftwards', left > element.clientWidth / 2);
    const kind = data.lines.length > 1 ? ` (${nearest.label})` : '';
    readout.textContent = `step ${whole(nearest.step)}: ${format(nearest.value)}${kind}`;
  }

  function show(newData = data) {
    data = newData;
    if (!data) return;
    drawing = data.lines.length && element.clientWidth ? draw(data, element.clientWidth) : undefined;
    element.replaceChildren(drawing?.picture ?? empty(data.whyNone), cursor, readout);
    point();
  }

  element.addEventListener('pointermove', (event) => {
    const { left, top } = element.getBoundingClientRect();
    pointer = { x: event.clientX - left, y: event.clientY - top };
    point();
  });
  element.addEventListener('pointerleave', () => {
    pointer = undefined;
    point();
  });
  new ResizeObserver(() => show()).observe(element);
  return { element, show };
}

// A card with a plot and its legend. Without points it says `whyNone`, or is hidden if there is no such text.
export function plotCard(title, format) {
  const picture = plot(format);
  const keys = region((entries) => legend(...entries));
  const element = card(title, keys.element, picture.element);

  function show({ lines: all, marks = [], whyNone, fromZero, alwaysLabels }) {
    const lines = all.filter((line) => line.points.length > 0);
    const labelled = lines.length > 1 || alwaysLabels ? lines : [];
    element.hidden = lines.length === 0 && !whyNone;
    keys.show(labelled.map((line) => [line.colour, line.label]));
    picture.show({ name: `${title} by step`, lines, marks, whyNone, fromZero });
  }
  return { element, show };
}
