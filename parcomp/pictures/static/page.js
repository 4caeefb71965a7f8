// The header and the tabs. The address's fragment names the tab, so a link can lead to one.

const TABS = { graph: () => shown.nodes.length || startGraph(), time: drawCharts, code: drawCode };

function showTab(wanted) {
  const name = Object.hasOwn(TABS, wanted) ? wanted : "graph";
  for (const tab of document.querySelectorAll("[role=tab]")) {
    const panel = byId(tab.getAttribute("aria-controls"));
    panel.hidden = panel.id !== name;
    tab.setAttribute("aria-selected", !panel.hidden);
  }
  TABS[name]();
}

function drawHeader() {
  const { hardware, plan, fits, peak, budget, hostPeak, hostBudget, step, exposed } = data.summary;
  const figure = (name, value, kind = "") =>
    html("div", {}, html("dt", {}, name), html("dd", { class: kind }, value));
  document.querySelector("h1").append(data.title);
  byId("plan").append(`${hardware}: ${plan}`);
  filled(byId("summary"), {}, [
    figure("Predicted, not measured", fits ? "✓ Fits" : "✗ Does not fit", fits ? "good" : "bad"),
    figure("Peak on a GPU", `${amount(peak)} of ${amount(budget)}`, peak > budget ? "bad" : ""),
    hostPeak &&
      figure(
        "On the host",
        `${amount(hostPeak)} of ${amount(hostBudget)}`,
        hostPeak > hostBudget ? "bad" : "",
      ),
    figure("Step", duration(step)),
    figure("Exposed communication", `${duration(exposed)}, ${((100 * exposed) / (step || 1)).toFixed(1)}%`),
  ]);
}

drawHeader();
startCharts();
for (const tab of document.querySelectorAll("[role=tab]")) {
  const name = tab.getAttribute("aria-controls");
  tab.addEventListener("click", () => (showTab(name), (location.hash = name)));
}
addEventListener("hashchange", () => showTab(location.hash.slice(1)));
showTab(location.hash.slice(1));
