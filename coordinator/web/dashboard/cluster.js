// The first page: jobs, the queue and nodes.

import { MOST_RUNS } from './compare.js';
import {
  NONE, card, countOf, div, empty, epoch, html, jobLink, legend, loss, meter, pill, progress, rate, region, size, span,
  sum, table, tile, whole,
} from './parts.js';

// The ids of the jobs that are ticked. They stay so while other pages are open.
const chosen = new Set();

const JOB = [['Job', jobLink, 'name'], ['State', (job) => pill(job.state)], ['Owner', (job) => job.owner]];
const RANKS = ['Ranks', (job) => whole(job.world_size), 'number'];
const RESULTS = [
  ['Progress', progress],
  ['Epoch', (job) => epoch(job.epoch), 'number'],
  ['Loss', (job) => loss(job.loss), 'number'],
  ['Restarts', (job) => job.restarts, 'number'],
];
const RATE = ['Tokens/s', (job) => rate(job.tokens_per_second), 'number'];
const reason = (title) => [title, (job) => job.reason, 'prose'];

function devices(node) {
  if (node.gpus.length === 0) return html('span', { class: 'faint', title: node.why_no_gpus }, 'none');
  const chip = (gpu) => html('span', {
    class: `chip ${node.used_gpu_ids.includes(gpu.id) ? 'busy' : 'free'}`,
    title: `${gpu.name}, ${size(gpu.memory)}`,
  }, gpu.id);
  return div('chips', node.gpus.map(chip), span('faint', [...new Set(node.gpus.map((gpu) => gpu.name))].join(', ')));
}

const slots = ({ used_cpu_slots: used, cpu_slots: all }) =>
  div('progress', meter(used / all), span('', `${used} / ${all}`));

const NODES = [
  ['Node', (node) => node.name, 'name'],
  ['State', (node) => [pill(node.state), node.reason && div('faint prose', node.reason)]],
  ['Address', (node) => node.address],
  ['GPUs', devices],
  ['CPU slots in use', slots],
  ['Memory', (node) => size(node.memory), 'number'],
  ['Snapshots', (node) => (node.snapshot_bytes ? size(node.snapshot_bytes) : NONE), 'number'],
];

function totals(nodes, running, queued) {
  const ready = nodes.filter((node) => node.state === 'ready');
  const alive = nodes.filter((node) => node.state !== 'lost');
  const gpus = sum(alive, (node) => node.gpus.length);
  const ranks = (jobs) => countOf(sum(jobs, (job) => job.world_size), 'rank');
  const others = ['draining', 'lost']
    .map((state) => [nodes.filter((node) => node.state === state).length, state])
    .filter(([count]) => count > 0)
    .map((each) => each.join(' '));
  const cpuSlots = sum(alive, (node) => node.cpu_slots);
  return [
    ['Nodes ready', whole(ready.length), others.join(', ') || `of ${whole(nodes.length)}`],
    gpus > 0 && ['GPUs in use', whole(sum(alive, (node) => node.used_gpu_ids.length)), `of ${whole(gpus)}`],
    ['CPU slots in use', whole(sum(alive, (node) => node.used_cpu_slots)), `of ${whole(cpuSlots)}`],
    ['Running jobs', whole(running.length), `on ${ranks(running)}`],
    ['Queued', whole(queued.length), `for ${ranks(queued)}`],
  ].filter(Boolean);
}

function compareBar(ids) {
  if (ids.length === 0) return null;
  if (ids.length === 1) return 'Tick another job to compare their curves and settings.';
  if (ids.length > MOST_RUNS) return `Tick at most ${MOST_RUNS} jobs to compare them.`;
  return html('a', { href: `#compare=${ids.join(',')}` }, `Compare ${ids.length} runs`);
}

export function clusterPage(ask) {
  const bar = region(compareBar, 'compare');
  function tickBox(job) {
    function onchange(event) {
      if (event.target.checked) chosen.add(job.id);
      else chosen.delete(job.id);
      bar.show([...chosen]);
    }
    const box = html('input', { type: 'checkbox', title: 'compare', 'aria-label': `compare ${job.id}`, onchange });
    box.checked = chosen.has(job.id);
    return box;
  }
  const started = [['', tickBox, 'tick'], ...JOB, RANKS, ...RESULTS];
  const tiles = region((all) => all.map(tile), 'tiles');
  const running = region((jobs) =>
    card('Jobs', '', jobs.length ? table([...started, RATE], jobs) : empty('Nothing is running.')));
  const queue = region((jobs) => jobs.length && card('Queue', 'next to start first',
    table([...JOB, RANKS, ['Priority', (job) => job.priority, 'number'], reason('Pending reason')], jobs)));
  const nodes = region((all) => card('Nodes',
    all.some((node) => node.gpus.length) && legend(['busy', 'GPU in use'], ['free', 'not in use']),
    all.length ? table(NODES, all) : empty('No worker has joined yet.')));
  const finished = region(([jobs, count]) => jobs.length && card('Finished',
    count > jobs.length && `the newest ${jobs.length} of ${whole(count)}`,
    table([...started, reason('Reason')], jobs)));

  async function refresh() {
    const cluster = await ask('cluster');
    const active = cluster.active.filter((job) => !job.is_waiting);
    const queued = cluster.active.filter((job) => job.is_waiting).reverse().sort((a, b) => b.priority - a.priority);
    tiles.show(totals(cluster.nodes, active, queued));
    running.show(active);
    queue.show(queued);
    nodes.show(cluster.nodes);
    finished.show([cluster.finished, cluster.finished_count]);
    const listed = [...cluster.active, ...cluster.finished].map((job) => job.id);
    for (const id of chosen) if (!listed.includes(id)) chosen.delete(id);
    bar.show([...chosen]);
  }
  return { element: div('page', [tiles, running, queue, nodes, finished, bar].map((part) => part.element)), refresh };
}
