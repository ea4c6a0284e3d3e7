/* The model "$name", exported by Chervil $version for $triple ($isa).
 *
 * Link $object and the math library, and ship $name.weights:
 *
 *     ${name}_engine *engine;
 *     ${name}_inputs inputs;
 *     ${name}_outputs outputs;
 *     chervil_status status = ${name}_load("$name.weights", &engine);
 *     if (status != CHERVIL_OK) return puts(${name}_status_text(status));
 *     ... set each input's data and shape ...
 *     if (${name}_run(engine, &inputs, &outputs) != CHERVIL_OK) puts(${name}_error(engine));
 *     ${name}_unload(engine);
 *
 * One thread at a time may use an engine. Different engines may run at once.
 */
#ifndef $guard
#define $guard

#include <stddef.h>
#include <stdint.h>
$thread_references
#ifdef __cplusplus
extern "C" {
#endif

/* All exported models share these. */
#ifndef CHERVIL_INTERFACE
#define CHERVIL_INTERFACE 1

typedef enum chervil_status {
    CHERVIL_OK = 0,
    CHERVIL_ERROR_ARGUMENT = 1,    /* a pointer is null, or an argument is out of range */
    CHERVIL_ERROR_PROCESSOR = 2,   /* this processor lacks the instruction set */
    CHERVIL_ERROR_FILE = 3,        /* the weights file cannot be read; errno says why */
    CHERVIL_ERROR_WEIGHTS = 4,     /* the weights are damaged, or come from another export */
    CHERVIL_ERROR_MEMORY = 5,      /* there is not enough memory */
    CHERVIL_ERROR_SHAPE = 6,       /* the inputs' shapes, or sizes that come from their data, do not fit the model */
    CHERVIL_ERROR_INDEX = 7,       /* an index that comes from data is out of range */
    CHERVIL_ERROR_UNSUPPORTED = 8, /* the model allows these sizes, but they need an export of their own */
    CHERVIL_ERROR_STOPPED = 9,     /* the stop function asked for it */
    CHERVIL_ERROR_THREADS = 10     /* a thread cannot be started */
} chervil_status;

/* Calls job(context) `count` times, on different threads if it can, and returns when all calls have returned.
 * Fewer threads only cost speed: calls in any order, even one after another, give the same result. */
typedef void chervil_parallel(void *pool, int count, void (*job)(void *context), void *context);

/* Returns non-zero to end the run. */
typedef int chervil_stop(void *context);

#endif

typedef struct ${name}_engine ${name}_engine;

/* Tensors are dense, in row-major order. Give every size, also those that are fixed. Sizes with one name must be
 * equal. A bool is a byte of 0 or 1, and other types that C lacks are given as their bits. */
typedef struct ${name}_inputs {
$inputs
} ${name}_inputs;

/* The data belongs to the engine. It lasts until the next run has returned, so it may be that run's input. */
typedef struct ${name}_outputs {
$outputs
} ${name}_outputs;

/* Checks the processor, reads the weights and checks them. On an error, *engine is null. */
chervil_status ${name}_load(const char *weights_path, ${name}_engine **engine);

/* The same for the file's bytes, which must outlive the engine. At an address that is a multiple of 64, as a mapped
 * file has, they are not copied, and engines share them. */
chervil_status ${name}_load_memory(const void *weights, size_t size, ${name}_engine **engine);

/* Ends the engine's threads, and frees it and its outputs. Null is allowed. */
void ${name}_unload(${name}_engine *engine);

/* On an error, `outputs` is as it was, and the engine can run again. */
chervil_status ${name}_run(${name}_engine *engine, const ${name}_inputs *inputs, ${name}_outputs *outputs);

/* Why the last run failed, with the input or node and the numbers, in UTF-8. It is empty after a success. */
const char *${name}_error(const ${name}_engine *engine);

/* What a status means. */
const char *${name}_status_text(chervil_status status);

/* Later runs use 1 to $max_threads threads, the caller's among them. The default is 1. If `parallel` is null, the engine
 * starts a pool of its own, which sleeps between runs; if that fails, it is left with one thread. Otherwise each run
 * calls `parallel` once, with `pool`. Threads spin during a run, so give no more than there are free cores. */
chervil_status ${name}_set_threads(${name}_engine *engine, int threads, chervil_parallel *parallel, void *pool);

/* Later runs call `stop` after each kernel and each pass of a loop, on one of their threads. Null turns it off. */
chervil_status ${name}_set_stop(${name}_engine *engine, chervil_stop *stop, void *context);

#ifdef __cplusplus
}
#endif

#endif
