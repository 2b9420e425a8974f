"use strict";
// The circuit explorer. It builds on viewer.js.
const KINDS = {
  q: {name: "query", dashes: "2 4"},
  k: {name: "key", dashes: "8 5"},
  v: {name: "value", dashes: "9 3 2 3"},
  g: {name: "gate", dashes: "15 5"},
  in: {name: "MLP, logits or whole layer", dashes: ""},
  attention: {name: "attention between spans", dashes: "", arch: true},
};
const FILLS = {head: "#fff", feature: "#fff", mlp: "#fdf0cf", mixer: "#dcefe4", embedding: "#ebe3f3"};
const LISTED = 20; // edges or sites, while no node is selected

const interval = ([value, low, high]) => number(value) + (low === null ? "" : ` (${number(low)} to ${number(high)})`);
const scored = name => name in data.scores ? `${data.score} ${interval(data.scores[name])}` : "";
const circuit = () => data.sizes[notch];
const countNames = edges => new Set(edges.map(edge => edge.name)).size; // an edge into a shared key is drawn many times
const placed = () => circuit().nodes;
const spoken = name => data.panels[name]?.findings.join(" ") ?? scored(name);
const footnote = () => `${data.colours} ${data.origin}`;

function visibleEdges() {
  const hidden = [...$("kinds").querySelectorAll("input:not(:checked)")].map(box => box.value);
  return circuit().edges.filter(edge => !hidden.includes(edge.kind));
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
  sizeGraph(left + width + right, top + height + bottom);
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
    const line = {stroke: edge.colour, "stroke-width": edge.width, "stroke-dasharray": KINDS[edge.kind].dashes};
    addEdge(edge.name, d, {...line, opacity: edge.opacity}, `${edge.name}\n${scored(edge.name)}`, touches);
  }
  if (!nodes.some(node => node.name === current)) current = nodes.at(-1).name;
  for (const node of nodes) {
    const {name} = node, half = halfWidth(label(node));
    const words = [name, data.labels[name], scored(name)].filter(Boolean);
    const group = addNode(name, at(node.place), words, selected && edges.length && !near.has(name));
    const look = {fill: FILLS[node.kind] ?? "#e4e4e4", stroke: node.colour, "stroke-width": Math.min(node.width, 3.5)};
    add(group, "rect", {x: -half, y: -8, width: 2 * half, height: 16, rx: 3, ...look});
    add(group, "text", {}, label(node));
  }
  if (hadFocus) nodeElement(current).focus({preventScroll: true});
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
  const holdSpaces = data.tokens.some(token => token.startsWith(" ")); // BERT's tokens do not
  add(parent, "p", {id: "example"}, data.tokens.join(holdSpaces ? "" : " "));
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

const fileName = suffix => `circuit-${circuit().size}.${suffix}`;
$("save").onclick = () => save(circuit().file, fileName("json"), "application/json", "Open it with circuits.read.");
$("picture").onclick = () => save(picture(), fileName("svg"), "image/svg+xml");
drawLegend();
start(data.sizes.length);
