const getElement = (id) => document.getElementById(id);
const QUEUES = { labels: "Labels", unlabelled: "Images without a label", unusual: "Unusual images", copies: "Near-duplicates" };
const MAX_DIGIT_SHORTCUTS = 9;
const DOUBLE_CLICK_MS = 350;
const END = -1;

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// The item index (`at`) and the filter are stored in the URL, for reload and Back, and in localStorage, for a later session.
const view = { queue: items[0]?.queue ?? "labels", class: "", undecided: false, at: items.length ? 0 : END };
function readView() {
  const stored = new URLSearchParams(location.hash.slice(1) || readStored("view") || "");
  if (!items.some((item) => item.queue === stored.get("queue"))) return;
  const at = Number(stored.get("at"));
  Object.assign(view, { queue: stored.get("queue"), class: stored.get("class") ?? "", undecided: stored.get("undecided") === "true" });
  view.at = items[at] ? at : END;
}

items.forEach((item, at) => (item.at = at));
const getFilterClass = (item) => (multiLabel ? classes[item.suggested] ?? "" : images[item.row].label);
const getListedItems = () => items.filter((item) => item.queue === view.queue && (!view.class || getFilterClass(item) === view.class));
const matchesFilter = (item) => !view.undecided || !getChoice(item);
const findNextIndex = (at) => getListedItems().find((item) => item.at > at && matchesFilter(item))?.at ?? END;
const findPreviousIndex = (at) => getListedItems().findLast((item) => (at === END || item.at < at) && matchesFilter(item))?.at;

// Each navigation adds a history entry, so that Back returns to the previous image.
function updateView(changes) {
  Object.assign(view, changes);
  getElement("search").value = "";
  history.pushState(null, "", "#" + new URLSearchParams(view));
  renderPage();
  scrollTo(0, 0);
}

function formatChoice(choice) {
  if (choice.decision === "drop") return "dropped";
  if (multiLabel) return choice.decision === "keep" ? (choice.asked ? "not there" : "kept") : `added ${choice.label}`;
  return choice.decision === "keep" ? `kept as ${choice.label}` : `changed to ${choice.label}`;
}

const getUndoStack = () => readStored("undo") ?? [];
let lastDecisionTime = -Infinity;
function recordDecision(answer) {
  const item = items[view.at];
  writeStored("undo", [...getUndoStack().slice(-199), { view: { ...view }, before: getChoice(item) }]);
  storeChoice(item, answer);
  lastDecisionTime = performance.now();
  updateView({ at: findNextIndex(view.at) });
}

function undoDecision() {
  const steps = getUndoStack();
  const step = steps.pop();
  if (!step) return;
  writeStored("undo", steps);
  storeChoice(items[step.view.at], step.before);
  updateView(step.view);
}

const createAnswer = (item, label) => ({ decision: label === images[item.row].label ? "keep" : "relabel", label });

// A digit shortcut must never select a class that is named by another digit.
const namesHaveDigits = classes.some((name) => /^\d/.test(name));
const namesAreDigits = classes.every((name) => /^\d$/.test(name));
const getShortcut = (name, position) => (namesAreDigits ? name : namesHaveDigits ? "" : String(position + 1));

// With few classes, each button has a fixed shortcut and position, so that reviewers can memorise them.
function getAnswerOptions(item) {
  const given = images[item.row].label;
  const drop = { key: "Delete", text: "Drop the image", isFullWidth: true, answer: { decision: "drop", label: "" } };
  if (multiLabel) {
    const name = classes[item.suggested];
    const keep = { key: "Enter", text: name ? "Not there" : "Keep the image", isFullWidth: true, answer: { decision: "keep", label: "" } };
    const add = { key: "1", text: `Add ${name}`, isFullWidth: true, answer: { decision: "relabel", label: name } };
    return name ? [add, keep, drop] : [keep, drop];
  }
  const likeliest = [...new Set([item.suggested ?? item.likeliest[0], ...item.likeliest])].slice(0, MAX_DIGIT_SHORTCUTS);
  const isLong = classes.some((name) => name.length > 22);
  const choices = (classes.length <= MAX_DIGIT_SHORTCUTS || namesAreDigits ? [...classes.keys()] : likeliest).map((classIndex, position) => ({
    key: getShortcut(classes[classIndex], position),
    text: classes[classIndex],
    isFullWidth: isLong,
    hint: classIndex === item.suggested ? "suggested" : classes[classIndex] === given ? "given" : "",
    answer: createAnswer(item, classes[classIndex]),
  }));
  const keep = { key: "Enter", text: `Keep ${given}`, isFullWidth: true, answer: createAnswer(item, given) };
  return given ? [keep, ...choices, drop] : [...choices, drop];
}

