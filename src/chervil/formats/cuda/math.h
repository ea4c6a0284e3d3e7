// The math library. A fast or roughly rounded form is the exact one here.

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define HUGE_VALF INFINITY
#define HUGE_VAL __builtin_inf()
#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN
#define CUDART_PI_F 3.141592654f
#define FLT_MAX __FLT_MAX__
#define FLT_MIN __FLT_MIN__
#define FLT_EPSILON __FLT_EPSILON__
#define DBL_MAX __DBL_MAX__
#define DBL_MIN __DBL_MIN__
#define DBL_EPSILON __DBL_EPSILON__
#define M_E 2.718281828459045
#define M_LOG2E 1.4426950408889634
#define M_LOG10E 0.4342944819032518
#define M_LN2 0.6931471805599453
#define M_LN10 2.302585092994046
#define M_PI 3.141592653589793
#define M_PI_2 1.5707963267948966
#define M_PI_4 0.7853981633974483
#define M_1_PI 0.3183098861837907
#define M_2_PI 0.6366197723675814
#define M_2_SQRTPI 1.1283791670955126
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476

template <class T> constexpr bool __is_number = __is_arithmetic(T);
// Integers count as double.
template <class... T> using __real_of = std::enable_if_t<(__is_number<T> && ...),
    std::conditional_t<(__is_same(T, float) && ...), float, double>>;

