"use strict";
// What the circuit explorer and an attribution graph's page share: the tooltip, selecting, the keyboard and saving.
// A page's own script follows this one. It defines the functions below, and then calls `start`.
//   draw()       draws everything for `notch` and `selected`
//   drawGraph()  draws the picture alone
//   placed()     gives the drawn nodes, each with its `name` and its `place`, which is across and then up
//   spoken(name) gives what a screen reader says of a selected node
//   footnote()   gives the words under a saved picture
// Names and tokens reach the page only as text or as attribute values, so none is ever read as markup.
const $ = id => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const STYLES = { // what the style sheet decides of each part of the graph
  g: ["opacity"],
  path: ["fill", "opacity"],
  rect: ["stroke", "stroke-width"],
  text: ["fill", "opacity", "text-anchor", "dominant-baseline"],
};
const PAGE_ONLY = /^(data-|aria-|class$|role$|style$|tabindex$)/; // attributes that a saved picture leaves out
const TIP_MILLISECONDS = 4000; // a frame is not always told that the pointer has left it
let tipTimer = null;
let notch = data.start; // the slider's position. All that is drawn, said and saved follows this one value
let selected = null; // the node whose panel is open
let current = null; // the one node that Tab stops at

// Helpers

function add(parent, tag, attributes = {}, text = "") {
  const drawn = tag === "svg" || parent instanceof SVGElement;
  const element = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

const number = value => value === null ? "–" : String(value);
const nodeElement = name => [...$("graph").querySelectorAll(".node")].find(node => node.dataset.name === name);
const announce = text => { $("status").textContent = text; };

// The tooltip follows whatever is under the pointer, so it cannot outlive an element that was redrawn.

function hideTip() {
  clearTimeout(tipTimer);
  $("tip").hidden = true;
  document.querySelector(".hovered")?.classList.remove("hovered");
}

function showTip(event) {
  hideTip();
  const element = event.pointerType === "touch" ? null : event.target.closest?.("[data-tip]");
  if (!element) return;
  element.classList.add("hovered");
  tipTimer = setTimeout(hideTip, TIP_MILLISECONDS);
  Object.assign($("tip"), {textContent: element.dataset.tip, hidden: false});
  $("tip").style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - $("tip").offsetWidth - 4))}px`;
  $("tip").style.top = `${Math.min(event.clientY + 12, innerHeight - $("tip").offsetHeight - 4)}px`;
}

// The graph

/** The group that a node is drawn in. It can be clicked and reached by keys, and `words` describe it. */
function addNode(name, at, words, far) {
  const state = name === selected ? "selected" : far ? "far" : "";
  return add($("graph"), "g", {
    class: `node ${state}`, transform: `translate(${at})`, "data-name": name, "data-tip": words.join("\n"),
    role: "button", tabindex: name === current ? 0 : -1, "aria-pressed": name === selected, "aria-label": words.join(", "),
  });
}

/** An edge along the path `d`, with a wider twin that the pointer can find. */
function addEdge(name, d, line, tip, touches) {
  const state = !selected ? "" : touches ? "near" : "far";
  const group = add($("graph"), "g", {class: `edge ${state}`, "data-name": name, "data-tip": tip});
  add(group, "path", {d, class: "line", ...line});
  add(group, "path", {d, class: "target"});
}

function sizeGraph(width, height) {
  for (const [name, value] of Object.entries({width, height, viewBox: `0 0 ${width} ${height}`})) {
    $("graph").setAttribute(name, value);
  }
}

/** The next node in a row, or the nearest in the row above or below. */
function neighbour(key) {
  const nodes = placed(), [x, y] = nodes.find(node => node.name === current).place;
  const [across, up] = {ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1]}[key];
  const ahead = nodes.filter(({place}) => up ? (place[1] - y) * up > 0 : place[1] === y && (place[0] - x) * across > 0);
  const distance = ({place}) => 100 * Math.abs(place[1] - y) + Math.abs(place[0] - x);
  return ahead.sort((a, b) => distance(a) - distance(b))[0]?.name ?? current;
}

function focusNode(name) {
  nodeElement(current)?.setAttribute("tabindex", -1);
  current = name;
  nodeElement(name).setAttribute("tabindex", 0);
  nodeElement(name).focus();
}

/** Bring a node into sight, above its panel if that covers half of a narrow window. */
function reveal(name) {
  if (getComputedStyle($("details")).position !== "fixed") return;
  const canvas = $("canvas"), box = canvas.getBoundingClientRect(), node = nodeElement(name).getBoundingClientRect();
  canvas.scrollBy(node.left - box.left - box.width / 2, node.top - box.top - box.height / 2);
  scrollBy(0, box.top);
}

function select(name) {
  const hadFocus = $("details").contains(document.activeElement);
  selected = name;
  current = name ?? current;
  draw();
  $("details").scrollTop = 0;
  if (hadFocus) focusNode(current); // the button that had it is gone
  if (name) reveal(name);
  announce(name ? `${name} selected. ${spoken(name)}` : "Nothing selected.");
}

// Saving

/** The graph and its legend as a file. A drawing program has none of this page's styles, so they become attributes. */
function picture() {
  const graph = $("graph"), copy = graph.cloneNode(true), copies = copy.querySelectorAll("*");
  graph.querySelectorAll("*").forEach((element, i) => {
    const style = getComputedStyle(element);
    for (const name of STYLES[element.tagName] ?? []) copies[i].setAttribute(name, style.getPropertyValue(name));
  });
  for (const target of copy.querySelectorAll(".target, .passing")) target.remove();
  for (const element of [copy, ...copies]) {
    for (const name of element.getAttributeNames().filter(name => PAGE_ONLY.test(name))) element.removeAttribute(name);
  }

  const width = Number(graph.getAttribute("width")), bottom = Number(graph.getAttribute("height"));
  for (const band of copy.querySelectorAll("[height='100%']")) band.setAttribute("height", bottom);
  let y = bottom + 4;
  for (const box of $("kinds").querySelectorAll("label:has(path) input:checked")) {
    const label = box.parentElement, sample = label.querySelector("path").cloneNode();
    add(copy, "g", {transform: `translate(0 ${y += 15})`}).append(sample);
    add(copy, "text", {x: 40, y: y + 10}, label.textContent);
  }
  y += 15;
  const caption = [`${$("readout").textContent}.`, $("shown").textContent, footnote()].join(" ");
  const lines = caption.match(new RegExp(`\\S.{0,${Math.floor(width / 6.5)}}(?=\\s|$)`, "g"));
  for (const line of lines) add(copy, "text", {x: 0, y: y += 15}, line);
  const page = {height: y + 8, viewBox: `0 0 ${width} ${y + 8}`, "font-family": "sans-serif", "font-size": 11};
  for (const [name, value] of Object.entries(page)) copy.setAttribute(name, value);
  copy.prepend(add(copy, "rect", {width: "100%", height: "100%", fill: "#fff"}));
  return new XMLSerializer().serializeToString(copy);
}

function save(content, name, type, advice = "") {
  const address = URL.createObjectURL(new Blob([content], {type}));
  Object.assign(document.createElement("a"), {href: address, download: name}).click();
  setTimeout(() => URL.revokeObjectURL(address), 60000);
  announce(`Saved as ${name}. ${advice}`);
}

$("size").oninput = () => { notch = Number($("size").value); draw(); };
$("kinds").onchange = () => { draw(); announce($("shown").textContent); };
$("canvas").onclick = event => {
  const name = event.target.closest(".node")?.dataset.name ?? null;
  select(name === selected ? null : name);
};
$("details").onclick = ({target}) => {
  if (target.matches("button")) select(target.dataset.node ?? null);
};
$("graph").onkeydown = event => {
  current = event.target.dataset.name ?? current;
  if (event.key.startsWith("Arrow")) focusNode(neighbour(event.key));
  else if (event.key === "Enter" || event.key === " ") select(current === selected ? null : current);
  else return;
  event.preventDefault();
};
document.onkeydown = event => {
  hideTip();
  if (event.key === "Escape" && selected) select(null);
};
document.onpointermove = showTip;
document.onpointerout = window.onblur = hideTip;
document.addEventListener("scroll", hideTip, true);

function start(stops) {
  $("size").max = stops - 1;
  $("size").value = notch;
  draw();
  // The frame may have no size yet, or be in a hidden tab. So the graph is drawn again whenever its box changes.
  new ResizeObserver(() => drawGraph()).observe($("canvas"), {box: "border-box"});
}
