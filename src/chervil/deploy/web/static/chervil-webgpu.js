// The WebGPU device. chervil-plan.js says what a device does. Its commands wait in one encoder until a value is needed.

import { DeviceError, IndexFault } from "./chervil-errors.js";
import { inflated } from "./chervil-files.js";

const UNIFORM_BYTES = 1 << 18; // for the launch arguments of one submission
const FAULT_BYTES = 32; // a flag, the site, the index in two words, and the axis's size
const ERROR_KINDS = ["validation", "out-of-memory", "internal"];

const roundedUp = (size, unit) => Math.ceil(size / unit) * unit;

export async function open({ adapter }, deflated) {
  let device;
  try {
    const shaders = await inflated(deflated);
    const { maxBufferSize, maxStorageBufferBindingSize } = adapter.limits;
    device = await adapter.requestDevice({ requiredLimits: { maxBufferSize, maxStorageBufferBindingSize } });
    const programs = await Promise.all(shaders.map(async (shader) => [shader.name, await build(device, shader)]));
    return new WebGpu(device, new Map(programs));
  } catch (cause) {
    device?.destroy();
    throw new DeviceError(`WebGPU does not start: ${cause.message}`, { cause });
  }
}

async function build(device, shader) {
  const kinds = shader.writes.map((isWritten) => ({ type: isWritten ? "storage" : "read-only-storage" }));
  const bindings = [{ type: "uniform", hasDynamicOffset: true }, ...kinds];
  const entries = bindings.map((buffer, binding) => ({ binding, visibility: GPUShaderStage.COMPUTE, buffer }));
  const layout = device.createBindGroupLayout({ entries });
  const pipeline = await device.createComputePipelineAsync({
    layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }),
    compute: { module: device.createShaderModule({ code: shader.code }), entryPoint: "main" },
  });
  return { pipeline, layout, shader, uniformBytes: roundedUp(4 * shader.argument_count, 16) };
}

class WebGpu {
  maxIndex = 2n ** 31n - 1n;
  #device;
  #programs;
  #weights = new Map();
  #working = new Map();
  #lent = new Map();
  #bindGroups = new Map(); // by step, until a buffer is replaced
  #uniforms;
  #fault;
  #arguments = new Int32Array(UNIFORM_BYTES / 4);
  #argumentBytes = 0;
  #encoder = null;
  #pass = null;
  #loss = null;

