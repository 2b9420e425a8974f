"use strict";
// The page of an attribution graph, with tokens across and layers up. It builds on viewer.js.
const LINE = 19, DOT = 13; // pixels: the height of a line of boxes, and the room that a node without words takes
const MOST_LINES = 3; // of boxes in a layer. With more, the less influential nodes become dots
const LEFT = 52, GAP = 18; // pixels for the layers' labels, and for a stretch of tokens that is left out
const BETWEEN = 5, ABOVE = 22; // the least pixels between two layers, and the further ones under the logits
const ERRORS = {
  neurons: "It stands for the neurons of this layer and position that have no node of their own.",
  features: "It stands for what the MLP writes here and the graph's features do not explain.",
};
const BOXES = {words: "the token that they promote", names: "their number"};

const nodes = data.nodes;
const edges = data.edges.map(([source, target, weight, influence, ...heads]) => (
  {source: nodes[source], target: nodes[target], weight, influence, heads}
));
const byName = new Map(nodes.map(node => [node.name, node]));
const mostInfluential = (a, b) => b.influence - a.influence;
const quoted = text => `'${text}'`;
const cut = (text, most) => [...text].length > most ? `${[...text].slice(0, most - 1).join("")}…` : text;
const scores = ([replacement, completeness]) => (
  `replacement ${replacement.toFixed(2)}, completeness ${completeness.toFixed(2)}`
);
const heads = edge => edge.heads.length ? `through ${edge.heads.join(", ")}` : "";
const stop = () => data.stops[notch];
const stored = () => stop()[$("grouped").checked ? "grouped" : "plain"];
const spoken = name => facts(byName.get(name)).join(". ");
const footnote = () => `${data.colours} ${$("origin").textContent}`;
let drawn = []; // the nodes of the picture, with their places
const placed = () => drawn;

/** A node's most influential inputs or outputs: in the whole graph, or for a supernode, in the picture. */
function edgesOf(node, side) {
  if (!node.members) return (node[side] ?? []).map(index => edges[index]);
  const end = side === "inputs" ? "target" : "source";
  return stored().listed.map(index => edges[index]).filter(edge => edge[end] === node).sort(mostInfluential).slice(0, data.listed);
}

/** What to draw. A selected node is drawn even if it is pruned, and with all its edges to the others. */
function visible() {
  const chosen = byName.get(selected), wanted = node => node.kind !== "error" || $("errors").checked;
  const shown = new Set(stored().nodes.map(index => nodes[index]).filter(wanted));
  const links = new Set(stored().edges.map(index => edges[index]));
  if (chosen) {
    shown.add(chosen);
    for (const edge of [...edgesOf(chosen, "inputs"), ...edgesOf(chosen, "outputs")]) links.add(edge);
  }
  const inside = [...links].filter(edge => shown.has(edge.source) && shown.has(edge.target));
  return {nodes: [...shown].sort(mostInfluential), edges: inside.sort(mostInfluential).reverse()};
}

function facts(node) {
  const where = node.kind === "logit" ? "" : `token: ${quoted(data.tokens[node.position])}`;
  const numbers = {
    [node.kind === "logit" ? "probability" : "influence"]: node.influence,
    [node.kind === "logit" ? "centred logit" : "activation"]: node.kind === "unit" || node.kind === "logit" ? node.activation : null,
    [`effect on ${data.target}`]: node.kind === "logit" ? null : node.effect,
  };
  const known = Object.entries(numbers).filter(([, value]) => value !== null && value !== undefined);
  return [where, node.label, ...known.map(pair => pair.join(": "))].filter(Boolean);
}

// The layout

function boxText(node) {
  if (node.kind === "error") return "";
  if (node.kind === "logit") return `${cut(node.caption.trim(), 14)} ${Math.round(100 * node.influence)}%`;
  const numbered = node.kind === "unit" && $("boxes").value === "names";
  const text = numbered ? node.name.split(/[.@]/)[1] : cut(node.caption.trim(), 11) || "␣";
  return node.members ? `${text} (${node.members.length})` : text;
}

