// The grid of ranks: a block for each data-parallel replica, with pipeline stages across and CP and TP ranks down.

import { card, countOf, div, empty, html, legend, region, size, whole } from './parts.js';

const STATES = ['starting', 'running', 'slow', 'succeeded', 'stopped', 'failed', 'lost'];
const MOST_NUMBERED = 128;
const HINT = 'Columns are pipeline stages, and rows are the ranks of a stage. Click a rank for its log.';

const extent = (ranks, axis) => ranks.reduce((most, rank) => Math.max(most, rank[axis] + 1), 0);

const axesOf = (ranks) => (extent(ranks, 'cp') > 1 ? ['dp', 'pp', 'cp', 'tp'] : ['dp', 'pp', 'tp']);

export function layoutOf(ranks) {
  return axesOf(ranks).map((axis) => `${axis} ${extent(ranks, axis)}`).join(' × ');
}

function describe(rank, axes) {
  return [
    `rank ${rank.rank} on ${rank.node}, ${rank.device}`,
    axes.map((axis) => `${axis} ${rank[axis]}`).join(', '),
    `${rank.state} at step ${whole(rank.step)}`,
    rank.state === 'running' && rank.waiting_in && `waiting in ${rank.waiting_in}`,
    rank.resident_memory && size(rank.resident_memory),
  ].filter(Boolean).join(' · ');
}

function cellSize(count) {
  if (count <= 16) return 'large';
  return count <= MOST_NUMBERED ? 'medium' : 'small';
}

function grid(cells) {
  const isNumbered = cells.length <= MOST_NUMBERED;
  const shards = extent(cells, 'tp');
  const replicas = Array.from({ length: extent(cells, 'dp') }, () => div('replica'));
  for (const { rank, dp, pp, cp, tp, state } of cells) {
    replicas[dp].append(html('button', {
      class: `cell ${state}`,
      'data-rank': rank,
      'aria-label': `rank ${rank}, ${state}`,
      style: { 'grid-area': `${cp * shards + tp + 1} / ${pp + 1}` },
    }, isNumbered && rank));
  }
  const isCaptioned = isNumbered && cells.length > replicas.length;
  return div(`replicas ${cellSize(cells.length)}`,
    isCaptioned ? replicas.map((replica, dp) => div('', replica, div('caption', `dp ${dp}`))) : replicas);
}

export function rankGrid(onChoice) {
  let ranks = [];
  let pointedAt;
  const detail = div('detail');
  const showDetail = () => {
    const rank = ranks[pointedAt];
    detail.textContent = rank ? describe(rank, axesOf(ranks)) : HINT;
  };
  const cells = region((all) => {
    const counts = STATES.map((state) => [state, all.filter((cell) => cell.state === state).length]);
    const keys = counts.filter(([, count]) => count > 0).map(([state, count]) => [state, `${whole(count)} ${state}`]);
    if (all.length === 0) return card('Ranks', '', empty('The job has no ranks yet.'));
    return card(`${countOf(all.length, 'rank')}: ${layoutOf(all)}`, legend(...keys), grid(all), detail);
  }, 'stretch');

  for (const kind of ['pointerover', 'focusin']) {
    cells.element.addEventListener(kind, ({ target }) => {
      pointedAt = target.dataset.rank;
      showDetail();
    });
  }
  cells.element.addEventListener('click', ({ target }) => target.dataset.rank && onChoice(Number(target.dataset.rank)));

  function show(job) {
    ranks = job.ranks;
    const slow = new Set(job.stragglers.map((straggler) => straggler.rank));
    const shown = (rank) => (rank.state === 'running' && slow.has(rank.rank) ? 'slow' : rank.state);
    cells.show(ranks.map((each) => ({
      rank: each.rank, dp: each.dp, pp: each.pp, cp: each.cp, tp: each.tp, state: shown(each),
    })));
    showDetail();
  }
  return { element: cells.element, show };
}
