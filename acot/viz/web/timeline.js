// Over the full episode: the error and the monitor score of each plan, or the problems of a recording.

class Timeline {
  constructor() {
    const canvas = getElement("timeline").firstElementChild;
    this.plot = new Plot(canvas);
    // The tracks depend only on the size and the theme, so they are cached in an offscreen canvas.
    this.cachedTracks = createElement("canvas");
    addHoverListener(canvas, (event) => this.handleHover(event));
    canvas.addEventListener("pointerdown", (event) => {
      canvas.setPointerCapture(event.pointerId);
      const isUnderPointer = (planIndex) => Math.abs(this.scaleX(trace.planFrames[planIndex]) - event.offsetX) < 8;
      const clickedPlan = event.offsetY < 18 ? trace.worstPlans.find(isUnderPointer) : undefined;
      seekToFrame(trace.planFrames[clickedPlan] ?? this.getPointerFrame(event));
    });
    canvas.addEventListener("pointermove", (event) => {
      if (canvas.hasPointerCapture(event.pointerId)) seekToFrame(this.getPointerFrame(event));
    });
  }

  getPointerFrame(event) {
    const frame = createLinearScale(this.left, this.right, 0, lastFrame)(event.offsetX);
    return clamp(Math.round(frame), 0, lastFrame);
  }

  handleHover(event) {
    const frame = this.getPointerFrame(event);
    const [planIndex, lines] = [findFloorIndex(trace.planFrames, frame), []];
    if (planIndex >= 0) {
      const formatError = (predictions) => `${formatNumber(predictions.errors[planIndex], 2)} σ`;
      if (trace.references) lines.push(["reference", "Reference error", formatError(trace.references)]);
      lines.push(["chunk", "Chunk error", formatError(trace.chunks)]);
      const label = trace.alarms[planIndex] ? "Monitor: alarm" : "Monitor";
      lines.push(["monitor", label, formatNumber(trace.scores[planIndex], 3)]);
    }
    if (trace.threshold !== null) lines.push(["", "Threshold", formatNumber(trace.threshold, 3)]);
    if (modifiedFrames.includes(frame)) lines.push(["modified", "The command differs from the plan"]);
    if (trace.instructionChanges.length > 1) lines.push(["", getInstruction(frame).slice(0, 200)]);
    const planTime = planIndex < 0 ? "" : `, plan from ${formatTime(trace.planFrames[planIndex])}`;
    showTooltip(event, formatTime(frame) + planTime, lines);
    return frame;
  }

  draw() {
    const { plot, cachedTracks } = this;
    if (!plot.clear()) return;
    const cacheKey = [plot.width, plot.height, devicePixelRatio, colors.foreground].join();
    if (cacheKey === this.cacheKey) {
      const [width, height] = [cachedTracks.width / devicePixelRatio, cachedTracks.height / devicePixelRatio];
      plot.context.globalAlpha = 1;
      plot.context.drawImage(cachedTracks, 0, 0, width, height);
    } else {
      this.cacheKey = cacheKey;
      this.drawTracks();
      Object.assign(cachedTracks, { width: plot.canvas.width, height: plot.canvas.height });
      cachedTracks.getContext("2d").drawImage(plot.canvas, 0, 0);
    }
    const drawCursor = (frame, ...style) =>
      plot.drawLine([16, plot.height - 14].map((y) => [this.scaleX(frame), y]), ...style);
    if (view.hoverFrame !== null && view.hoverFrame <= lastFrame) {
      drawCursor(view.hoverFrame, colors.muted, 1, { dash: [3, 3] });
    }
    drawCursor(view.frame, colors.foreground, 1.5);
  }

  drawTracks() {
    const { plot } = this;
    this.left = parseFloat(getComputedStyle(plot.canvas).getPropertyValue("--axis-width"));
    this.right = plot.width - 8;
    const scaleX = (this.scaleX = createLinearScale(0, lastFrame, this.left, this.right));
    const [top, bottom] = [17, plot.height - 14];

    plot.drawTimeAxis(0, lastFrame, scaleX);
    if (hasPlans) {
      this.drawPlanTracks(top, bottom);
    } else {
      plot.fillRect(this.left, top, this.right, bottom, colors.shade);
      plot.drawText("Problems", this.left - 3, (top + bottom) / 2, "right", colors.foreground);
      plot.drawProblems(scaleX, top, bottom, 0.5);
    }
    for (const x of instructionFrames.slice(1).map(scaleX)) {
      plot.drawLine([[x, top], [x, bottom]], colors.muted, 1, { dash: [1, 3] });
    }
  }

  drawPlanTracks(top, bottom) {
    const { plot, scaleX } = this;
    const middle = top + 0.54 * (bottom - top);
    const errors = [[trace.chunks.errors, colors.chunk]];
    if (trace.references) errors.push([trace.references.errors, colors.reference]);
    this.drawTrack("Error, σ", top, middle - 2, errors);
    const scaleY = this.drawTrack("Monitor", middle + 2, bottom, [[trace.scores, colors.monitor]], trace.threshold ?? 0);
    if (trace.threshold !== null) {
      const y = scaleY(trace.threshold);
      plot.drawLine([[this.left, y], [this.right, y]], colors.alarm, 1, { dash: [4, 3] });
    }
    trace.planFrames.forEach((frame, planIndex) => {
      const right = Math.max(scaleX(trace.planFrames[planIndex + 1] ?? lastFrame), scaleX(frame) + 1.5);
      if (trace.alarms[planIndex]) plot.fillRect(scaleX(frame), middle + 2, right, bottom, colors.alarm, 0.25);
    });
    for (const x of modifiedFrames.map(scaleX)) plot.fillRect(x - 1, middle - 6, x + 1, middle - 2, colors.alarm);
    [...trace.worstPlans.entries()].reverse().forEach(([rank, planIndex]) => {
      const x = scaleX(trace.planFrames[planIndex]);
      plot.drawMarkers([[x, 8]], colors.foreground, 7.5);
      plot.drawText(rank + 1, x, 8.5, "center", colors.card);
    });
  }

  /** Draw `curves`, each [one value per plan, color], as step functions. Returns the y scale. */
  drawTrack(name, top, bottom, curves, minUpperLimit = 0) {
    const { plot, scaleX } = this;
    const allValues = curves.flatMap(([values]) => values);
    const upperLimit = allValues.reduce((max, value) => Math.max(max, value), minUpperLimit) || 1;
    const scaleY = createLinearScale(0, upperLimit, bottom, top + 4);
    plot.fillRect(this.left, top, this.right, bottom, colors.shade);
    plot.drawText(Number(upperLimit.toPrecision(2)), this.left - 5, top + 5, "right");
    plot.drawText(name, this.left - 5, (top + bottom) / 2 + 5, "right", colors.foreground);
    for (const [values, color] of curves) {
      const points = trace.planFrames.flatMap((start, index) =>
        [start, trace.planFrames[index + 1] ?? lastFrame].map((frame) => [scaleX(frame), scaleY(values[index])]),
      );
      plot.fillPolygon([[points[0][0], bottom], ...points, [this.right, bottom]], color, 0.1);
      plot.drawLine(points, color, trace.planFrames.length > plot.width / 4 ? 1 : 1.5);
    }
    return scaleY;
  }
}
