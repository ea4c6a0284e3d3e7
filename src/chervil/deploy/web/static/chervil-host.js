// Operators that sort, search or sample, and so have no kernel. Each takes tensors and attributes, and returns tensors.

import { sizeOf } from "./chervil-tensors.js";

const positions = (length) => Array.from({ length }, (_, position) => position);
const indices = (numbers, shape) => [{ data: BigInt64Array.from(numbers, BigInt), shape }];
/** NaN counts as the largest. */
const ascending = (a, b) => (a < b ? -1 : a > b ? 1 : (a !== a) - (b !== b));

/** Positions along the last axis. Ties keep their order. */
function topK([x, k], { largest }) {
  const [rows, length, count] = [x.shape.slice(0, -1), x.shape.at(-1), Number(k.data[0])];
  const found = positions(sizeOf(rows)).flatMap((row) => {
    const values = x.data.subarray(row * length, (row + 1) * length);
    const order = positions(length).sort((a, b) => (largest ? -1 : 1) * ascending(values[a], values[b]));
    return order.slice(0, count);
  });
  return indices(found, [...rows, count]);
}

/** A row (batch, class, box) for each box that is kept. */
function nonMaxSuppression([boxes, scores, maxBoxes, overlap, minScore], { centred }, refuse) {
  const threshold = overlap.data[0];
  if (!(threshold >= 0 && threshold <= 1)) refuse(`the threshold of overlap must be from 0 to 1, not ${threshold}`);
  // An overlap that is just the threshold must come out as it does in the boxes' own precision.
  const round = boxes.data instanceof Float32Array ? Math.fround : Number;
  const spans = (box) =>
    [0, 1].map((axis) => {
      const [a, b] = [boxes.data[4 * box + axis], boxes.data[4 * box + axis + 2]];
      return centred ? [round(a - b / 2), round(a + b / 2)] : [Math.min(a, b), Math.max(a, b)];
    });
  const area = ([[top, bottom], [left, right]]) => round(round(bottom - top) * round(right - left));
  const overlaps = (one, other) => {
    const shared = one.map(([start, end], axis) => {
      const low = Math.max(start, other[axis][0]);
      return [low, Math.max(low, Math.min(end, other[axis][1]))];
    });
    return round(area(shared) / round(round(area(one) + area(other)) - area(shared))) > threshold;
  };

  const [batches, classes, count] = scores.shape;
  const rows = [];
  for (const line of positions(batches * classes)) {
    const [batch, own, kept] = [Math.floor(line / classes), scores.data.subarray(line * count, (line + 1) * count), []];
    const candidates = positions(count).filter((box) => !minScore || own[box] > minScore.data[0]);
    for (const box of candidates.sort((a, b) => ascending(-own[a], -own[b]))) {
      if (kept.length >= maxBoxes.data[0]) break;
      const outline = spans(batch * count + box);
      if (kept.some((other) => overlaps(other, outline))) continue;
      kept.push(outline);
      rows.push(batch, line % classes, box);
    }
  }
  return indices(rows, [rows.length / 3, 3]);
}

/** Of rows that were kept in each class of each image: every image's best boxes and classes, and how many there are. */
function bestKept([rows, scores, total]) {
  const [[images, count, classes], limit] = [scores.shape, Number(total.data[0])];
  const found = positions(rows.shape[0]).map((row) => {
    const [line, , box] = Array.from(rows.data.subarray(3 * row, 3 * row + 3), Number);
    const [image, kind] = [Math.floor(line / classes), line % classes];
    return { image, kind, box, score: scores.data[(image * count + box) * classes + kind] };
  });
  const [chosen, counts] = [Array(2 * images * limit).fill(0), new Int32Array(images)];
  for (const { image, kind, box } of found.sort((a, b) => ascending(-a.score, -b.score))) {
    if (counts[image] === limit) continue;
    const place = image * limit + counts[image]++;
    [chosen[place], chosen[images * limit + place]] = [box, kind];
  }
  return [...indices(chosen, [2, images, limit]), { data: counts, shape: [images] }];
}

/** Numbers in [0, 1) with a float32's 24 bits, from a 64-bit linear congruential generator with Knuth's constants. */
function seeded(seed) {
  let [state] = new BigUint64Array(Float64Array.of(seed).buffer);
  state ^= state >> 32n; // a small seed has only high bits
  return () => {
    state = BigInt.asUintN(64, state * 6364136223846793005n + 1442695040888963407n);
    return Number(state >> 40n) / 2 ** 24;
  };
}

/** A seeded node's stream goes on from run to run. Its attributes stand for it. */
const streams = new WeakMap();

function random([sizes], attributes) {
  const { distribution, dtype, seed } = attributes;
  if (seed != null && !streams.has(attributes)) streams.set(attributes, seeded(seed));
  const uniform = streams.get(attributes) ?? (() => Math.floor(Math.random() * 2 ** 24) / 2 ** 24);
  const normal = () => Math.sqrt(-2 * Math.log(1 - uniform())) * Math.cos(2 * Math.PI * uniform());
  const [shape, Type] = [Array.from(sizes.data, Number), dtype === "float64" ? Float64Array : Float32Array];
  return [{ data: Type.from({ length: sizeOf(shape) }, distribution === "normal" ? normal : uniform), shape }];
}

export const FUNCTIONS = { top_k: topK, non_max_suppression: nonMaxSuppression, best_kept: bestKept, random };