const ruler = Object.assign(document.createElement("canvas").getContext("2d"), {font: "11px system-ui, sans-serif"});
const boxed = (node, text) => ({node, text, room: text ? ruler.measureText(text).width + 11 : DOT});
const sum = values => values.reduce((total, value) => total + value, 0);
const roomOf = items => sum(items.map(item => item.room));

/** Break a cell's nodes into lines of at most this width. */
function wrapped(items, width) {
  const lines = [[]];
  for (const item of items) {
    if (lines.at(-1).length && roomOf([...lines.at(-1), item]) > width + 0.01) lines.push([]);
    lines.at(-1).push(item);
  }
  return lines;
}

/**
 * A column for each position that has nodes, so wide that its fullest layer takes about so many `lines`.
 * What is left of the `free` width goes to the columns by their numbers of nodes.
 */
function arranged(items, lines, free) {
  const columns = [...Map.groupBy(items, item => item.node.position)].sort(([a], [b]) => a - b).map(([position, members]) => {
    const cells = Map.groupBy(members, item => item.node.layer);
    const least = Math.max(...members.map(item => item.room), ...[...cells.values()].map(cell => roomOf(cell) / lines));
    return {position, cells, count: members.length, width: least + 4};
  });
  columns.forEach((column, i) => { column.skipped = column.position - (i ? columns[i - 1].position + 1 : 0); });
  const needed = sum(columns.map(({width, skipped}) => width + (skipped ? GAP : 0)));
  const layers = new Map(); // of each: the lines of its cells, and the stretch that each is spread over
  let left = LEFT;
  for (const column of columns) {
    column.left = left + (column.skipped ? GAP : 0);
    column.width += Math.max(0, free - needed) * column.count / items.length;
    left = column.left + column.width;
    for (const [layer, cell] of column.cells) {
      layers.set(layer, [...layers.get(layer) ?? [], {...column, lines: wrapped(cell, column.width)}]);
    }
  }
  return {columns, layers, width: Math.max(free, needed)};
}

const heightOf = cells => LINE * Math.max(...cells.map(cell => cell.lines.length));

/** As many boxes with words as fit, on as few lines as they need. If nothing fits, the picture scrolls. */
function fitted(shown, width, height) {
  const units = shown.filter(node => node.kind === "unit"), tries = [];
  for (const count of [80, 60, 40, 30, 20]) {
    const dots = new Set(units.slice(count));
    const items = shown.map(node => boxed(node, dots.has(node) ? "" : boxText(node)));
    for (let lines = 1; lines <= MOST_LINES; lines++) tries.push(arranged(items, lines, width));
  }
  const narrow = tries.filter(each => each.width <= width);
  const low = narrow.find(each => sum([...each.layers.values()].map(cells => heightOf(cells) + BETWEEN)) <= height);
  return low ?? narrow[0] ?? tries.at(-1);
}

/** Give each node its pixel, and size the picture. */
function layout(shown) {
  const canvas = $("canvas"), [across, up] = [Math.max(160, canvas.offsetWidth - 18 - LEFT), canvas.offsetHeight - 26];
  const {columns, layers, width} = fitted(shown.filter(node => node.kind !== "logit"), across, up - LINE - ABOVE);
  const logits = shown.filter(node => node.kind === "logit").map(node => boxed(node, boxText(node)));
  const lines = wrapped(logits, across).map(line => line.reverse()).reverse(); // the likeliest is nearest the last token
  const stretch = Math.max(...lines.map(roomOf));
  layers.set(logits[0].node.layer, [{lines, left: LEFT + width - stretch, width: stretch}]);

  const order = [...layers].sort(([a], [b]) => b - a), items = [], rows = [];
  const between = Math.max(BETWEEN, (up - ABOVE - sum(order.map(([, cells]) => heightOf(cells)))) / (order.length - 1));
  let y = 4;
  order.forEach(([layer, cells], row) => {
    const middle = y + heightOf(cells) / 2;
    rows.push({y: middle, name: row === 0 ? "logits" : layer < 0 ? "tokens" : `layer ${layer}`});
    for (const cell of cells) {
      cell.lines.forEach((line, index) => {
        // Layers lean left and right in turn, so that an edge up a column does not run behind every node.
        const gap = (cell.width - roomOf(line)) / (line.length + 1), lean = row && layer >= 0 ? [-0.6, 0.6, 0][row % 3] : 0;
        let x = cell.left + gap * (1 + lean);
        for (const item of line) {
          const at = [x + item.room / 2, Math.round(middle + LINE * (index - (cell.lines.length - 1) / 2))];
          items.push({...item, at, name: item.node.name, place: [at[0], -at[1]]});
          x += item.room + gap;
        }
      });
    }
    y += heightOf(cells) + between + (row ? 0 : ABOVE);
  });
  sizeGraph(LEFT + width + 2, y - between + 4);
  return {columns, rows, items};
}

