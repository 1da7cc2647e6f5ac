"use strict";
// Text from the model is only ever assigned to textContent.
const byId = (id) => document.getElementById(id);
const { details, first } = JSON.parse(byId("data").textContent);
const keys = Object.keys(details);
const marked = [...document.querySelectorAll("[data-key]")];
const graph = byId("graph");
const columns = byId("times").viewBox.baseVal.width;
let matches = keys;
let current = first;

function element(tag, text) {
  return Object.assign(document.createElement(tag), { textContent: text });
}

function select(key, scroll) {
  current = key;
  const step = key.startsWith("step") ? Number(key.slice(4)) : null;
  byId("selected").textContent = (step === null ? "" : `Step ${step}: `) + details[key].title;
  byId("details").replaceChildren(
    ...details[key].rows.flatMap(([label, text]) => [element("dt", label), element("dd", text)]),
  );
  for (const item of marked) item.classList.toggle("selected", item.dataset.key === key);
  for (const cursor of document.querySelectorAll(".cursor")) {
    cursor.setAttribute("d", step === null ? "" : `M${step + 0.5} 0v1`);
  }
  if (scroll) graph.querySelector(".selected").scrollIntoView({ block: "center", inline: "center" });
}

function move(direction) {
  const ahead = matches.filter((key) => direction * (keys.indexOf(key) - keys.indexOf(current)) > 0);
  const key = (ahead.length ? ahead : matches).at(direction > 0 ? 0 : -1);
  if (key) select(key, true);
}

function search() {
  const wanted = byId("search").value.toLowerCase();
  const searched = ({ title, rows }) =>
    [title, ...rows.filter(([label]) => ["Runs on", "Node", "Fused", "Name", "Method"].includes(label)).map((r) => r[1])];
  matches = keys.filter((key) => searched(details[key]).some((text) => text.toLowerCase().includes(wanted)));
  const found = new Set(matches);
  for (const item of marked) item.classList.toggle("dimmed", !found.has(item.dataset.key));
  byId("found").textContent = wanted ? `${matches.length} found` : "";
  if (wanted && matches.length) select(matches[0], true);
}

function zoom(factor) {
  graph.setAttribute("width", graph.width.baseVal.value * factor);
  select(current, true);
}

graph.addEventListener("click", ({ target }) => {
  const box = target.closest("[data-key]");
  if (box) select(box.dataset.key, false);
});
for (const chart of document.querySelectorAll(".chart")) {
  chart.classList.toggle("dense", columns > 150);
  chart.addEventListener("click", ({ target, clientX }) => {
    const { left, width } = chart.getBoundingClientRect();
    const key = target.dataset.key ?? `step${Math.floor(((clientX - left) / width) * columns)}`;
    if (key in details) select(key, true);
  });
}
document.addEventListener("keydown", ({ key, target, shiftKey }) => {
  if (target === byId("search")) {
    if (key === "Enter") move(shiftKey ? -1 : 1);
  } else if (key === "j" || key === "k") {
    move(key === "j" ? 1 : -1);
  }
});
byId("search").addEventListener("input", search);
byId("previous").addEventListener("click", () => move(-1));
byId("next").addEventListener("click", () => move(1));
byId("smaller").addEventListener("click", () => zoom(1 / 1.3));
byId("larger").addEventListener("click", () => zoom(1.3));
select(first, true);
