// The WebAssembly device. chervil-plan.js says what a device does.
// Its memory holds the kernels' constants and a stack, a fault, one launch's arguments, the other threads' stacks, the
// weights, and then a run's buffers around those that states hold.

import { DeviceError, IndexFault } from "./chervil-errors.js";
import { instantiate } from "./chervil-kernels.js";
import { Team } from "./chervil-threads.js";

const PAGE = 65536;
const MAX_PAGES = 65536;
const ALIGNMENT = 64;
const STACK_BYTES = 1 << 20;
const FAULT_SLOTS = 3; // of 64 bits: the site, the index and the axis's size

const forgotten = new FinalizationRegistry((stopWorkers) => stopWorkers());

export async function open({ file, threads, needsThreads }, layout, downloads) {
  const code = await downloads.bytes(file);
  const start = async (count) => {
    const module = await WebAssembly.compile(count > 1 ? forSharedMemory(code, layout.sharing[file]) : code);
    const initial = layout.firstBuffer / PAGE;
    const memory = count > 1 ? sharedMemory(initial, MAX_PAGES) : new WebAssembly.Memory({ initial });
    const device = new Wasm(await instantiate(module, memory, layout.firstBuffer), memory, layout);
    if (count > 1) await device.startWorkers(module, count);
    return device;
  };
  try {
    return await start(threads).catch((error) => {
      if (threads === 1 || needsThreads) throw error;
      console.warn(`WebAssembly runs on one thread, as ${threads} do not start: ${error.message}`);
      return start(1);
    });
  } catch (cause) {
    throw new DeviceError(`${file} does not start: ${cause.message}`, { cause });
  }
}

/** A module says whether the memory that it imports is shared. The export lists the bytes that differ. */
function forSharedMemory(code, { start, end, bytes }) {
  const result = new Uint8Array(code.length - (end - start) + bytes.length);
  result.set(code.subarray(0, start));
  result.set(bytes, start);
  result.set(code.subarray(end), start + bytes.length);
  return result;
}

/** All its addresses are reserved at once, and a phone may not have so many. */
function sharedMemory(initial, maximum) {
  try {
    return new WebAssembly.Memory({ initial, maximum, shared: true });
  } catch (error) {
    if (maximum <= MAX_PAGES / 4) throw error;
    return sharedMemory(initial, maximum / 2);
  }
}

function started(worker, message) {
  return new Promise((ready, fail) => {
    worker.onmessage = ({ data }) => (data === null ? ready() : fail(new Error(data)));
    worker.onerror = (event) => {
      event.preventDefault();
      fail(new Error(event.message ?? "the browser does not load chervil-worker.js"));
    };
    worker.postMessage(message);
  });
}

/** It holds no reference to the device, so that a model that is dropped without dispose() still ends its workers. */
function stopper(team, workers) {
  return () => {
    team.close();
    workers.forEach((worker) => worker.terminate());
  };
}

class Wasm {
  maxIndex = 2n ** 63n - 1n;
  threads = 1;
  #kernels;
  #numbers; // of the kernels, by name
  #team;
  #stopWorkers;
  #memory;
  #layout;
  #arguments;
  #bytes;
  #slots;
  #weights = new Map(); // like the next, from a buffer's number to its {address, size}
  #working = new Map();
  #taken = new Set();
  #ahead = []; // those of them that lie beyond #end, with the nearest last
  #end;
  #endOfWeights;

