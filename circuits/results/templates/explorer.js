"use strict";
// Names and tokens reach the page only as text or as attribute values, so none is ever read as markup.
const $ = id => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const KINDS = {
  q: {name: "query", dashes: "2 4"},
  k: {name: "key", dashes: "8 5"},
  v: {name: "value", dashes: "9 3 2 3"},
  in: {name: "MLP or logits", dashes: ""},
  attention: {name: "attention between spans", dashes: "", arch: true},
};
const FILLS = {head: "#fff", feature: "#fff", mlp: "#fdf0cf"};
const STYLES = { // what the style sheet decides of each part of the graph
  g: ["opacity"],
  path: ["fill", "opacity"],
  rect: ["stroke", "stroke-width"],
  text: ["fill", "opacity", "text-anchor", "dominant-baseline"],
};
const PAGE_ONLY = /^(data-|aria-|class$|role$|tabindex$)/; // attributes that a saved picture leaves out
const LISTED = 20; // edges or sites, while no node is selected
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
const interval = ([value, low, high]) => number(value) + (low === null ? "" : ` (${number(low)} to ${number(high)})`);
const scored = name => name in data.scores ? `${data.score} ${interval(data.scores[name])}` : "";
const circuit = () => data.sizes[notch];
const countNames = edges => new Set(edges.map(edge => edge.name)).size; // an edge into a shared key is drawn many times
const nodeElement = name => [...$("graph").querySelectorAll(".node")].find(node => node.dataset.name === name);
const announce = text => { $("status").textContent = text; };

function visibleEdges() {
  const hidden = [...$("kinds").querySelectorAll("input:not(:checked)")].map(box => box.value);
  return circuit().edges.filter(edge => !hidden.includes(edge.kind));
}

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

const halfWidth = text => 4 + 3.1 * text.length;

function shortName({name, kind}) {
  const site = name.split("@")[0];
  return kind === "head" ? site.slice(1).replace(".h", ".") : site.split(".").at(-1);
}

/** The width at which no two nodes of a row overlap. */
function widthNeeded(nodes, label) {
  let needed = 0;
  for (const a of nodes) {
    for (const b of nodes) {
      const gap = b.place[0] - a.place[0];
      if (gap > 0 && a.place[1] === b.place[1]) {
        needed = Math.max(needed, (halfWidth(label(a)) + halfWidth(label(b)) + 3) / gap);
      }
    }
  }
  return needed;
}

/** Size the picture, which scrolls if it cannot fit. Return how nodes are labelled, and where places are drawn. */
function fitGraph() {
  const {rows, columns, nodes} = circuit(), canvas = $("canvas");
  const left = columns.length ? 56 : 50 + 0.09 * canvas.offsetWidth; // for the rows' labels, and the edges between MLPs
  const right = 20, top = columns.length ? 44 : 14, bottom = 14;
  const room = canvas.offsetWidth - 16 - left - right, full = node => node.name;
  const roomy = !columns.length && data.unit !== "features" && Math.max(400, widthNeeded(nodes, full)) <= room;
  const label = roomy ? full : shortName;
  const width = Math.max(room, widthNeeded(nodes, label), 160), steps = Math.max(1, rows.length - 1);
  const height = Math.max(canvas.offsetHeight - 16 - top - bottom, steps * (columns.length ? 36 : 18));
  $("graph").setAttribute("width", left + width + right);
  $("graph").setAttribute("height", top + height + bottom);
  $("graph").setAttribute("viewBox", `0 0 ${left + width + right} ${top + height + bottom}`);
  return {label, at: ([x, y]) => [left + x * width, top + height * (1 - y / steps)]};
}

