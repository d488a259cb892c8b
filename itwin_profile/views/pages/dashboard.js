// Asks for a frame each second, and changes only what differs, so that the reader's zoom and place hold.
const REFRESH_MS = 1000;
const byId = (id) => document.getElementById(id);
const address = new URL(location);
const shown = {}; // the markup or the figure in each element
let timer, request = 0, isDragging = false;

function showMarkup(id, markup) {
  if (shown[id] === markup) return;
  const element = byId(id), { scrollTop, scrollLeft } = element;
  element.innerHTML = shown[id] = markup;
  element.scrollTo(scrollLeft, scrollTop);
}

function showFigure(id, json, revision) {
  if (shown[id] === json) return;
  shown[id] = json;
  if (!json) return Plotly.purge(id);
  const { data, layout } = JSON.parse(json);
  // While uirevision stays, Plotly keeps the zoom and the hidden lines.
  Plotly.react(id, data, { ...layout, uirevision: revision }, { displayModeBar: false, responsive: true });
}

function showJobs(names) {
  const select = byId("jobs"), listed = names.join("/");
  if (shown.jobs !== listed && document.activeElement !== select) {
    shown.jobs = listed;
    select.replaceChildren(new Option("Newest job", ""), ...names.map((name) => new Option(name, name)));
    select.value = address.searchParams.get("job") ?? "";
  }
  select.hidden = !names.length;
}

async function refresh() {
  const own = ++request;
  clearTimeout(timer);
  try {
    const frame = await (await fetch(`frame${address.search}`)).json();
    if (own !== request || isDragging) return;
    document.title = byId("name").textContent = frame.name;
    byId("span").hidden = !frame.is_long;
    showJobs(frame.jobs);
    for (const [id, markup] of Object.entries(frame.markup)) showMarkup(id, markup);
    for (const [id, json] of Object.entries(frame.figures)) showFigure(id, json, frame.name + byId("whole").checked);
  } catch (error) {
    console.error(error);
    showMarkup("state", "<span class='state source_down'>Disconnected</span> The dashboard's server does not answer.");
  } finally {
    if (own === request) timer = setTimeout(refresh, REFRESH_MS);
  }
}

function choose(key, value) {
  address.searchParams.set(key, value);
  history.replaceState(null, "", address);
  refresh();
}

byId("jobs").onchange = ({ target }) => { choose("job", target.value); target.blur(); };
byId("whole").onchange = ({ target }) => choose("whole", target.checked);
byId("whole").checked = address.searchParams.get("whole") === "true";
addEventListener("pointerdown", ({ button, target }) => { isDragging = button === 0 && !target.closest("select"); }, true);
for (const kind of ["pointerup", "pointercancel", "blur"]) addEventListener(kind, () => { isDragging = false; });
refresh();
