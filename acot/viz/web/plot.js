// Canvas drawing primitives, axis ticks and the tooltip.

const colors = {};

function readThemeColors() {
  const style = getComputedStyle(document.documentElement);
  for (const name of "card border foreground muted shade reference chunk measured monitor alarm".split(" ")) {
    colors[name] = style.getPropertyValue(`--${name}`).trim();
  }
  colors.sampleRange = trace.references ? colors.reference : colors.chunk;
  document.documentElement.style.setProperty("--sample-range", colors.sampleRange);
}

/** A canvas with coordinates in CSS pixels. Points are [x, y]. */
class Plot {
  constructor(canvas) {
    Object.assign(this, { canvas, context: canvas.getContext("2d"), width: 0, height: 0 });
    new ResizeObserver(([{ contentRect }]) => {
      [this.width, this.height] = [contentRect.width, contentRect.height];
      requestRedraw();
    }).observe(canvas);
  }

  /** Returns false if the canvas has no area. */
  clear() {
    const { canvas, context } = this;
    const [width, height] = [this.width, this.height].map((size) => Math.round(size * devicePixelRatio));
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    context.clearRect(0, 0, this.width, this.height);
    Object.assign(context, { font: "10.5px system-ui, sans-serif", lineJoin: "round", textBaseline: "middle" });
    return width > 0 && height > 0;
  }

  drawLine(points, strokeStyle, lineWidth = 1, { alpha = 1, dash = [] } = {}) {
    this.createPath(points, { strokeStyle, lineWidth, globalAlpha: alpha, lineCap: dash.length ? "butt" : "round" });
    this.context.setLineDash(dash);
    this.context.stroke();
  }

  fillPolygon(points, fillStyle, globalAlpha = 1) {
    this.createPath(points, { fillStyle, globalAlpha });
    this.context.fill();
  }

  fillRect(left, top, right, bottom, fillStyle, globalAlpha = 1) {
    Object.assign(this.context, { fillStyle, globalAlpha }).fillRect(left, top, right - left, bottom - top);
  }

  drawMarkers(points, fillStyle, radius, globalAlpha = 1) {
    this.createPath([], { fillStyle, globalAlpha });
    for (const [x, y] of points) {
      this.context.moveTo(x + radius, y);
      this.context.arc(x, y, radius, 0, 2 * Math.PI);
    }
    this.context.fill();
  }

  drawText(text, x, y, textAlign = "left", fillStyle = colors.muted) {
    Object.assign(this.context, { textAlign, fillStyle, globalAlpha: 1 }).fillText(text, x, y);
  }

  createPath(points, style) {
    Object.assign(this.context, style).beginPath();
    for (const [x, y] of points) this.context.lineTo(x, y);
  }

  /** The first `prefixLength` timesteps are dashed, because the previous plan was still executing. */
  drawChunk(points, prefixLength, lineWidth) {
    this.drawLine(points.slice(0, prefixLength + 1), colors.chunk, lineWidth, { dash: [3, 3], alpha: 0.7 });
    this.drawLine(points.slice(prefixLength), colors.chunk, lineWidth);
    if (points.length === 1) this.drawMarkers(points, colors.chunk, lineWidth);
  }

  drawProblems(scaleX, top, bottom, alpha) {
    for (const [first, last] of problemIntervals) {
      this.fillRect(scaleX(first) - 1, top, scaleX(last) + 1, bottom, colors.alarm, alpha);
    }
  }

  /** Tick labels along the bottom edge, for the frames from `first` to `last`. */
  drawTimeAxis(first, last, scaleX) {
    const fps = trace.fps ?? 1;
    const tickCount = Math.min(this.width / 55, 14, trace.fps ? Infinity : last - first);
    for (const { value, label } of computeTicks(first / fps, last / fps, tickCount)) {
      const x = scaleX(value * fps);
      const text = trace.fps ? `${label} s` : label;
      if (value >= 0 && x < this.width - 3 * text.length) this.drawText(text, x, this.height - 6, "center");
    }
  }
}

