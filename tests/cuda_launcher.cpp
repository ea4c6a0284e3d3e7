// Runs a grid on one host thread, with a fibre for each CUDA thread. Between barriers a warp runs as far as it can
// before the next one starts, and so does a thread between warp-level instructions.

#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

// The keys of FAULTS in cuda_host.py.
enum Fault {
  DIVERGED_BLOCK = -1, DIVERGED_WARP = -2, PARTIAL_MASK = -3, OUTSIDE_SHARED = -4, MISALIGNED = -5,
  PENDING_AT_EXIT = -6, OVERLAPPING_COPIES = -7, BAD_SOURCE_SIZE = -8, TOO_MANY_COPIES = -9,
};
enum { WARP = 32, MAX_THREADS = 1024, MAX_OPCODES = 256 };
enum { STACK_BYTES = (1 << 20) + 13 * 64 };  // not a power of two, or all stacks would share their cache sets

static sigjmp_buf failed;
static void require(bool condition, int fault) { if (!condition) siglongjmp(failed, fault); }

// Shared memory

struct Region { char* start; size_t size; };
enum { STATIC, DYNAMIC, REGION_BYTES = 1 << 20, DYNAMIC_ALIGNMENT = 128 };
static Region shared[2];
void* dynamic_shared_memory;

unsigned long __cvta_generic_to_shared(const void* pointer) {
  for (int n = STATIC; n <= DYNAMIC; n++)
    if (size_t offset = (const char*)pointer - shared[n].start; offset <= shared[n].size) return (n + 1) * REGION_BYTES + offset;
  return 0;
}

static char* shared_pointer(unsigned address, unsigned bytes) {
  unsigned n = address / REGION_BYTES - 1, offset = address % REGION_BYTES;
  require(n <= DYNAMIC && offset + bytes <= shared[n].size, OUTSIDE_SHARED);
  require(!((size_t)(shared[n].start + offset) & (bytes - 1)), MISALIGNED);
  return shared[n].start + offset;
}

static size_t padded(size_t bytes) { return (bytes + DYNAMIC_ALIGNMENT - 1) / DYNAMIC_ALIGNMENT * DYNAMIC_ALIGNMENT; }

