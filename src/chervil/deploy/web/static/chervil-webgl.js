// The WebGL 2 device. chervil-plan.js says what a device does. It needs no extension.
// A buffer is a texture of 16 bytes a texel, and a launch draws its result with a fragment for each texel.

import { DeviceError, IndexFault } from "./chervil-errors.js";
import { inflated } from "./chervil-files.js";

const ROW_BITS = 11; // a row has 2048 texels, which every WebGL 2 allows
const ROW_TEXELS = 1 << ROW_BITS;
const TEXEL_BYTES = 16;

const HEAD = `#version 300 es
precision highp float;
precision highp int;
precision highp usampler2D;
#define ROW_BITS ${ROW_BITS}
`;
const KERNEL_HEAD = `${HEAD}uvec4 result = uvec4(0), fault = uvec4(0);\n`;
const COVER = `${HEAD}void main() { gl_Position = vec4(gl_VertexID == 1 ? 3 : -1, gl_VertexID == 2 ? 3 : -1, 0, 1); }`;
const DRAW = `out uvec4 texel;
void main() { work((int(gl_FragCoord.y) << ROW_BITS) + int(gl_FragCoord.x)); texel = result; }`;
// A fragment cannot write a fault elsewhere, so the kernel runs again for points. Only one with a fault is in view.
const CHECK = `flat out uvec4 found;
void main() {
  work(gl_VertexID);
  found = fault;
  gl_PointSize = 1.0;
  gl_Position = vec4(fault.x == 0u ? 9 : 0, 0, 0, 1);
}`;
const REPORT = `${HEAD}flat in uvec4 found; out uvec4 texel; void main() { texel = found; }`;

/** The width and height of the texture that holds `size` bytes. */
function extent(size) {
  const texels = Math.max(Math.ceil(size / TEXEL_BYTES), 1);
  return [Math.min(texels, ROW_TEXELS), Math.ceil(texels / ROW_TEXELS)];
}

export async function open({ gl, release }, deflated) {
  const shaders = await inflated(deflated);
  // All are started before any status is queried, so that the browser may compile them in parallel.
  const linking = shaders.map(({ name, code, writes, checks_indices }) => ({
    name,
    written: writes.indexOf(true),
    draw: link(gl, COVER, KERNEL_HEAD + code + DRAW),
    check: checks_indices && link(gl, KERNEL_HEAD + code + CHECK, REPORT),
  }));
  const ready = ({ draw, check, ...rest }) => ({ ...rest, draw: linked(gl, draw), check: check && linked(gl, check) });
  return new WebGl(gl, new Map(linking.map((kernel) => [kernel.name, ready(kernel)])), release);
}

function link(gl, vertexSource, fragmentSource) {
  if (gl.isContextLost()) throw new DeviceError("WebGL does not start: the GPU was lost");
  const program = gl.createProgram();
  const sources = { [gl.VERTEX_SHADER]: vertexSource, [gl.FRAGMENT_SHADER]: fragmentSource };
  for (const [kind, source] of Object.entries(sources)) {
    const shader = gl.createShader(Number(kind));
    gl.shaderSource(shader, source);
    gl.compileShader(shader);
    gl.attachShader(program, shader);
  }
  gl.linkProgram(program);
  return program;
}

function linked(gl, program) {
  if (!gl.getProgramParameter(program, gl.LINK_STATUS)) {
    const logs = gl.getAttachedShaders(program)?.map((shader) => gl.getShaderInfoLog(shader)) ?? [];
    throw new DeviceError(`WebGL does not compile a kernel: ${logs.join("") || gl.getProgramInfoLog(program)}`);
  }
  gl.useProgram(program);
  const units = Int32Array.from({ length: 16 }, (_, unit) => unit);
  gl.uniform1iv(gl.getUniformLocation(program, "memories"), units);
  return { program, location: gl.getUniformLocation(program, "arguments") };
}

class WebGl {
  maxIndex = 2n ** 31n - 1n;
  #gl;
  #kernels;
  #textures = new Map(); // from a buffer's number to its {texture, framebuffer, size}
  #lent = new Map();
  #faults; // a texel for each launch that has checked indices since the last read
  #checks = 0;

