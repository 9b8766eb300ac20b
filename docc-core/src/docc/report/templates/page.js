// Shows one step of each graph at a time. Without scripts, the page lists them all.
function show(id) {
  const details = document.getElementById(id), section = details.closest("section");
  for (const element of section.querySelectorAll(".chosen")) element.classList.remove("chosen");
  const marks = section.querySelectorAll(`[data-show="${id}"], [data-ends~="${id}"]`);
  for (const element of [details, document.getElementById(details.dataset.source), ...marks])
    element?.classList.add("chosen");
  return section.querySelector(`.node[data-show="${id}"]`);
}

function choose(event) {
  const link = event.target.closest("[data-show]");
  if (!link) return;
  const node = show(link.dataset.show);
  if (node !== link) node.scrollIntoView({ block: "center" });
  node.focus({ preventScroll: true });
}

document.documentElement.classList.add("scripted");
for (const panes of document.querySelectorAll("[data-first]")) show(panes.dataset.first);
addEventListener("click", choose);
addEventListener("keydown", (event) => {
  if (event.key === "Enter") choose(event);
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (!step || !event.target.matches(".node")) return;
  const nodes = [...event.target.closest(".sdfg").querySelectorAll(".node")];
  const next = nodes[nodes.indexOf(event.target) + step];
  if (next) {
    event.preventDefault();
    show(next.dataset.show).focus();
  }
});
