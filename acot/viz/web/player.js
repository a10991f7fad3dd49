// Playback, keyboard shortcuts, and the redraw after each change of `view`.

const alarmStartFrames = hasPlans
  ? trace.planFrames.filter((_, index) => trace.alarms[index] && !trace.alarms[index - 1])
  : problemIntervals.map(([first]) => first);
const worstFrames = trace.worstPlans.map((planIndex) => trace.planFrames[planIndex]);
let isRedrawPending = false;
let playback = null; // While playing: the fractional frame, and the timestamp of its last update

function requestRedraw() {
  if (!isRedrawPending) requestAnimationFrame(() => isRedrawPending && redraw());
  isRedrawPending = true;
}

function redraw() {
  isRedrawPending = false;
  const { frame } = view;
  const plan = getPlan(frame);
  updateTooltip?.();
  for (const panel of panels) panel.draw(plan);
  const instruction = getInstruction(frame) || "No instruction";
  if (getElement("instruction").textContent !== instruction) getElement("instruction").textContent = instruction;
  const { scrollHeight, clientHeight, classList } = getElement("instruction");
  getElement("expand").hidden = !classList.contains("expanded") && scrollHeight < clientHeight + 10;
  renderStatus(plan);
  const total = trace.fps ? `${formatTime(lastFrame)} · frame ${frame}` : lastFrame;
  getElement("clock").replaceChildren(formatTime(frame), createElement("span", { className: "wide" }, ` / ${total}`));
  Object.assign(getElement("slider"), { value: frame, ariaValueText: formatTime(frame) });
  getElement("plan").textContent = plan ? describePlan(plan) : hasPlans ? "No plan yet" : "";
  getElement("alarm").classList.toggle("active", Boolean(trace.alarms[findFloorIndex(trace.planFrames, frame)]));
  getElement("view-plan").ariaPressed = !view.isFullEpisode;
  getElement("view-episode").ariaPressed = view.isFullEpisode;
  worstButtons.forEach((button, rank) => (button.ariaPressed = plan?.frame === worstFrames[rank]));
}

function renderStatus(plan) {
  const planIndex = findFloorIndex(trace.planFrames, view.frame);
  const phrases = [];
  let peakText = "";
  if (plan) {
    const chart = charts[plan.worstPeak.dimensionIndex];
    peakText = `Max error: ${chart.dimension.name}, ${chart.formatPeak(plan.worstPeak)}`;
  }
  if (planIndex >= 0) {
    const formatError = ({ errors }) => `${formatNumber(errors[planIndex], 2)}\u00a0σ`;
    const referenceText = trace.references ? `reference ${formatError(trace.references)}, ` : "";
    phrases.push(`RMS error: ${referenceText}chunk ${formatError(trace.chunks)}`);
    phrases.push(`Monitor ${formatNumber(trace.scores[planIndex], 3)}${trace.alarms[planIndex] ? ", alarm" : ""}`);
  }
  if (trace.threshold !== null) phrases.push(`threshold ${formatNumber(trace.threshold, 3)} (dashed)`);
  if (!hasPlans) {
    const isCurrent = ({ frame, last_frame }) => frame !== null && frame <= view.frame && view.frame <= (last_frame ?? frame);
    const codes = new Set(trace.problems.filter(isCurrent).map(({ code }) => code));
    phrases.push(`Problems at this frame: ${[...codes].join(", ") || "none"}`);
  }
  getElement("status").ariaLive = playback ? "off" : "polite";
  for (const [id, text] of [["peak", peakText], ["scores", phrases.join(" · ")]]) {
    if (getElement(id).textContent !== text) getElement(id).textContent = text;
  }
}

function seekToWorstPlan(frame) {
  if (frame === undefined) return;
  seekToFrame(frame);
  charts[getPlan(frame).worstPeak.dimensionIndex].element.scrollIntoView({ block: "nearest" });
}

function toggleInstruction() {
  const isExpanded = getElement("instruction").classList.toggle("expanded");
  const textContent = isExpanded ? "Collapse the instruction" : "Show the full instruction";
  Object.assign(getElement("expand"), { textContent, ariaExpanded: isExpanded });
  requestRedraw();
}

function renderProblems() {
  for (const problem of trace.problems) {
    const item = getElement("problems").appendChild(createProblemItem(problem));
    if (problem.frame === null) continue;
    item.prepend(createElement("button", { onclick: () => seekToFrame(problem.frame) }, `Go to ${formatTime(problem.frame)}`));
  }
}

function describePlan({ index, frame, prefixLength }) {
  const phrases = [`Plan ${index + 1} of ${trace.planFrames.length}, from ${formatTime(frame)}`];
  if (prefixLength) phrases.push(`active after ${formatDuration(prefixLength)}`);
  return phrases.join(" · ");
}

function seekToFrame(frame) {
  if (frame === undefined) return;
  setPlaying(false);
  view.frame = clamp(frame, 0, lastFrame);
  requestRedraw();
}

function setPlaying(isPlaying) {
  getElement("play").classList.toggle("playing", isPlaying);
  getElement("play").ariaLabel = isPlaying ? "Pause" : "Play";
  playback = isPlaying ? { frame: view.frame < lastFrame ? view.frame : 0, time: null } : null;
  const state = playback;
  const advancePlayback = (time) => {
    if (playback !== state) return;
    // A hidden tab gets no animation frames, so the elapsed time is capped.
    const elapsedSeconds = Math.min(0.25, (time - (state.time ?? time)) / 1000);
    state.frame += elapsedSeconds * (trace.fps ?? DEFAULT_FPS) * getElement("speed").value;
    state.time = time;
    const frame = Math.min(lastFrame, Math.floor(state.frame));
    if (frame !== view.frame) {
      view.frame = frame;
      redraw();
    }
    if (frame === lastFrame) setPlaying(false);
    else requestAnimationFrame(advancePlayback);
  };
  if (isPlaying) requestAnimationFrame(advancePlayback);
}

