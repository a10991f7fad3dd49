"use strict";
// Shared by all pages. User-provided text enters the DOM only as text nodes.

const getElement = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const range = (length) => Array.from({ length }, (_, index) => index);

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** A list item for a DatasetProblem. */
function createProblemItem({ severity, code, message }) {
  const label = createElement("strong", {}, severity === "error" ? `${code} (error)` : code);
  return createElement("li", { className: "problem" }, label, " ", createElement("bdi", {}, message));
}

// The scroll padding keeps a focused control out from under the sticky footer.
new ResizeObserver(([{ target }]) => {
  document.documentElement.style.setProperty("--footer-height", `${target.offsetHeight}px`);
}).observe(document.querySelector("footer"));
