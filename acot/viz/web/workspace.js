// The end-effector paths in 3D, with an orthographic orbit camera. The z axis points up.

const DEFAULT_ORBIT = { azimuth: -0.6, elevation: 0.45, zoom: 1 };
const ORBIT_STEP = 0.15; // Radians per key press
const CONTEXT_HORIZON_COUNT = 5; // The executed path is drawn for this many horizons around the current frame.

class WorkspaceView {
  constructor() {
    const canvas = getElement("workspace").querySelector("canvas");
    this.plot = new Plot(canvas);
    this.orbit = { ...DEFAULT_ORBIT };
    this.fitBounds();
    const { unit, note } = trace.workspace;
    const spacing = `${Number(this.gridSpacing.toPrecision(1))} ${unit || "action units"}`;
    getElement("workspace-note").textContent = `Drag or use the arrow keys to orbit. Grid spacing: ${spacing}. ${note}`;

    const updateOrbit = (changes) => {
      Object.assign(this.orbit, changes);
      requestRedraw();
    };
    const zoomBy = (factor) => updateOrbit({ zoom: clamp(this.orbit.zoom * factor, 0.3, 30) });
    const orbitFrom = ({ azimuth, elevation }, right, down) =>
      updateOrbit({ azimuth: azimuth - right, elevation: clamp(elevation + down, -0.3, Math.PI / 2) });
    const keyHandlers = {
      ArrowLeft: () => orbitFrom(this.orbit, -ORBIT_STEP, 0),
      ArrowRight: () => orbitFrom(this.orbit, ORBIT_STEP, 0),
      ArrowUp: () => orbitFrom(this.orbit, 0, -ORBIT_STEP),
      ArrowDown: () => orbitFrom(this.orbit, 0, ORBIT_STEP),
      "+": () => zoomBy(1.4),
      "-": () => zoomBy(1 / 1.4),
    };
    canvas.addEventListener("keydown", (event) => {
      if (!keyHandlers[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      event.stopPropagation();
      keyHandlers[event.key]();
    });
    // A drag does not take the focus, so that the arrow keys still step through the frames.
    canvas.addEventListener("mousedown", (event) => event.preventDefault());
    let dragStart = null;
    canvas.addEventListener("pointerdown", (event) => {
      canvas.setPointerCapture(event.pointerId);
      dragStart = { x: event.clientX, y: event.clientY, ...this.orbit };
    });
    canvas.addEventListener("pointermove", (event) => {
      if (!canvas.hasPointerCapture(event.pointerId)) return;
      orbitFrom(dragStart, (event.clientX - dragStart.x) / 120, (event.clientY - dragStart.y) / 120);
    });
    canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      zoomBy(event.deltaY < 0 ? 1.1 : 1 / 1.1);
    });
    getElement("zoom-in").addEventListener("click", keyHandlers["+"]);
    getElement("zoom-out").addEventListener("click", keyHandlers["-"]);
    getElement("zoom-reset").addEventListener("click", () => updateOrbit(DEFAULT_ORBIT));
  }

  /** Fit the view to the executed paths and the arms. An arm's base is at z = 0. */
  fitBounds() {
    const { executedPaths, linkPositions } = trace.workspace;
    const arrays = linkPositions ? [...executedPaths, linkPositions] : executedPaths;
    const bounds = range(3).map((axis) => {
      const values = arrays.flatMap(({ offset, scale }) => [offset[axis], offset[axis] + 65535 * scale[axis]]);
      return [Math.min(...values), Math.max(...values)];
    });
    if (linkPositions) bounds[2][0] = Math.min(0, bounds[2][0]);
    this.center = bounds.map(([low, high]) => (low + high) / 2);
    const diagonal = Math.hypot(...bounds.map(([low, high]) => high - low));
    this.radius = Math.max(diagonal / 2, linkPositions ? 0.17 : 0) || 1;
    this.floorZ = linkPositions ? 0 : bounds[2][0] - 0.05 * this.radius;
    this.gridSpacing = computeTickStep(this.radius / 4);
  }

  /** Zooming in moves the view's center toward the end effectors, so that they stay visible. */
  createProjection() {
    const { azimuth, elevation, zoom } = this.orbit;
    const { width, height } = this.plot;
    const positions = trace.workspace.executedPaths.map((path) => path.getPoint(view.frame));
    const center = this.center.map((coordinate, axis) => {
      const target = positions.reduce((sum, position) => sum + position[axis], 0) / positions.length;
      return target + (coordinate - target) / Math.max(1, zoom);
    });
    const scale = (zoom * Math.min(width, height)) / (2.1 * this.radius);
    const [cosAzimuth, sinAzimuth] = [Math.cos(azimuth), Math.sin(azimuth)];
    const [cosElevation, sinElevation] = [Math.cos(elevation), Math.sin(elevation)];
    return (point) => {
      const [x, y, z] = [point[0] - center[0], point[1] - center[1], point[2] - center[2]];
      const right = y * cosAzimuth - x * sinAzimuth;
      const up = z * cosElevation - (x * cosAzimuth + y * sinAzimuth) * sinElevation;
      return [width / 2 + scale * right, height / 2 - scale * up];
    };
  }

