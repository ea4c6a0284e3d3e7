// What generated CUDA C takes from its compiler, for g++. With LAUNCHER defined, also what runs a grid of it.

struct Position { unsigned x; };
extern Position blockIdx, threadIdx;
void __syncthreads();

#define __global__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static __attribute__((section("shared_memory")))

inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float widen_float16(unsigned short x) { return __builtin_bit_cast(_Float16, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

// Threads take turns only at barriers.
#define ATOMIC(name, result) \
  template <typename T, typename U> T atomic##name(T* word, U x) { T old = *word; *word = result; return old; }
ATOMIC(Add, __builtin_classify_type(old) == 1 ? T((unsigned long long)old + (unsigned long long)x) : old + x)
ATOMIC(Min, old < x ? old : x) ATOMIC(Max, old > x ? old : x) ATOMIC(Exch, x)
ATOMIC(And, old & x) ATOMIC(Or, old | x) ATOMIC(Xor, old ^ x)
template <typename T> T atomicCAS(T* word, T expected, T x) { T old = *word; *word = old == expected ? x : old; return old; }

#define UNARY(name) extern "C" float name##f(float); extern "C" double name(double);
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(sqrt) UNARY(exp) UNARY(log) UNARY(log1p) UNARY(erf)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
extern "C" {
float fmodf(float, float), powf(float, float), fmaf(float, float, float);
double fmod(double, double), pow(double, double), fma(double, double, double);
}

#ifndef LAUNCHER

__shared__ char some_shared_memory __attribute__((used));
extern "C" char __start_shared_memory[] __attribute__((visibility("hidden")));
extern "C" char __stop_shared_memory[] __attribute__((visibility("hidden")));
extern "C" void poison_shared_memory() {
  __builtin_memset(__start_shared_memory, 0xFF, __stop_shared_memory - __start_shared_memory);
}

#else

#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <ucontext.h>

enum { MAX_THREADS = 1024, STACK_BYTES = 1 << 20, DIVERGED = -1 };
Position blockIdx, threadIdx;

static void (*entry)(void**);
static void** arguments;
static jmp_buf scheduler, fibres[MAX_THREADS];  // swapcontext would make a system call at each switch
static unsigned started, waiting;
static sigjmp_buf failed;

static void yield() {
  if (!_setjmp(fibres[threadIdx.x])) _longjmp(scheduler, 1);
}

void __syncthreads() {
  waiting++;
  yield();
}

static void fibre() {
  for (;;) {
    yield();
    entry(arguments);
  }
}

static void start(unsigned thread) {
  static char* stacks = (char*)malloc((size_t)MAX_THREADS * STACK_BYTES);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks + (size_t)thread * STACK_BYTES, 0, STACK_BYTES};
  makecontext(&context, fibre, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

static void resume() {
  if (!_setjmp(scheduler)) _longjmp(fibres[threadIdx.x], 1);
}

static int run(unsigned workgroups, unsigned threads, bool has_barriers) {
  while (has_barriers && started < threads) start(started++);
  for (blockIdx.x = 0; blockIdx.x < workgroups; blockIdx.x++) {
    do {
      waiting = 0;
      for (unsigned turn = 0; turn < threads; turn++) {
        threadIdx.x = blockIdx.x % 2 ? threads - 1 - turn : turn;  // a missing barrier shows in one order or the other
        has_barriers ? resume() : entry(arguments);
      }
    } while (waiting == threads);
    if (waiting) return DIVERGED;
  }
  return 0;
}

// Gives 0, the signal that stopped the kernel, or DIVERGED if only some threads came to a barrier.
extern "C" int launch(void (*kernel)(void**), void** pointers, unsigned workgroups, unsigned threads, bool has_barriers) {
  const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};
  struct sigaction catching = {}, before[5];
  catching.sa_handler = [](int signal) { siglongjmp(failed, signal); };
  for (int n = 0; n < 5; n++) sigaction(signals[n], &catching, &before[n]);
  entry = kernel, arguments = pointers;
  int outcome = sigsetjmp(failed, 1);
  if (!outcome) outcome = run(workgroups, threads, has_barriers);
  for (int n = 0; n < 5; n++) sigaction(signals[n], &before[n], nullptr);
  if (outcome) started = 0;  // the fibres are in the middle of that kernel
  return outcome;
}

#endif
