// One chart per action dimension.

/** The first and last visible frame. In the plan view, the window scrolls with the current frame. */
function getTimeWindow() {
  if (view.isFullEpisode) return [0, Math.max(1, lastFrame)];
  const first = Math.max(-0.04 * horizon, view.frame - 0.4 * horizon);
  return [first, first + 1.44 * horizon];
}

class ActionChart {
  constructor(dimension, index) {
    Object.assign(this, { dimension, index, valueLabel: createElement("span") });
    const sameUnitSpans = trace.dimensions
      .filter((candidate) => candidate === dimension || (dimension.unit && candidate.unit === dimension.unit))
      .map(({ limits: [low, high] }) => high - low);
    this.digitCount = 3 - Math.round(Math.log10(Math.max(...sameUnitSpans)));
    const canvas = createElement("canvas", { role: "img", ariaLabel: dimension.name });
    const name = createElement("strong", { title: dimension.name }, createElement("bdi", {}, dimension.name));
    const header = createElement("div", { className: "bar" }, name, this.valueLabel);
    const body = createElement("div", { className: "plot" }, canvas);
    this.valueList = createElement("div", { className: "values" });
    this.peakLabel = createElement("div", { className: "peak", hidden: !hasPlans });
    this.element = createElement("div", { className: "chart" }, header, this.valueList, this.peakLabel, body);
    getElement("charts").append(this.element);
    this.plot = new Plot(canvas);
    addHoverListener(canvas, (event) => this.handleHover(event));
    canvas.addEventListener("click", (event) => view.isFullEpisode && seekToFrame(this.getPointerFrame(event)));
  }

  formatValue(value) {
    return `${formatNumber(value, this.digitCount)} ${this.dimension.unit}`.trim();
  }

  formatPeak({ error, normalizedError, frame }) {
    const digitCount = error ? clamp(1 - Math.floor(Math.log10(error)), 0, this.digitCount + 1) : 0;
    const size = `${formatNumber(error, digitCount)} ${this.dimension.unit}`.trim();
    return `${size} at ${formatTime(frame)} (${formatNumber(normalizedError, 2)}\u00a0σ)`;
  }

  /** [frame, value] for each timestep of one sample. */
  getSeries(plan, predictions, sample = 0) {
    return plan
      .getRows(predictions, sample)
      .map((row, timestep) => [plan.frame + predictions.steps[timestep], predictions.samples.getValue(row, this.index)]);
  }

  /** [frame, min, max] over the samples, for each timestep. */
  getSampleRange(plan) {
    const samples = range(sampleCount).map((sample) => this.getSeries(plan, longHorizon, sample));
    return samples[0].map(([frame], timestep) => {
      const values = samples.map((series) => series[timestep][1]);
      return [frame, Math.min(...values), Math.max(...values)];
    });
  }

  getPointerFrame(event) {
    const [first, last] = getTimeWindow();
    const frame = createLinearScale(this.left, this.plot.width, first, last)(event.offsetX);
    return clamp(Math.round(frame), Math.max(0, Math.ceil(first)), Math.floor(last));
  }

  handleHover(event) {
    const [frame, plan, lines] = [this.getPointerFrame(event), getPlan(view.frame), []];
    // A strided prediction is not interpolated: the tooltip gives the nearest timestep and its time.
    const findNearest = (series) =>
      frame >= series[0][0] && frame <= series.at(-1)[0] &&
      series.reduce((best, point) => (Math.abs(point[0] - frame) < Math.abs(best[0] - frame) ? point : best));
    const addLine = (swatch, label, point) => {
      if (!point) return;
      const values = point.slice(1, -1).map((value) => formatNumber(value, this.digitCount));
      values.push(this.formatValue(point.at(-1)));
      lines.push([swatch, point[0] === frame ? label : `${label} at ${formatTime(point[0])}`, values.join(" to ")]);
    };
    if (plan) {
      if (trace.references) addLine("reference", "Reference", findNearest(this.getSeries(plan, trace.references)));
      if (sampleCount > 1) addLine("sample-range", "Sample range", findNearest(this.getSampleRange(plan)));
      const isPrefix = frame < plan.frame + plan.prefixLength;
      addLine("chunk", isPrefix ? "Chunk, not yet active" : "Chunk", findNearest(this.getSeries(plan, trace.chunks)));
    }
    if (frame <= lastFrame) {
      const { measured } = this.dimension;
      const label = isModified(frame, this.index) ? "Executed, modified" : "Executed";
      addLine("executed", label, [frame, trace.executed.getValue(frame, this.index)]);
      if (measured) addLine("measured", "Measured", [frame, measured.getValue(frame, 0)]);
    }
    showTooltip(event, `${this.dimension.name} at ${formatTime(frame)}`, lines);
    return frame;
  }

