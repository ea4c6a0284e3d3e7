// Makes an instance of the WebAssembly kernels, for one thread.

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

/** The kernels by name. The stack grows down from `stackEnd`. */
export async function instantiate(module, memory, stackEnd) {
  const env = {
    __linear_memory: memory,
    __stack_pointer: new WebAssembly.Global({ value: "i32", mutable: true }, stackEnd),
    __indirect_function_table: new WebAssembly.Table({ element: "anyfunc", initial: 0 }),
  };
  for (const { name } of WebAssembly.Module.imports(module)) {
    // The float32 function has an f after its name.
    env[name] ??= C_LIBRARY[name] ?? Math[name] ?? C_LIBRARY[name.slice(0, -1)] ?? Math[name.slice(0, -1)];
  }
  return (await WebAssembly.instantiate(module, { env })).exports;
}