const createLinearScale = (inputStart, inputEnd, outputStart, outputEnd) => (value) =>
  outputStart + ((value - inputStart) / (inputEnd - inputStart || 1)) * (outputEnd - outputStart);

/** The smallest of 1, 2 or 5 times a power of ten that is at least `minStep`. */
function computeTickStep(minStep) {
  const power = 10 ** Math.floor(Math.log10(minStep));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= minStep);
}

/** Approximately `targetCount` ticks in [low, high], and at least two. */
function computeTicks(low, high, targetCount) {
  const step = computeTickStep((high - low || 1) / Math.max(targetCount, 1));
  const first = Math.ceil(low / step);
  const tickCount = Math.floor(high / step) - first + 1;
  if (tickCount < 2 && targetCount < 8) return computeTicks(low, high, targetCount + 1);
  return range(Math.max(0, tickCount)).map((index) => {
    const value = (first + index) * step;
    return { value, label: formatNumber(value, -Math.floor(Math.log10(step) + 1e-9)) };
  });
}

/** [frame, value] from `first` to `last`, reduced to the minimum and the maximum of each pixel column. */
function downsampleSeries(first, last, pixelCount, getValue) {
  const stride = Math.ceil((last - first + 1) / pixelCount);
  const points = [];
  for (let start = first; start <= last; start += stride) {
    let [minFrame, maxFrame] = [start, start];
    for (let frame = start + 1; frame < start + stride && frame <= last; frame++) {
      if (getValue(frame) < getValue(minFrame)) minFrame = frame;
      if (getValue(frame) > getValue(maxFrame)) maxFrame = frame;
    }
    for (const frame of new Set([Math.min(minFrame, maxFrame), Math.max(minFrame, maxFrame)])) {
      points.push([frame, getValue(frame)]);
    }
  }
  return points;
}

/** Each of `lines` is [CSS class of the swatch, label, value]. */
function showTooltip(event, title, lines) {
  const tooltip = getElement("tooltip");
  const rows = lines.map(([className, ...texts]) =>
    createElement("div", {}, createElement("i", { className }), ...texts.map((text) => createElement("span", {}, text))),
  );
  tooltip.replaceChildren(createElement("strong", {}, title), ...rows);
  Object.assign(tooltip.style, { left: "0", top: "0" });
  tooltip.hidden = false;
  const computeOffset = (pointer, size, viewportSize) =>
    `${Math.max(4, pointer + size + 20 < viewportSize ? pointer + 14 : pointer - size - 14)}px`;
  const [width, height] = [tooltip.offsetWidth, tooltip.offsetHeight];
  tooltip.style.left = computeOffset(event.clientX, width, innerWidth);
  tooltip.style.top = computeOffset(event.clientY, height, innerHeight);
}

let updateTooltip = null; // While the tooltip is visible: recomputes it for the current `view`

function hideTooltip() {
  getElement("tooltip").hidden = true;
  updateTooltip = view.hoverFrame = null;
  requestRedraw();
}

/** `handleHover` takes a pointer's position, shows the tooltip and returns the frame under the pointer. */
function addHoverListener(canvas, handleHover) {
  for (const type of ["pointermove", "pointerdown"]) {
    canvas.addEventListener(type, ({ offsetX, clientX, clientY }) => {
      updateTooltip = () => (view.hoverFrame = handleHover({ offsetX, clientX, clientY }));
      requestRedraw();
    });
  }
  // After a tap, the tooltip stays until the next tap, key or scroll.
  canvas.addEventListener("pointerleave", ({ pointerType }) => pointerType === "touch" || hideTooltip());
}

for (const type of ["pointerdown", "pointercancel", "keydown", "wheel"]) {
  document.addEventListener(type, hideTooltip, { capture: true, passive: true });
}