function setDarkTheme(isDark) {
  document.documentElement.classList.toggle("dark", isDark);
  readThemeColors();
  requestRedraw();
}

function setFullEpisodeView(isFullEpisode) {
  view.isFullEpisode = isFullEpisode;
  requestRedraw();
}

const toggleTheme = () => setDarkTheme(!document.documentElement.classList.contains("dark"));
const seekToNextAlarm = () => seekToFrame(alarmStartFrames.find((frame) => frame > view.frame) ?? alarmStartFrames[0]);
const getPreviousPlanFrame = () => embeddedPlanFrames[findFloorIndex(embeddedPlanFrames, view.frame - 1)];
const getNextPlanFrame = () => embeddedPlanFrames[findFloorIndex(embeddedPlanFrames, view.frame) + 1];

const KEY_HANDLERS = {
  " ": () => setPlaying(!playback),
  arrowleft: (shiftKey) => seekToFrame(shiftKey ? getPreviousPlanFrame() : view.frame - 1),
  arrowright: (shiftKey) => seekToFrame(shiftKey ? getNextPlanFrame() : view.frame + 1),
  home: () => seekToFrame(0),
  end: () => seekToFrame(lastFrame),
  w: () => seekToWorstPlan(worstFrames[(worstFrames.indexOf(view.frame) + 1) % worstFrames.length]),
  ...Object.fromEntries(worstFrames.map((frame, rank) => [rank + 1, () => seekToWorstPlan(frame)])),
  a: seekToNextAlarm,
  z: () => setFullEpisodeView(!view.isFullEpisode),
  t: toggleTheme,
  "?": () => getElement("shortcuts").showModal(),
};

function renderLegend() {
  const formatHorizon = (predictions) => formatDuration(predictions.steps.at(-1) + 1);
  const prefixNote = trace.prefixLengths.some(Boolean) ? ", dashed during the inference delay" : "";
  const descriptions = {
    reference: trace.references && `coarse trajectory for the next ${formatHorizon(trace.references)}`,
    "sample-range": sampleCount > 1 && `of ${sampleCount} ${trace.references ? "references" : "chunks"}`,
    chunk: hasPlans && `actions for the next ${formatHorizon(trace.chunks)}${prefixNote}`,
    executed: trace.isRecorded ? "commands after the safety guards" : "recorded actions",
    measured: trace.dimensions.some((dimension) => dimension.measured) && "robot state",
    modified: modifiedFrames.length && "limited, blended or held",
  };
  for (const [name, description] of Object.entries(descriptions)) {
    getElement(`legend-${name}`).hidden = !description;
    getElement(`legend-${name}`).querySelector("span span").textContent = description;
  }
}

getElement("caption").textContent = [trace.caption, ...trace.notes].join(" ");
renderLegend();
renderProblems();
for (const element of document.querySelectorAll(".plans, #worst")) element.hidden = !hasPlans;
document.body.classList.toggle("without-plans", !hasPlans);
if (!hasPlans) getElement("view-plan").textContent = "Zoom";
getElement("slider").max = lastFrame;
getElement("cameras").hidden = !trace.cameras.length;
getElement("workspace").hidden = !trace.workspace;
getElement("alarm").hidden = !alarmStartFrames.length;
getElement("alarm").textContent = formatCount(alarmStartFrames.length, hasPlans ? "alarm" : "problem");
const worstButtons = worstFrames.map((frame, rank) => {
  const button = createElement("button", { title: `Key ${rank + 1}` }, `${rank + 1}`);
  button.append(createElement("span", { className: "wide" }, ` · ${formatTime(frame)}`));
  button.addEventListener("click", () => seekToWorstPlan(frame));
  return getElement("worst").appendChild(button);
});
const charts = createActionCharts();
const panels = [...charts, new Timeline()];
if (trace.workspace) panels.push(new WorkspaceView());
if (trace.cameras.length) panels.push(new CameraPanel());

getElement("slider").addEventListener("input", ({ target }) => seekToFrame(target.valueAsNumber));
for (const [id, handler] of Object.entries({
  play: KEY_HANDLERS[" "],
  alarm: seekToNextAlarm,
  theme: toggleTheme,
  expand: toggleInstruction,
  help: KEY_HANDLERS["?"],
  "view-plan": () => setFullEpisodeView(false),
  "view-episode": () => setFullEpisodeView(true),
})) {
  getElement(id).addEventListener("click", handler);
}
// Blur a clicked control, so that Space toggles playback instead of activating the control again.
document.addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());
let isPointerInput = false;
for (const type of ["pointerdown", "keydown"]) {
  getElement("speed").addEventListener(type, () => (isPointerInput = type === "pointerdown"));
}
getElement("speed").addEventListener("change", ({ target }) => isPointerInput && target.blur());
document.addEventListener("keydown", (event) => {
  const handler = KEY_HANDLERS[event.key.toLowerCase()];
  const isHandledByBrowser =
    event.target.matches(event.key === " " ? "button, select" : "select") || getElement("shortcuts").open;
  if (!handler || isHandledByBrowser || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  handler(event.shiftKey);
});
const darkSchemeQuery = matchMedia("(prefers-color-scheme: dark)");
darkSchemeQuery.addEventListener("change", () => setDarkTheme(darkSchemeQuery.matches));
setDarkTheme(darkSchemeQuery.matches);
redraw();