// It ends at a page that faults, but for the padding that its alignment needs.
static void place_dynamic_shared_memory(size_t bytes) {
  static char* end = (char*)mmap(nullptr, 3 * REGION_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + 2 * REGION_BYTES;
  if (bytes != shared[DYNAMIC].size) {
    size_t page = getpagesize(), open = (bytes + page - 1) / page * page;
    mprotect(end - REGION_BYTES, REGION_BYTES, PROT_NONE);
    mprotect(end - open, open, PROT_READ | PROT_WRITE);
  }
  shared[DYNAMIC] = {end - padded(bytes), bytes};
  dynamic_shared_memory = shared[DYNAMIC].start;
}

// Fibres

typedef void WarpModel(PtxOperand* const* lanes, int opcode);
enum State { EXITED, AT_BARRIER, AT_INSTRUCTION };
struct Thread {
  void* context[5];
  State state;
  size_t site;  // of the warp-level instruction
};

Position blockIdx, threadIdx;
static void (*entry)(void**);
static void** arguments;
static Thread threads[MAX_THREADS];
static void* scheduler[5];
static unsigned started, last_thread, step;
static struct { WarpModel* model; int opcode; PtxOperand* lanes[WARP]; } instruction;

// The C library's jumps cost several times as much, and swapcontext makes a system call.
__attribute__((noinline)) static void jump(void** to) { __builtin_longjmp(to, 1); }
__attribute__((noinline)) static void transfer(void** from, void** to) { if (!__builtin_setjmp(from)) jump(to); }

static void yield(State state) {
  Thread& thread = threads[threadIdx.x];
  thread.state = state;
  transfer(thread.context, threadIdx.x == last_thread ? scheduler : threads[threadIdx.x += step].context);
}

void __syncthreads() { yield(AT_BARRIER); }

// Returns when the model has run, once for the whole warp.
static void converge(WarpModel* model, PtxOperand* operands, int opcode, const void* site, const void* caller = nullptr) {
  instruction.model = model, instruction.opcode = opcode, instruction.lanes[threadIdx.x % WARP] = operands;
  threads[threadIdx.x].site = (size_t)site ^ (size_t)caller << 24;
  yield(AT_INSTRUCTION);
}

#include "cuda_ptx.h"

static void fibre() {
  transfer(threads[started].context, scheduler);
  for (;;) {
    entry(arguments);
    require(!copies[threadIdx.x].count, PENDING_AT_EXIT);
    yield(EXITED);
  }
}

__attribute__((noinline)) static void start_fibre() {
  static char* stacks = (char*)malloc((size_t)MAX_THREADS * STACK_BYTES);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks + (size_t)started * STACK_BYTES, 0, STACK_BYTES};
  makecontext(&context, fibre, 0);
  copies[started].count = 0;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Gives how many of its threads wait at a barrier.
static unsigned run_warp(unsigned first, unsigned count, bool backwards) {
  for (;;) {
    threadIdx.x = backwards ? first + count - 1 : first;
    last_thread = backwards ? first : first + count - 1;
    step = backwards ? -1 : 1;
    transfer(scheduler, threads[threadIdx.x].context);
    count_copy_conflicts();
    unsigned at_barrier = 0, at_instruction = 0, at_same_site = 0;
    for (Thread* thread = threads + first; thread < threads + first + count; thread++) {
      at_barrier += thread->state == AT_BARRIER;
      at_instruction += thread->state == AT_INSTRUCTION;
      at_same_site += thread->site == threads[first].site;
    }
    if (!at_instruction) return at_barrier;
    require(at_instruction == WARP && at_same_site == WARP, DIVERGED_WARP);
    instruction.model(instruction.lanes, instruction.opcode);
  }
}

static void run_block(unsigned size, bool needs_fibres) {
  bool backwards = blockIdx.x % 2;  // a missing barrier shows in one order or the other
  if (!needs_fibres) {
    for (unsigned turn = 0; turn < size; turn++) threadIdx.x = backwards ? size - 1 - turn : turn, entry(arguments);
    return;
  }
  for (; started < size; started++) start_fibre();
  for (unsigned waiting = size, warps = (size + WARP - 1) / WARP; waiting;) {
    waiting = 0;
    for (unsigned turn = 0; turn < warps; turn++) {
      unsigned first = (backwards ? warps - 1 - turn : turn) * WARP;
      waiting += run_warp(first, size - first < WARP ? size - first : WARP, backwards);
    }
    require(!waiting || waiting == size, DIVERGED_BLOCK);
  }
}

static void run_grid(unsigned blocks, unsigned size, bool needs_fibres) {
  const Region dynamic = shared[DYNAMIC];
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    memset(shared[STATIC].start, 0xFF, shared[STATIC].size);
    memset(dynamic.start, 0xFF, padded(dynamic.size));
    run_block(size, needs_fibres);
    for (size_t n = dynamic.size; n < padded(dynamic.size); n++) require(dynamic.start[n] == (char)0xFF, SIGSEGV);
  }
}

struct Kernel { void (*entry)(void**); char *shared_start, *shared_stop; };

// Gives 0, a Fault, or the signal that stopped the kernel.
extern "C" int launch(const Kernel* kernel, void** pointers, unsigned blocks, unsigned size, unsigned dynamic_bytes, bool needs_fibres) {
  const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};
  struct sigaction catching = {}, before[5];
  catching.sa_handler = [](int signal) { siglongjmp(failed, signal); };
  for (int n = 0; n < 5; n++) sigaction(signals[n], &catching, &before[n]);
  entry = kernel->entry, arguments = pointers;
  shared[STATIC] = {kernel->shared_start, size_t(kernel->shared_stop - kernel->shared_start)};
  place_dynamic_shared_memory(dynamic_bytes);
  int outcome = sigsetjmp(failed, 1);
  if (!outcome) run_grid(blocks, size, needs_fibres);
  for (int n = 0; n < 5; n++) sigaction(signals[n], &before[n], nullptr);
  if (outcome) started = 0, count_copy_conflicts();  // the fibres are in the middle of that kernel
  return outcome;
}
