// Walks a plan: it works out sizes, checks them, and has a device run the kernels.
//
// A device holds numbered buffers, and does its work in the order of these calls:
//   keep(buffer, bytes)               holds a weight
//   begin()                           starts a run; only the weights last from the one before
//   reserve(buffer, size)             makes a buffer at least so large, keeping its contents
//   write(buffer, bytes)              fills its start
//   copy(from, to, offset, size)      from the start of one buffer; later bytes of the other become undefined
//   launch(step, tasks, sizes)        runs a kernel; on a GPU a task is a workgroup
//   read([[buffer, size], ...])       gives new bytes from the start of each
//   close()
// `copy` and `read` may return promises. Any of them may throw an IndexFault; `read` does so at the latest.
// `maxIndex` is the limit of its kernels' index arithmetic.

import { DeviceError, IndexFault, InputError, quoted, shown } from "./chervil-errors.js";
import { bytesOf, elementType, sizeOf } from "./chervil-tensors.js";

const BUSY_MILLISECONDS = 50; // for which a loop may block the page

const OPERATIONS = {
  add: (a, b) => a + b,
  multiply: (a, b) => a * b,
  floordiv: (a, b) => (b ? (a - (((a % b) + b) % b)) / b : 0n),
  min: (a, b) => (a < b ? a : b),
  max: (a, b) => (a > b ? a : b),
  broadcast: (a, b) => (a === 1n ? b : a),
};

const RELATIONS = {
  equals: (left, right) => left === right,
  at_most: (left, right) => left <= right,
  broadcasts_to: (left, right) => left === right || left === 1n,
};

/** The values of a table of expressions, as BigInt. Each is worked out again only after a symbol has changed. */
class Sizes {
  #table;
  #symbols = new Map();
  #known = new Map();

  constructor(table) {
    this.#table = table;
  }

  of = (position) => {
    const value = this.#symbols.get(position) ?? this.#known.get(position);
    if (value !== undefined) return value;
    const [operation, ...operands] = this.#table[position];
    const result = operation === "number" ? BigInt(operands[0]) : operands.map(this.of).reduce(OPERATIONS[operation]);
    this.#known.set(position, result);
    return result;
  };

  number = (position) => Number(this.of(position));

  /** Does nothing to a size that is no symbol. */
  set(position, value) {
    if (this.#table[position][0] !== "symbol" || this.#symbols.get(position) === value) return;
    this.#symbols.set(position, value);
    this.#known.clear();
  }
}

export class Plan {
  #table;
  #device;
  #sizes;
  #inputs;
  #signal;
  #lastPause;

  constructor(table, device) {
    this.#table = table;
    this.#device = device;
    this.#sizes = new Sizes(table.sizes);
  }

  async run(inputs, signal) {
    signal?.throwIfAborted();
    [this.#inputs, this.#signal, this.#lastPause] = [inputs, signal, performance.now()];
    try {
      this.#device.begin();
      this.#table.inputs.forEach((port, position) => this.#put(port, inputs[position], port.shape));
      await this.#walk(this.#table.steps);
      return await this.#fetch(this.#table.outputs);
    } catch (error) {
      if (!(error instanceof IndexFault)) throw error;
      throw new InputError(`${this.#table.sites[error.site - 1]}: ${error.message}`);
    } finally {
      this.#inputs = this.#signal = null;
    }
  }

  close() {
    this.#device.close();
  }

  async #walk(steps) {
    const device = this.#device;
    const sizes = this.#sizes;
    for (const step of steps) {
      switch (step.do) {
        case "launch":
          this.#launch(step);
          break;
        case "check":
          if (!RELATIONS[step.relation](sizes.of(step.left), sizes.of(step.right))) await this.#fail(step);
          break;
        case "assign":
          step.values.map(sizes.of).forEach((value, position) => sizes.set(step.symbols[position], value));
          break;
        case "read": {
          const [bytes] = await device.read([[step.buffer, step.bytes]]);
          sizes.set(step.symbol, step.bytes === 1 ? BigInt(bytes[0]) : new BigInt64Array(bytes.buffer)[0]);
          break;
        }
        case "draw":
          sizes.set(step.symbol, BigInt(Math.floor(Math.random() * step.end)));
          break;
        case "allocate":
          device.reserve(step.buffer, sizes.number(step.bytes));
          break;
        case "copy":
          if (sizes.of(step.bytes))
            await device.copy(step.from, step.to, sizes.number(step.offset), sizes.number(step.bytes));
          break;
        case "call":
          await this.#call(step);
          break;
        case "branch":
          await this.#walk(sizes.of(step.if) > 0n ? step.yes : step.no);
          break;
        case "repeat":
          while (sizes.of(step.while) > 0n) {
            await this.#walk(step.steps);
            if (performance.now() - this.#lastPause > BUSY_MILLISECONDS) await this.#pause();
          }
      }
    }
  }

  #launch(step) {
    const tasks = this.#sizes.of(step.tasks);
    if (tasks <= 0n) return;
    const sizes = step.sizes.map(this.#sizes.of);
    const limit = this.#device.maxIndex;
    const excess = [tasks, ...sizes, ...step.indexRanges.map(this.#sizes.of)].find((n) => n > limit || ~n > limit);
    if (excess)
      throw new DeviceError(`${step.origin} has a size of ${excess}, and this back end counts only to ${limit}`);
    this.#device.launch(step, Number(tasks), sizes);
  }

  async #fail(check) {
    await this.#device.read([]); // an index that was out of range may be the cause
    const values = `but they are ${this.#sizes.of(check.left)} and ${this.#sizes.of(check.right)}`;
    const inputs = this.#inputs.map(({ name, shape }) => `${quoted(name)} ${shown(shape)}`).join(", ");
    if (check.isComplete) throw new InputError(`${check.text} (the inputs are ${inputs})`);
    const advice = ". The export assumed this; export the model again with --shape for these sizes";
    throw new InputError(`${check.text}, ${values} (the inputs are ${inputs})${check.assumed ? advice : ""}`);
  }

  async #call(step) {
    const { FUNCTIONS } = await import("./chervil-host.js");
    const operands = await this.#fetch(step.inputs);
    const refuse = (problem) => {
      throw new InputError(`${step.origin}: ${problem}`);
    };
    const results = FUNCTIONS[step.function](operands, step.attributes, refuse);
    step.outputs.forEach((port, position) => this.#put(port, results[position], step.free));
  }

  async #pause() {
    await new Promise((resume) => setTimeout(resume));
    this.#signal?.throwIfAborted();
    this.#lastPause = performance.now();
  }

  /** The symbols among `free` take their values from the tensor's shape. */
  #put(port, { data, shape }, free) {
    port.shape.forEach((size, axis) => free.includes(size) && this.#sizes.set(size, BigInt(shape[axis])));
    this.#device.reserve(port.buffer, data.byteLength);
    if (data.byteLength) this.#device.write(port.buffer, bytesOf(data));
  }

  async #fetch(ports) {
    const wanted = ports.map((x) => ({ ...x, ...elementType(x.dtype), shape: x.shape.map(this.#sizes.number) }));
    const parts = await this.#device.read(wanted.map((x) => [x.buffer, sizeOf(x.shape) * x.Array.BYTES_PER_ELEMENT]));
    return wanted.map((x, position) => ({ data: new x.Array(parts[position].buffer), shape: x.shape }));
  }
}
