const charts = JSON.parse(document.getElementById("charts").textContent);
const look = {
  margin: { l: 44, r: 8, t: 26, b: 36 }, // the buttons sit in the top one
  font: { family: "system-ui, sans-serif", size: 11 },
  hoverlabel: { namelength: -1 },
};
const tools = { displaylogo: false, responsive: true, modeBarButtons: [["toImage", "resetScale2d"]] };

function draw(place) {
  const { data, layout } = charts[place.dataset.chart];
  const boxes = place.closest("section").querySelectorAll("input");
  const traces = data.map((trace) => ({ ...trace, visible: boxes[trace.meta]?.checked ?? true }));
  Plotly.react(place, traces, { ...look, ...layout }, tools);
}

// Only near the window, so that a large page opens at once.
const watcher = new IntersectionObserver(
  (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      watcher.unobserve(target);
      draw(target);
    }
  },
  { rootMargin: "3000px" },
);
const watch = (within) => within.querySelectorAll("[data-chart]").forEach((place) => watcher.observe(place));
watch(document);
document.addEventListener("change", (event) => watch(event.target.closest("section")));
window.addEventListener("beforeprint", () => document.querySelectorAll("[data-chart]").forEach(draw));