// Each function for float, for double, and for other numbers. Its body sees the type as T.
#define __FUNCTION(result, name, parameters, arguments, ...)                                        \
  template <class T> __BOTH result __real_##name parameters(T) { __VA_ARGS__; }                      \
  __BOTH auto name##f parameters(float) { return __real_##name arguments; }                          \
  __BOTH auto name parameters(float) { return __real_##name arguments; }                             \
  __BOTH auto name parameters(double) { return __real_##name arguments; }                            \
  template <class... A, class R = __real_of<A...>> __BOTH auto name(A... a) { return __real_##name(R(a)...); } \
  namespace std { using ::name; using ::name##f; }
#define __ONE(T) (T x)
#define __TWO(T) (T x, T y)
#define __THREE(T) (T x, T y, T z)
#define __UNARY(name, ...) __FUNCTION(T, name, __ONE, (x), __VA_ARGS__)
#define __BINARY(name, ...) __FUNCTION(T, name, __TWO, (x, y), __VA_ARGS__)
#define __DECLARE(name) template <class T, class... A> __host__ __device__ T __chervil_##name(T, A...);
#define __PRIMITIVE(name) __DECLARE(name) __UNARY(name, return __chervil_##name(x))

__PRIMITIVE(floor) __PRIMITIVE(ceil) __PRIMITIVE(sqrt) __PRIMITIVE(exp) __PRIMITIVE(log) __PRIMITIVE(log1p)
__PRIMITIVE(sin) __PRIMITIVE(cos) __PRIMITIVE(tan) __PRIMITIVE(asin) __PRIMITIVE(acos) __PRIMITIVE(atan)
__PRIMITIVE(sinh) __PRIMITIVE(cosh) __PRIMITIVE(tanh) __PRIMITIVE(asinh) __PRIMITIVE(acosh) __PRIMITIVE(atanh)
__PRIMITIVE(erf) __DECLARE(abs) __DECLARE(round) __DECLARE(pow) __DECLARE(rem) __DECLARE(fma) __DECLARE(min) __DECLARE(max)
template <class T> __host__ __device__ T __chervil_where(bool, T, T);

__UNARY(fabs, return __chervil_abs(x))
__UNARY(rint, return __chervil_round(x))
__UNARY(nearbyint, return rint(x))
__BINARY(pow, return __chervil_pow(x, y))
__BINARY(fmod, return __chervil_rem(x, y))
__FUNCTION(T, fma, __THREE, (x, y, z), return __chervil_fma(x, y, z))
__FUNCTION(bool, isnan, __ONE, (x), return x != x)
__FUNCTION(bool, isinf, __ONE, (x), return fabs(x) == INFINITY)
__FUNCTION(bool, isfinite, __ONE, (x), return fabs(x) < INFINITY)
__FUNCTION(bool, signbit, __ONE, (x), return __chervil_bitcast<std::conditional_t<sizeof(T) == 4, int, long long>>(x) < 0)
__BINARY(copysign, return signbit(y) ? -fabs(x) : fabs(x))
__BINARY(fmin, return __chervil_where((y < x) | (x != x), y, x))
__BINARY(fmax, return __chervil_where((y > x) | (x != x), y, x))
__BINARY(fdim, return x <= y ? T(0) : x - y)
__UNARY(trunc, return x < 0 ? ceil(x) : floor(x))
__UNARY(round, T whole = trunc(x); return fabs(x - whole) >= T(0.5) ? whole + (x < 0 ? -1 : 1) : whole)
__FUNCTION(long, lrint, __ONE, (x), return rint(x))
__FUNCTION(long long, llrint, __ONE, (x), return rint(x))
__FUNCTION(long, lround, __ONE, (x), return round(x))
__FUNCTION(long long, llround, __ONE, (x), return round(x))
__UNARY(rsqrt, return 1 / sqrt(x))
__UNARY(exp2, return pow(T(2), x))
__UNARY(exp10, return pow(T(10), x))
__UNARY(expm1, T t = tanh(x / 2); return fabs(x) < 1 ? 2 * t / (1 - t) : exp(x) - 1)
// These are exact at whole powers, since kernels round them down.
__UNARY(log2, T y = log(x) * T(M_LOG2E); return exp2(rint(y)) == x ? rint(y) : y)
__UNARY(log10, T y = log(x) * T(M_LOG10E); return exp10(rint(y)) == x ? rint(y) : y)
__UNARY(cbrt,
  T y = pow(fabs(x), T(1) / 3);
  if (x == 0 || !isfinite(x)) return x;
  y += (fabs(x) / (y * y) - y) / 3;
  return x < 0 ? -y : y)
__BINARY(hypot,
  T large = fmax(fabs(x), fabs(y)); T ratio = fmin(fabs(x), fabs(y)) / large;
  return isinf(large) ? large : large == 0 || x != x || y != y ? fabs(x + y) : large * sqrt(1 + ratio * ratio))
__BINARY(atan2,
  T angle = x == 0 && y == y ? T(0) : isinf(x) && isinf(y) ? T(M_PI_4) : atan(fabs(x / y));
  return copysign(signbit(y) ? T(M_PI) - angle : angle, x))
__UNARY(sinpi, T n = rint(x); T y = sin((x - n) * T(M_PI)); return floor(n / 2) * 2 == n ? y : -y)
__UNARY(cospi, T n = rint(x); T y = sin((T(0.5) - fabs(x - n)) * T(M_PI)); return floor(n / 2) * 2 == n ? y : -y)
// Far out, 1 - erf has no digits left, and Laplace's continued fraction takes over.
__UNARY(erfc,
  T tail = x;
  for (int n = sizeof(T) == 4 ? 24 : 60; n > 0; n--) tail = x + T(0.5) * n / tail;
  return x > T(sizeof(T) == 4 ? 1.5 : 2.5) ? exp(-x * x) / tail * T(M_2_SQRTPI / 2) : 1 - erf(x))
__UNARY(normcdf, return erfc(-x * T(M_SQRT1_2)) / 2)

template <class T> __BOTH void sincos(T x, T* s, T* c) { *s = sin(x); *c = cos(x); }
template <class T> __BOTH T modf(T x, T* whole) { *whole = trunc(x); return isinf(x) ? T(0) : x - *whole; }
template <class T> __BOTH T ldexp(T x, int n) { return x * exp2(T(n / 2)) * exp2(T(n - n / 2)); }
#define sincosf sincos<float>
#define __sincosf sincosf
#define modff modf<float>
#define ldexpf ldexp<float>
#define scalbnf ldexpf
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __powf powf
#define __fsqrt_rn sqrtf
#define __frsqrt_rn rsqrtf
#define __fmaf_rn fmaf
#define __isnanf isnanf
#define __isinff isinff
#define fdividef __fdividef
__BOTH float __fadd_rn(float x, float y) { return x + y; }
__BOTH float __fsub_rn(float x, float y) { return x - y; }
__BOTH float __fmul_rn(float x, float y) { return x * y; }
__BOTH float __fdiv_rn(float x, float y) { return x / y; }
__BOTH float __fdividef(float x, float y) { return x / y; }
__BOTH float __frcp_rn(float x) { return 1 / x; }
__BOTH float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }

#define __EXTREMES(T)                                          \
  __BOTH T min(T x, T y) { return __chervil_min(x, y); }       \
  __BOTH T max(T x, T y) { return __chervil_max(x, y); }
__EXTREMES(int) __EXTREMES(unsigned) __EXTREMES(long) __EXTREMES(unsigned long) __EXTREMES(long long)
__EXTREMES(unsigned long long)
__BOTH float min(float x, float y) { return fmin(x, y); }
__BOTH float max(float x, float y) { return fmax(x, y); }
__BOTH double min(double x, double y) { return fmin(x, y); }
__BOTH double max(double x, double y) { return fmax(x, y); }
#define __MIXED(name, A, B, T)                                 \
  __BOTH T name(A x, B y) { return name((T)x, (T)y); }         \
  __BOTH T name(B x, A y) { return name((T)x, (T)y); }
#define __MIXED_EXTREMES(A, B) __MIXED(min, A, B, B) __MIXED(max, A, B, B)
__MIXED_EXTREMES(int, unsigned) __MIXED_EXTREMES(long, unsigned long) __MIXED_EXTREMES(long long, unsigned long long)
__MIXED_EXTREMES(float, double)
__BOTH unsigned umin(unsigned x, unsigned y) { return min(x, y); }
__BOTH unsigned umax(unsigned x, unsigned y) { return max(x, y); }
#define __ABSOLUTE(name, T) __BOTH T name(T x) { return __chervil_abs(x); }
__ABSOLUTE(abs, int) __ABSOLUTE(abs, long) __ABSOLUTE(abs, long long) __ABSOLUTE(abs, float) __ABSOLUTE(abs, double)
__ABSOLUTE(labs, long) __ABSOLUTE(llabs, long long)

namespace std {
using ::abs;
template <class T> __BOTH constexpr T min(const T& x, const T& y) { return y < x ? y : x; }
template <class T> __BOTH constexpr T max(const T& x, const T& y) { return x < y ? y : x; }
template <class T> struct numeric_limits;
#define __LIMITS(T, least, lowest_, greatest, infinite, step)    \
  template <> struct numeric_limits<T> {                         \
    static __BOTH constexpr T min() { return least; }            \
    static __BOTH constexpr T lowest() { return lowest_; }       \
    static __BOTH constexpr T max() { return greatest; }         \
    static __BOTH constexpr T infinity() { return infinite; }    \
    static __BOTH constexpr T epsilon() { return step; }         \
  };
__LIMITS(float, FLT_MIN, -FLT_MAX, FLT_MAX, INFINITY, FLT_EPSILON)
__LIMITS(double, DBL_MIN, -DBL_MAX, DBL_MAX, INFINITY, DBL_EPSILON)
__LIMITS(int, INT_MIN, INT_MIN, INT_MAX, 0, 0) __LIMITS(int64_t, INT64_MIN, INT64_MIN, INT64_MAX, 0, 0)
}

#define __AS(name, From, To) __BOTH To name(From x) { return __chervil_bitcast<To>(x); }
__AS(__float_as_int, float, int) __AS(__float_as_uint, float, unsigned) __AS(__double_as_longlong, double, long long)
__AS(__int_as_float, int, float) __AS(__uint_as_float, unsigned, float) __AS(__longlong_as_double, long long, double)
#define __ROUNDINGS(name, From, To)                          \
  __BOTH To name##_rn(From x) { return rint(x); }            \
  __BOTH To name##_rz(From x) { return x; }                  \
  __BOTH To name##_ru(From x) { return ceil(x); }            \
  __BOTH To name##_rd(From x) { return floor(x); }
__ROUNDINGS(__float2int, float, int) __ROUNDINGS(__float2uint, float, unsigned) __ROUNDINGS(__float2ll, float, long long)
__ROUNDINGS(__double2int, double, int)
__BOTH float __int2float_rn(int x) { return x; }
__BOTH float __uint2float_rn(unsigned x) { return x; }
__BOTH float __double2float_rn(double x) { return x; }

__BOTH int __popc(unsigned x) {
  x -= x >> 1 & 0x55555555;
  x = (x & 0x33333333) + (x >> 2 & 0x33333333);
  return ((x + (x >> 4)) & 0x0f0f0f0f) * 0x01010101 >> 24;
}
__BOTH int __popcll(unsigned long long x) { return __popc(x) + __popc(x >> 32); }
__BOTH int __clz(unsigned x) { x |= x >> 1; x |= x >> 2; x |= x >> 4; x |= x >> 8; return __popc(~(x | x >> 16)); }
__BOTH int __clzll(unsigned long long x) { return x >> 32 ? __clz(x >> 32) : 32 + __clz(x); }
__BOTH int __ffs(unsigned x) { return 32 - __clz(x & -x); }
__BOTH int __ffsll(unsigned long long x) { return 64 - __clzll(x & -x); }
__BOTH unsigned __brev(unsigned x) {
  x = (x >> 1 & 0x55555555) | (x & 0x55555555) << 1;
  x = (x >> 2 & 0x33333333) | (x & 0x33333333) << 2;
  x = (x >> 4 & 0x0f0f0f0f) | (x & 0x0f0f0f0f) << 4;
  return x >> 24 | (x >> 8 & 0xff00) | (x & 0xff00) << 8 | x << 24;
}
__BOTH int __mul24(int x, int y) { return (x << 8 >> 8) * (y << 8 >> 8); }
__BOTH unsigned __umul24(unsigned x, unsigned y) { return (x & 0xffffff) * (y & 0xffffff); }
__BOTH int __mulhi(int x, int y) { return (long long)x * y >> 32; }
__BOTH unsigned __umulhi(unsigned x, unsigned y) { return (unsigned long long)x * y >> 32; }
__BOTH int __dp4a(int x, int y, int sum) {
  for (int bit = 0; bit < 32; bit += 8) sum += (signed char)(x >> bit) * (signed char)(y >> bit);
  return sum;
}
