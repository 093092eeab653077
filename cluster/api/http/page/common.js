const byId = (id) => document.getElementById(id);

// Strings become text nodes, so nothing that a model or a user wrote is ever read as markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// Beside this page, under any route prefix. A login in the page's own URL is left out, since fetch refuses one.
const route = (path) => new URL(path, location.origin + location.pathname);

const whole = (number) => Math.round(number).toLocaleString("en");
const percent = (share) => (share === null ? "–" : `${Math.round(100 * share)}%`);
const speed = (number) => (number && number < 10 ? number.toFixed(1) : whole(number));

function bytes(count) {
  if (count >= 2 ** 30) return `${(count / 2 ** 30).toFixed(1)} GiB`;
  return count >= 2 ** 20 ? `${whole(count / 2 ** 20)} MiB` : `${whole(count / 2 ** 10)} KiB`;
}

function duration(seconds) {
  return seconds >= 1 ? `${seconds.toFixed(2)} s` : `${speed(1000 * seconds)} ms`;
}