function createAnswerButton({ key, text, isFullWidth, hint, answer }, choice) {
  const className = `${isFullWidth ? "full-width" : ""} ${hint === "suggested" ? hint : ""}`;
  const button = createElement("button", { className }, createElement("kbd", { hidden: !key }, key), createElement("span", {}, text), createElement("small", {}, hint ?? ""));
  button.setAttribute("aria-pressed", choice?.decision === answer.decision && choice.label === answer.label);
  // The second click of a double click would apply to the next image.
  button.onclick = (event) => event.detail > 1 || performance.now() - lastDecisionTime < DOUBLE_CLICK_MS || recordDecision(answer);
  return button;
}

function enlargeImage(row) {
  Object.assign(getElement("zoom").firstElementChild, { src: images[row].url, alt: images[row].image });
  history.pushState(null, "", location.hash); // so that a phone's Back closes it
  getElement("zoom").showModal();
}

function createTile(row, caption, onclick) {
  const { url, image } = images[row];
  return createElement("button", { className: "tile", title: image, onclick }, createElement("img", { loading: "lazy", src: url, alt: image }), caption);
}

function createImageRow(title, rows, caption) {
  const tiles = rows.map((row) => createTile(row, caption(images[row]), () => enlargeImage(row)));
  return rows.length ? [createElement("section", {}, createElement("h2", {}, title), createElement("div", {}, ...tiles))] : [];
}

function formatReason(item, choice) {
  if (choice) return `Decided: ${formatChoice(choice)}, by ${readStored("names")?.[choice.reviewer] ?? choice.reviewer}.`;
  if (item.queue === "unusual") return "It looks unlike most images here. Drop it if it does not belong.";
  if (item.queue === "copies") return "It has a near-duplicate, below. Their labels should agree, and no copy of a test image should be trained on.";
  if (item.queue === "unlabelled") return item.suggested === null ? "" : `The model suggests ${classes[item.suggested]}.`;
  if (item.score === null) return "The model cannot judge this label.";
  const probability = `${Math.min(99, Math.floor(100 * item.score))}%`;
  if (multiLabel) return `Labelled ${images[item.row].label || "with no class"}. The model puts the chance that this class is missing at ${probability}.`;
  const suggestion = item.suggested === null ? "" : `suggests ${classes[item.suggested]}, and `;
  return `The model ${suggestion}puts the chance that the label is wrong at ${probability}.`;
}

function renderItem(item, list) {
  const image = images[item.row];
  const choice = getChoice(item);
  const position = list.indexOf(item);
  Object.assign(getElement("image"), { src: image.url, alt: image.image });
  getElement("position").textContent = `${position + 1} of ${list.length}`;
  getElement("name").textContent = image.image;
  const badges = [item.queue === "labels" && (item.flagged ? "flagged" : "not flagged"), image.verified && "verified", image.split === "test" && "test set"];
  getElement("badges").replaceChildren(...badges.filter(Boolean).map((text) => createElement("span", {}, text)));
  getElement("boundary").hidden = !(flaggedFirst && item.queue === "labels" && !item.flagged && (list[position - 1]?.flagged ?? true));
  getElement("boundary").textContent = `${position ? "The flagged images end here" : "No image in this list is flagged"}. The rest are optional.`;
  const asked = multiLabel ? classes[item.suggested] : image.label;
  getElement("prompt").textContent = asked ? (multiLabel ? `Does it show ${asked}?` : `Is this ${asked}?`) : multiLabel ? "Keep this image?" : "Which class is this?";
  getElement("reason").textContent = formatReason(item, choice);
  getElement("answers").replaceChildren(...getAnswerOptions(item).map((option) => createAnswerButton(option, choice)));
  getElement("other").hidden = multiLabel || (classes.length <= MAX_DIGIT_SHORTCUTS && !getElement("search").value);
  getElement("previous").disabled = findPreviousIndex(item.at) === undefined;
  getElement("metadata").replaceChildren(...image.metadata.flatMap(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]));
  const formatCaption = (other) => `${other.label || "no label"} · ${other.split}`;
  getElement("context").replaceChildren(
    ...createImageRow("Near-duplicates", item.duplicates, formatCaption),
    ...createImageRow("Same lesion or patient", item.sameGroup, formatCaption),
    ...item.examples.flatMap((examples) => createImageRow(`Similar images of ${classes[examples.class]}`, examples.rows, (other) => (other.verified ? "verified" : ""))),
  );
}

