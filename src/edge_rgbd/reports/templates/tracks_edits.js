"use strict";
// The table is the only source of labels. `snapshot` is the table as `collect` last read it, and `edits` holds the
// cells that are not known to be in it. An edit has these fields:
//   value           The cell's new text.
//   expected        The texts that the table may have without conflict: the original, then each one downloaded since.
//   downloadedMs    When the last of those was first downloaded.
//   downloadedFrom  The `writtenMs` of the snapshot at the latest download.
//   hasConflict     The table has changed in another way, so the edit is not applied.
const settings = JSON.parse(document.getElementById("settings").textContent);
const EDITABLE_COLUMNS = ["label", "dropped"];
// Programs percent-encode different characters of one path, so the optional escapes are decoded.
const directoryUrl = new URL(".", location.href).href.replace(/%(?!2[35]|3F|5C)[2-7][\dA-F]/g, decodeURIComponent);
let snapshot;
let edits = {};
let isStorageUsable = true;

const getStorageKey = (url = directoryUrl) => `edge-rgbd edits ${snapshot.datasetId} ${url}`;
// Two copies of a dataset can give one number to different objects, but not in the same collection.
const getTrackKey = (track) => `${track.number} ${track.collectedMs}`;
const getCellKey = (track, column) => `${getTrackKey(track)} ${column}`;
const getEdit = (track, column) => edits[getCellKey(track, column)];

function getValue(track, column) {
  const edit = getEdit(track, column);
  return edit && !edit.hasConflict ? edit.value : track.cells[column];
}

// Return "conflict", "downloaded", "unsaved", or undefined for a cell that equals the table's.
function getEditState(track, column) {
  const edit = getEdit(track, column);
  if (edit?.hasConflict) return "conflict";
  if (!edit) return undefined;
  if (edit.value !== edit.expected.at(-1)) return "unsaved";
  if (edit.value === track.cells[column]) return undefined;
  return edit.downloadedFrom === snapshot.writtenMs ? "downloaded" : "unsaved";
}

// Call `modify` on the stored edits, which another tab may have changed, and store the result.
function updateEdits(modify) {
  try {
    if (isStorageUsable) edits = JSON.parse(localStorage.getItem(getStorageKey())) ?? {};
  } catch {
    isStorageUsable = false;
  }
  const previousJson = JSON.stringify(edits);
  modify();
  for (const [key, edit] of Object.entries(edits)) {
    if (!edit.hasConflict && edit.expected.every((text) => text === edit.value)) delete edits[key];
  }
  if (JSON.stringify(edits) === previousJson) return;
  try {
    if (Object.keys(edits).length) localStorage.setItem(getStorageKey(), JSON.stringify(edits));
    else localStorage.removeItem(getStorageKey());
  } catch {
    isStorageUsable = false;
  }
}

function setValue(track, column, value) {
  const edit = getEdit(track, column);
  edits[getCellKey(track, column)] = edit && !edit.hasConflict ? { ...edit, value } : { expected: [track.cells[column]], value };
}

const listEditedCells = () =>
  snapshot.tracks.flatMap((track) => EDITABLE_COLUMNS.map((column) => ({ track, column, edit: getEdit(track, column) }))).filter(({ edit }) => edit);

// Compare each edit with a snapshot that has just been loaded.
function reconcileEdits() {
  for (const { track, column, edit } of listEditedCells()) {
    const text = track.cells[column];
    const index = edit.expected.indexOf(text);
    // A table that is newer than the download overrides it, even where it has the original text again.
    const isTableNewer = edit.downloadedFrom !== snapshot.writtenMs && edit.downloadedMs <= snapshot.tableModifiedMs;
    if (edit.hasConflict || index < 0 || (isTableNewer && edit.value === edit.expected.at(-1))) {
      edits[getCellKey(track, column)] = { expected: [text], value: edit.value, hasConflict: edit.value !== text };
    } else if (isTableNewer) {
      edits[getCellKey(track, column)] = { expected: [text], value: edit.value };
    } else {
      edit.expected = edit.expected.slice(index);
    }
  }
}

// A page cannot know whether a download reaches the directory, so the edits stay until a snapshot has them.
function markEditsDownloaded() {
  for (const { edit } of listEditedCells().filter(({ edit }) => !edit.hasConflict)) {
    if (edit.value !== edit.expected.at(-1)) Object.assign(edit, { expected: [...edit.expected, edit.value], downloadedMs: Date.now() });
    edit.downloadedFrom = snapshot.writtenMs;
  }
}

// Resolve to the snapshot in the directory at `url`, or to undefined if there is none.
function loadSnapshot(url) {
  return new Promise((resolve) => {
    const script = Object.assign(document.createElement("script"), { src: `${url}${settings.snapshotFile}?${Math.random()}` });
    script.onload = script.onerror = () => resolve(document.head.removeChild(script).snapshot);
    document.head.append(script);
  });
}

// Edits follow a directory that was moved, and stay with one that was copied. Only a move empties the old path.
async function adoptEditsOfMovedDirectory() {
  const prefix = getStorageKey("");
  for (const key of Object.keys(localStorage).filter((key) => key.startsWith(prefix))) {
    if (localStorage.getItem(getStorageKey())) return;
    if ((await loadSnapshot(key.slice(prefix.length)))?.datasetId === snapshot.datasetId) continue;
    localStorage.setItem(getStorageKey(), localStorage.getItem(key));
    localStorage.removeItem(key);
  }
}

function encodeCsv() {
  const rows = structuredClone(snapshot.rows);
  for (const { track, column } of listEditedCells()) {
    const value = getValue(track, column);
    const needsEscape = column === "label" && new RegExp(`^(?:${settings.escapedLabel})`, "i").test(value);
    rows[track.rowIndex][snapshot.columns.indexOf(column)] = needsEscape ? `'${value}` : value;
  }
  return "\ufeff" + rows.map((row) => row.map((cell) => `"${cell.replaceAll('"', '""')}"`).join(",") + "\r\n").join("");
}