// The picture

/** A pale blue or red, which is darker as the share is further from 0. */
function shade(share) {
  const colour = share > 0 ? data.blue : data.red, strength = 0.5 * Math.sqrt(Math.abs(share));
  return `rgb(${[1, 3, 5].map(at => Math.round(255 + strength * (parseInt(colour.slice(at, at + 2), 16) - 255)))})`;
}

function drawColumns(columns) {
  const bottom = Number($("graph").getAttribute("height"));
  columns.forEach(({left, width, position, skipped}, index) => {
    if (index % 2 === 0) add($("graph"), "rect", {x: left, width, height: "100%", fill: "#f5f5f5"});
    if (!skipped) return;
    const tip = `Positions ${position - skipped} to ${position - 1}\n${cut(data.tokens.slice(position - skipped, position).join(""), 80)}`;
    add($("graph"), "text", {x: left - GAP / 2, y: bottom - 10, class: "axis", "text-anchor": "middle", "data-tip": tip}, "…");
  });
}

function drawEdge(edge, [x1, y1], [x2, y2], strength, ink) {
  const rise = 0.4 * (y2 - y1), bow = 0.08 * Math.max(0, Math.abs(y2 - y1) - Math.abs(x2 - x1) - 40); // off the column
  const points = [[x1, y1], [x1 - bow, y1 + rise], [x2 - bow, y2 - rise], [x2, y2]];
  const [start, ...rest] = points.map(point => point.map(value => value.toFixed(1)));
  const line = {stroke: edge.weight > 0 ? data.blue : data.red, "stroke-width": 0.6 + 4 * strength, opacity: ink + (0.8 - ink) * strength};
  const name = `${edge.source.name}->${edge.target.name}`;
  const tip = [name, `weight ${edge.weight}, influence ${edge.influence}`, heads(edge)].join("\n").trim();
  addEdge(name, `M${start} C${rest.join(" ")}`, line, tip, [edge.source.name, edge.target.name].includes(selected));
}

function drawNode({node, at, text, room}, largestEffect, far) {
  const group = addNode(node.name, at, [node.name, ...facts(node)], far), half = (room - 3) / 2;
  const inner = node.kind === "unit" || node.kind === "error";
  const look = {fill: inner ? shade(Math.max(-1, Math.min(1, node.effect / largestEffect))) : "#e4e4e4", stroke: "#555"};
  const box = text ? {y: -8, height: 16, rx: 3} : {y: -5, height: 10, rx: 5};
  const diamond = node.kind === "error" ? {rx: 0, transform: "rotate(45) scale(0.8)"} : {};
  add(group, "rect", {x: -half, width: 2 * half, ...box, ...diamond, ...look, "stroke-width": node.members ? 2 : 0.8});
  if (text) add(group, "text", {}, text);
}

