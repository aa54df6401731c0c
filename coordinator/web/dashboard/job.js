// One job's page.

import { lossesWithRange, lowest, pointsOf, tone, validationLines } from './curves.js';
import { logPanel } from './log.js';
import {
  NONE, card, countOf, div, duration, empty, epoch, html, legend, loss, meter, percent, pill, rate, region, short, size,
  span, sum, table, tile, whole,
} from './parts.js';
import { plotCard } from './plot.js';
import { rankGrid } from './ranks.js';

// The parts of a step's time, in the API's order, each as its CSS class and its label.
const PARTS = [['compute', 'compute'], ['communication', 'communication'], ['bubble', 'pipeline bubble']];
const RECENT_POINTS = 10;

function secondsLeft(job) {
  const rates = pointsOf(job.history.curve, 'steps').slice(-RECENT_POINTS);
  if (job.state !== 'running' || !job.steps || rates.length === 0) return null;
  return (job.steps - job.step) / (sum(rates, (point) => point.value) / rates.length);
}

function title({ name, state, owner, command, precision, output, reason, summary }) {
  const facts = [command.join(' '), precision, !command.length && output, owner && `submitted by ${owner}`];
  return [
    div('title', html('h1', {}, name), pill(state)),
    div('faint prose', facts.filter(Boolean).join(' · ')),
    reason && div(`banner ${state}`, reason),
    summary && html('pre', { class: 'card' }, summary),
  ];
}

function figures(job) {
  const left = secondsLeft(job);
  const recovery = job.failures.findLast((failure) => failure.recovery_seconds !== null)?.recovery_seconds;
  const epochs = new Map(job.settings).get('train.epochs');
  const memory = job.device_memory || job.resident_memory;
  return [
    ['Step', whole(job.step), job.steps ? `of ${whole(job.steps)}${left ? `, ${duration(left)} left` : ''}` : ''],
    job.epoch !== null && ['Epoch', epoch(job.epoch), epochs && `of ${Number(epochs)}`],
    ['Loss', loss(job.loss), job.validation_loss !== null && `validation loss ${loss(job.validation_loss)}`],
    job.lr !== null && ['Learning rate', short(job.lr), `gradient norm ${short(job.grad_norm)}`],
    ['Tokens/s', rate(job.tokens_per_second), job.utilisation > 0 && `${percent(job.utilisation)} MFU`],
    ['Restarts', whole(job.restarts), recovery !== undefined && `recovered in ${duration(recovery)}`],
    ['Memory per rank', memory ? size(memory) : NONE,
      job.device_memory > 0 && job.resident_memory > 0 && `${size(job.resident_memory)} host memory (RSS)`],
  ].filter(Boolean);
}

function stepTime({ stages, stats, bandwidth }) {
  if (stages.length === 0) return card('Step time', '', empty('Only jobs of the built-in engine are timed.'));
  const total = (parts) => sum(parts, Number);
  const longest = Math.max(...stages.map(total));
  const bar = (parts, stage) => div('stage',
    stages.length > 1 && span('faint', `stage ${stage}`),
    div('bar', parts.map((seconds, part) => html('div', {
      class: PARTS[part][0],
      title: `${PARTS[part][1]}: ${duration(seconds)}`,
      style: { width: `${(100 * seconds) / longest}%` },
    }, seconds / longest > 0.09 && percent(seconds / total(parts))))));
  return card(`Step time: ${duration(longest)}`, legend(...PARTS),
    div('stages', stages.map(bar)),
    stats.communications > 0 && div('detail', [
      `${size(stats.bytes_communicated)} in ${countOf(stats.communications, 'communication call')}`,
      `${size(bandwidth)}/s per rank`,
      `load imbalance ${percent(stats.load_imbalance)}`,
    ].join(' · ')));
}

function failures([all, count], showLog) {
  const culprit = ({ rank, node, attempt }) => (rank === null ? 'unknown'
    : html('button', { class: 'link', onclick: () => showLog(rank, attempt) }, `rank ${rank} on ${node}`));
  return all.length && card('Failures', count > all.length && `the newest ${all.length} of ${whole(count)}`, table([
    ['Attempt', (failure) => failure.attempt, 'number'],
    ['When', (failure) => (failure.time ? new Date(1000 * failure.time).toLocaleString() : NONE)],
    ['Step', (failure) => whole(failure.step), 'number'],
    ['Root cause', culprit],
    ['Kind', (failure) => span('pill failed', failure.cause.replace('_', ' '))],
    ['Recovery', ({ recovery_seconds: seconds }) => (seconds === null ? NONE : duration(seconds)), 'number'],
    ['Detail', (failure) => html('pre', {}, [failure.detail, failure.stacks].filter(Boolean).join('\n')), 'prose'],
  ], [...all].reverse()));
}

