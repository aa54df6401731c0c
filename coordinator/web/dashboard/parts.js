// What the pages are built from. Strings only ever become text nodes, so a job's name or log cannot become markup.

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === 'style') for (const key in value) node.style.setProperty(key, value[key]);
    else if (name.startsWith('on')) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child || child === 0) node.append(child);
  return node;
}

export const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children);
export const div = (name, ...children) => html('div', { class: name }, ...children);
export const span = (name, ...children) => html('span', { class: name }, ...children);

// An element that is drawn again only when its data changes, so that selections and tooltips survive a refresh.
export function region(draw, name = '') {
  const element = div(name);
  let drawn;
  const show = (data) => {
    const key = JSON.stringify(data);
    if (key !== drawn) element.replaceChildren(...[draw(data)].flat().filter(Boolean));
    drawn = key;
  };
  return { element, show };
}

export const card = (title, aside, ...body) =>
  html('section', { class: 'card' }, div('heading', html('h2', {}, title), span('aside', aside)), ...body);
export const tile = ([label, value, note]) => div('tile', div('label', label), div('value', value), div('note', note));
export const pill = (state) => span(`pill ${state}`, state);
export const empty = (text) => div('empty', text);
export const legend = (...entries) => div('legend', entries.map(([name, text]) => span('', span(`key ${name}`), text)));
export const meter = (share) => div('meter', html('div', { style: { width: `${Math.min(100, 100 * share)}%` } }));

// A column is [its title, a row's cell, its class].
export function table(columns, rows) {
  const line = (tag, cell) =>
    html('tr', {}, columns.map((column) => html(tag, { class: column[2] ?? '' }, cell(column))));
  const body = rows.map((row) => line('td', (column) => column[1](row)));
  const head = line('th', (column) => column[0]);
  return div('scroller', html('table', {}, html('thead', {}, head), html('tbody', {}, body)));
}

export const NONE = '–';
const WHOLE = new Intl.NumberFormat('en-US', { maximumFractionDigits: 0 });
const COMPACT = new Intl.NumberFormat('en-US', { notation: 'compact', maximumSignificantDigits: 4 });

export const whole = (number) => WHOLE.format(number);
export const compact = (number) => COMPACT.format(number);
export const countOf = (number, noun) => `${whole(number)} ${noun}${number === 1 ? '' : 's'}`;
export const percent = (share) => (share == null ? NONE : `${(100 * share).toFixed(share < 0.0995 ? 1 : 0)}%`);
export const loss = (value) => (value == null ? NONE : value.toPrecision(value >= 1 ? 5 : 4));
export const epoch = (value) => (value == null ? NONE : value.toFixed(2));
export const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);

// For values of any size, such as learning rates.
export function short(number) {
  if (number == null) return NONE;
  return number !== 0 && Math.abs(number) < 0.01 ? Number(number.toPrecision(3)).toExponential() : compact(number);
}

export const jobLink = (job) => html('a', { href: `#job=${job.id}` }, job.name, ' ', span('faint', job.id));

export function progress(job) {
  if (!job.steps) return job.step ? `step ${whole(job.step)}` : NONE;
  return div('progress', meter(job.step / job.steps), span('', `${whole(job.step)} / ${whole(job.steps)}`));
}

export function rate(number) {
  if (!number) return NONE;
  return number >= 100 && number < 1e6 ? whole(number) : compact(number);
}

export function size(bytes) {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  const value = bytes / 1024 ** power;
  return `${value.toFixed(value < 10 && power > 0 ? 1 : 0)} ${['B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB'][power]}`;
}

export function duration(seconds) {
  if (seconds < 0.9995) return `${Number((1000 * seconds).toPrecision(3))} ms`;
  if (seconds < 100) return `${Number(seconds.toPrecision(seconds < 10 ? 3 : 2))} s`;
  if (seconds < 6000) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${(seconds / 3600).toFixed(1)} h` : `${(seconds / 86_400).toFixed(1)} days`;
}
