// Finds out what the browser has, before any of a back end is downloaded.
// An adapter has a `description`, says if it `isSoftware`, and carries what its back end needs to open it.

import { DeviceError, InputError } from "./chervil-errors.js";

const SOFTWARE = /swiftshader|llvmpipe|lavapipe|softpipe|software|basic render/i;
const SIMD_SPLAT = [0xfd, 0x0f];
const RELAXED_TRUNCATE = [0xfd, 0x81, 0x02];

async function webgpu() {
  if (!globalThis.navigator?.gpu) {
    const reason = globalThis.isSecureContext === false ? "it needs HTTPS or localhost" : "the browser lacks it";
    throw new DeviceError(reason);
  }
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) throw new DeviceError("the browser offers no adapter");
  const info = adapter.info ?? {};
  const description = info.description || [info.vendor, info.architecture].filter(Boolean).join(" ") || "a GPU";
  const isSoftware = Boolean(info.isFallbackAdapter ?? adapter.isFallbackAdapter) || SOFTWARE.test(description);
  return { adapter, description, isSoftware };
}

/** Whether a module is valid whose one function applies these instructions to the number 0. */
function accepts(...instructions) {
  const body = [0, 0x41, 0, ...instructions, 0x1a, 0x0b];
  const head = [0, 0x61, 0x73, 0x6d, 1, 0, 0, 0, 1, 4, 1, 0x60, 0, 0, 3, 2, 1, 0];
  return WebAssembly.validate(new Uint8Array([...head, 10, body.length + 2, 1, body.length, ...body]));
}

function wasm({ relaxedSimd, threads }) {
  if (!globalThis.WebAssembly || !accepts(...SIMD_SPLAT)) throw new DeviceError("the browser has no WebAssembly SIMD");
  const isRelaxed = relaxedSimd && accepts(...SIMD_SPLAT, ...RELAXED_TRUNCATE);
  const file = `kernels-${isRelaxed ? "relaxed-simd" : "simd128"}.wasm`;
  if (threads > 1 && !globalThis.crossOriginIsolated) {
    const headers = "Cross-Origin-Opener-Policy: same-origin and Cross-Origin-Embedder-Policy: require-corp";
    throw new InputError(`${threads} threads need a cross-origin isolated page; serve it with ${headers}`);
  }
  const cores = (globalThis.crossOriginIsolated && navigator.hardwareConcurrency) || 1;
  const description = isRelaxed ? "relaxed SIMD" : "SIMD";
  return { file, description, isSoftware: false, threads: threads ?? cores, needsThreads: threads > 1 };
}

function webgl() {
  const canvas =
    globalThis.document?.createElement("canvas") ?? (globalThis.OffscreenCanvas && new OffscreenCanvas(1, 1));
  const gl = canvas?.getContext("webgl2", { antialias: false, depth: false, powerPreference: "high-performance" });
  if (!gl) throw new DeviceError("the browser offers no WebGL 2");
  const renderer = gl.getExtension("WEBGL_debug_renderer_info")?.UNMASKED_RENDERER_WEBGL ?? gl.RENDERER;
  const description = gl.getParameter(renderer);
  // A page may hold only a few contexts, so one that is done with goes at once.
  const release = () => gl.isContextLost() || gl.getExtension("WEBGL_lose_context")?.loseContext();
  return { gl, description, isSoftware: SOFTWARE.test(description), release };
}

export const BACKENDS = {
  webgpu: { find: webgpu, module: () => import("./chervil-webgpu.js") },
  wasm: { find: wasm, module: () => import("./chervil-wasm.js") },
  webgl: { find: webgl, module: () => import("./chervil-webgl.js") },
};
