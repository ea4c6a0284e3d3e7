// What generated CUDA C takes from its compiler, for g++. cuda_launcher.cpp defines what is only declared here.

struct Position { unsigned x; };
extern Position blockIdx, threadIdx;
extern void* dynamic_shared_memory;
void __syncthreads();
void __syncwarp(unsigned mask = ~0u);
unsigned long __cvta_generic_to_shared(const void*);
float __shfl_xor_sync(unsigned mask, float value, int distance);
int __shfl_xor_sync(unsigned mask, int value, int distance);
unsigned __shfl_xor_sync(unsigned mask, unsigned value, int distance);

// An asm statement becomes a call of a model, with the operands in the instruction's order.
union PtxOperand { float f; unsigned r; unsigned short h; unsigned long long l; };  // named as the constraints are
typedef void PtxModel(PtxOperand*, int opcode, const void* caller);

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static __attribute__((section(SHARED_SECTION)))

inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

// Threads take turns only at barriers and warp-level instructions.
#define ATOMIC(name, result) \
  template <typename T, typename U> T atomic##name(T* word, U x) { T old = *word; *word = result; return old; }
ATOMIC(Add, __builtin_classify_type(old) == 1 ? T((unsigned long long)old + (unsigned long long)x) : old + x)
ATOMIC(Min, old < x ? old : x) ATOMIC(Max, old > x ? old : x) ATOMIC(Exch, x)
ATOMIC(And, old & x) ATOMIC(Or, old | x) ATOMIC(Xor, old ^ x)
template <typename T> T atomicCAS(T* word, T expected, T x) { T old = *word; *word = old == expected ? x : old; return old; }

#define UNARY(name) extern "C" float name##f(float); extern "C" double name(double);
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(sqrt) UNARY(exp) UNARY(exp2) UNARY(log) UNARY(log1p) UNARY(erf)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
extern "C" {
float fmodf(float, float), powf(float, float), fminf(float, float), fmaxf(float, float), fmaf(float, float, float);
double fmod(double, double), pow(double, double), fma(double, double, double);
}