function renderMenu(list) {
  const inQueue = items.filter((item) => item.queue === view.queue);
  const createOption = (text, value, count) => (count ? [new Option(`${text} (${count})`, value)] : []);
  getElement("queue").replaceChildren(...Object.entries(QUEUES).flatMap(([queue, text]) => createOption(text, queue, items.filter((item) => item.queue === queue).length)));
  getElement("class").replaceChildren(new Option("All", ""), ...classes.flatMap((name) => createOption(name, name, inQueue.filter((item) => getFilterClass(item) === name).length)));
  getElement("queue").value = view.queue;
  getElement("class").value = view.class;
  getElement("undecided").checked = view.undecided;
  if (!getElement("overview").open) return;
  const tiles = list.filter(matchesFilter).flatMap((item, position, shown) => {
    const choice = getChoice(item);
    const button = createTile(item.row, choice ? formatChoice(choice) : getFilterClass(item), () => (getElement("menu").close(), updateView({ at: item.at })));
    button.classList.toggle("decided", Boolean(choice));
    return flaggedFirst && !item.flagged && shown[position - 1]?.flagged ? [createElement("hr", { title: "The flagged images end here" }), button] : [button];
  });
  getElement("tiles").replaceChildren(...tiles);
}

function renderPage() {
  writeStored("view", String(new URLSearchParams(view)));
  const list = getListedItems();
  const item = list.find((candidate) => candidate.at === view.at);
  const countedItems = flaggedFirst && (item?.flagged ?? false) ? list.filter((candidate) => candidate.flagged) : list;
  const decidedCount = countedItems.filter(getChoice).length;
  const filter = view.class ? `, ${view.class}` : "";
  getElement("progress").textContent = `${decidedCount} of ${countedItems.length} ${countedItems === list ? "" : "flagged "}decided${filter}`;
  Object.assign(getElement("bar"), { max: countedItems.length || 1, value: decidedCount });
  getElement("undo").disabled = !getUndoStack().length;
  getElement("save").classList.toggle("unsaved", countUnsaved() > 0);
  getElement("notice").hidden = isStorageAvailable;
  getElement("notice").textContent = "This browser does not keep your choices. Save them before you close the page.";
  getElement("item").hidden = !item;
  getElement("end").hidden = Boolean(item);
  const omittedCount = view.queue === "labels" ? flaggedCount - items.filter((candidate) => candidate.flagged).length : 0;
  getElement("end-title").textContent = `End of the list: ${list.length - decidedCount} skipped.${omittedCount > 0 ? ` The next audit will show the other ${omittedCount} flagged labels.` : ""}`;
  if (item) renderItem(item, list);
  if (getElement("menu").open) renderMenu(list);
}

function applyFilter(changes) {
  Object.assign(view, changes);
  const isStillListed = getListedItems().some((item) => item.at === view.at && matchesFilter(item));
  updateView({ at: isStillListed && !("class" in changes) ? view.at : findNextIndex(END) });
}

function openMenu() {
  getElement("menu").showModal();
  renderPage();
}

function saveAndRender() {
  saveChoices();
  renderPage();
}