function drawGraph() {
  if (matchMedia("print").matches) return; // on paper, the picture is scaled as it is
  const {rows, columns, nodes} = circuit(), graph = $("graph"), {label, at} = fitGraph();
  const hadFocus = graph.contains(document.activeElement), edges = visibleEdges(), near = new Set([selected]);
  graph.replaceChildren();
  columns.forEach(([name, from, to], index) => {
    const [left, right] = [from, to].map(x => at([x, 0])[0]);
    if (index % 2 === 0) add(graph, "rect", {x: left, width: right - left, height: "100%", fill: "#f4f4f4"});
    add(graph, "text", {x: (left + right) / 2, y: index % 2 ? 25 : 12, class: "axis", "text-anchor": "middle"}, name);
  });
  rows.forEach((row, y) => add(graph, "text", {x: 0, y: at([0, y])[1] + 4, class: "axis"}, row));
  for (const edge of edges) {
    const [start, ...rest] = edge.points.map(at).map(point => point.map(value => value.toFixed(1)));
    const d = `M${start} ${rest.length === 3 ? "C" : "L"}${rest.join(" ")}`; // a Bézier curve, or a line around nodes
    const touches = [edge.source, edge.target].includes(selected);
    if (touches) near.add(edge.source).add(edge.target);
    const state = !selected ? "" : touches ? "near" : "far", tip = `${edge.name}\n${scored(edge.name)}`;
    const group = add(graph, "g", {class: `edge ${state}`, "data-name": edge.name, "data-tip": tip});
    const line = {stroke: edge.colour, "stroke-width": edge.width, "stroke-dasharray": KINDS[edge.kind].dashes};
    add(group, "path", {d, class: "line", opacity: edge.opacity, ...line});
    add(group, "path", {d, class: "target"});
  }
  if (!nodes.some(node => node.name === current)) current = nodes.at(-1).name;
  for (const node of nodes) {
    const {name} = node, half = halfWidth(label(node));
    const state = name === selected ? "selected" : selected && edges.length && !near.has(name) ? "far" : "";
    const words = [name, data.labels[name], scored(name)].filter(Boolean);
    const group = add(graph, "g", {
      class: `node ${state}`, transform: `translate(${at(node.place)})`, "data-name": name, "data-tip": words.join("\n"),
      role: "button", tabindex: name === current ? 0 : -1, "aria-pressed": name === selected, "aria-label": words.join(", "),
    });
    const look = {fill: FILLS[node.kind] ?? "#e4e4e4", stroke: node.colour, "stroke-width": Math.min(node.width, 3.5)};
    add(group, "rect", {x: -half, y: -8, width: 2 * half, height: 16, rx: 3, ...look});
    add(group, "text", {}, label(node));
  }
  if (hadFocus) nodeElement(current).focus({preventScroll: true});
}

