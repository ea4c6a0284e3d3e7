// The demo page. Whatever comes from the model or from a dropped file goes into it only as text.

import { shown } from "./chervil-errors.js";
import { SCALES, imageAxes, imageOf, tensorOf } from "./chervil-images.js";
import { elementType, sizeOf } from "./chervil-tensors.js";

const TITLES = { auto: "Best", webgpu: "WebGPU", wasm: "WebAssembly", webgl: "WebGL 2" };
const SAMPLE_SIZE = 16; // of a dynamic axis but the first
const MAX_RUNS = 6;
const TIMING_MILLISECONDS = 2000; // after which no further run is timed

const byId = (id) => document.getElementById(id);
const duration = (ms) => (ms < 1000 ? `${ms.toFixed(1)} ms` : `${(ms / 1000).toFixed(2)} s`);
const megabytes = (bytes) => `${(bytes / 1e6).toFixed(1)} MB`;
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const digits = (x) => String(Number.isInteger(x) ? x : Number(x.toPrecision(4)));

function element(tag, children = [], properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function say(text, className = "") {
  Object.assign(byId("status"), { textContent: text, className });
}

function sample({ dtype, shape: declared }) {
  const shape = declared.map((size, axis) => (typeof size === "number" ? size : axis ? SAMPLE_SIZE : 1));
  const value = elementType(dtype).width ? () => 1 : (_, position) => Math.sin(position + 1);
  return { data: Array.from({ length: sizeOf(shape) }, value), shape };
}

/** Scores that are not yet probabilities go through a softmax. A byte's scale is unknown, so its range stands in. */
function probabilitiesOf(values, [min, max], { low }) {
  if (low !== undefined) return values.map((x) => (x - Number(low)) / 255);
  if (min >= 0 && Math.abs(sum(values) - 1) < 0.01) return values;
  const exponentials = values.map((x) => Math.exp(x - max));
  const total = sum(exponentials);
  return exponentials.map((x) => x / total);
}

function ranking(values, probabilities, labels) {
  const best = [...values.keys()].sort((a, b) => values[b] - values[a]).slice(0, 5);
  return best.map((position) => {
    const share = `${(100 * probabilities[position]).toFixed(1)}%`;
    const name = labels.length === values.length ? labels[position] : `Class ${position}`;
    const bar = element("i");
    bar.style.setProperty("--share", share);
    const figures = element("span", [element("small", [digits(values[position])]), "\u2003", share]);
    return element("div", [element("span", [name]), figures, bar], { className: "score" });
  });
}

function result({ name, dtype }, { data, shape }, labels, isOfImage) {
  const values = Array.from(data, Number);
  const range = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b), values[0]));
  const title = element("h2", [name, element("small", [`${dtype} ${shown(shape)}`])]);
  if (isOfImage && /float|int8/.test(dtype) && values.length > 1 && shape.includes(values.length)) {
    const hint = labels.length === values.length ? [] : [`For names, drop a .txt file of ${values.length} lines.`];
    const rows = ranking(values, probabilitiesOf(values, range, elementType(dtype)), labels);
    return element("article", [title, ...rows, element("small", hint)]);
  }
  if (isOfImage && shape.length > 3 && values.length && imageAxes(shape)) {
    return element("article", [title, imageOf(values, shape, range)]);
  }
  const rest = values.length > 12 ? ` …\n${values.length} values, from ${range.map(digits).join(" to ")}` : "";
  return element("article", [title, element("pre", [values.slice(0, 12).map(digits).join("  ") + rest])]);
}

class Demo {
  #exported;
  #imageInput;
  #model = null;
  #labels = [];
  #turn = Promise.resolve();

  constructor(exported) {
    this.#exported = exported;
    const mayBeImage = ({ dtype, shape }) => !/int64|bool/.test(dtype) && imageAxes(shape);
    this.#imageInput = exported.inputs.find(mayBeImage);
    const described = (info) => {
      const source = info === this.#imageInput ? "" : " (sample)";
      return element("li", [element("small", [`${info.name}: ${info.dtype} ${shown(info.shape)}${source}`])]);
    };
    byId("inputs").append(...exported.inputs.map(described));
    byId("drop").hidden = !this.#imageInput;
    byId("scaling").hidden = !this.#imageInput?.dtype.includes("float");
  }