function drawGraph() {
  if (matchMedia("print").matches) return; // on paper, the picture is scaled as it is
  const graph = $("graph"), canvas = $("canvas"), hadFocus = graph.contains(document.activeElement), shown = visible();
  const atEnd = canvas.scrollLeft + canvas.clientWidth >= canvas.scrollWidth - 4;
  const {columns, rows, items} = layout(shown.nodes), at = new Map(items.map(item => [item.node, item.at]));
  drawn = items;
  graph.replaceChildren();
  drawColumns(columns);
  const near = new Set(), strongest = Math.max(1e-30, ...shown.edges.map(edge => edge.influence));
  const ink = Math.min(0.25, 25 / shown.edges.length); // the opacity of the weakest, so that many do not blot out the rest
  for (const edge of shown.edges) {
    if ([edge.source.name, edge.target.name].includes(selected)) near.add(edge.source).add(edge.target);
    drawEdge(edge, at.get(edge.source), at.get(edge.target), Math.sqrt(edge.influence / strongest), ink);
  }
  if (!items.some(item => item.name === current)) current = shown.nodes.find(node => node.kind === "logit").name;
  const largest = Math.max(1e-30, ...shown.nodes.filter(node => node.kind === "unit").map(node => Math.abs(node.effect)));
  for (const item of items) drawNode(item, largest, selected && !near.has(item.node));
  drawAxes(rows, items.filter(item => item.node.kind === "token"));
  if (atEnd) canvas.scrollLeft = canvas.scrollWidth; // the prediction is made at the last token
  keepAxesInSight();
  if (hadFocus) nodeElement(current).focus({preventScroll: true});
}

/** The layers' names, and a copy of the tokens for when their own row is scrolled away. */
function drawAxes(rows, tokens) {
  const under = add($("graph"), "g", {id: "tokens", class: "passing", "aria-hidden": true});
  add(under, "rect", {y: -LINE, width: "100%", height: LINE + 1, fill: "#fff"});
  for (const {at, text} of tokens) add(under, "text", {x: at[0], y: -5, class: "axis", "text-anchor": "middle"}, text);
  const beside = add($("graph"), "g", {id: "layers"});
  add(beside, "rect", {width: LEFT - 2, height: "100%", fill: "#fff"});
  for (const {y, name} of rows) add(beside, "text", {x: 0, y: y + 4, class: "axis"}, name);
}

function keepAxesInSight() {
  const {scrollLeft, scrollTop, clientHeight, scrollHeight} = $("canvas"), bottom = scrollTop + clientHeight;
  $("layers").style.translate = `${scrollLeft}px`;
  Object.assign($("tokens").style, {translate: `0 ${bottom}px`, display: bottom < scrollHeight - 8 ? "" : "none"});
}

// The side panel

/** A table with a node in each row. Those that have a panel are links. */
function listNodes(parent, id, title, headings, rows) {
  if (!rows.length) return;
  add(parent, "h3", {}, title);
  const table = add(parent, "table", {id}), top = add(table, "tr", {class: "note"});
  for (const heading of ["", ...headings]) add(top, "td", {}, heading);
  for (const {node, values, note} of rows) {
    const row = add(table, "tr"), cell = add(row, "td");
    const name = node.members ? `${node.name.split(" ")[0]} (${node.members.length})` : node.name;
    if (node.inputs || node.members) add(cell, "button", {type: "button", "data-node": node.name}, name);
    else add(cell, "span", {}, name);
    if (node.kind !== "logit" && !node.name.includes(`.${node.caption}@`)) add(cell, "span", {}, ` ${quoted(cut(node.caption, 16))}`);
    for (const value of values) add(row, "td", {}, number(value));
    if (note) add(add(table, "tr"), "td", {class: "note heads", colspan: 3}, note);
  }
}

function listEdges(parent, node, side, title, end) {
  const share = edge => node.influence ? `${(100 * edge.influence / node.influence).toFixed(1)}%` : null;
  const rows = edgesOf(node, side).map(edge => ({node: edge[end], values: [edge.weight, share(edge)], note: heads(edge)}));
  listNodes(parent, side, title, ["weight", "share"], rows);
}

function listInfluences(parent, id, title, members) {
  listNodes(parent, id, title, ["influence", "effect"], members.map(node => ({node, values: [node.influence, node.effect]})));
}

function listTokens(parent, id, title, tokens) {
  if (!tokens?.length) return;
  add(parent, "h3", {}, title);
  const line = add(parent, "p", {id, class: "tokens"});
  for (const token of tokens) add(line, "span", {}, token);
}