  /** The values at the current frame, as text. Between its strided timesteps, a reference is interpolated. */
  renderValues(plan, chunk, reference) {
    const { index, dimension: { measured } } = this;
    const formatSeries = (series) => {
      const nextIndex = series.findIndex(([frame]) => frame >= view.frame);
      const [previous, next] = [series[nextIndex - 1], series[nextIndex]];
      if (next?.[0] === view.frame) return formatNumber(next[1], this.digitCount);
      if (!previous) return "–";
      return `≈${formatNumber(createLinearScale(previous[0], next[0], previous[1], next[1])(view.frame), this.digitCount)}`;
    };
    const label = isModified(view.frame, index) ? "modified to" : "executed";
    this.valueLabel.textContent = `${label} ${this.formatValue(trace.executed.getValue(view.frame, index))}`;
    const texts = [
      hasPlans && `chunk ${formatSeries(chunk)}`,
      trace.references && `reference ${formatSeries(reference)}`,
      measured && `measured ${formatNumber(measured.getValue(view.frame, 0), this.digitCount)}`,
    ];
    this.valueList.replaceChildren(...texts.filter(Boolean).map((text) => createElement("span", {}, text)));
    this.peakLabel.textContent = `max error ${plan ? this.formatPeak(plan.peaks[index]) : "–"}`;
    this.element.classList.toggle("worst", plan?.worstPeak.dimensionIndex === index);
  }

  draw(plan) {
    const { plot, index, dimension: { limits, measured } } = this;
    const currentValue = trace.executed.getValue(view.frame, index);
    const chunk = plan ? this.getSeries(plan, trace.chunks) : [];
    const reference = plan && trace.references ? this.getSeries(plan, trace.references) : [];
    this.renderValues(plan, chunk, reference);
    if (!plot.clear()) return;

    // The y limits are fixed, unless the plan exceeds them.
    const plannedValues = [...chunk, ...reference].map(([, value]) => value);
    const margin = 0.03 * (limits[1] - limits[0]);
    const low = Math.min(limits[0], Math.min(...plannedValues) - margin);
    const high = Math.max(limits[1], Math.max(...plannedValues) + margin);
    const [first, last] = getTimeWindow();
    const [top, bottom] = [3, plot.height - 14];
    const ticks = computeTicks(low, high, clamp(bottom / 18, 3.5, 5));
    const left = (this.left = Math.max(32, ...ticks.map(({ label }) => 6.2 * label.length + 5)));
    const scaleX = createLinearScale(first, last, left, plot.width);
    const scaleY = createLinearScale(low, high, bottom, top);
    const toPixels = (series) => series.map(([frame, value]) => [scaleX(frame), scaleY(value)]);
    const drawCursor = (frame, ...style) => plot.drawLine([top, bottom].map((y) => [scaleX(frame), y]), ...style);

    plot.fillRect(Math.max(left, scaleX(0)), top, scaleX(view.frame), bottom, colors.shade);
    for (const { value, label } of ticks) {
      plot.drawLine([[left, scaleY(value)], [plot.width, scaleY(value)]], colors.border);
      plot.drawText(label, left - 5, Math.max(5, scaleY(value)), "right");
    }
    plot.drawTimeAxis(first, last, scaleX);

    plot.context.save();
    plot.createPath([[left, 0], [plot.width, 0], [plot.width, bottom], [left, bottom]], {});
    plot.context.clip();
    plot.drawProblems(scaleX, top, bottom, 0.12);
    if (plan && sampleCount > 1) {
      const sampleRange = this.getSampleRange(plan);
      const upperEdge = sampleRange.map(([frame, , max]) => [frame, max]).reverse();
      plot.fillPolygon(toPixels([...sampleRange, ...upperEdge]), colors.sampleRange, 0.22);
    }
    const [firstVisible, lastVisible] = [Math.max(0, Math.floor(first)), Math.min(lastFrame, Math.ceil(last))];
    const getVisiblePoints = (array, column) =>
      toPixels(downsampleSeries(firstVisible, lastVisible, plot.width - left, (frame) => array.getValue(frame, column)));
    if (measured) plot.drawLine(getVisiblePoints(measured, 0), colors.measured);
    plot.drawChunk(toPixels(chunk), plan?.prefixLength ?? 0, 3.5);
    plot.drawLine(getVisiblePoints(trace.executed, index), colors.foreground, 1.3);
    plot.drawLine(toPixels(reference), colors.reference, 1);
    plot.drawMarkers(toPixels(reference), colors.reference, view.isFullEpisode ? 1.8 : 2.5);
    for (let frame = firstVisible; frame <= lastVisible; frame++) {
      if (isModified(frame, index)) plot.fillRect(scaleX(frame) - 1, bottom - 5, scaleX(frame) + 1, bottom, colors.alarm);
    }
    if (plan?.worstPeak.dimensionIndex === index) {
      const { frame } = plan.worstPeak;
      const planned = (trace.references ? reference : chunk).find((point) => point[0] === frame);
      const gap = toPixels([planned, [frame, trace.executed.getValue(frame, index)]]);
      drawCursor(frame, colors.alarm, 1, { dash: [2, 2] });
      plot.drawLine(gap, colors.alarm, 2.5);
      plot.drawMarkers(gap, colors.alarm, 3);
    }
    drawCursor(view.frame, colors.foreground, 1, { alpha: 0.35 });
    if (view.hoverFrame !== null) drawCursor(view.hoverFrame, colors.muted, 1, { dash: [3, 3] });
    plot.drawMarkers(toPixels([[view.frame, currentValue]]), colors.foreground, 3);
    plot.context.restore();
  }
}

function createActionCharts() {
  const chartCount = trace.dimensions.length;
  const columnCount = chartCount <= 8 ? Math.min(chartCount, 2) : chartCount <= 12 ? 3 : 4;
  getElement("charts").style.setProperty("--columns", columnCount);
  return trace.dimensions.map((dimension, index) => new ActionChart(dimension, index));
}
