// Labels are users' text, so they reach the page only through textContent and value.
const PREVIEW_CROP_COUNT = 8;
const getById = (id) => document.getElementById(id);
const padNumber = (number) => String(number).padStart(5, "0");
const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const getLabel = (track) => getValue(track, "label");
const getDroppedCrops = (track) => getValue(track, "dropped").split(" ").filter(Boolean).map(Number);
const countEdits = (state) => listEditedCells().filter(({ track, column }) => getEditState(track, column) === state).length;
// By track key: the track's element, its entry in the current snapshot, and what was last rendered.
const views = new Map();
let undoStack = [];
let typingInput;
let refreshQueue;

// Apply [track, column, value] triples as one undoable step. Consecutive keystrokes in `input` share a step.
function editCells(assignments, input) {
  updateEdits(() => {
    const step = assignments
      .map(([track, column, after]) => ({ key: getTrackKey(track), column, before: getValue(track, column), after }))
      .filter(({ before, after }) => before !== after);
    for (const assignment of assignments) setValue(...assignment);
    if (!step.length) return;
    if (input && input === typingInput) step[0].before = undoStack.pop()[0].before;
    undoStack.push(step);
    typingInput = input;
  });
  getById("message").textContent = "";
  renderPage();
}

function undoLastStep() {
  // A cell that another tab or the table has changed since then is left alone.
  const step = (undoStack.pop() ?? []).filter(({ key }) => views.has(key));
  typingInput = undefined;
  updateEdits(() => {
    for (const { key, column, before, after } of step) {
      if (getValue(views.get(key).track, column) === after) setValue(views.get(key).track, column, before);
    }
  });
  renderPage();
  views.get(step[0]?.key)?.element.scrollIntoView({ block: "nearest" });
}

function renderCrops(view, dropped) {
  const { crops, number } = view.track;
  const count = view.isExpanded ? crops.length : Math.min(PREVIEW_CROP_COUNT, crops.length);
  const preview = Array.from({ length: count }, (_, index) => crops[Math.floor((index * crops.length) / count)]);
  const container = view.element.querySelector(".crops");
  const moreButton = container.querySelector(".more");
  // Buttons are only ever added, so that keeping a dropped crop again does not move the focus or the other crops.
  for (const crop of crops.filter((crop) => preview.includes(crop) || dropped.includes(crop))) {
    const buttons = [...container.querySelectorAll(".crop")];
    if (buttons.some((button) => Number(button.value) === crop)) continue;
    const button = Object.assign(document.createElement("button"), { className: "crop", value: crop, title: `Drop or keep crop ${crop}` });
    const src = `${settings.tracksDirectory}/${padNumber(number)}/${padNumber(crop)}.png?${view.track.collectedMs}`;
    button.append(Object.assign(new Image(), { loading: "lazy", alt: `Crop ${crop}`, src }));
    container.insertBefore(button, buttons.find((other) => Number(other.value) > crop) ?? moreButton);
  }
  const buttons = container.querySelectorAll(".crop");
  for (const button of buttons) button.setAttribute("aria-pressed", dropped.includes(Number(button.value)));
  Object.assign(moreButton, { hidden: buttons.length >= crops.length, textContent: `All ${crops.length}` });
}

