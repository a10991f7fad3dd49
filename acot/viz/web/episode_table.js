// The table that dataset_viewer.py serialized. Only one page of rows is in the DOM, so its size is constant.

const PAGE_SIZE = 50;
const COLUMNS = {
  name: "Episode",
  instruction: "Instruction",
  frames: "Frames",
  seconds: "Seconds",
  idle_frames: "Idle frames",
  success: "Success",
  problems: "Problems",
};
const dataset = JSON.parse(getElement("dataset").textContent);
const { episodes } = dataset;
const droppedEpisodes = new Set();
const view = { sortKey: "name", direction: 1, pageIndex: 0, matches: episodes };
const collator = new Intl.Collator("en", { numeric: true });
const getCodes = (episode) => [...new Set(episode.problems.map(({ code }) => code))];

/** [label, predicate] of each option of the filter menu */
const filters = [
  ["All episodes", () => true],
  ["With problems", (episode) => episode.problems.length > 0],
  ["Without problems", (episode) => !episode.problems.length],
  ["To drop", (episode) => droppedEpisodes.has(episode)],
  ...[...new Set(episodes.flatMap(getCodes))].sort().map((code) => [code, (episode) => getCodes(episode).includes(code)]),
];

/** An unknown value sorts last in both directions. */
function compareEpisodes(first, second) {
  const [a, b] = [first, second].map((episode) =>
    view.sortKey === "problems" ? episode.problems.length : episode[view.sortKey],
  );
  if (a === null || b === null) return (a === null) - (b === null);
  return view.direction * (typeof a === "string" ? collator.compare(a, b) : a - b);
}

function updateMatches() {
  const query = getElement("search").value.trim().toLowerCase();
  const [, matchesFilter] = filters[getElement("filter").selectedIndex];
  const matchesQuery = ({ name, instruction }) => `${name}\n${instruction}`.toLowerCase().includes(query);
  view.matches = episodes.filter((episode) => matchesFilter(episode) && matchesQuery(episode)).sort(compareEpisodes);
  view.pageIndex = 0;
  renderTable();
}

function setDropped(selectedEpisodes, isDropped) {
  for (const episode of selectedEpisodes) {
    if (isDropped && episode.selector !== null) droppedEpisodes.add(episode);
    else droppedEpisodes.delete(episode);
  }
  renderSelection();
}

function createDetails(summary, content) {
  return createElement("details", {}, createElement("summary", {}, summary), content);
}

function createRow(episode) {
  const { name, thumbnail, problems, selector } = episode;
  const checkbox = createElement("input", {
    type: "checkbox",
    ariaLabel: `Drop ${name}`,
    checked: droppedEpisodes.has(episode),
    disabled: selector === null,
    title: selector === null ? "No config entry matches only this episode. Rename its file." : "",
    onchange: () => setDropped([episode], checkbox.checked),
  });
  const command = createElement("code", {}, `${dataset.command} --episode=${episode.argument}`);
  const contents = {
    drop: createElement("label", {}, checkbox),
    thumbnail: thumbnail ? createElement("img", { src: `data:image/webp;base64,${thumbnail}`, alt: "" }) : "",
    name: createDetails(createElement("bdi", {}, name), createElement("p", { className: "hint" }, "To play it:", command)),
    instruction: createElement("bdi", {}, episode.instruction),
    frames: episode.frames ?? "",
    seconds: episode.seconds?.toFixed(1) ?? "",
    idle_frames: episode.idle_frames || "",
    success: { true: "yes", false: "no", null: "" }[episode.success],
    problems: problems.length
      ? createDetails(getCodes(episode).join(", "), createElement("ul", {}, ...problems.map(createProblemItem)))
      : "",
  };
  const cells = Object.entries(contents).map(([className, content]) => {
    const cell = createElement("td", { className }, content);
    if (typeof content !== "object" && content !== "") cell.dataset.label = COLUMNS[className];
    return cell;
  });
  return createElement("tr", {}, ...cells);
}

