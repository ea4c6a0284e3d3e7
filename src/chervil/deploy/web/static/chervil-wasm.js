// The WebAssembly device, on the calling thread. chervil-plan.js says what a device does.
// Its memory holds the kernels' constants and stack, a fault, one launch's arguments, the weights, and a run's buffers.

import { DeviceError, IndexFault } from "./chervil-errors.js";

const PAGE = 65536;
const ALIGNMENT = 64;
const FAULT_SLOTS = 3; // of 64 bits: the site, the index and the axis's size

function erf(x) {
  if (Math.abs(x) > 6) return Math.sign(x);
  let sum = 0;
  for (let term = x, n = 3; Math.abs(term) > 1e-17 * Math.abs(sum); term *= (2 * x * x) / n, n += 2) sum += term;
  return (2 / Math.sqrt(Math.PI)) * Math.exp(-x * x) * sum;
}

// Where C's library has more than Math, or differs from it.
const C_LIBRARY = {
  erf,
  fmod: (x, y) => x % y,
  pow: (x, y) => (x === 1 || (x === -1 && Math.abs(y) === Infinity) ? 1 : x ** y),
};

export async function open({ file }, layout, downloads) {
  const code = await downloads.bytes(file);
  try {
    const module = await WebAssembly.compile(code);
    const memory = new WebAssembly.Memory({ initial: layout.firstBuffer / PAGE });
    const env = {
      __linear_memory: memory,
      __stack_pointer: new WebAssembly.Global({ value: "i32", mutable: true }, layout.firstBuffer),
      __indirect_function_table: new WebAssembly.Table({ element: "anyfunc", initial: 0 }),
    };
    for (const { name } of WebAssembly.Module.imports(module)) {
      // The float32 function has an f after its name.
      env[name] ??= C_LIBRARY[name] ?? Math[name] ?? C_LIBRARY[name.slice(0, -1)] ?? Math[name.slice(0, -1)];
    }
    return new Wasm((await WebAssembly.instantiate(module, { env })).exports, memory, layout);
  } catch (cause) {
    throw new DeviceError(`${file} does not start: ${cause.message}`, { cause });
  }
}

class Wasm {
  maxIndex = 2n ** 63n - 1n;
  #kernels;
  #memory;
  #layout;
  #bytes;
  #slots;
  #weights = new Map(); // like the next, from a buffer's number to its {address, size}
  #working = new Map();
  #end;
  #endOfWeights;

  constructor(kernels, memory, layout) {
    [this.#kernels, this.#memory, this.#layout, this.#end] = [kernels, memory, layout, layout.firstBuffer];
    this.#allocate(8 * (FAULT_SLOTS + 1 + layout.maxArguments));
    this.#endOfWeights = this.#end;
  }

  keep(buffer, bytes) {
    this.#weights.set(buffer, this.#allocate(bytes.length));
    this.write(buffer, bytes);
    this.#endOfWeights = this.#end;
  }

  begin() {
    this.#working.clear();
    this.#end = this.#endOfWeights;
    this.#slots[0] = 0n;
  }

  reserve(buffer, size) {
    const old = this.#working.get(buffer) ?? { address: 0, size: 0 };
    if (size <= old.size) return;
    const place = this.#allocate(Math.max(size, 2 * old.size));
    this.#bytes.copyWithin(place.address, old.address, old.address + old.size);
    this.#working.set(buffer, place);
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
    this.#kernels[step.kernel](this.#layout.firstBuffer + 8 * FAULT_SLOTS, tasks);
    if (slots[0]) throw new IndexFault(step.firstSite + Number(slots[0]), slots[1], slots[2]);
  }

  read(parts) {
    return parts.map(([buffer, size]) => this.#bytes.slice(this.#address(buffer), this.#address(buffer) + size));
  }

  close() {} // the collector frees the memory

  /** An empty buffer has no place of its own. */
  #address(buffer) {
    return (this.#working.get(buffer) ?? this.#weights.get(buffer))?.address ?? this.#endOfWeights;
  }

  #allocate(size) {
    const address = this.#end;
    const end = address + Math.ceil(size / ALIGNMENT) * ALIGNMENT;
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