function renderTrack(view) {
  const { track, element } = view;
  const [label, dropped] = [getLabel(track), getDroppedCrops(track)];
  const states = EDITABLE_COLUMNS.map((column) => getEditState(track, column));
  const similar = label ? track.group.unlabelled : [];
  const similarText = similar.length > 3 ? `(${similar.length})` : similar.map((other) => other.number).join(", ");
  const signature = JSON.stringify([label, dropped, states, similarText, view.isExpanded, snapshot.writtenMs]);
  if (view.signature === signature) return;
  view.signature = signature;
  const find = (selector) => element.querySelector(selector);
  if (find(".label").value.trim() !== label) find(".label").value = label.replace(/[\r\n]+/g, " ");
  element.classList.toggle("named", label !== "");
  element.classList.toggle("ignored", /^_*ignored?$/i.test(label));
  // No control moves when a label changes, so that a repeated click cannot reach another one.
  Object.assign(find(".accept"), { hidden: !track.cells.proposed, textContent: `Accept the proposal: ${track.cells.proposed}` });
  Object.assign(find(".copy"), { hidden: track.group.tracks.length === 1, textContent: `Also label the similar tracks ${similarText}` });
  find(".copy").style.visibility = similar.length ? "" : "hidden";
  const droppedCount = track.crops.filter((crop) => dropped.includes(crop)).length;
  const badges = {
    new: track.isNew && "new",
    dropped: droppedCount && `${droppedCount} of ${formatCount(track.crops.length, "crop")} dropped`,
    unsaved: states.includes("unsaved") && "unsaved",
    downloaded: states.includes("downloaded") && !states.includes("unsaved") && "downloaded",
    conflict: EDITABLE_COLUMNS.filter((_, index) => states[index] === "conflict")
      .map((column) => `not applied: ${column} “${getEdit(track, column).value}”`).join(", "),
  };
  find(".badges").replaceChildren(
    ...Object.entries(badges).filter(([, text]) => text)
      .map(([className, textContent]) => Object.assign(document.createElement("span"), { className, textContent })),
  );
  renderCrops(view, dropped);
}

function renderPage() {
  const { tracks } = snapshot;
  for (const group of new Set(tracks.map((track) => track.group))) group.unlabelled = group.tracks.filter((track) => !getLabel(track));
  views.forEach(renderTrack);
  const [unsavedCount, downloadedCount, conflictCount] = ["unsaved", "downloaded", "conflict"].map(countEdits);
  const newCount = tracks.filter((track) => track.isNew).length;
  getById("progress").textContent = `${tracks.filter(getLabel).length} of ${tracks.length} tracks have a label.${newCount ? ` ${formatCount(newCount, "new track")}.` : ""}`;
  getById("unsaved").textContent = unsavedCount ? formatCount(unsavedCount, "unsaved edit") : "";
  getById("undo").disabled = undoStack.length === 0;
  getById("conflicts").hidden = conflictCount === 0;
  getById("conflict-count").textContent = formatCount(conflictCount, "edit");
  // The bar shows the message if there is one, and this hint otherwise.
  getById("hint").textContent = !isStorageUsable && unsavedCount
    ? "This browser cannot keep your edits, so save them before you leave the page."
    : downloadedCount ? `${formatCount(downloadedCount, "edit")} downloaded. Move the newest download into this page's directory, as ${settings.tableFile}. If there is none, save again.` : "";
}

function suggestLabels() {
  const labels = new Set([...snapshot.classes, ...snapshot.tracks.map(getLabel)]);
  for (const special of ["", settings.unknown, settings.ignore]) labels.delete(special);
  getById("labels").replaceChildren(...[...labels].sort().map((label) => new Option("", label)));
}

function createView(track) {
  const element = getById("track").content.firstElementChild.cloneNode(true);
  const view = { element };
  const find = (selector) => element.querySelector(selector);
  const setLabel = (label, input) => editCells([[view.track, "label", label]], input);
  element.dataset.track = track.number;
  find(".title").textContent = `Track ${track.number}`;
  const input = find(".label");
  input.oninput = () => setLabel(input.value.trim(), input);
  input.onfocus = suggestLabels;
  input.onblur = () => (typingInput = undefined);
  input.onkeydown = (event) => {
    if (event.key !== "Enter" || event.isComposing) return;
    let next = element.nextElementSibling;
    while (next?.hidden) next = next.nextElementSibling;
    next?.querySelector(".label").focus();
  };
  find(".unknown").onclick = () => setLabel(settings.unknown);
  find(".ignore").onclick = () => setLabel(settings.ignore);
  find(".accept").onclick = () => setLabel(view.track.cells.proposed);
  find(".copy").onclick = () => editCells(view.track.group.unlabelled.map((other) => [other, "label", getLabel(view.track)]));
  find(".more").onclick = () => {
    view.isExpanded = true;
    renderTrack(view);
    find(".crop").focus();
  };
  find(".crops").onclick = ({ target }) => {
    if (!target.closest(".crop")) return;
    const crop = Number(target.closest(".crop").value);
    const dropped = new Set(getDroppedCrops(view.track));
    if (!dropped.delete(crop)) dropped.add(crop);
    editCells([[view.track, "dropped", [...dropped].sort((a, b) => a - b).join(" ")]]);
  };
  return view;
}