function drawOverview(parent) {
  add(parent, "p", {class: "note"}, "Select a node to see what it does: click it, or use the arrow keys and Enter.");
  add(parent, "h3", {}, "The prompt, darker where a token has more influence");
  const prompt = add(parent, "p", {id: "prompt"}), most = Math.max(1e-30, ...data.tokenInfluence);
  data.tokens.forEach((token, position) => {
    const influence = data.tokenInfluence[position], tip = `input@${position}\ninfluence ${influence}`;
    add(prompt, "span", {"data-tip": tip}, token).style.background = `rgb(230 159 0 / ${0.7 * influence / most})`;
  });
  prompt.scrollTop = prompt.scrollHeight;
  const units = stored().nodes.map(index => nodes[index]).filter(node => node.kind === "unit").sort(mostInfluential);
  listInfluences(parent, "best", `The most influential ${data.basis}`, units.slice(0, 15));
  add(parent, "p", {class: "note"}, `Influence is the probability that flows back through a node. Effect is what the
    node adds to the logit of ${data.target}. A promoted token is only a hint, and in early layers a poor one.`);
  add(parent, "h3", {}, "The scores");
  add(parent, "p", {}, `With all ${data.whole.units.toLocaleString("en")} ${data.basis}: ${scores(data.whole.scores)}.`);
  add(parent, "p", {class: "note"}, `Replacement is the share of the influence that reaches the tokens. Completeness is the
    share of a node's inputs that is explained. In both, what is pruned counts as error.`);
  add(parent, "p", {class: "note"}, `In Python, this graph is graph.prune(size=${stop().size}).`);
}

function drawPanel(parent) {
  const node = byName.get(selected);
  add(add(parent, "h2", {}, selected), "button", {id: "close", type: "button"}, "Close");
  const findings = add(parent, "div", {id: "findings"});
  for (const fact of facts(node)) add(findings, "div", {}, fact);
  if (node.kind === "error") add(findings, "p", {class: "note"}, ERRORS[data.basis]);
  listTokens(parent, "promoted", "It promotes", node.promoted);
  listTokens(parent, "suppressed", "It suppresses", node.suppressed);
  listInfluences(parent, "members", "Its members", (node.members ?? []).map(index => nodes[index]));
  listEdges(parent, node, "inputs", "Its strongest inputs", "source");
  if (node.omitted) add(parent, "p", {class: "note"}, `${Math.round(100 * node.omitted)}% of its input is in edges that the graph leaves out.`);
  listEdges(parent, node, "outputs", "Its most influential outputs", "target");
  add(parent, "p", {class: "note"}, `A weight is what the source adds to the target. A share is the part of this
    node's influence that passes along the edge.`);
}

// The controls

function drawControls() {
  const errors = add($("kinds"), "label"), grouped = add($("kinds"), "label");
  add(errors, "input", {id: "errors", type: "checkbox", autocomplete: "off"});
  add(errors, "span", {}, "errors ◇");
  add(grouped, "input", {id: "grouped", type: "checkbox", autocomplete: "off"});
  add(grouped, "span", {}, "supernodes");
  const boxes = add(add($("kinds"), "label", {}, "Boxes show "), "select", {id: "boxes", autocomplete: "off"});
  for (const [value, words] of Object.entries(BOXES)) add(boxes, "option", {value}, words);
  $("colours").textContent = data.colours;
  if (nodes.some(node => node.effect !== null)) {
    $("origin").textContent = `A blue node raises the logit of ${data.target}, and a red one lowers it.`;
  }
}

function draw() {
  const chosen = byName.get(selected);
  if (chosen?.members && !stored().nodes.includes(nodes.indexOf(chosen))) selected = null;
  const {units, errors, edges: count} = stop(), shown = visible();
  $("readout").textContent = `${units} ${data.basis}: ${scores(stop().scores)}`;
  $("size").setAttribute("aria-valuetext", $("readout").textContent);
  const diamonds = shown.nodes.filter(node => node.kind === "error").length;
  $("shown").textContent = `Drawn: ${shown.edges.length} of ${count} edges, and ${diamonds} of ${errors} errors.`;
  hideTip();
  document.body.classList.toggle("selecting", selected !== null);
  $("details").replaceChildren();
  (selected ? drawPanel : drawOverview)($("details"));
  drawGraph();
}

$("picture").onclick = () => save(picture(), `graph-${stop().size}.svg`, "image/svg+xml");
$("canvas").onscroll = keepAxesInSight;
drawControls();
start(data.stops.length);
