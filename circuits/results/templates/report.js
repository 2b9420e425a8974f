"use strict";
// Draw each figure of a report, laid out for the window or for paper.
const NARROWEST = 560, NARROWEST_PANEL = 340; // pixels. In a narrower window, a figure scrolls
const PANELS = 1000; // the pixels that panels need to stand side by side
const PAPER = 700; // about the pixels between the margins of A4 or Letter
const CONFIG = {displaylogo: false, showSendToCloud: false, toImageButtonOptions: {format: "svg"}};

const figures = [...document.querySelectorAll(".figure")].map(box => {
  const {data, layout, stacked} = JSON.parse(box.querySelector("script").textContent);
  const narrowest = stacked && !data.some(trace => trace.type === "heatmap") ? NARROWEST_PANEL : NARROWEST;
  return {box, plot: box.querySelector("div"), data, layout, stacked, narrowest};
});

function draw({plot, data, layout, stacked}, width) {
  if (plot.layout?.width === width) return;
  Plotly.react(plot, data, {...structuredClone(stacked && width < PANELS ? stacked : layout), width}, CONFIG);
}

function fitWindow() {
  if (matchMedia("print").matches) return;
  for (const figure of figures) draw(figure, Math.max(figure.narrowest, figure.box.clientWidth));
}

// With a viewBox, the style sheet can scale a drawing to any paper. Folded parts cannot be opened there.
let folded = [];
addEventListener("beforeprint", () => {
  for (const figure of figures) {
    draw(figure, figure.stacked ? PANELS : PAPER);
    for (const svg of figure.plot.querySelectorAll(".main-svg")) {
      svg.setAttribute("viewBox", `0 0 ${svg.getAttribute("width")} ${svg.getAttribute("height")}`);
    }
  }
  folded = [...document.querySelectorAll("details:not([open])")];
  for (const part of folded) part.open = true;
});
addEventListener("afterprint", () => {
  for (const svg of document.querySelectorAll(".main-svg")) svg.removeAttribute("viewBox");
  for (const part of folded) part.open = false;
  requestAnimationFrame(fitWindow);
});
new ResizeObserver(() => requestAnimationFrame(fitWindow)).observe(document.body); // a scroll bar narrows it too
fitWindow();
