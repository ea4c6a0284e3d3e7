// Shares a launch's tasks among threads, each with its own instance of the kernels over one memory.
//
// Each thread has a range of the tasks, so that it tends to read what it wrote last, and then it takes from the others'.
// A launch ends when its tasks are done, so nobody waits for a thread that is asleep. A page's main thread may not
// sleep, so the launching thread spins for the last tasks.

// Positions of 32-bit words. Those that different threads write lie in different cache lines.
const [EPOCH, KERNEL, TASKS, CHUNKS, PAGES, IS_CLOSED, HAS_FAILED] = [0, 1, 2, 3, 4, 5, 6];
const LINE = 32;
const DONE = LINE;
const leftOf = (thread) => (2 + thread) * LINE;

const PAGE = 65536;
const CHUNKS_PER_THREAD = 32; // more tasks than so many are claimed several at a time
const SPIN_MILLISECONDS = 1; // for the next launch, before a worker sleeps

/** What every thread sees of the pool. */
export class Team {
  #control;
  #kernels;
  #memory;
  #arguments;
  #threads;
  #pages = 0;

  constructor({ control, memory, address, threads }, kernels) {
    [this.#control, this.#memory, this.#arguments, this.#threads] = [control, memory, address, threads];
    this.#kernels = kernels;
  }

  static control(threads) {
    return new Int32Array(new SharedArrayBuffer(4 * leftOf(threads)));
  }

  /** On thread 0. It returns false if a kernel trapped. */
  launch(kernel, tasks, bytes) {
    const control = this.#control;
    const chunks = Math.min(tasks, CHUNKS_PER_THREAD * this.#threads);
    control[KERNEL] = kernel;
    control[TASKS] = tasks;
    control[CHUNKS] = chunks;
    control[PAGES] = this.#pages = bytes / PAGE;
    control[HAS_FAILED] = control[DONE] = 0;
    for (let thread = 0; thread < this.#threads; thread++)
      Atomics.store(control, leftOf(thread), this.#firstChunk(thread + 1) - this.#firstChunk(thread));
    this.#wake();
    this.#work(0);
    while (Atomics.load(control, DONE) < chunks) Atomics.pause?.();
    return !control[HAS_FAILED];
  }

  /** On the other threads, until `close`. */
  serve(thread) {
    const control = this.#control;
    for (let epoch; (epoch = Atomics.load(control, EPOCH)), !control[IS_CLOSED];) {
      this.#work(thread);
      const end = performance.now() + SPIN_MILLISECONDS;
      for (let n = 1; Atomics.load(control, EPOCH) === epoch; n++) {
        if (n % 256 === 0 && performance.now() > end) Atomics.wait(control, EPOCH, epoch);
        else Atomics.pause?.();
      }
    }
  }

  close() {
    this.#control[IS_CLOSED] = 1;
    this.#wake();
  }

  #wake() {
    Atomics.add(this.#control, EPOCH, 1);
    Atomics.notify(this.#control, EPOCH);
  }

  #firstChunk(thread) {
    return Math.ceil((thread * this.#control[CHUNKS]) / this.#threads);
  }

  #work(thread) {
    const control = this.#control;
    for (let n = 0; n < this.#threads; n++) {
      const owner = (thread + n) % this.#threads;
      // A launch cannot end while a chunk of it is claimed, so only then may its description be read.
      for (let left; Atomics.load(control, leftOf(owner)) > 0 && (left = Atomics.sub(control, leftOf(owner), 1)) > 0;) {
        this.#run(this.#firstChunk(owner + 1) - left, thread);
        Atomics.add(control, DONE, 1);
      }
    }
  }

  #run(chunk, thread) {
    const control = this.#control;
    const first = Math.floor((chunk * control[TASKS]) / control[CHUNKS]);
    const end = Math.floor(((chunk + 1) * control[TASKS]) / control[CHUNKS]);
    try {
      if (this.#pages !== control[PAGES]) this.#pages = this.#memory.grow(0); // a busy thread learns of growth late
      this.#kernels[control[KERNEL]](this.#arguments, first, end, thread);
    } catch {
      control[HAS_FAILED] = 1;
    }
  }
}
