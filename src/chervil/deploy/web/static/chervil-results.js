// For the demo page: shows a run's outputs. Whatever comes from the model or from a file goes in only as text.

import { shown } from "./chervil-errors.js";
import { imageAxes, imageOf } from "./chervil-images.js";
import { elementType } from "./chervil-tensors.js";

const BACKGROUND = /^[^\p{L}\p{N}]*(background|bg|dummy|unlabell?ed|none|void|n\/a)?[^\p{L}\p{N}]*$/iu;
const MAX_CLASSES = 5;
const MAX_BOXES = 10;
const MIN_BOX_SCORE = 0.25;

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const digits = (x) => String(Number.isInteger(x) ? x : Number(x.toPrecision(4)));
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const rangeOf = (values) => [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b), values[0]));

export function element(tag, children = [], properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const warning = (text) => element("p", [text], { className: "error" });

function article(outputs, children) {
  const caption = outputs.map(({ name, dtype, shape }) => `${name}: ${dtype} ${shown(shape)}`).join("\n");
  return element("article", [...children, element("small", [caption])]);
}

function row(name, share, detail) {
  const bar = element("i");
  bar.style.setProperty("--share", percent(share));
  const figures = element("span", [element("small", [detail]), "\u2003", percent(share)]);
  return element("div", [element("span", [name]), figures, bar], { className: "score" });
}

/** Scores that are not yet probabilities go through a softmax. A byte's scale is unknown, so its range stands in. */
function probabilitiesOf({ values, dtype }) {
  const [{ low }, [min, max]] = [elementType(dtype), rangeOf(values)];
  if (low !== undefined) return values.map((x) => (x - Number(low)) / 255);
  if (min >= 0 && Math.abs(sum(values) - 1) < 0.01) return values;
  const exponentials = values.map((x) => Math.exp(x - max));
  const total = sum(exponentials);
  return exponentials.map((x) => x / total);
}

/** A spare first or last label is dropped if it stands for the background. */
function fitted(labels, classes) {
  if (labels.length === classes + 1 && BACKGROUND.test(labels[0])) return labels.slice(1);
  if (labels.length === classes + 1 && BACKGROUND.test(labels.at(-1))) return labels.slice(0, -1);
  return labels.length === classes ? labels : null;
}

function ranking(output, labels, areLabelsUsed) {
  const [{ values }, probabilities] = [output, probabilitiesOf(output)];
  const names = fitted(labels, values.length);
  const best = [...values.keys()].sort((a, b) => values[b] - values[a]).slice(0, MAX_CLASSES);
  const possible = best.filter((n, rank) => !rank || probabilities[n] !== 0); // the others tie
  const rows = possible.map((n) => row(names?.[n] || `Class ${n}`, probabilities[n], digits(values[n])));
  if (areLabelsUsed) return rows;
  if (labels.length) return [warning(`There are ${labels.length} labels for ${values.length} classes.`), ...rows];
  return [...rows, element("small", [`For names, drop a .txt file of ${values.length} lines.`])];
}

/** Each has a `box`, a `score` and perhaps a `kind`, and the best comes first. */
function detectionsOf(outputs) {
  const having = (role) => outputs.filter((x) => x.role === role).map((x) => x.values);
  const [[rows], [boxes], [count], columns] = ["detections", "boxes", "count", "column"].map(having);
  const isWhole = (values) => values.every(Number.isInteger);
  const scores = columns.find((values) => !isWhole(values)) ?? columns.at(-1);
  const kinds = columns.find((values) => values !== scores);
  const found = Array.from({ length: rows ? rows.length / 6 : boxes.length / 4 }, (_, n) =>
    rows
      ? { box: rows.slice(6 * n, 6 * n + 4), score: rows[6 * n + 4], kind: rows[6 * n + 5] }
      : { box: boxes.slice(4 * n, 4 * n + 4), score: scores[n], kind: kinds?.[n] },
  );
  return found.slice(0, count?.[0]).sort((a, b) => b.score - a.score);
}

/** Corners are x, y, or y, x where the channels come last, as in TensorFlow; in pixels, or as shares of the picture. */
function outlines(detections, { shape, axes }) {
  const arePixels = detections.some(({ box }) => Math.max(...box) > 2);
  const [width, height] = arePixels ? [shape[axes.column], shape[axes.row]] : [1, 1];
  return detections.map(({ box, name }) => {
    const [x0, y0, x1, y1] = axes.channel > axes.row ? [box[1], box[0], box[3], box[2]] : box;
    const edges = [y0 / height, 1 - x1 / width, 1 - y1 / height, x0 / width];
    const outline = element("b", [element("span", [name])], { className: edges[0] < 0.08 ? "high" : "" });
    outline.style.inset = edges.map((edge) => percent(Math.max(edge, 0))).join(" ");
    return outline;
  });
}

function detections(outputs, labels, picture) {
  const all = detectionsOf(outputs);
  if (!all.every(({ kind = 0, score }) => Number.isInteger(kind) && score >= 0 && score <= 1)) return null;
  const likely = all.filter(({ score }) => score >= MIN_BOX_SCORE);
  const name = (kind) => (kind === undefined ? "Object" : labels[kind] || `Class ${kind}`);
  const best = likely.slice(0, MAX_BOXES).map((x) => ({ ...x, name: name(x.kind) }));
  const unnamed = labels.length ? likely.find(({ kind }) => kind >= labels.length) : undefined;
  const rest = likely.length > best.length ? `; the best ${best.length} are shown` : "";
  const children = [
    ...(unnamed ? [warning(`There are ${labels.length} labels, but the model gives class ${unnamed.kind}.`)] : []),
    ...best.map((x) => row(x.name, x.score, "")),
    element("p", [`${likely.length} found with a score of ${100 * MIN_BOX_SCORE}% or more${rest}.`]),
  ];
  return { article: article(outputs, children), boxes: outlines(best, picture) };
}

function numbers({ values }) {
  const rest =
    values.length > 12 ? ` …\n${values.length} values, from ${rangeOf(values).map(digits).join(" to ")}` : "";
  return element("pre", [values.slice(0, 12).map(digits).join("  ") + rest || "No values"]);
}

/** The elements for outputs that are {name, dtype, role, data, shape}: `articles`, and `boxes` to lay over the picture. */
export function presented(tensors, labels, picture) {
  const outputs = tensors.map((x) => ({ ...x, values: Array.from(x.data, Number) }));
  const ofDetector = outputs.filter(({ role }) => ["detections", "boxes", "column", "count"].includes(role));
  const found = ofDetector.length ? detections(ofDetector, labels, picture) : null;
  const isRow = ({ role, values, shape }) => role === "classes" && values.length > 1 && shape.includes(values.length);
  const named = outputs.filter((x) => isRow(x) && fitted(labels, x.values.length));
  const others = outputs.filter((x) => !named.includes(x) && !(found && ofDetector.includes(x)));
  const contents = (x) => {
    if (isRow(x)) return ranking(x, labels, named.length > 0);
    const isImage = x.role === "picture" && imageAxes(x.shape);
    return [isImage ? imageOf(x.values, x.shape, rangeOf(x.values)) : numbers(x)];
  };
  const articles = [...named, ...others].map((x) => article([x], contents(x)));
  if (labels.length && !found && !outputs.some(isRow))
    articles.unshift(warning("The labels are not used, as no output is a row of scores or a list of boxes."));
  return { articles: found ? [found.article, ...articles] : articles, boxes: found?.boxes ?? [] };
}
