// The demo page: it takes a picture, runs the model and times it. The export's `settings` say what each tensor is.

import { shown } from "./chervil-errors.js";
import { SCALES, tensorOf } from "./chervil-images.js";
import { element, presented } from "./chervil-results.js";
import { elementType, sizeOf } from "./chervil-tensors.js";

const TITLES = { auto: "Best", webgpu: "WebGPU", wasm: "WebAssembly", webgl: "WebGL 2" };
const SAMPLE_SIZE = 16; // of a dynamic axis but the first
const MAX_RUNS = 6;
const TIMING_MILLISECONDS = 2000; // after which no further run is timed

const byId = (id) => document.getElementById(id);
const duration = (ms) => (ms < 1000 ? `${ms.toFixed(1)} ms` : `${(ms / 1000).toFixed(2)} s`);
const megabytes = (bytes) => `${(bytes / 1e6).toFixed(1)} MB`;

function say(text, className = "") {
  Object.assign(byId("status"), { textContent: text, className });
}

function sample({ dtype, shape: declared }) {
  const shape = declared.map((size, axis) => (typeof size === "number" ? size : axis ? SAMPLE_SIZE : 1));
  const value = elementType(dtype).width ? () => 1 : (_, position) => Math.sin(position + 1);
  return { data: Array.from({ length: sizeOf(shape) }, value), shape };
}

class Demo {
  #exported;
  #scales;
  #picture; // the input's name and axes
  #caches;
  #roles;
  #labels;
  #inputs;
  #model = null;
  #turn = Promise.resolve();

  constructor(exported, { picture, caches, roles, labels }, scales) {
    [this.#exported, this.#scales, this.#picture, this.#labels] = [exported, scales, picture, labels];
    [this.#caches, this.#roles] = [new Map(caches), new Map(roles)];
    this.#inputs = exported.inputs.filter(({ name }) => !caches.some(([, input]) => input === name));
    const lines = this.#inputs.map(
      ({ name, dtype, shape }) => `${name}: ${dtype} ${shown(shape)}${name === picture?.name ? "" : " (sample)"}`,
    );
    if (caches.length) lines.push(`A state of ${caches.length} tensors starts empty in each run.`);
    byId("inputs").append(...lines.map((line) => element("li", [element("small", [line])])));
    byId("picture").hidden = !picture;
    byId("scaling").hidden = !this.#inputs.find(({ name }) => name === picture?.name)?.dtype.includes("float");
  }

  /** Does the work and then runs the model, after all that was asked for before. */
  after(work = () => {}) {
    this.#turn = this.#turn.then(work).then(() => this.#run());
    this.#turn = this.#turn.catch((error) => {
      for (const id of ["results", "boxes"]) byId(id).replaceChildren();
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
      } else if (this.#picture) {
        const image = byId("image");
        byId("boxes").replaceChildren();
        URL.revokeObjectURL(image.src);
        image.src = URL.createObjectURL(file);
        const isBroken = Boolean(await image.decode().catch((error) => error));
        [byId("frame").hidden, byId("invitation").hidden] = [isBroken, !isBroken];
        if (isBroken) throw new Error(`${file.name} is not an image that this browser reads.`);
        byId("frame").style.setProperty("--ratio", image.naturalWidth / image.naturalHeight);
      }
    }
  }

  async #load() {
    const onProgress = (loaded, total) =>
      say(loaded < total ? `Downloading ${megabytes(loaded)} of ${megabytes(total)}…` : "Preparing…");
    say("Loading…");
    const model = await this.#exported.load({ backend: byId("backend").value, onProgress });
    const threads = model.backend === "wasm" ? `, ${model.threads} thread${model.threads > 1 ? "s" : ""}` : "";
    byId("backend-name").textContent = TITLES[model.backend];
    byId("backend-note").textContent = model.device + threads;
    const notes = Object.entries(model.passedOver).map(([name, why]) => `${TITLES[name]} was passed over: ${why}.`);
    if (threads && !crossOriginIsolated) notes.push("More threads need a page that is cross-origin isolated.");
    byId("passed-over").textContent = notes.join(" ");
    return model;
  }

  async #run() {
    const [model, picture] = [(this.#model ??= await this.#load()), this.#picture];
    if (picture && byId("frame").hidden) return say("The model is ready for an image.");
    say("Running…");
    const scale = this.#scales[byId("scale").value];
    const tensor = (x) => (x.name === picture?.name ? tensorOf(byId("image"), x, picture.axes, scale) : sample(x));
    const feed = Object.fromEntries(this.#inputs.map((info) => [info.name, tensor(info)]));
    const state = this.#caches.size ? model.state(this.#caches) : undefined;
    const times = [];
    for (let total = 0; times.length < MAX_RUNS && total < TIMING_MILLISECONDS; total += times.at(-1)) {
      await new Promise((resume) => setTimeout(resume)); // lets the page paint
      const began = performance.now();
      const results = await model.run(feed, { state });
      times.push(performance.now() - began);
      await state?.reset();
      if (times.length === 1) this.#show(results, picture && { ...picture, shape: feed[picture.name].shape });
    }
    byId("time").textContent = duration(Math.min(...times));
    byId("time-note").textContent =
      times.length > 1 ? `best of ${times.length}; first ${duration(times[0])}` : "one run";
    byId("again").disabled = false;
    say("");
  }

  #show(results, picture) {
    const outputs = this.#exported.outputs.filter(({ name }) => Object.hasOwn(results, name));
    const tensors = outputs.map((x) => ({ ...x, ...results[x.name], role: this.#roles.get(x.name) }));
    const { articles, boxes } = presented(tensors, this.#labels, picture);
    byId("results").replaceChildren(...articles);
    byId("boxes").replaceChildren(...boxes);
  }
}

export function start(exported, settings) {
  const scales = { ...(settings.scale && { exported: { label: "As exported", ...settings.scale } }), ...SCALES };
  const demo = new Demo(exported, settings, scales);
  const choices = {
    backend: ["auto", ...exported.backends].map((name) => new Option(TITLES[name], name)),
    scale: Object.entries(scales).map(([name, { label }]) => new Option(label, name)),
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
