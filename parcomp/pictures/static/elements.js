// The page's data, and the making of elements. Text goes in as text, so no name from a model is ever markup.

const data = JSON.parse(document.getElementById("data").textContent);

const byId = (id) => document.getElementById(id);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter(Boolean));
  return element;
}

const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);

const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS(byId("drawing").namespaceURI, tag), attributes, children);

function amount(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${Number((bytes / 1024 ** power).toPrecision(4))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(seconds, digits = 3) {
  const [scale, unit] = seconds >= 1 || !seconds ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${Number((seconds * scale).toPrecision(digits))} ${unit}`;
}

const clamp = (number, low, high) => Math.min(Math.max(number, low), high);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const most = (numbers, start = 0) => numbers.reduce((a, b) => Math.max(a, b), start);
const least = (numbers, start = Infinity) => numbers.reduce((a, b) => Math.min(a, b), start);

// Calls pan(dx, dy) while an element is dragged, and zoom(factor, x, y) while it is scrolled.
function navigable(element, { pan, zoom, click = () => {} }) {
  let last = null;
  let travelled = 0;
  element.addEventListener("pointerdown", (event) => ([last, travelled] = [event, 0]));
  addEventListener("pointerup", () => (last = null));
  addEventListener("pointermove", (event) => {
    if (!last) return;
    const [dx, dy] = [event.clientX - last.clientX, event.clientY - last.clientY];
    [last, travelled] = [event, travelled + Math.abs(dx) + Math.abs(dy)];
    pan(dx, dy);
  });
  element.addEventListener("click", (event) => travelled < 5 && click(event));
  element.addEventListener(
    "wheel",
    (event) => {
      event.preventDefault();
      const { left, top } = element.getBoundingClientRect();
      const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
      zoom(Math.exp(-pixels / 400), event.clientX - left, event.clientY - top);
    },
    { passive: false },
  );
}