  /** Does the work and then runs the model, after all that was asked for before. */
  after(work = () => {}) {
    this.#turn = this.#turn.then(work).then(() => this.#run());
    this.#turn = this.#turn.catch((error) => {
      byId("results").replaceChildren();
      say(error.message, "error");
    });
  }

  async unload() {
    await this.#model?.dispose();
    this.#model = null;
    for (const id of ["backend-name", "time"]) byId(id).textContent = "–";
    for (const id of ["backend-note", "time-note", "passed-over"]) byId(id).textContent = "";
  }

  async take(files) {
    for (const file of files) {
      if (/\.txt$/i.test(file.name)) {
        this.#labels = (await file.text()).trimEnd().split(/\r?\n/);
      } else if (this.#imageInput) {
        const image = byId("image");
        URL.revokeObjectURL(image.src);
        image.src = URL.createObjectURL(file);
        image.hidden = Boolean(await image.decode().catch((error) => error));
        byId("invitation").hidden = !image.hidden;
        if (image.hidden) throw new Error(`${file.name} is not an image that this browser reads.`);
      }
    }
  }

  async #load() {
    const onProgress = (loaded, total) =>
      say(loaded < total ? `Downloading ${megabytes(loaded)} of ${megabytes(total)}…` : "Preparing…");
    say("Loading…");
    const model = await this.#exported.load({ backend: byId("backend").value, onProgress });
    byId("backend-name").textContent = TITLES[model.backend];
    byId("backend-note").textContent = model.device;
    const reasons = Object.entries(model.passedOver).map(([name, why]) => `${TITLES[name]} was passed over: ${why}.`);
    byId("passed-over").textContent = reasons.join(" ");
    return model;
  }

  async #run() {
    const { inputs, outputs } = this.#exported;
    this.#model ??= await this.#load();
    if (this.#imageInput && byId("image").hidden) return say("The model is ready for an image.");
    say("Running…");
    const tensor = (info) =>
      info === this.#imageInput ? tensorOf(byId("image"), info, SCALES[byId("scale").value]) : sample(info);
    const feed = Object.fromEntries(inputs.map((info) => [info.name, tensor(info)]));
    const times = [];
    let results;
    while (times.length < MAX_RUNS && sum(times) < TIMING_MILLISECONDS) {
      await new Promise((resume) => setTimeout(resume)); // lets the page paint
      const began = performance.now();
      results = await this.#model.run(feed);
      times.push(performance.now() - began);
    }
    byId("time").textContent = duration(Math.min(...times));
    byId("time-note").textContent =
      times.length > 1 ? `best of ${times.length}; first ${duration(times[0])}` : "one run";
    const articles = outputs.map((x) => result(x, results[x.name], this.#labels, this.#imageInput));
    byId("results").replaceChildren(...articles);
    byId("again").disabled = false;
    say("");
  }
}

export function start(exported) {
  const demo = new Demo(exported);
  const choices = {
    backend: ["auto", ...exported.backends].map((name) => new Option(TITLES[name], name)),
    scale: Object.entries(SCALES).map(([name, { label }]) => new Option(label, name)),
  };
  for (const [id, options] of Object.entries(choices)) {
    byId(id).append(...options);
    const asked = new URLSearchParams(location.search).get(id);
    if (options.some(({ value }) => value === asked)) byId(id).value = asked;
  }
  const take = ([...files]) => files.length && demo.after(() => demo.take(files));
  byId("backend").onchange = () => demo.after(() => demo.unload());
  byId("scale").onchange = byId("again").onclick = () => demo.after();
  byId("file").onchange = ({ target }) => take(target.files);
  document.onpaste = ({ clipboardData }) => take(clipboardData.files);
  const drag = (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", event.type === "dragover");
    if (event.type === "drop") take(event.dataTransfer.files);
  };
  document.ondragover = document.ondragleave = document.ondrop = drag;
  demo.after();
}