  constructor(device, programs) {
    [this.#device, this.#programs] = [device, programs];
    device.lost.then(({ message }) => (this.#loss = `the GPU was lost (${message}); load the model again`));
    ERROR_KINDS.forEach((kind) => device.pushErrorScope(kind));
    const usage = GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST;
    this.#uniforms = device.createBuffer({ size: UNIFORM_BYTES, usage });
    this.#fault = this.#create(FAULT_BYTES);
  }

  keep(buffer, bytes) {
    this.#weights.set(buffer, this.#create(bytes.length));
    this.write(buffer, bytes);
  }

  begin() {
    if (this.#loss) throw new DeviceError(this.#loss);
    [this.#encoder, this.#pass, this.#argumentBytes] = [null, null, 0]; // what a failed run left
    if (this.#lent.size) this.#bindGroups.clear();
    this.#lent.clear();
    this.#device.queue.writeBuffer(this.#fault, 0, new Uint8Array(FAULT_BYTES));
  }

  reserve(buffer, size) {
    const old = this.#working.get(buffer);
    if (old && size <= old.size) return;
    const grown = this.#create(Math.max(size, Math.min(1.25 * (old?.size ?? 0), this.#maxBufferBytes)));
    if (old) {
      this.#commands().copyBufferToBuffer(old, 0, grown, 0, old.size);
      this.#submit();
      old.destroy();
    }
    this.#working.set(buffer, grown);
    this.#bindGroups.clear();
  }

  take(buffer) {
    const memory = { buffer, held: this.#buffer(buffer) };
    this.#working.delete(buffer);
    this.#bindGroups.clear();
    return memory;
  }

  lend(buffer, { held }) {
    this.#lent.set(buffer, held);
    this.#bindGroups.clear();
  }

  /** It goes back to the buffer that it came from, so a state alternates between two sets of memory. */
  free({ buffer, held }) {
    if (this.#working.has(buffer)) held.destroy();
    else this.#working.set(buffer, held);
  }

  write(buffer, bytes, offset = 0) {
    this.#submit(); // a write goes before the whole of the next submission
    const whole = bytes.length - (bytes.length % 4);
    const lastWord = new Uint8Array(whole < bytes.length ? 4 : 0);
    lastWord.set(bytes.subarray(whole));
    this.#device.queue.writeBuffer(this.#buffer(buffer), offset, bytes, 0, whole);
    this.#device.queue.writeBuffer(this.#buffer(buffer), offset + whole, lastWord);
  }

  async copy(from, to, offset, size) {
    const start = offset - (offset % 4);
    if (start === offset) {
      this.#commands().copyBufferToBuffer(this.#buffer(from), 0, this.#buffer(to), offset, roundedUp(size, 4));
    } else {
      // A copy command moves only whole words.
      const overlap = [to, offset - start + size, start];
      const [joined, bytes] = await this.read([overlap, [from, size]]);
      joined.set(bytes, offset - start);
      this.write(to, joined, start);
    }
  }

  launch(step, workgroups, sizes) {
    const program = this.#programs.get(step.kernel);
    const { maxComputeWorkgroupsPerDimension, minUniformBufferOffsetAlignment } = this.#device.limits;
    if (workgroups * program.shader.workgroup_size > this.maxIndex)
      throw new DeviceError(`${step.origin} has too much work for a GPU`);
    const group = this.#bindGroups.get(step) ?? this.#bind(step, program);
    if (this.#argumentBytes + program.uniformBytes > UNIFORM_BYTES) this.#submit();
    this.#arguments.set([workgroups, step.firstSite, ...sizes.map(Number)], this.#argumentBytes / 4);
    this.#pass ??= this.#commands().beginComputePass();
    this.#pass.setPipeline(program.pipeline);
    this.#pass.setBindGroup(0, group, [this.#argumentBytes]);
    const rows = Math.ceil(workgroups / maxComputeWorkgroupsPerDimension);
    this.#pass.dispatchWorkgroups(Math.ceil(workgroups / rows), rows);
    this.#argumentBytes += roundedUp(program.uniformBytes, minUniformBufferOffsetAlignment);
  }

  /** A part may also have a byte offset, which is a multiple of 4. */
  async read(parts) {
    const sources = [[this.#fault, FAULT_BYTES], ...parts.map(([buffer, ...rest]) => [this.#buffer(buffer), ...rest])];
    const stagings = sources.map(([source, size, start = 0]) => {
      const usage = GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST;
      const staging = this.#device.createBuffer({ size: roundedUp(size, 4), usage });
      this.#commands().copyBufferToBuffer(source, start, staging, 0, staging.size);
      return staging;
    });
    this.#submit();
    try {
      await this.#settle(stagings.map((staging) => staging.mapAsync(GPUMapMode.READ)));
      const mapped = stagings.map((staging, n) => new Uint8Array(staging.getMappedRange(), 0, sources[n][1]));
      const [fault, ...results] = mapped.map((bytes) => bytes.slice());
      const [flag, site, , , size] = new Int32Array(fault.buffer);
      if (flag) throw new IndexFault(site, new BigInt64Array(fault.buffer)[1], size);
      return results;
    } finally {
      stagings.forEach((staging) => staging.destroy());
    }
  }

  close() {
    this.#device.destroy();
  }

  /** Waits for the mappings, and throws any error since the last wait. */
  async #settle(mappings) {
    const scopes = ERROR_KINDS.map(() => this.#device.popErrorScope());
    ERROR_KINDS.forEach((kind) => this.#device.pushErrorScope(kind));
    const outcomes = await Promise.allSettled([...scopes, ...mappings]);
    const errors = outcomes.map(({ value, reason }) => value ?? reason).filter(Boolean);
    if (!errors.length) return;
    // A buffer for which there was no memory stays invalid.
    this.#working.forEach((buffer) => buffer.destroy());
    this.#working.clear();
    this.#bindGroups.clear();
    throw new DeviceError(this.#loss ?? `the GPU failed: ${errors[0].message}`, { cause: errors[0] });
  }

  get #maxBufferBytes() {
    const { maxBufferSize, maxStorageBufferBindingSize } = this.#device.limits;
    return Math.min(maxBufferSize, maxStorageBufferBindingSize, 2 ** 31) - 16;
  }

  #create(size) {
    if (size > this.#maxBufferBytes) {
      throw new DeviceError(`a tensor needs ${size} bytes, but a buffer of this GPU holds ${this.#maxBufferBytes}`);
    }
    const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
    return this.#device.createBuffer({ size: roundedUp(Math.max(size, 1), 16), usage });
  }

  #buffer(buffer) {
    const fixed = this.#weights.get(buffer) ?? this.#lent.get(buffer);
    if (!fixed) this.reserve(buffer, 0);
    return fixed ?? this.#working.get(buffer);
  }

  #bind(step, program) {
    const buffers = step.buffers.map((buffer) => this.#buffer(buffer));
    if (program.shader.checks_indices) buffers.push(this.#fault);
    const resources = [{ buffer: this.#uniforms, size: program.uniformBytes }, ...buffers.map((x) => ({ buffer: x }))];
    const entries = resources.map((resource, binding) => ({ binding, resource }));
    this.#bindGroups.set(step, this.#device.createBindGroup({ layout: program.layout, entries }));
    return this.#bindGroups.get(step);
  }

  /** The encoder, outside any pass. */
  #commands() {
    this.#pass?.end();
    this.#pass = null;
    return (this.#encoder ??= this.#device.createCommandEncoder());
  }

  #submit() {
    if (!this.#encoder) return;
    this.#device.queue.writeBuffer(this.#uniforms, 0, this.#arguments, 0, this.#argumentBytes / 4);
    this.#device.queue.submit([this.#commands().finish()]);
    [this.#encoder, this.#argumentBytes] = [null, 0];
  }
}