/** The next node in a row, or the nearest in the row above or below. */
function neighbour(key) {
  const {nodes} = circuit(), [x, y] = nodes.find(node => node.name === current).place;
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

// The side panel

function drawCurve(parent) {
  add(parent, "h3", {}, "Faithfulness against size");
  add(parent, "p", {class: "note"}, "0 is everything ablated, and 1 the whole model. Lines are 95% intervals.");
  const curve = add(parent, "svg", {id: "curve", width: 315, height: 122, role: "img", "aria-label": "The curve"});
  const values = data.sizes.flatMap(size => size.faithfulness).filter(value => value !== null);
  const low = Math.min(0, ...values), high = Math.max(1, ...values), last = data.sizes.length - 1;
  const x = index => 30 + 270 * (last ? index / last : 0.5), y = value => 90 - 82 * (value - low) / (high - low);
  add(curve, "text", {x: 165, y: 119, class: "axis", "text-anchor": "middle"}, data.unit);
  for (const level of [0, 1]) {
    add(curve, "line", {x1: 20, x2: 310, y1: y(level), y2: y(level), stroke: "#ccc"});
    add(curve, "text", {x: 6, y: y(level) + 4, class: "axis"}, level);
  }
  const points = data.sizes.map((size, i) => [x(i), y(size.faithfulness[0])]).join(" ");
  add(curve, "polyline", {points, fill: "none", stroke: data.blue});
  data.sizes.forEach((size, i) => {
    const [value, from, to] = size.faithfulness;
    add(curve, "line", {x1: x(i), x2: x(i), y1: y(from ?? value), y2: y(to ?? value), stroke: data.blue});
    add(curve, "circle", {cx: x(i), cy: y(value), r: size === circuit() ? 6 : 2.5, fill: data.blue});
    add(curve, "text", {x: x(i), y: 106, class: "axis", "text-anchor": "middle"}, size.size);
  });
}

function drawAttention(parent, pattern) {
  const count = data.tokens.length, cell = Math.min(18, 235 / count), every = Math.ceil(10 / cell);
  add(parent, "h3", {}, "Its attention on one prompt");
  add(parent, "p", {class: "note"}, "Each row attends to the columns, and darker is more.");
  const size = {width: 315, height: 70 + cell * count};
  const map = add(parent, "svg", {id: "attention", ...size, role: "img", "aria-label": "The attention pattern"});
  pattern.forEach((row, query) => row.forEach((share, key) => {
    const square = {x: 70 + key * cell, y: query * cell, width: cell, height: cell, stroke: "#eee", "stroke-width": 0.5};
    const tip = `${data.tokens[query]} → ${data.tokens[key]}: ${number(share)}`;
    add(map, "rect", {...square, fill: data.blue, "fill-opacity": share, "data-tip": tip});
  }));
  data.tokens.forEach((token, i) => {
    if ((count - 1 - i) % every) return;
    const middle = (i + 0.5) * cell + 4, short = token.length > 10 ? `${token.slice(0, 8)}…` : token;
    add(map, "text", {x: 66, y: middle, "text-anchor": "end"}, short);
    add(map, "text", {transform: `translate(${70 + middle} ${cell * count + 4}) rotate(-90)`, "text-anchor": "end"}, short);
  });
}

/** A table of scores. `leadsTo` maps each name to the node that a click on it selects. */
function listScores(parent, id, title, leadsTo) {
  if (!leadsTo.size) return;
  add(parent, "h3", {}, title);
  const table = add(parent, "table", {id});
  for (const [name, node] of leadsTo) {
    const row = add(table, "tr");
    add(add(row, "td"), "button", {type: "button", "data-node": node}, name);
    add(row, "td", {}, interval(data.scores[name]));
  }
}

function listEdges(parent, id, title, edges, end, most = Infinity) {
  const ends = new Map([...edges].reverse().map(edge => [edge.name, edge[end]]));
  listScores(parent, id, `${title} (${ends.size}), by ${data.score}`, new Map([...ends].slice(0, most)));
}

function drawOverview(parent) {
  add(parent, "p", {class: "note"}, "Select a node to see what it does: click it, or use the arrow keys and Enter.");
  drawCurve(parent);
  const sites = circuit().nodes.map(node => node.name).filter(name => name in data.scores);
  sites.sort((a, b) => Math.abs(data.scores[b][0]) - Math.abs(data.scores[a][0]));
  const best = new Map(sites.slice(0, LISTED).map(name => [name, name]));
  listScores(parent, "sites", `The strongest ${data.unit}, by ${data.score}`, best);
  listEdges(parent, "edges", "The strongest of the edges shown", visibleEdges(), "source", LISTED);
  if (!data.tokens.length) return;
  add(parent, "h3", {}, "The prompt on which heads show their attention");
  add(parent, "p", {id: "example"}, data.tokens.join(""));
}

function drawPanel(parent) {
  const panel = data.panels[selected], edges = visibleEdges();
  add(add(parent, "h2", {}, selected), "button", {id: "close", type: "button"}, "Close");
  if (selected in data.scores) add(parent, "p", {}, scored(selected));
  const findings = add(parent, "div", {id: "findings"});
  for (const sentence of panel?.findings ?? [data.labels[selected] ?? ""]) add(findings, "p", {}, sentence);
  const outputs = circuit().edges.filter(edge => edge.source === selected);
  if (outputs.length && outputs.every(edge => edge.kind === "attention")) {
    add(findings, "p", {}, "At this span the head only supplies keys or values. Its outputs lead to where it attends from.");
  }
  if (panel) add(parent, "p", {class: "note"}, `Measured in the whole model, on ${panel.pairs} pairs.`);
  listEdges(parent, "inputs", "Inputs", edges.filter(edge => edge.target === selected), "source");
  listEdges(parent, "outputs", "Outputs", edges.filter(edge => edge.source === selected), "target");
  const pattern = data.attention[selected.split("@")[0]];
  if (pattern) drawAttention(parent, pattern);
  for (const {title, rows} of panel?.tables ?? []) {
    add(parent, "h3", {}, title);
    const table = add(parent, "table");
    for (const [name, ...values] of rows) {
      const row = add(table, "tr");
      add(row, "td", {}, name);
      add(row, "td", {}, interval(values));
    }
  }
}

// The controls

function drawLegend() {
  $("colours").textContent = data.colours;
  $("origin").textContent = data.origin;
  for (const [kind, {name, dashes, arch}] of Object.entries(KINDS)) {
    if (!data.sizes.some(size => size.edges.some(edge => edge.kind === kind))) continue;
    const label = add($("kinds"), "label");
    add(label, "input", {type: "checkbox", value: kind, checked: "", autocomplete: "off"});
    const sample = add(label, "svg", {width: 36, height: 12, "aria-hidden": true});
    const line = {fill: "none", stroke: "#333", "stroke-width": 2, "stroke-dasharray": dashes};
    add(sample, "path", {d: arch ? "M4 12 C4 -2 30 -2 30 12" : "M0 6 H32", ...line});
    add(label, "span", {}, data.unit === "features" ? "edges between features" : name);
    add(label, "span", {id: `count-${kind}`});
  }
}

function draw() {
  const {size, faithfulness, kl, nodes, edges} = circuit();
  if (!nodes.some(node => node.name === selected)) selected = null;
  $("readout").textContent = `${size} ${data.unit}: faithfulness ${interval(faithfulness)}, KL ${number(kl)}`;
  $("size").setAttribute("aria-valuetext", $("readout").textContent);
  for (const box of $("kinds").querySelectorAll("input")) {
    $(`count-${box.value}`).textContent = ` (${countNames(edges.filter(edge => edge.kind === box.value))})`;
  }
  const shown = countNames(visibleEdges()), all = countNames(edges);
  const whole = shown < all ? " Faithfulness is for all." : "";
  $("shown").textContent = all ? `${shown} of ${all} edges shown.${whole}` : "";
  hideTip();
  document.body.classList.toggle("selecting", selected !== null);
  $("details").replaceChildren();
  (selected ? drawPanel : drawOverview)($("details"));
  drawGraph();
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
  announce(name ? `${name} selected. ${data.panels[name]?.findings.join(" ") ?? scored(name)}` : "Nothing selected.");
}

// Saving

/** The graph and its legend as a file. A drawing program has none of this page's styles, so they become attributes. */
function picture() {
  const graph = $("graph"), copy = graph.cloneNode(true), copies = copy.querySelectorAll("*");
  graph.querySelectorAll("*").forEach((element, i) => {
    const style = getComputedStyle(element);
    for (const name of STYLES[element.tagName] ?? []) copies[i].setAttribute(name, style.getPropertyValue(name));
  });
  for (const target of copy.querySelectorAll(".target")) target.remove();
  for (const element of [copy, ...copies]) {
    for (const name of element.getAttributeNames().filter(name => PAGE_ONLY.test(name))) element.removeAttribute(name);
  }

  const width = Number(graph.getAttribute("width")), bottom = Number(graph.getAttribute("height"));
  for (const band of copy.querySelectorAll("[height='100%']")) band.setAttribute("height", bottom);
  let y = bottom + 4;
  for (const box of $("kinds").querySelectorAll("input:checked")) {
    const label = box.parentElement, sample = label.querySelector("path").cloneNode();
    add(copy, "g", {transform: `translate(0 ${y += 15})`}).append(sample);
    add(copy, "text", {x: 40, y: y + 10}, label.textContent);
  }
  y += 15;
  const caption = [`${$("readout").textContent}.`, $("shown").textContent, data.colours, data.origin].join(" ");
  const lines = caption.match(new RegExp(`\\S.{0,${Math.floor(width / 6.5)}}(?=\\s|$)`, "g"));
  for (const line of lines) add(copy, "text", {x: 0, y: y += 15}, line);
  const page = {height: y + 8, viewBox: `0 0 ${width} ${y + 8}`, "font-family": "sans-serif", "font-size": 11};
  for (const [name, value] of Object.entries(page)) copy.setAttribute(name, value);
  copy.prepend(add(copy, "rect", {width: "100%", height: "100%", fill: "#fff"}));
  return new XMLSerializer().serializeToString(copy);
}

function save(content, suffix, type, advice = "") {
  const name = `circuit-${circuit().size}.${suffix}`, address = URL.createObjectURL(new Blob([content], {type}));
  Object.assign(document.createElement("a"), {href: address, download: name}).click();
  setTimeout(() => URL.revokeObjectURL(address), 60000);
  announce(`Saved as ${name}. ${advice}`);
}

$("size").max = data.sizes.length - 1;
$("size").value = notch;
$("size").oninput = () => { notch = Number($("size").value); draw(); };
$("kinds").onchange = () => { draw(); announce($("shown").textContent); };
$("save").onclick = () => save(circuit().file, "json", "application/json", "Open it with circuits.read.");
$("picture").onclick = () => save(picture(), "svg", "image/svg+xml");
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

drawLegend();
draw();
// The frame may have no size yet, or be in a hidden tab. So the graph is drawn again whenever its box changes.
new ResizeObserver(drawGraph).observe($("canvas"), {box: "border-box"});