function notices(job) {
  const slow = ({ rank, node, compute_seconds: own, expected_seconds: usual }) =>
    `rank ${rank} on ${node} is a straggler: ${duration(own)} of compute per step, expected ${duration(usual)}`;
  const stall = job.stall ? [`no step finished for ${duration(job.stall.seconds)}: ${job.stall.detail}`] : [];
  return [...stall, ...job.stragglers.map(slow), ...job.notices];
}

function whyNoCurve(job) {
  if (!job.is_monitored) return 'monitoring.enabled is false.';
  return job.command.length ? 'Append {"step": 7, "loss": 2.1} to $TL_PROGRESS_FILE to see it here.' : 'No data yet.';
}

function plots() {
  const losses = plotCard('Loss', loss);
  const validation = plotCard('Validation loss', loss);
  const rates = plotCard('Learning rate', short);
  const norms = plotCard('Gradient norm', short);
  const speed = plotCard('Throughput', rate);
  const auxLosses = plotCard('Auxiliary loss', loss);
  const loads = plotCard('Expert load, over an even share', short);
  const row = (name, ...cards) => div(name, cards.map((each) => each.element));

  function show(job) {
    const { curve, restarts } = job.history;
    const marks = restarts.map(([attempt, step]) => ({ step, label: `attempt ${attempt}` }));
    const whyNone = whyNoCurve(job);
    const validated = validationLines(job.history);
    const training = { label: 'training', colour: tone(0), points: lossesWithRange(curve) };
    const line = (column) => [{ label: `${column}/s`, colour: tone(0), points: pointsOf(curve, column) }];
    const counted = pointsOf(curve, 'tokens').length ? 'tokens' : 'steps';
    losses.show({ lines: [training, { ...validated[0], label: 'validation' }], marks, whyNone });
    validation.show({ lines: validated, marks });
    rates.show({ lines: line('lr'), marks, fromZero: true });
    norms.show({ lines: line('norm'), marks, fromZero: true });
    speed.show({ lines: line(counted), marks, fromZero: true, alwaysLabels: true });
    auxLosses.show({ lines: line('aux'), marks });
    const load = (kind, index) => ({ label: `${kind} expert`, colour: tone(index), points: pointsOf(curve, kind) });
    loads.show({ lines: ['busiest', 'idlest'].map(load), marks, fromZero: true });
  }
  const rows = [row('pair', losses, validation), row('trio', rates, norms, speed), row('trio', auxLosses, loads)];
  return { elements: rows, show };
}

// Every validation, the newest first.
function validations(lines) {
  if (lines[0].points.length === 0) return null;
  const best = lowest(lines[0].points);
  const columns = lines.map(({ label, points }) => {
    const byStep = new Map(points.map((point) => [point.step, point.value]));
    return [lines.length > 1 ? label : 'Loss', ({ step }) => loss(byStep.get(step)), 'number'];
  });
  return card('Validation', `lowest: ${loss(best.value)} at step ${whole(best.step)}`,
    div('tall', table([['Step', ({ step }) => whole(step)], ...columns], [...lines[0].points].reverse())));
}

const settings = (all) => card('Settings', 'with defaults, and without env',
  div('tall', table([['Key', ([key]) => key], ['Value', ([, value]) => value, 'setting']], all)));

export function jobPage(id, ask) {
  const log = logPanel(id, ask);
  const heading = region(title, 'lead');
  const done = region((share) => share !== null && meter(share));
  const tiles = region((all) => all.map(tile), 'tiles');
  const curves = plots();
  const grid = rankGrid(log.choose);
  const time = region(stepTime, 'stretch');
  const validated = region(validations, 'stretch');
  const stated = region(settings, 'stretch');
  const failed = region((data) => failures(data, log.choose));
  const told = region((all) =>
    all.length && card('Notices', '', html('ul', {}, all.map((text) => html('li', {}, text)))));
  const element = div('page', heading.element, done.element, tiles.element, ...curves.elements,
    div('pair', grid.element, time.element), failed.element, told.element,
    div('pair', validated.element, stated.element), log.element);
  element.hidden = true;

  async function refresh() {
    const job = await ask('job', { job: id });
    const { name, state, owner, command, precision, output, reason, summary } = job;
    element.hidden = false;
    heading.show({ name, state, owner, command, precision, output, reason, summary });
    done.show(job.steps ? job.step / job.steps : null);
    tiles.show(figures(job));
    curves.show(job);
    validated.show(validationLines(job.history));
    stated.show(job.settings);
    grid.show(job);
    time.show({ stages: job.step_time, stats: job.stats, bandwidth: job.bandwidth });
    failed.show([job.failures, job.failure_count]);
    told.show(notices(job));
    await log.follow(job);
  }
  return { element, refresh };
}
