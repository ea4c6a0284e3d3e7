// What a kernel takes from the CUDA toolkit, in terms of a few primitives: the functions named __chervil_*.

#define __CUDACC__ 1
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __host__ __attribute__((host))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
#define __managed__ __device__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition)
#define __builtin_expect(value, expected) (value)
#define __builtin_assume_aligned(pointer, ...) ((void*)(pointer))
#define __assume(condition)
#define NULL __null
#define __BOTH __host__ __device__ inline
#define __REFUSED(what) __device__ __attribute__((annotate(what)))

typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t, ssize_t, intptr_t;
typedef __UINTPTR_TYPE__ uintptr_t;
typedef __INT8_TYPE__ int8_t;
typedef __INT16_TYPE__ int16_t;
typedef __INT32_TYPE__ int32_t;
typedef __INT64_TYPE__ int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t, ushort;
typedef unsigned int uint32_t, uint;
typedef __UINT64_TYPE__ uint64_t;
typedef unsigned long ulong;

#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u
#define INT32_MAX INT_MAX
#define INT32_MIN INT_MIN
#define UINT32_MAX UINT_MAX
#define LLONG_MAX 9223372036854775807ll
#define LLONG_MIN (-LLONG_MAX - 1)
#define INT64_MAX __INT64_MAX__
#define INT64_MIN (-INT64_MAX - 1)
#define UINT64_MAX __UINT64_MAX__
#define CHAR_BIT 8

#define __VECTORS(name, T)                                                                  \
  struct name##1 { T x; };                                                                  \
  struct __align__(2 * sizeof(T)) name##2 { T x, y; };                                      \
  struct name##3 { T x, y, z; };                                                            \
  struct __align__(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };           \
  __BOTH name##1 make_##name##1(T x) { return {x}; }                                        \
  __BOTH name##2 make_##name##2(T x, T y) { return {x, y}; }                                \
  __BOTH name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }                        \
  __BOTH name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
__VECTORS(char, signed char) __VECTORS(uchar, unsigned char) __VECTORS(short, short) __VECTORS(ushort, unsigned short)
__VECTORS(int, int) __VECTORS(uint, unsigned) __VECTORS(long, long) __VECTORS(ulong, unsigned long)
__VECTORS(longlong, long long) __VECTORS(ulonglong, unsigned long long) __VECTORS(float, float) __VECTORS(double, double)

struct dim3 {
  unsigned x, y, z;
  __BOTH constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  __BOTH constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
  __BOTH constexpr operator uint3() const { return {x, y, z}; }
};
extern const __device__ uint3 threadIdx, blockIdx;
extern const __device__ dim3 blockDim, gridDim;
constexpr int warpSize = 32;

// Host code is not translated, but a launch in it makes the templates that it names.
typedef struct CUstream_st* cudaStream_t;
extern "C" int cudaConfigureCall(dim3, dim3, size_t = 0, cudaStream_t = 0);

__host__ __device__ void __chervil_fail();
template <class To, class From> __host__ __device__ To __chervil_bitcast(From);
#define assert(condition) ((condition) ? (void)0 : __chervil_fail())
__device__ inline void __trap() { __chervil_fail(); }

// Hints about caches.
template <class T> __device__ T __ldg(const T* p) { return *p; }
#define __ldca __ldg
#define __ldcg __ldg
#define __ldcs __ldg
#define __ldlu __ldg
template <class T> struct __same { typedef T type; };
template <class T> __device__ void __stwb(T* p, typename __same<T>::type value) { *p = value; }
#define __stcg __stwb
#define __stcs __stwb
#define __stwt __stwb

typedef unsigned long long cudaTextureObject_t, cudaSurfaceObject_t;
#define __TEXTURE(name) template <class T = float, class... A> __REFUSED("a texture or surface (" #name ")") T name(A...);
__TEXTURE(tex1D) __TEXTURE(tex1Dfetch) __TEXTURE(tex2D) __TEXTURE(tex3D) __TEXTURE(surf2Dread) __TEXTURE(surf2Dwrite)
template <class... A> __REFUSED("printf") int printf(const char*, A...);
__REFUSED("malloc") void* malloc(size_t);
__REFUSED("reading the clock") long long clock64();
__REFUSED("reading the clock") long clock();
__REFUSED("a fence between blocks (__threadfence)") void __threadfence();

namespace std {
using ::int8_t; using ::int16_t; using ::int32_t; using ::int64_t; using ::size_t; using ::ptrdiff_t;
using ::uint8_t; using ::uint16_t; using ::uint32_t; using ::uint64_t; using ::uintptr_t;
template <class A, class B> struct is_same { static constexpr bool value = __is_same(A, B); };
template <class A, class B> constexpr bool is_same_v = __is_same(A, B);
template <bool, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> { typedef T type; };
template <bool yes, class T = void> using enable_if_t = typename enable_if<yes, T>::type;
template <bool, class A, class B> struct conditional { typedef A type; };
template <class A, class B> struct conditional<false, A, B> { typedef B type; };
template <bool yes, class A, class B> using conditional_t = typename conditional<yes, A, B>::type;
template <class T> __BOTH void swap(T& a, T& b) { T old = a; a = b; b = old; }
}

// The widest pieces in which a T can be copied.
template <class T> constexpr int __alignment = alignof(std::conditional_t<__is_void(T), char, T>);
template <class T> using __Word =
    std::conditional_t<__alignment<T> % 4 == 0, unsigned, std::conditional_t<__alignment<T> == 2, ushort, uint8_t>>;
template <class A, class B> __BOTH void* memcpy(A* to, const B* from, size_t nbytes) {
  typedef __Word<std::conditional_t<(__alignment<A> < __alignment<B>), A, B>> Word;
  assert(nbytes % sizeof(Word) == 0);
  for (size_t n = 0; n < nbytes / sizeof(Word); n++) ((Word*)to)[n] = ((const Word*)from)[n];
  return to;
}
template <class T> __BOTH void* memset(T* to, int byte, size_t nbytes) {
  assert(nbytes % sizeof(__Word<T>) == 0);
  for (size_t n = 0; n < nbytes / sizeof(__Word<T>); n++) ((__Word<T>*)to)[n] = (byte & 255) * 0x01010101u;
  return to;
}

#include "math.h"
#include "narrow.h"
#include "collective.h"
