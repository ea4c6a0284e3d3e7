// Walks a plan: it works out sizes, checks them, and has a device run the kernels.
//
// A device holds numbered buffers, and does its work in the order of these calls:
//   keep(buffer, bytes)               holds a weight
//   begin()                           starts a run; only weights and taken memory last from the one before
//   reserve(buffer, size)             makes a buffer at least so large, keeping its contents
//   write(buffer, bytes)              fills its start
//   copy(from, to, offset, size)      from the start of one buffer; later bytes of the other become undefined
//   launch(step, tasks, sizes)        runs a kernel; on a GPU a task is a workgroup
//   read([[buffer, size], ...])       gives new bytes from the start of each
//   take(buffer)                      gives its memory to the caller, at the end of a run
//   lend(buffer, memory)              lets a buffer that is only read be such memory, for this run
//   free(memory)
//   close()
// `copy` and `read` may return promises. Any of them may throw an IndexFault; `read` does so at the latest.
// `maxIndex` is the limit of its kernels' index arithmetic. `threads` is absent on a GPU.

import { DeviceError, IndexFault, InputError, quoted, shown } from "./chervil-errors.js";
import { Sizes } from "./chervil-sizes.js";
import { bytesOf, elementType, sizeOf } from "./chervil-tensors.js";

const BUSY_MILLISECONDS = 50; // for which a loop may block the page

const RELATIONS = {
  equals: (left, right) => left === right,
  at_most: (left, right) => left <= right,
  broadcasts_to: (left, right) => left === right || left === 1n,
};

export class Plan {
  table;
  threads;
  #device;
  #sizes;
  #inputs;
  #signal;
  #lastPause;

  constructor(table, device) {
    [this.table, this.threads, this.#device] = [table, device.threads ?? 1, device];
    this.#sizes = new Sizes(table.sizes);
    this.#sizes.set(table.threads, BigInt(this.threads));
  }

  /** An output that `stays` has the device's `memory` in place of `data`, and so may an input. */
  async run(inputs, stays, signal) {
    signal?.throwIfAborted();
    [this.#inputs, this.#signal, this.#lastPause] = [inputs, signal, performance.now()];
    try {
      this.#device.begin();
      this.table.inputs.forEach((port, position) => this.#put(port, inputs[position], port.shape));
      await this.#walk(this.table.steps);
      const { outputs } = this.table;
      const fetched = await this.#fetch(outputs.filter((_, position) => !stays[position]));
      const taken = (port) => ({ ...this.#sized(port), memory: this.#device.take(port.buffer) });
      return outputs.map((port, position) => (stays[position] ? taken(port) : fetched.shift()));
    } catch (error) {
      if (!(error instanceof IndexFault)) throw error;
      throw new InputError(`${this.table.sites[error.site - 1]}: ${error.message}`);
    } finally {
      this.#inputs = this.#signal = null;
    }
  }

  /** Copies of tensors that stayed on the device. */
  download(tensors) {
    this.#device.begin();
    tensors.forEach(({ memory }, position) => this.#device.lend(~position, memory));
    return this.#read(tensors.map((tensor, position) => ({ ...tensor, buffer: ~position })));
  }

  free({ memory }) {
    this.#device.free(memory);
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
  #put(port, { data, memory, shape }, free) {
    port.shape.forEach((size, axis) => free.includes(size) && this.#sizes.set(size, BigInt(shape[axis])));
    if (memory) return this.#device.lend(port.buffer, memory);
    this.#device.reserve(port.buffer, data.byteLength);
    if (data.byteLength) this.#device.write(port.buffer, bytesOf(data));
  }

  #sized(port) {
    return { ...port, shape: port.shape.map(this.#sizes.number) };
  }

  #fetch(ports) {
    return this.#read(ports.map((port) => this.#sized(port)));
  }

  async #read(tensors) {
    const wanted = tensors.map((x) => ({ ...x, ...elementType(x.dtype) }));
    const parts = await this.#device.read(wanted.map((x) => [x.buffer, sizeOf(x.shape) * x.Array.BYTES_PER_ELEMENT]));
    return wanted.map((x, position) => ({ data: new x.Array(parts[position].buffer), shape: x.shape }));
  }
}