// Letters record no decision: they go to the search field, which selects a class only on Enter.
function handleKey(event) {
  if (event.altKey || getElement("menu").open || event.target === getElement("search")) return;
  if (getElement("zoom").open) return event.key === "+" && getElement("zoom").close();
  const item = items[view.at];
  const moveTo = (at) => at === undefined || updateView({ at });
  const moves = { ArrowRight: () => item && moveTo(findNextIndex(view.at)), ArrowLeft: () => moveTo(findPreviousIndex(view.at)) };
  const commands = { Backspace: undoDecision, "+": () => item && enlargeImage(item.row) };
  for (const { key, answer } of item ? getAnswerOptions(item) : []) commands[key] = () => recordDecision(answer);
  const hasCommandKey = event.ctrlKey || event.metaKey;
  const action = hasCommandKey ? event.key === "z" && undoDecision : moves[event.key] ?? commands[event.key];
  if (event.key === "Enter" && event.target.closest("button")) return; // Enter activates that button
  if (action) {
    event.preventDefault();
    if (!event.repeat || event.key in moves) action();
  } else if (item && !multiLabel && !hasCommandKey && /^[\p{L}\d]$/u.test(event.key)) {
    getElement("other").hidden = false;
    getElement("search").focus();
  }
}

function handleSearch(event) {
  event.preventDefault();
  const query = getElement("search").value.trim().toLowerCase();
  const exact = classes.filter((name) => name.toLowerCase() === query);
  const matches = exact.length ? exact : classes.filter((name) => query && name.toLowerCase().startsWith(query));
  if (matches.length !== 1) {
    getElement("search").setCustomValidity(matches.length ? `That could be ${matches.slice(0, 5).join(" or ")}` : "No class has that name");
    return getElement("search").reportValidity();
  }
  getElement("search").blur();
  recordDecision(createAnswer(items[view.at], matches[0]));
}

getElement("classes").append(...classes.map((name) => new Option(name)));
Object.assign(getElement("reviewer"), { value: readStored("reviewer") ?? "", placeholder: readStored("stand-in") });
getElement("reviewer").oninput = (event) => writeStored("reviewer", event.target.value);
getElement("queue").onchange = (event) => applyFilter({ queue: event.target.value, class: "" });
getElement("class").onchange = (event) => applyFilter({ class: event.target.value });
getElement("undecided").onchange = (event) => applyFilter({ undecided: event.target.checked });
getElement("load").onchange = async (event) => {
  getElement("loaded").textContent = loadChoices(await event.target.files[0].text());
  event.target.value = "";
  renderPage();
};
getElement("overview").ontoggle = renderPage;
getElement("other").onsubmit = handleSearch;
getElement("search").oninput = (event) => event.target.setCustomValidity("");
getElement("search").addEventListener("keydown", (event) => {
  if (event.key !== "Escape") return;
  event.target.value = "";
  event.target.blur();
  renderPage();
});
getElement("undo").onclick = undoDecision;
getElement("save").onclick = getElement("end-save").onclick = saveAndRender;
getElement("previous").onclick = getElement("end-back").onclick = () => updateView({ at: findPreviousIndex(view.at) ?? view.at });
getElement("next").onclick = () => updateView({ at: findNextIndex(view.at) });
getElement("enlarge").onclick = () => enlargeImage(items[view.at].row);
getElement("zoom").onclick = () => getElement("zoom").close();
getElement("open-menu").onclick = openMenu;
getElement("close-menu").onclick = () => getElement("menu").close();
getElement("menu").onclose = () => (writeStored("welcomed", true), (getElement("close-menu").textContent = "Close"));
// A button that kept the focus after a click would receive the next Enter.
for (const dialog of ["zoom", "menu"]) getElement(dialog).addEventListener("close", () => document.activeElement.blur());
addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());
addEventListener("keydown", handleKey);
addEventListener("storage", (event) => event.key?.endsWith(":view") || renderPage());
addEventListener("popstate", () => (getElement("zoom").close(), readView(), renderPage()));
addEventListener("beforeunload", (event) => !isStorageAvailable && countUnsaved() && event.preventDefault());

readView();
history.replaceState(null, "", "#" + new URLSearchParams(view));
renderPage();
if (readStored("welcomed")) getElement("close-menu").textContent = "Close";
else openMenu();
