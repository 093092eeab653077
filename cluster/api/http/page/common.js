// The status panels and the chat box share these helpers.
const byId = (id) => document.getElementById(id);

// Strings become text nodes, so nothing that a model or a user wrote is ever read as markup.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

// Resolve a path beside this page, under any route prefix. This drops credentials in the URL, which fetch refuses.
const route = (path) => new URL(path, location.origin + location.pathname);

const integer = (number) => Math.round(number).toLocaleString("en");
const percent = (share) => (share === null ? "–" : `${Math.round(100 * share)}%`);
const speed = (number) => (number && number < 10 ? number.toFixed(1) : integer(number));

function bytes(count) {
  if (count >= 2 ** 30) return `${(count / 2 ** 30).toFixed(1)} GiB`;
  return count >= 2 ** 20 ? `${integer(count / 2 ** 20)} MiB` : `${integer(count / 2 ** 10)} KiB`;
}

function duration(seconds) {
  return seconds >= 1 ? `${seconds.toFixed(2)} s` : `${speed(1000 * seconds)} ms`;
}

function keyed(key, node) {
  node.dataset.key = key;
  return node;
}

// Give `parent` these children, changing only what differs, so that a selection or the focus survives a poll.
function update(parent, ...children) {
  const wanted = [...element("div", "", ...children).childNodes];
  const keyOf = (node) => node.dataset?.key;
  const keys = new Set(wanted.map(keyOf));
  for (const old of [...parent.childNodes]) if (!keys.has(keyOf(old))) old.remove();
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index] ?? null;
    if (old?.nodeName !== node.nodeName || keyOf(old) !== keyOf(node)) parent.insertBefore(node, old);
    else if (!old.isEqualNode(node)) patch(old, node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function patch(old, node) {
  if (node.nodeType === Node.TEXT_NODE) return void (old.data = node.data);
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) {
    if (name === "style") old.style.cssText = value; // The page's policy forbids setting this as an attribute.
    else old.setAttribute(name, value);
  }
  update(old, ...node.childNodes);
}

const UNREACHABLE = "The server cannot be reached. It may have stopped.";

// POST to a route. A failure becomes an error whose message is for a person, with the API's error object as its cause.
async function post(path, body, signal) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body), signal };
  const response = await fetch(route(path), options).catch(() => Promise.reject(new Error(UNREACHABLE)));
  if (response.ok) return response;
  if (response.status === 401) throw new Error("The server's key has changed. Reload, and enter it as the password.");
  const { error } = await response.json().catch(() => ({}));
  throw new Error(error?.message ?? `The server answered with HTTP status ${response.status}.`, { cause: error });
}

// The page shows one model. Until the user chooses one, it is the one that the server used last.
const view = { chosen: null, status: null };
