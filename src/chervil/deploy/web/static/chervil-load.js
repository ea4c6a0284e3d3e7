// Chooses a back end, and makes a model of it.

import { BACKENDS } from "./chervil-adapters.js";
import { DeviceError, InputError, listed, quoted } from "./chervil-errors.js";
import { Downloads } from "./chervil-files.js";
import { Model } from "./chervil-model.js";
import { Plan } from "./chervil-plan.js";
import { filesOf, made } from "./chervil-weights.js";

const MAX_THREADS = 256;

export async function loadModel(manifest, { backend = "auto", relaxedSimd = true, threads, ...fetching }) {
  const wasAskedFor = (name) => manifest.backends.includes(name) || name in manifest.lacking;
  const names = backend === "auto" ? Object.keys(BACKENDS).filter(wasAskedFor) : [backend].flat();
  if (!names.length || !names.every((name) => Object.hasOwn(BACKENDS, name))) {
    throw new InputError(`backend must be 'auto' or some of ${listed(Object.keys(BACKENDS))}, not ${quoted(backend)}`);
  }
  if (threads !== undefined && !(Number.isInteger(threads) && threads >= 1 && threads <= MAX_THREADS))
    throw new InputError(`threads must be a whole number from 1 to ${MAX_THREADS}, not ${quoted(threads)}`);
  const downloads = new Downloads(manifest.files, fetching);
  const passedOver = {};
  // A GPU in software is far slower than WebAssembly, so it gets a second turn, after all the others.
  const turns = names.map((name) => ({ name, takesSoftware: false }));
  for (const { name, takesSoftware } of turns) {
    let adapter;
    try {
      if (!wasAskedFor(name)) throw new DeviceError("the export's --backends left it out");
      if (name in manifest.lacking) throw new DeviceError(`it cannot run ${manifest.lacking[name]}`);
      adapter = await BACKENDS[name].find({ relaxedSimd, threads });
      if (adapter.isSoftware && !takesSoftware) {
        turns.push({ name, takesSoftware: true });
        throw new DeviceError(`its GPU is software (${adapter.description})`);
      }
      const plan = await openPlan(name, adapter, downloads);
      delete passedOver[name];
      const facts = { backend: name, device: adapter.description, threads: plan.threads, passedOver };
      return new Model(manifest, plan, facts);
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
  downloads.start(table.weights.flatMap(filesOf)); // they arrive while the kernels compile
  const device = await open(adapter, table.kernels, downloads);
  try {
    for (const [buffer, number] of table.plan.constants) {
      device.keep(buffer, await made(table.weights[number], downloads));
    }
    await device.read([]); // reports any error of the uploads
  } catch (error) {
    device.close();
    throw error;
  }
  return new Plan(table.plan, device);
}