  constructor(kernels, memory, layout) {
    [this.#kernels, this.#memory, this.#layout, this.#end] = [kernels, memory, layout, layout.firstBuffer];
    this.#numbers = new Map(Object.keys(kernels).map((name, number) => [name, number]));
    this.#arguments = layout.firstBuffer + 8 * FAULT_SLOTS;
    this.#allocate(8 * (FAULT_SLOTS + 1 + layout.maxArguments));
    this.#endOfWeights = this.#end;
  }

  async startWorkers(module, threads) {
    const shared = { control: Team.control(threads), memory: this.#memory, address: this.#arguments, threads };
    const [stacks, workers] = [this.#allocate((threads - 1) * STACK_BYTES).address, []];
    [this.threads, this.#endOfWeights] = [threads, this.#end];
    this.#team = new Team(shared, Object.values(this.#kernels));
    this.#stopWorkers = stopper(this.#team, workers);
    forgotten.register(this, this.#stopWorkers);
    try {
      while (workers.length < threads - 1)
        workers.push(new Worker(new URL("./chervil-worker.js", import.meta.url), { type: "module" }));
      const message = (thread) => ({ module, shared, thread, stackEnd: stacks + thread * STACK_BYTES });
      await Promise.all(workers.map((worker, n) => started(worker, message(n + 1))));
    } catch (error) {
      this.close();
      throw error;
    }
  }

  keep(buffer, bytes) {
    this.#weights.set(buffer, this.#allocate(bytes.length));
    this.write(buffer, bytes);
    this.#endOfWeights = this.#end;
  }

  begin() {
    this.#working.clear();
    this.#end = this.#endOfWeights;
    this.#ahead = [...this.#taken].filter(({ size }) => size).sort((a, b) => b.address - a.address);
    this.#slots[0] = 0n;
  }

  reserve(buffer, size) {
    const old = this.#working.get(buffer) ?? { address: 0, size: 0 };
    if (size <= old.size) return;
    const place = this.#allocate(Math.max(size, 2 * old.size));
    this.#bytes.copyWithin(place.address, old.address, old.address + old.size);
    this.#working.set(buffer, place);
  }

  take(buffer) {
    const place = this.#working.get(buffer) ?? { address: this.#endOfWeights, size: 0 };
    this.#taken.add(place);
    return place;
  }

  lend(buffer, place) {
    this.#working.set(buffer, place);
  }

  free(place) {
    this.#taken.delete(place);
  }

  write(buffer, bytes) {
    this.#bytes.set(bytes, this.#address(buffer));
  }

  copy(from, to, offset, size) {
    this.#bytes.copyWithin(this.#address(to) + offset, this.#address(from), this.#address(from) + size);
  }

  launch(step, tasks, sizes) {
    const slots = this.#slots;
    const addresses = [this.#layout.firstBuffer, ...step.buffers.map((buffer) => this.#address(buffer))];
    slots.set([...addresses.map(BigInt), ...sizes], FAULT_SLOTS);
    if (!this.#team || tasks === 1) this.#kernels[step.kernel](this.#arguments, 0, tasks, 0);
    else if (!this.#team.launch(this.#numbers.get(step.kernel), tasks, this.#bytes.length))
      throw new DeviceError(`the kernel of ${step.origin} trapped`);
    if (slots[0]) throw new IndexFault(step.firstSite + Number(slots[0]), slots[1], slots[2]);
  }

  read(parts) {
    return parts.map(([buffer, size]) => this.#bytes.slice(this.#address(buffer), this.#address(buffer) + size));
  }

  /** The collector frees the memory. */
  close() {
    this.#stopWorkers?.();
  }

  /** An empty buffer has no place of its own. */
  #address(buffer) {
    return (this.#working.get(buffer) ?? this.#weights.get(buffer))?.address ?? this.#endOfWeights;
  }

  #allocate(size) {
    const padded = (bytes) => Math.ceil(bytes / ALIGNMENT) * ALIGNMENT;
    while (this.#ahead.length && this.#end + size > this.#ahead.at(-1).address) {
      const obstacle = this.#ahead.pop();
      this.#end = obstacle.address + padded(obstacle.size);
    }
    const address = this.#end;
    const end = address + padded(size);
    if (end > this.#memory.buffer.byteLength) {
      try {
        this.#memory.grow(Math.ceil((end - this.#memory.buffer.byteLength) / PAGE));
      } catch (cause) {
        throw new DeviceError(`the model needs ${end} bytes of memory, more than WebAssembly gets here`, { cause });
      }
      this.#bytes = new Uint8Array(this.#memory.buffer);
      this.#slots = new BigInt64Array(this.#memory.buffer, this.#layout.firstBuffer);
    }
    this.#end = end;
    return { address, size };
  }
}
