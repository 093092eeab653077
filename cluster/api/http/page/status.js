// The status panels poll /status and show what it returns.
const POLL_MS = 2000;
const TIMEOUT_MS = 10000;
const SAMPLES = 61; // These cover two minutes.
const history = []; // Each sample is {at, status}.

async function poll() {
  if (!document.hidden) {
    try {
      const response = await fetch(route("status"), { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
      if (response.ok) show(await response.json());
      else showStale(response.status === 401 ? "reload to give the key" : `HTTP ${response.status}`);
    } catch {
      showStale("unreachable");
    }
  }
  setTimeout(poll, POLL_MS);
}

function showStale(reason) {
  showState(reason, false);
  document.body.classList.add("stale");
}

function showState(text, good) {
  byId("state").textContent = text;
  byId("state").className = `badge ${good ? "good" : "bad"}`;
}

function show(status) {
  // A count that falls means that the server has restarted.
  if (history.length && status.tokens.prompt < history.at(-1).status.tokens.prompt) history.length = 0;
  history.push({ at: performance.now() / 1000, status });
  history.splice(0, history.length - SAMPLES);
  document.body.classList.remove("stale");
  document.title = `${status.model} · Tandem`;
  byId("model").textContent = status.model;
  showState(status.load.ready ? "ready" : "not ready", status.load.ready);
  showTiles(status);
  showTiers(status);
  showActors(status);
  showAcceptance(status);
}

function tile(id, figure, caption) {
  byId(id).querySelector("b").textContent = figure;
  if (caption) byId(id).querySelector("small").textContent = caption;
}

function showTiles({ load, tokens }) {
  showRate("generated");
  showRate("prompt", `a second, ${percent(tokens.prompt ? tokens.cached / tokens.prompt : 0)} cached`);
  showLatency("first-token", "first_token");
  showLatency("token", "token");
  tile("requests", `${load.running} of ${load.parallel}`, `${load.waiting} waiting`);
  tile("cache", percent(load.cache_tokens_used / load.cache_tokens), `of ${integer(load.cache_tokens)} tokens`);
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
  byId("tiers").replaceChildren(...shown.flatMap(([title, members]) => [element("h3", "", title), ...members.map(deviceBar)]));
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
  byId("actors").replaceChildren(...rows);
  byId("restarts").textContent = restarts ? `Restarts: shards ${restarts.shard}, drafter ${restarts.draft}` : "";
}

function showAcceptance({ spec_type: drafter, acceptance }) {
  const summary = acceptance.drafts
    ? `${percent(acceptance.rate)} of ${integer(acceptance.draft_n)} drafted tokens, ` +
      `${acceptance.mean_length.toFixed(2)} tokens a step. By position:`
    : "nothing drafted yet.";
  byId("acceptance").textContent = drafter === "none" ? "This server has no drafter." : `${drafter}: ${summary}`;
  const columns = acceptance.by_position.map(({ position, rate }) => {
    const fill = element("i", "drafter");
    fill.style.height = `${100 * rate}%`;
    return element("div", "", element("b", "", percent(rate)), element("div", "free", fill), position);
  });
  byId("positions").replaceChildren(...columns);
  const bands = acceptance.by_context
    .filter(({ drafts }) => drafts)
    .map(({ up_to: limit, rate }) => `${percent(rate)} ${limit ? `up to ${integer(limit)} tokens` : "beyond"}`);
  byId("contexts").textContent = bands.length ? `By context: ${bands.join(" · ")}` : "";
}

poll();
