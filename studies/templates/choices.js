// Each choice has a separate storage key, prefixed with the audit ID, so that no tab overwrites another tab's choices.
const FORMAT = "noisyderm-choices";
const fallbackStorage = new Map();
let isStorageAvailable = true;

function readStored(name) {
  try {
    return JSON.parse(fallbackStorage.get(name) ?? localStorage.getItem(`noisyderm:${auditId}:${name}`));
  } catch {
    return null;
  }
}

function writeStored(name, value) {
  try {
    localStorage.setItem(`noisyderm:${auditId}:${name}`, JSON.stringify(value));
    fallbackStorage.delete(name);
  } catch {
    isStorageAvailable = false;
    fallbackStorage.set(name, JSON.stringify(value));
  }
}

// In a multi-label audit, each suggested class is a separate question.
const getQuestion = (item) => ({ image: images[item.row].image, asked: multiLabel ? classes[item.suggested] ?? "" : "" });
const getStorageKey = ({ image, asked }) => JSON.stringify([image, asked]);
const allKeys = new Set(items.map((item) => getStorageKey(getQuestion(item))));

// An undone choice is stored as "none", so that it also overrides a previously saved file.
function getChoice(item) {
  const choice = readStored(getStorageKey(getQuestion(item)));
  return choice?.decision === "none" ? null : choice;
}

function storeChoice(item, answer) {
  const question = getQuestion(item);
  const time = Math.max(Date.now(), (readStored(getStorageKey(question))?.time ?? 0) + 1);
  writeStored(getStorageKey(question), { decision: "none", label: "", reviewer: getReviewerName(), ...answer, ...question, time, saved: false });
}

const getAllChoices = () => [...allKeys].map(readStored).filter(Boolean);
const countUnsaved = () => getAllChoices().filter((choice) => !choice.saved).length;

// A random anonymous ID, stored as "stand-in", distinguishes reviewers who give no name.
if (!readStored("stand-in")) writeStored("stand-in", "reviewer-" + Math.random().toString(36).slice(2, 6));
const getReviewerName = () => readStored("reviewer")?.trim() || readStored("stand-in");

// Map the anonymous ID to the first name under which choices are saved.
function updateNames() {
  const names = readStored("names") ?? {};
  if (getReviewerName() !== readStored("stand-in")) names[readStored("stand-in")] ??= getReviewerName();
  writeStored("names", names);
  return names;
}

function saveChoices() {
  const choices = getAllChoices().map(({ saved, ...choice }) => choice);
  const names = updateNames();
  const file = new Blob([JSON.stringify({ format: FORMAT, version: 1, audit: auditId, names, choices }, null, 1)], { type: "application/json" });
  const download = `choices-${getReviewerName().replace(/[^\p{L}\p{N}]+/gu, "-")}.json`;
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download }).click();
  for (const choice of getAllChoices()) writeStored(getStorageKey(choice), { ...choice, saved: true });
}

// Load a choices file, and return a status message. A later choice replaces only one by the same reviewer.
function loadChoices(text) {
  let file;
  try {
    file = JSON.parse(text);
  } catch {
    file = null;
  }
  const isChoice = (choice) => allKeys.has(getStorageKey(choice ?? {})) && ["keep", "relabel", "drop", "none"].includes(choice.decision);
  if (file?.format !== FORMAT || !Array.isArray(file.choices)) return "Nothing was loaded: that is not a file of choices.";
  if (file.audit !== auditId) return "Nothing was loaded: that file was saved from another audit's page.";
  if (file.version > 1 || !file.choices.every(isChoice)) return "Nothing was loaded: that file is damaged.";
  const names = { ...file.names, ...updateNames() };
  writeStored("names", names);
  const getReviewerKey = (choice) => String(names[choice.reviewer] ?? choice.reviewer).toLowerCase();
  let loadedCount = 0;
  const conflicts = [];
  for (const loaded of file.choices) {
    const stored = readStored(getStorageKey(loaded));
    if (!stored || (getReviewerKey(stored) === getReviewerKey(loaded) ? loaded.time > stored.time : stored.decision === "none" && loaded.decision !== "none")) {
      writeStored(getStorageKey(loaded), { ...loaded, saved: true });
      loadedCount += loaded.decision !== "none";
    } else if (getReviewerKey(stored) !== getReviewerKey(loaded) && loaded.decision !== "none" && (stored.decision !== loaded.decision || stored.label !== loaded.label)) {
      conflicts.push(loaded.image);
    }
  }
  const conflictNotice = ` Yours differ on ${conflicts.join(", ")}, and are kept: hand in both files, so that these are listed as conflicts.`;
  return `Choices loaded: ${loadedCount}.${conflicts.length ? conflictNotice : ""}`;
}