function renderTable() {
  const { matches, pageIndex, sortKey, direction } = view;
  const start = pageIndex * PAGE_SIZE;
  const end = Math.min(matches.length, start + PAGE_SIZE);
  getElement("rows").replaceChildren(...matches.slice(start, end).map(createRow));
  getElement("empty").hidden = matches.length > 0;
  const [first, last, total] = [Math.min(start + 1, end), end, matches.length].map((count) => count.toLocaleString("en"));
  getElement("page").textContent = `${first}–${last} of ${total}`;
  // A disabled button would lose the focus.
  getElement("previous").ariaDisabled = start === 0;
  getElement("next").ariaDisabled = end === matches.length;
  getElement("drop-matches").textContent = `Drop ${matches.length === episodes.length ? "all" : total + " matching"}`;
  for (const header of getElement("columns").children) {
    header.ariaSort = header.className === sortKey ? (direction > 0 ? "ascending" : "descending") : null;
  }
}

function renderSelection() {
  const selectors = episodes.filter((episode) => droppedEpisodes.has(episode)).map(({ selector }) => selector);
  const suffix = selectors.length === episodes.length ? ". None would remain." : "";
  getElement("selection").textContent = selectors.length
    ? `${formatCount(selectors.length, "episode")} to drop${suffix}`
    : "Select episodes to drop.";
  getElement("config").value = `exclude = [${[...dataset.existingSelectors, ...selectors].join(", ")}]`;
  getElement("output").hidden = getElement("config-hint").hidden = !selectors.length;
  getElement("copy").textContent = "Copy";
}

function changePage(offset) {
  const pageIndex = view.pageIndex + offset;
  if (pageIndex < 0 || pageIndex * PAGE_SIZE >= view.matches.length) return;
  view.pageIndex = pageIndex;
  renderTable();
  scrollTo(0, 0);
}

function renderHeader() {
  const { format, frames, cameras, failed, excluded } = dataset.summary;
  getElement("title").textContent = dataset.title;
  getElement("caption").textContent = [
    formatCount(episodes.length, "episode"),
    formatCount(frames, "frame"),
    format,
    `cameras: ${cameras.join(", ") || "none"}`,
    failed && `${failed} failed and not listed`,
    excluded && `${excluded} already excluded`,
  ].filter(Boolean).join(" · ");
  const panel = getElement("dataset-problems");
  panel.hidden = !dataset.problems.length && !dataset.fixes.length;
  const counts = [formatCount(dataset.problems.length, "problem"), formatCount(dataset.fixes.length, "suggested setting")];
  panel.querySelector("summary").textContent = `Whole dataset: ${counts.join(", ")}`;
  panel.querySelector("ul").append(...dataset.problems.map(createProblemItem));
  getElement("fixes").textContent = dataset.fixes.join("\n");
  getElement("fixes-hint").hidden = !dataset.fixes.length;
  getElement("filter").append(...filters.map(([label]) => new Option(label)));
  for (const [key, label] of Object.entries(COLUMNS)) {
    const onclick = () => {
      view.direction = view.sortKey === key ? -view.direction : key === "problems" ? -1 : 1;
      view.sortKey = key;
      updateMatches();
    };
    const button = createElement("button", { onclick }, label);
    getElement("columns").append(createElement("th", { scope: "col", className: key }, button));
  }
}

for (const [id, handler] of Object.entries({
  previous: () => changePage(-1),
  next: () => changePage(1),
  "drop-matches": () => {
    setDropped(view.matches, true);
    renderTable();
  },
  "keep-all": () => {
    setDropped(episodes, false);
    updateMatches();
  },
  copy: () => {
    getElement("config").select();
    // navigator.clipboard does not exist on a page that is served over plain HTTP.
    if (document.execCommand("copy")) getElement("copy").textContent = "Copied";
  },
})) {
  getElement(id).addEventListener("click", handler);
}
for (const id of ["search", "filter"]) getElement(id).addEventListener("input", updateMatches);
document.documentElement.classList.toggle("dark", matchMedia("(prefers-color-scheme: dark)").matches);
renderHeader();
renderSelection();
updateMatches();