// Match the elements to the snapshot's tracks. Existing elements are reused, so that they keep the focus.
function layOutTracks() {
  const keys = new Set(snapshot.tracks.map(getTrackKey));
  for (const [key, view] of views) if (!keys.has(key) && views.delete(key)) view.element.remove();
  const collectionTimes = [...new Set(snapshot.tracks.map((track) => track.collectedMs))].sort((a, b) => b - a);
  // Similar tracks are shown together, at the position of the first.
  const groups = new Map();
  for (const track of snapshot.tracks) {
    const groupKey = track.cells.looks_like || `only ${track.number}`;
    if (!groups.has(groupKey)) groups.set(groupKey, { tracks: [] });
    track.group = groups.get(groupKey);
    track.group.tracks.push(track);
    track.isNew = collectionTimes.length > 1 && track.collectedMs === collectionTimes[0];
  }
  let cursor = getById("tracks").firstElementChild;
  for (const track of [...groups.values()].flatMap((group) => group.tracks)) {
    const view = Object.assign(views.get(getTrackKey(track)) ?? createView(track), { track });
    views.set(getTrackKey(track), view);
    if (view.element === cursor) cursor = cursor.nextElementSibling;
    else getById("tracks").insertBefore(view.element, cursor);
  }
  getById("snapshot-time").textContent = new Date(snapshot.writtenMs).toLocaleString();
}

// Load the newest snapshot and the stored edits. Resolve to whether the page still shows the same dataset.
function refreshPage() {
  return (refreshQueue = refreshQueue.then(async () => {
    const previous = snapshot;
    const loaded = await loadSnapshot(directoryUrl);
    if (!loaded) getById("message").textContent = "This page's directory has been moved, or its tracks are missing. Open the page that lies beside them.";
    if (loaded && loaded.writtenMs !== previous?.writtenMs) {
      snapshot = loaded;
      if (loaded.datasetId !== previous?.datasetId) {
        [edits, undoStack, typingInput] = [{}, [], undefined];
        views.clear();
        getById("tracks").replaceChildren();
        if (previous) getById("message").textContent = "This directory now holds another dataset, which is shown below.";
        await adoptEditsOfMovedDirectory().catch(() => (isStorageUsable = false));
      }
      layOutTracks();
    }
    if (!snapshot) return false;
    updateEdits(loaded ? reconcileEdits : () => {});
    renderPage();
    return snapshot.datasetId === previous?.datasetId;
  }));
}

async function downloadTable() {
  if (!(await refreshPage())) return;
  updateEdits(markEditsDownloaded);
  const href = URL.createObjectURL(new Blob([encodeCsv()], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: settings.tableFile }).click();
  renderPage();
}

const listConflicts = () => listEditedCells().filter(({ edit }) => edit.hasConflict);
getById("apply-conflicts").onclick = () => editCells(listConflicts().map(({ track, column, edit }) => [track, column, edit.value]));
getById("discard-conflicts").onclick = () => editCells(listConflicts().map(({ track, column }) => [track, column, track.cells[column]]));
getById("save").onclick = downloadTable;
getById("undo").onclick = undoLastStep;
getById("only-open").onchange = ({ target }) => views.forEach(({ element, track }) => (element.hidden = target.checked && getLabel(track) !== ""));
// The second click of a double click is ignored.
document.addEventListener("click", (event) => event.detail > 1 && event.target.closest("button:not(#undo)") && event.stopPropagation(), true);
document.onkeydown = (event) => {
  if (event.key?.toLowerCase() !== "z" || !(event.ctrlKey || event.metaKey) || event.shiftKey) return;
  event.preventDefault();
  undoLastStep();
};
window.onbeforeunload = (event) => void (!isStorageUsable && countEdits("unsaved") && event.preventDefault());

// If a page uses localStorage before Chromium has registered the page, it gets an empty one until the next reload. That
// can happen even after the load event. So wait until the browser has answered a request from this page.
refreshQueue = Promise.allSettled([navigator.locks?.query()]);
refreshPage();
// Another tab has edited a cell, or the user returns after running `collect`.
window.onstorage = window.onfocus = refreshPage;
