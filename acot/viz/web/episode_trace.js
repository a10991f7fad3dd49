// The episode trace that page.py serialized.

function decodeBase64(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return bytes;
}

/** An array from page.py's _quantize_array. All axes except the last are flattened into rows. */
class QuantizedArray {
  constructor({ shape, offset, scale, quantized }) {
    Object.assign(this, { shape, offset, scale, quantized: new Uint16Array(decodeBase64(quantized).buffer) });
  }

  getValue(row, column) {
    return this.offset[column] + this.scale[column] * this.quantized[row * this.offset.length + column];
  }

  getPoint(row) {
    return [this.getValue(row, 0), this.getValue(row, 1), this.getValue(row, 2)];
  }
}

const WITHOUT_PLANS = {
  planFrames: [], embeddedPlans: [], prefixLengths: [], worstPlans: [], alarms: [], modifiedMask: "", threshold: null,
};
const trace = {
  ...WITHOUT_PLANS,
  ...JSON.parse(getElement("trace").textContent, (_, value) => (value?.quantized ? new QuantizedArray(value) : value)),
};
const DEFAULT_FPS = 10;
const hasPlans = trace.planFrames.length > 0;
const lastFrame = trace.executed.shape[0] - 1;
const longHorizon = trace.references ?? trace.chunks;
const sampleCount = hasPlans ? longHorizon.samples.shape[1] : 0;
// In frames. Without plans, it only sets the width of the time window.
const horizon = hasPlans
  ? Math.max(longHorizon.steps.at(-1), trace.chunks.steps.at(-1), 4)
  : Math.ceil(3 * (trace.fps ?? DEFAULT_FPS));
// [first frame, last frame] of each problem that has a location
const problemIntervals = trace.problems
  .filter(({ frame }) => frame !== null)
  .map(({ frame, last_frame }) => [frame, last_frame ?? frame].map((bound) => Math.min(bound, lastFrame)))
  .sort(([first], [second]) => first - second);
const embeddedPlanFrames = trace.embeddedPlans.map((planIndex) => trace.planFrames[planIndex]);
const instructionFrames = trace.instructionChanges.map(([frame]) => frame);
const modifiedBits = decodeBase64(trace.modifiedMask);
const modifiedFrames = range(lastFrame + 1).filter((frame) =>
  trace.dimensions.some((_, dimensionIndex) => isModified(frame, dimensionIndex)),
);

/** Whether the executed command differs from every plan in this dimension. */
function isModified(frame, dimensionIndex) {
  const bit = frame * trace.dimensions.length + dimensionIndex;
  return (modifiedBits[bit >> 3] >> (bit & 7)) & 1;
}

/** The index of the last element of the sorted `frames` that is at most `frame`, or -1. */
function findFloorIndex(frames, frame) {
  let [low, high] = [0, frames.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (frames[middle] <= frame) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

/** The latest embedded plan at `frame`, or null. `getRows` gives a sample's rows in a QuantizedArray. */
function getPlan(frame) {
  const index = findFloorIndex(embeddedPlanFrames, frame);
  if (index < 0) return null;
  const getRows = ({ samples: { shape } }, sample = 0) =>
    range(shape[2]).map((timestep) => (index * shape[1] + sample) * shape[2] + timestep);
  const peaks = trace.actionStd.map((std, dimensionIndex) => {
    const error = trace.peakErrors.getValue(index, dimensionIndex);
    const step = Math.round(trace.peakSteps.getValue(index, dimensionIndex));
    return { dimensionIndex, error, normalizedError: error / std, frame: embeddedPlanFrames[index] + step };
  });
  return {
    peaks, // By dimension, the largest distance from the executed actions
    worstPeak: peaks.reduce((worst, peak) => (peak.normalizedError > worst.normalizedError ? peak : worst)),
    index: trace.embeddedPlans[index],
    frame: embeddedPlanFrames[index],
    prefixLength: trace.prefixLengths[index],
    getRows,
  };
}

const getInstruction = (frame) => trace.instructionChanges[findFloorIndex(instructionFrames, frame)][1];

function formatDuration(stepCount) {
  if (!trace.fps) return `${stepCount} step${stepCount === 1 ? "" : "s"}`;
  return `${(stepCount / trace.fps).toFixed(trace.fps > 10 ? 2 : 1)} s`;
}

const formatTime = (frame) => (trace.fps ? formatDuration(frame) : `step ${frame}`);

/** Fixed-point notation with a Unicode minus sign, and without a negative zero. */
function formatNumber(value, digitCount) {
  const text = Math.abs(value).toFixed(clamp(digitCount, 0, 10));
  return value < 0 && Number(text) ? `−${text}` : text;
}

/** The mutable UI state. */
const view = { frame: 0, isFullEpisode: !hasPlans, hoverFrame: null };
