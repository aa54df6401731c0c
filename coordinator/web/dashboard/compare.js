// Several jobs' curves in one plot each, and the settings in which the jobs differ.

import { lowest, pointsOf, tone } from './curves.js';
import {
  NONE, card, div, empty, epoch, html, jobLink, loss, pill, progress, rate, region, short, span, table,
} from './parts.js';
import { plotCard } from './plot.js';

export const MOST_RUNS = 8;

const key = (index) => span(`key ${tone(index)}`);

function summary(run, index) {
  const best = lowest(pointsOf(run.history.validation, 'loss'));
  return { ...run, index, best, history: undefined, settings: undefined };
}

const RUNS = [
  ['Job', (run) => [key(run.index), jobLink(run)], 'name'],
  ['State', (run) => pill(run.state)],
  ['Progress', progress],
  ['Epoch', (run) => epoch(run.epoch), 'number'],
  ['Loss', (run) => loss(run.loss), 'number'],
  ['Lowest validation loss', ({ best }) => (best ? `${loss(best.value)} at step ${best.step}` : NONE), 'number'],
  ['Tokens/s', (run) => rate(run.tokens_per_second), 'number'],
];

function differences(runs) {
  const settings = runs.map((run) => new Map(run.settings));
  const keys = [...new Set(settings.flatMap((each) => [...each.keys()]))]
    .filter((name) => settings.some((each) => each.get(name) !== settings[0].get(name)));
  const columns = runs.map((run, index) =>
    [span('', key(index), run.id), (name) => settings[index].get(name) ?? NONE, 'setting']);
  return card('Settings that differ', '',
    keys.length ? table([['Key', (name) => name], ...columns], keys) : empty('These jobs have the same settings.'));
}

export function comparePage(ids, ask) {
  const problems = region((all) => all.map((text) => div('banner failed', text)));
  const list = region((runs) => card('Runs', '', table(RUNS, runs)));
  const settings = region(differences);
  const main = div('pair');
  const sets = div('trio');
  const others = div('trio');
  const plots = new Map();

  // `pick` takes a history to its points. A plot appears once some run has any.
  function overlay(runs, row, title, format, pick, options = {}) {
    const lines = runs.map((run, index) =>
      ({ label: run.id, colour: tone(index), points: pick(run.history), hasDots: options.hasDots }));
    if (!plots.has(title)) {
      plots.set(title, plotCard(title, format));
      row.append(plots.get(title).element);
    }
    plots.get(title).show({ lines, fromZero: options.fromZero, alwaysLabels: true });
  }

  function show(runs) {
    const column = (name) => (history) => pointsOf(history.curve, name);
    list.show(runs.map(summary));
    settings.show(runs.map((run) => ({ id: run.id, settings: run.settings })));
    overlay(runs, main, 'Loss', loss, column('loss'));
    overlay(runs, main, 'Validation loss', loss, (history) => pointsOf(history.validation, 'loss'), { hasDots: true });
    for (const name of new Set(runs.flatMap((run) => Object.keys(run.history.validation_sets)))) {
      const pick = ({ validation_sets: all }) => (Object.keys(all).includes(name) ? pointsOf(all[name], 'loss') : []);
      overlay(runs, sets, `Validation loss: ${name}`, loss, pick, { hasDots: true });
    }
    overlay(runs, others, 'Learning rate', short, column('lr'), { fromZero: true });
    overlay(runs, others, 'Gradient norm', short, column('norm'), { fromZero: true });
    overlay(runs, others, 'Tokens/s', rate, column('tokens'), { fromZero: true });
  }

  async function refresh() {
    const replies = await Promise.allSettled(ids.slice(0, MOST_RUNS).map((job) => ask('run', { job })));
    const runs = replies.filter((reply) => reply.value).map((reply) => reply.value);
    const errors = replies.filter((reply) => reply.reason).map((reply) => reply.reason);
    if (runs.length === 0) throw errors[0];
    const tooMany = ids.length > MOST_RUNS ? [`Only the first ${MOST_RUNS} jobs are shown.`] : [];
    problems.show([...errors.map((error) => error.message), ...tooMany]);
    show(runs);
  }
  const parts = [html('h1', {}, 'Compare runs'), problems.element, list.element, main, sets, others, settings.element];
  return { element: div('page', parts), refresh };
}