  draw(plan) {
    const { plot } = this;
    if (!plot.clear()) return;
    const project = this.createProjection();
    const projectToFloor = ([x, y]) => project([x, y, this.floorZ]);
    this.drawFloor(projectToFloor);
    trace.workspace.executedPaths.forEach((_, armIndex) => this.drawArm(armIndex, project));
    trace.workspace.executedPaths.forEach((executedPath, armIndex) => {
      const projectExecuted = (first, last) =>
        range(last - first + 1).map((offset) => project(executedPath.getPoint(first + offset)));
      const margin = CONTEXT_HORIZON_COUNT * (horizon + 1);
      const contextPath = projectExecuted(Math.max(0, view.frame - margin), Math.min(lastFrame, view.frame + margin));
      plot.drawLine(contextPath, colors.foreground, 1, { alpha: 0.16 });
      const position = executedPath.getPoint(view.frame);
      plot.drawLine([project(position), projectToFloor(position)], colors.muted, 1, { dash: [2, 3] });
      plot.drawMarkers([projectToFloor(position)], colors.muted, 2.5, 0.6);
      if (plan) {
        const getPath = (predictions, sample) =>
          plan.getRows(predictions, sample).map((row) => predictions.paths[armIndex].getPoint(row));
        plot.drawLine(getPath(longHorizon, 0).map(projectToFloor), colors.muted, 2, { alpha: 0.22 });
        for (let sample = 1; sample < sampleCount; sample++) {
          plot.drawLine(getPath(longHorizon, sample).map(project), colors.sampleRange, 1.2, { alpha: 0.3 });
        }
        plot.drawChunk(getPath(trace.chunks).map(project), plan.prefixLength, 4);
        const endFrame = Math.min(lastFrame, Math.max(view.frame, plan.frame + longHorizon.steps.at(-1)));
        plot.drawLine(projectExecuted(plan.frame, endFrame), colors.foreground, 1.5);
        if (trace.references) {
          const reference = getPath(trace.references).map(project);
          plot.drawLine(reference, colors.reference, 1.2);
          plot.drawMarkers(reference, colors.reference, 3);
        }
      }
      plot.drawMarkers([project(position)], colors.card, 5.5);
      plot.drawMarkers([project(position)], colors.foreground, 4);
    });
    this.drawAxes(project);
  }

  drawFloor(projectToFloor) {
    const { center, gridSpacing } = this;
    const baseDistance = trace.workspace.linkPositions ? Math.hypot(center[0], center[1]) + gridSpacing / 2 : 0;
    const extent = Math.ceil(Math.max(1.4 * this.radius, baseDistance) / gridSpacing); // In grid cells
    const [x, y] = center.map((coordinate) => Math.round(coordinate / gridSpacing));
    const projectCell = ([dx, dy]) => projectToFloor([(x + dx) * gridSpacing, (y + dy) * gridSpacing]);
    for (let offset = -extent; offset <= extent; offset++) {
      this.plot.drawLine([[offset, -extent], [offset, extent]].map(projectCell), colors.border);
      this.plot.drawLine([[-extent, offset], [extent, offset]].map(projectCell), colors.border);
    }
  }

  drawArm(armIndex, project) {
    const { linkPositions } = trace.workspace;
    if (!linkPositions) return;
    const [, armCount, pointCount] = linkPositions.shape;
    const firstRow = (view.frame * armCount + armIndex) * pointCount;
    const points = range(pointCount).map((index) => project(linkPositions.getPoint(firstRow + index)));
    this.plot.drawLine(points.slice(0, -1), colors.measured, 9, { alpha: 0.4 });
    this.plot.drawLine(points.slice(-2), colors.measured, 4, { alpha: 0.4 });
    this.plot.drawMarkers(points.slice(0, -1), colors.measured, 3);
  }

  drawAxes(project) {
    const [originX, originY] = project([0, 0, 0]);
    const directions = [[1, 0, 0], [0, 1, 0], [0, 0, 1]].map(project).map(([x, y]) => [x - originX, y - originY]);
    const length = Math.hypot(directions[0][0], directions[1][0]);
    directions.forEach(([dx, dy], axis) => {
      const getPoint = (pixels) => [26 + (pixels * dx) / length, this.plot.height - 22 + (pixels * dy) / length];
      this.plot.drawLine([getPoint(0), getPoint(15)], colors.muted);
      this.plot.drawText("xyz"[axis], ...getPoint(21), "center");
    });
  }
}
