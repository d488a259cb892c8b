// Asks for a frame each second, and changes only what differs, so that the reader's zoom and place hold.
const REFRESH_MS = 1000;
const SILENT_MS = 5000;
const byId = (id) => document.getElementById(id);
const address = new URL(location);
const shown = {}; // the markup or the figure in each element
let timer, request = 0, isDragging = false;

function showMarkup(id, markup) {
  const element = byId(id), { scrollTop, scrollLeft } = element, selection = getSelection();
  const isSelected = id !== "state" && !selection.isCollapsed && selection.containsNode(element, true);
  if (shown[id] === markup || isSelected) return;
  element.innerHTML = shown[id] = markup;
  element.scrollTo(scrollLeft, scrollTop);
}

function showFigure(id, json, revision) {
  if (shown[id] === json) return;
  shown[id] = json;
  if (!json) return Plotly.purge(id);
  const { data, layout } = JSON.parse(json);
  // While uirevision stays, Plotly keeps the zoom and the hidden lines.
  const dragmode = matchMedia("(pointer: coarse)").matches ? false : "zoom";
  Plotly.react(id, data, { ...layout, dragmode, uirevision: revision }, { displayModeBar: false, responsive: true });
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

function showDisconnected() {
  showMarkup("state", "<span class='state source_down'>Disconnected</span> The dashboard's server does not answer.");
}

// Whether the reader has zoomed in on a time that the newest part of the job is about to leave behind.
let oldestRecentMs = -Infinity;
function needsWholeJob() {
  const axis = byId("lines")._fullLayout?.xaxis;
  return Boolean(axis) && !axis.autorange && axis.r2l(axis.range[0]) < oldestRecentMs + 2 * REFRESH_MS;
}

async function refresh() {
  const own = ++request;
  clearTimeout(timer);
  const silence = setTimeout(showDisconnected, SILENT_MS), query = new URLSearchParams(address.search);
  if (needsWholeJob()) query.set("whole", true);
  try {
    const frame = await (await fetch(`frame?${query}`)).json();
    if (own !== request || isDragging) return;
    document.title = byId("name").textContent = frame.name;
    byId("span").hidden = !frame.is_long;
    showJobs(frame.jobs);
    for (const [id, markup] of Object.entries(frame.markup)) showMarkup(id, markup);
    for (const [id, json] of Object.entries(frame.figures)) showFigure(id, json, frame.name + byId("whole").checked);
    if (query.get("whole") !== "true") oldestRecentMs = frame.is_long ? byId("lines")._fullData?.[0]?.x[0] : -Infinity;
  } catch (error) {
    console.error(error);
    showDisconnected();
  } finally {
    clearTimeout(silence);
    if (own === request) timer = setTimeout(refresh, REFRESH_MS);
  }
}

function choose(key, value) {
  address.searchParams.set(key, value);
  history.replaceState(null, "", address);
  refresh();
}

byId("jobs").onchange = ({ target }) => choose("job", target.value);
byId("whole").onchange = ({ target }) => choose("whole", target.checked);
byId("whole").checked = address.searchParams.get("whole") === "true";
addEventListener("pointerdown", ({ button, target }) => { isDragging = button === 0 && !target.closest("select"); }, true);
for (const kind of ["pointerup", "pointercancel", "blur"]) addEventListener(kind, () => { isDragging = false; });
refresh();
