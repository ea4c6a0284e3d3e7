// Chooses a back end, and makes a model of it.

import { BACKENDS } from "./chervil-adapters.js";
import { DeviceError, InputError, listed, quoted } from "./chervil-errors.js";
import { Downloads } from "./chervil-files.js";
import { Plan } from "./chervil-plan.js";
import { checkedInputs } from "./chervil-tensors.js";

export async function loadModel(manifest, { backend = "auto", relaxedSimd = true, ...fetching }) {
  const names = backend === "auto" ? Object.keys(BACKENDS) : [backend].flat();
  if (!names.length || !names.every((name) => Object.hasOwn(BACKENDS, name))) {
    throw new InputError(`backend must be 'auto' or some of ${listed(Object.keys(BACKENDS))}, not ${quoted(backend)}`);
  }
  const downloads = new Downloads(manifest.files, fetching);
  const passedOver = {};
  // A GPU in software is far slower than WebAssembly, so it gets a second turn, after all the others.
  const turns = names.map((name) => ({ name, takesSoftware: false }));
  for (const { name, takesSoftware } of turns) {
    let adapter;
    try {
      if (!manifest.backends.includes(name))
        throw new DeviceError(`it cannot run ${manifest.lacking[name] ?? "this export"}`);
      adapter = await BACKENDS[name].find({ relaxedSimd });
      if (adapter.isSoftware && !takesSoftware) {
        turns.push({ name, takesSoftware: true });
        throw new DeviceError(`its GPU is software (${adapter.description})`);
      }
      const plan = await openPlan(name, adapter, downloads);
      delete passedOver[name];
      return new Model(manifest, plan, { backend: name, device: adapter.description, passedOver });
    } catch (error) {
      adapter?.release?.();
      if (!(error instanceof DeviceError)) throw error;
      passedOver[name] = error.message;
    }
  }
  const reasons = Object.entries(passedOver).map(([name, reason]) => `${name}: ${reason}`);
  throw new DeviceError(`no back end can run the model. ${reasons.join("; ")}`);
}

async function openPlan(name, adapter, downloads) {
  const [{ open }, table] = await Promise.all([BACKENDS[name].module(), downloads.json(`plan-${name}.json`)]);
  downloads.start(table.weights.map((weight) => weight.file)); // they arrive while the kernels compile
  const device = await open(adapter, table.kernels, downloads);
  try {
    for (const [buffer, number] of table.plan.constants) {
      device.keep(buffer, await downloads.weight(table.weights[number]));
    }
    await device.read([]); // reports any error of the uploads
  } catch (error) {
    device.close();
    throw error;
  }
  return new Plan(table.plan, device);
}

class Model {
  #manifest;
  #plan;
  #turn = Promise.resolve();

  constructor(manifest, plan, facts) {
    this.#manifest = manifest;
    this.#plan = plan;
    Object.assign(this, facts);
  }

  run(feed, { signal } = {}) {
    return this.#inTurn(async () => {
      if (!this.#plan) throw new InputError("the model has been disposed of");
      const results = await this.#plan.run(checkedInputs(this.#manifest.inputs, feed), signal);
      return Object.fromEntries(this.#manifest.outputs.map(({ name }, position) => [name, results[position]]));
    });
  }

  dispose() {
    return this.#inTurn(() => {
      this.#plan?.close();
      this.#plan = null;
    });
  }

  #inTurn(work) {
    const result = this.#turn.then(work);
    const done = () => {};
    this.#turn = result.then(done, done);
    return result;
  }
}
