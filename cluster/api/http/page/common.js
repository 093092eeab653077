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
