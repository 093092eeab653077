// The status panels poll /status and show what it returns.
const POLL_MS = 2000;
const TIMEOUT_MS = 10000;
const SAMPLES = 61; // These cover two minutes.
const history = []; // Each sample is {at, status}.
let asked = 0; // This counts the requests for the status, so that a late answer never replaces a newer one.

async function poll() {
  if (!document.hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

async function refresh() {
  const turn = ++asked;
  const url = route("status");
  if (view.chosen !== null) url.searchParams.set("model", view.chosen);
  try {
    const response = await fetch(url, { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
    const status = response.ok && (await response.json());
    if (turn !== asked) return;
    if (status) keepingChatInView(() => show(status));
    else if (response.status === 404 && view.chosen !== null) view.chosen = null; // A new server lacks that model.
    else showStale(response.status === 401 ? "reload to give the key" : `HTTP ${response.status}`);
  } catch {
    showStale("unreachable");
  }
}

function showStale(reason) {
  showState(reason, "bad");
  document.body.classList.add("stale");
}

function showState(text, kind) {
  update(byId("state"), text);
  byId("state").className = `badge ${kind}`;
}

function show(status) {
  if (status.started !== view.status?.started || status.model !== view.status.model) history.length = 0;
  view.status = status;
  history.push({ at: performance.now() / 1000, status });
  history.splice(0, history.length - SAMPLES);
  document.body.classList.remove("stale");
  document.title = `${status.model} · Tandem`;
  update(byId("model"), status.model);
  const state = status.models.find(({ id }) => id === status.model).status.value;
  if (state !== "loaded") showState(state, "");
  else showState(status.load.ready ? "ready" : "not ready", status.load.ready ? "good" : "bad");
  showModels(status);
  showRequests(status);
  showTiles(status);
  showTiers(status);
  showActors(status);
  showAcceptance(status);
}

function tile(id, figure, caption) {
  update(byId(id).querySelector("b"), figure);
  if (caption) update(byId(id).querySelector("small"), caption);
}

function showTiles({ load, tokens, experts }) {
  showRate("generated");
  showRate("prompt", `a second, ${percent(tokens.prompt ? tokens.cached / tokens.prompt : 0)} cached`);
  showLatency("first-token", "first_token");
  showLatency("token", "token");
  tile("requests", `${load.running} of ${load.parallel}`, `${load.waiting} waiting`);
  const used = load.cache_tokens ? load.cache_tokens_used / load.cache_tokens : null;
  tile("cache", percent(used), load.cache_tokens ? `of ${integer(load.cache_tokens)} tokens` : "not loaded");
  byId("experts").hidden = !experts;
  if (experts) tile("experts", percent(experts.hit_rate));
}

function showRate(name, caption) {
  const rates = history.slice(1).map(({ at, status }, index) => {
    const before = history[index];
    return (status.tokens[name] - before.status.tokens[name]) / (at - before.at);
  });
  tile(name, rates.length ? speed(rates.at(-1)) : "–", caption);
  const top = Math.max(1, ...rates);
  const points = rates.map((rate, index) => `${(100 * index) / Math.max(1, rates.length - 1)},${20 - (20 * rate) / top}`);
  byId(name).querySelector("polyline").setAttribute("points", points.join(" "));
}

// Show the mean since the count last changed, or else since the server started.
function showLatency(id, name) {
  const totals = history.map(({ status }) => status.latency[name]);
  const now = totals.at(-1);
  const before = totals.findLast(({ count }) => count < now.count) ?? { count: 0, seconds: 0 };
  tile(id, now.count ? duration((now.seconds - before.seconds) / (now.count - before.count)) : "–");
}

function showTiers({ tiers, devices }) {
  const groups = tiers.map(({ layers, devices: names }, index) => [
    `Tier ${index} · layers ${layers[0]} to ${layers[1] - 1}${names.length > 1 ? " · split by tensor" : ""}`,
    devices.filter(({ name }) => names.includes(name)),
  ]);
  groups.push(["Drafter only", devices.filter(({ name }) => !tiers.some((tier) => tier.devices.includes(name)))]);
  const shown = groups.filter(([, members]) => members.length);
  const parts = shown.flatMap(([title, members]) => [element("h3", "", title), ...members.map(deviceBar)]);
  update(byId("tiers"), ...(parts.length ? parts : [element("p", "quiet", "This model holds no device.")]));
}

function deviceBar({ name, planned_bytes: planned, used_bytes: used, utilisation }) {
  const parts = Object.entries(planned).filter(([, size]) => size > 0);
  const segments = parts.map(([part, size]) => {
    const segment = element("i", part);
    segment.style.flex = `${size / 2 ** 10} 1 0`;
    return segment;
  });
  const legend = parts.map(([part, size]) => element("span", "", element("i", part), `${part} ${bytes(size)}`));
  const live = [used !== null && `${bytes(used)} in use`, utilisation !== null && `${percent(utilisation)} busy`];
  const heading = element("p", "", name, element("small", "", live.filter(Boolean).join(" · ")));
  return element("div", "device", heading, element("div", "bar", ...segments), element("div", "legend", ...legend));
}

function showActors({ actors, restarts }) {
  const rows = actors.map((actor) =>
    element(
      "tr",
      "",
      element("td", "", actor.role),
      element("td", "", actor.device),
      element("td", actor.state === "running" ? "good" : "bad", actor.state),
      element("td", "number", actor.pid ?? ""),
      element("td", "number", actor.used_bytes ? bytes(actor.used_bytes) : ""),
    ),
  );
  update(byId("actors"), ...rows);
  update(byId("restarts"), restarts ? `Restarts: shards ${restarts.shard}, drafter ${restarts.draft}` : "");
}

function showAcceptance({ spec_type: drafter, acceptance }) {
  const summary = acceptance.drafts
    ? `${percent(acceptance.rate)} of ${integer(acceptance.draft_n)} drafted tokens, ` +
      `${acceptance.mean_length.toFixed(2)} tokens a step. By position:`
    : "nothing drafted yet.";
  update(byId("acceptance"), drafter === "none" ? "This model has no drafter." : `${drafter}: ${summary}`);
  const columns = acceptance.by_position.map(({ position, rate }) => {
    const fill = element("i", "drafter");
    fill.style.height = `${100 * rate}%`;
    return element("div", "", element("b", "", percent(rate)), element("div", "free", fill), position);
  });
  update(byId("positions"), ...columns);
  const bands = acceptance.by_context
    .filter(({ drafts }) => drafts)
    .map(({ up_to: limit, rate }) => `${percent(rate)} ${limit ? `up to ${integer(limit)} tokens` : "beyond"}`);
  update(byId("contexts"), bands.length ? `By context: ${bands.join(" · ")}` : "");
}
