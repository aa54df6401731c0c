// Picks the page that the address names, and keeps it up to date.

import { clusterPage } from './cluster.js';
import { comparePage } from './compare.js';
import { jobPage } from './job.js';

const PERIOD_MS = 1000;
const TIMEOUT_MS = 10_000;

class Refusal extends Error {}

async function ask(what, query = {}) {
  const reply = await fetch(`api/${what}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (reply.status === 401) throw new Refusal('logged out: open the link that tlcoord printed');
  if (!reply.ok) throw new Refusal(await reply.text());
  return reply.json();
}

function showLink(problem) {
  const link = document.getElementById('link');
  link.textContent = problem ?? 'live';
  link.className = problem ? 'broken' : 'live';
}

let current;

function pageAt(address) {
  const job = address.get('job');
  const compared = [...new Set((address.get('compare') ?? '').split(',').filter(Boolean))];
  if (job) return [job, jobPage(job, ask)];
  return compared.length ? ['compare', comparePage(compared, ask)] : ['', clusterPage(ask)];
}

async function open() {
  const [place, page] = pageAt(new URLSearchParams(location.hash.slice(1)));
  current = page;
  document.title = place ? `${place} · tlcoord` : 'tlcoord';
  document.getElementById('place').textContent = place;
  document.querySelector('main').replaceChildren(page.element);
  for (let isFirst = true; page === current; isFirst = false) {
    try {
      if (isFirst || !document.hidden) await page.refresh();
      if (page === current) showLink();
    } catch (error) {
      console.error(error);
      showLink(error instanceof Refusal ? error.message : 'the coordinator is not answering; this page is stale');
    }
    await new Promise((wake) => setTimeout(wake, PERIOD_MS));
  }
}

addEventListener('hashchange', open);
open();
