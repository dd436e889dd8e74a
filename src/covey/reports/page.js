const charts = JSON.parse(document.getElementById("charts").textContent);
const look = {
  margin: { l: 44, r: 8, t: 26, b: 36 }, // the buttons sit in the top one
  font: { family: "system-ui, sans-serif", size: 11 },
  hoverlabel: { namelength: -1 },
};
const saveSvg = {
  name: "Download plot as an SVG",
  icon: Plotly.Icons.disk,
  click: (place) => Plotly.downloadImage(place, { format: "svg", filename: "chart", width: null, height: null }),
};
const tools = {
  displaylogo: false,
  responsive: true,
  typesetMath: false,
  modeBarButtons: [["toImage", saveSvg, "resetScale2d"]],
};

function draw(place) {
  const { data, layout } = charts[place.dataset.chart];
  const section = place.closest("section");
  const groups = section.querySelectorAll("input.group");
  const seeds = section.querySelector("input.seeds")?.checked ?? true;
  const shown = (trace) => (groups[trace.meta]?.checked ?? true) && (seeds || trace.legendgroup !== "seeds");
  const traces = data.map((trace) => ({ ...trace, visible: shown(trace) }));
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