  constructor(gl, kernels, release) {
    [this.#gl, this.#kernels, this.close] = [gl, kernels, release];
    gl.disable(gl.DITHER);
    this.#faults = this.#create(ROW_TEXELS * TEXEL_BYTES);
  }

  keep(buffer, bytes) {
    this.reserve(buffer, bytes.length);
    this.write(buffer, bytes);
  }

  begin() {
    this.#lent.clear();
    this.#clearFaults();
  }

  reserve(buffer, size) {
    const gl = this.#gl;
    const old = this.#textures.get(buffer);
    if (old && size <= old.size) return;
    const grown = this.#create(size);
    this.#textures.set(buffer, grown);
    if (!old) return;
    this.#target(old);
    gl.copyTexSubImage2D(gl.TEXTURE_2D, 0, 0, 0, 0, 0, ...extent(old.size));
    this.#delete(old);
  }

  take(buffer) {
    const memory = { buffer, held: this.#texture(buffer) };
    this.#textures.delete(buffer);
    return memory;
  }

  lend(buffer, { held }) {
    this.#lent.set(buffer, held);
  }

  /** It goes back to the buffer that it came from, so a state alternates between two sets of memory. */
  free({ buffer, held }) {
    if (this.#textures.has(buffer)) this.#delete(held);
    else this.#textures.set(buffer, held);
  }

  write(buffer, bytes, row = 0) {
    const gl = this.#gl;
    const [width, height] = extent(bytes.length);
    const words = new Uint32Array((width * height * TEXEL_BYTES) / 4);
    new Uint8Array(words.buffer).set(bytes);
    gl.bindTexture(gl.TEXTURE_2D, this.#texture(buffer).texture);
    gl.texSubImage2D(gl.TEXTURE_2D, 0, 0, row, width, height, gl.RGBA_INTEGER, gl.UNSIGNED_INT, words);
  }

  copy(from, to, offset, size) {
    const gl = this.#gl;
    const [source, destination] = [this.#texture(from), this.#texture(to)];
    if (offset === 0) {
      this.#target(source);
      gl.bindTexture(gl.TEXTURE_2D, destination.texture);
      gl.copyTexSubImage2D(gl.TEXTURE_2D, 0, 0, 0, 0, 0, ...extent(size));
    } else {
      // The bytes fall elsewhere in their texels and rows, so they go by way of the host.
      const [row, before] = [Math.floor(offset / (ROW_TEXELS * TEXEL_BYTES)), offset % (ROW_TEXELS * TEXEL_BYTES)];
      const joined = this.#download(destination, before + size, row);
      joined.set(this.#download(source, size), before);
      this.write(to, joined, row);
    }
  }

  launch(step, texels, sizes) {
    const gl = this.#gl;
    const { written, draw, check } = this.#kernels.get(step.kernel);
    const args = new Int32Array(4 * Math.ceil((2 + sizes.length) / 4));
    args.set([texels, step.firstSite, ...sizes.map(Number)]);
    const textures = step.buffers.map((buffer) => this.#texture(buffer));
    const [result] = textures.splice(written, 1);
    const run = ({ program, location }, target, viewport, ...primitives) => {
      this.#target(target);
      textures.forEach(({ texture }, unit) => {
        gl.activeTexture(gl.TEXTURE0 + unit);
        gl.bindTexture(gl.TEXTURE_2D, texture);
      });
      gl.useProgram(program);
      gl.uniform4iv(location, args);
      gl.viewport(...viewport);
      gl.drawArrays(...primitives);
    };
    run(draw, result, [0, 0, ...extent(texels * TEXEL_BYTES)], gl.TRIANGLES, 0, 3);
    if (check) run(check, this.#faults, [this.#checks++, 0, 1, 1], gl.POINTS, 0, texels);
    if (this.#checks === ROW_TEXELS) this.read([]);
  }

  read(parts) {
    const gl = this.#gl;
    const results = parts.map(([buffer, size]) => this.#download(this.#texture(buffer), size));
    const faults = new Int32Array(this.#download(this.#faults, this.#checks * TEXEL_BYTES).buffer);
    this.#clearFaults();
    const errors = [];
    for (let code; (code = gl.getError()) && !errors.includes(code);) errors.push(code);
    if (gl.isContextLost()) throw new DeviceError("the GPU was lost; load the model again");
    const isOutOfMemory = errors.includes(gl.OUT_OF_MEMORY);
    if (isOutOfMemory) this.close(); // what its textures hold is now undefined
    if (errors.length) throw new DeviceError(`the GPU failed: ${isOutOfMemory ? "out of memory" : `error ${errors}`}`);
    const first = faults.findIndex(Boolean);
    if (first < 0) return results;
    const [site, low, high, size] = faults.subarray(first);
    throw new IndexFault(site, (BigInt(high) << 32n) + BigInt(low >>> 0), size);
  }

  #clearFaults() {
    if (!this.#checks) return;
    this.#target(this.#faults);
    this.#gl.clearBufferuiv(this.#gl.COLOR, 0, [0, 0, 0, 0]);
    this.#checks = 0;
  }

  #delete({ framebuffer, texture }) {
    this.#gl.deleteFramebuffer(framebuffer);
    this.#gl.deleteTexture(texture);
  }

  #texture(buffer) {
    if (this.#lent.has(buffer)) return this.#lent.get(buffer);
    this.reserve(buffer, 0);
    return this.#textures.get(buffer);
  }

  /** The new texture is left bound. */
  #create(size) {
    const gl = this.#gl;
    const [width, height] = extent(size);
    const maxHeight = gl.getParameter(gl.MAX_TEXTURE_SIZE) ?? Infinity; // a lost context has none, and `read` says so
    if (height > maxHeight) {
      const maxBytes = maxHeight * ROW_TEXELS * TEXEL_BYTES;
      throw new DeviceError(`a tensor needs ${size} bytes, but a texture of this GPU holds ${maxBytes}`);
    }
    const texture = gl.createTexture();
    gl.bindTexture(gl.TEXTURE_2D, texture);
    gl.texStorage2D(gl.TEXTURE_2D, 1, gl.RGBA32UI, width, height);
    gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MIN_FILTER, gl.NEAREST);
    gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MAG_FILTER, gl.NEAREST);
    return { texture, framebuffer: null, size: width * height * TEXEL_BYTES };
  }

  /** Makes it the texture that is drawn to and copied from. */
  #target(held) {
    const gl = this.#gl;
    const isNew = !held.framebuffer;
    gl.bindFramebuffer(gl.FRAMEBUFFER, (held.framebuffer ??= gl.createFramebuffer()));
    if (isNew) gl.framebufferTexture2D(gl.FRAMEBUFFER, gl.COLOR_ATTACHMENT0, gl.TEXTURE_2D, held.texture, 0);
  }

  #download(held, size, row = 0) {
    if (!size) return new Uint8Array(0);
    const gl = this.#gl;
    const [width, height] = extent(size);
    const words = new Uint32Array((width * height * TEXEL_BYTES) / 4);
    this.#target(held);
    gl.readPixels(0, row, width, height, gl.RGBA_INTEGER, gl.UNSIGNED_INT, words);
    return new Uint8Array(words.buffer.slice(0, size));
  }
}
