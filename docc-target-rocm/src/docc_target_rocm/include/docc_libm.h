/* The C library's math, which Clang does not have for AMD GPUs unless ROCm is installed.

   All is computed in float64, from series whose terms are known in closed form, to a relative
   error of about 1e-14 (lgamma: absolute, near its zeros). float32 takes the same route. The four
   functions that models spend time in are not here: see docc_polynomials.h. */
#ifndef DOCC_LIBM_H
#define DOCC_LIBM_H

namespace docc_libm {

#define DOCC_MATH static __device__ inline
#define DOCC_LOOP _Pragma("unroll 1")

constexpr double pi = 3.141592653589793, ln2 = 0.6931471805599453, root_pi = 1.772453850905516;
constexpr double infinity = __builtin_inf(), nan = __builtin_nan("");

DOCC_MATH double abs(double x) { return __builtin_fabs(x); }
DOCC_MATH double with_sign(double x, double of) { return __builtin_copysign(x, of); }
DOCC_MATH uint64_t bits(double x) { return __builtin_bit_cast(uint64_t, x); }
DOCC_MATH double power_of_two(int n) { return __builtin_bit_cast(double, (uint64_t)(n + 1023) << 52); }
DOCC_MATH double scaled(double x, int n) { return x * power_of_two(n / 2) * power_of_two(n - n / 2); }

/* |x| = digits * 2^exponent with 2^52 <= digits < 2^53, for x finite and not zero. */
struct parts { uint64_t digits; int exponent; };
DOCC_MATH parts parts_of(double x) {
  bool subnormal = abs(x) < 0x1p-1022;
  uint64_t raw = bits(abs(subnormal ? x * 0x1p54 : x));
  return {(raw & 0xfffffffffffff) | 0x10000000000000, (int)(raw >> 52) - 1075 - 54 * subnormal};
}

/* Exponentials */

DOCC_MATH double expm1_near_zero(double r) { /* |r| <= 0.35 */
  double sum = 1;
  _Pragma("unroll") for (int n = 14; n > 1; n--) sum = __builtin_fma(sum, r * (1.0 / n), 1);
  return r * sum;
}

/* exp(x + extra), where `extra` holds what x is too coarse for. */
DOCC_MATH double exp(double x, double extra = 0) {
  if (!(abs(x) < 760)) return x < 0 ? 0 : x * infinity;
  double n = __builtin_rint(x * (1 / ln2));
  double r = __builtin_fma(n, -2.3190468138462996e-17, __builtin_fma(n, -ln2, x)) + extra;
  return scaled(1 + expm1_near_zero(r), (int)n);
}

DOCC_MATH double exp2(double x) {
  if (!(abs(x) < 1100)) return x < 0 ? 0 : x * infinity;
  double n = __builtin_rint(x);
  return scaled(1 + expm1_near_zero((x - n) * ln2), (int)n);
}

DOCC_MATH double expm1(double x) { return abs(x) <= 0.35 ? expm1_near_zero(x) : exp(x) - 1; }

DOCC_MATH double cosh(double x) {
  double root = exp(abs(x) / 2); /* exp(x) overflows a little before cosh(x) does. */
  return root / 2 * root + 0.5 / root / root;
}

DOCC_MATH double sinh(double x) {
  if (abs(x) > 20) return with_sign(cosh(x), x);
  double e = expm1(abs(x));
  return with_sign((e + e / (e + 1)) / 2, x);
}

DOCC_MATH double tanh(double x) {
  double e = expm1(abs(x) > 20 ? 40 : 2 * abs(x));
  return with_sign(e / (e + 2), x);
}

/* Logarithms */

/* log(x) = n log(2) + head + tail, for x finite and positive. */
struct logarithm { double n, head, tail; };
DOCC_MATH logarithm logarithm_of(double x) {
  parts p = parts_of(x);
  bool is_high = p.digits > 0x16a09e667f3bcd; /* The root of 2. */
  double f = (double)p.digits * (is_high ? 0x1p-53 : 0x1p-52) - 1;
  /* log(1 + f) = 2 atanh(s), where s = f / (2 + f). */
  double s = f / (2 + f), lost = __builtin_fma(-s, f, f - 2 * s) / (2 + f), sum = 0;
  _Pragma("unroll") for (int n = 23; n > 1; n -= 2) sum = (sum + 2.0 / n) * (s * s);
  return {(double)(p.exponent + 52 + is_high), 2 * s, 2 * lost + s * sum};
}

DOCC_MATH bool has_logarithm(double x) { return x > 0 && x < infinity; }
DOCC_MATH double edge_of_logarithm(double x) { return x == 0 ? -infinity : x < 0 ? nan : x; }

DOCC_MATH double log(double x) {
  logarithm l = logarithm_of(x);
  return has_logarithm(x) ? __builtin_fma(l.n, ln2, l.head + l.tail) : edge_of_logarithm(x);
}

DOCC_MATH double log2(double x) {
  logarithm l = logarithm_of(x);
  return has_logarithm(x) ? l.n + (l.head + l.tail) / ln2 : edge_of_logarithm(x);
}

DOCC_MATH double log10(double x) { return log(x) / 2.302585092994046; }

DOCC_MATH double log1p(double x) {
  double rounded = 1 + x;
  return rounded == 1 || x == infinity ? x : log(rounded) * (x / (rounded - 1));
}

DOCC_MATH double asinh(double x) {
  double a = abs(x);
  return with_sign(a > 1e9 ? log(a) + ln2 : log1p(a + a * a / (1 + __builtin_sqrt(1 + a * a))), x);
}

DOCC_MATH double acosh(double x) {
  return x < 1 ? nan : x > 1e9 ? log(x) + ln2 : log1p(x - 1 + __builtin_sqrt((x - 1) * (x + 1)));
}

DOCC_MATH double atanh(double x) { return with_sign(log1p(2 * abs(x) / (1 - abs(x))) / 2, x); }

DOCC_MATH double pow(double x, double y) {
  if (x == 1 || y == 0 || (x == -1 && abs(y) == infinity)) return 1;
  if (x != x || y != y) return nan;
  bool is_whole = y == __builtin_rint(y), is_odd = is_whole && y / 2 != __builtin_rint(y / 2);
  double sign = is_odd ? with_sign(1, x) : 1;
  if (x < 0 && x > -infinity && !is_whole) return nan;
  if (!has_logarithm(abs(x)) || abs(y) == infinity) return sign * ((abs(x) > 1) == (y > 0) ? infinity : 0);
  /* The logarithm is kept to twice the precision, since y magnifies its error. */
  logarithm l = logarithm_of(abs(x));
  double whole = l.n * 0x1.62e42fefa3800p-1, rough = whole + l.head;
  double rest = (whole - rough + l.head) + (l.n * 0x1.ef35793c76730p-45 + l.tail);
  double high = rough + rest, low = rough - high + rest, product = y * high;
  return sign * exp(product, __builtin_fma(y, high, -product) + y * low);
}

/* Circular functions */

/* 64 bits of 2 / pi, from the one that is worth 2^-position. */
DOCC_MATH uint64_t two_over_pi(int position) {
  static constexpr uint64_t words[] = {
      0x0000000000000000, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041,
      0xfe5163abdebbc561, 0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e,
      0xe88235f52ebb4484, 0xe99c7026b45f7e41, 0x3991d639835339f4, 0x9c845f8bbdf9283b,
      0x1ff897ffde05980f, 0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7, 0x4f463f669e5fea2d,
      0x7527bac7ebe5f17b, 0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab,
      0xf0cfbc209af4361d};
  int at = position + 63, shift = at % 64;
  return words[at / 64] << shift | words[at / 64 + 1] >> 1 >> (63 - shift);
}

/* x = quarters * pi / 2 + rest, with |rest| <= pi / 4. Exact for every x, since the bits of 2 / pi
   that would only add whole turns are skipped. */
struct angle { int quarters; double rest; };
DOCC_MATH angle angle_of(double x) {
  typedef unsigned __int128 wide;
  if (!(abs(x) > pi / 4 && abs(x) < infinity)) return {0, abs(x) == infinity ? nan : x};
  parts p = parts_of(x);
  int first = p.exponent - 1;
  wide turns = ((wide)(p.digits * two_over_pi(first)) << 64) + (wide)p.digits * two_over_pi(first + 64) +
               ((wide)p.digits * two_over_pi(first + 128) >> 64);
  int quarters = (turns + ((wide)1 << 125)) >> 126;
  bool is_short = turns >> 125 & 1;
  wide fraction = is_short ? -(turns << 2) : turns << 2;
  double rest = ((double)(uint64_t)(fraction >> 64) + (double)(uint64_t)fraction * 0x1p-64) * (pi * 0x1p-65);
  return {x < 0 ? -quarters : quarters, (x < 0) != is_short ? -rest : rest};
}

DOCC_MATH double sin_of(int quarters, double r) {
  bool is_cosine = quarters & 1;
  double sum = 1;
  _Pragma("unroll") for (int n = 18; n > 0; n -= 2)
    sum = 1 - sum * (r * r) * (is_cosine ? 1.0 / (n * (n - 1)) : 1.0 / (n * (n + 1)));
  sum = is_cosine ? sum : sum * r;
  return quarters & 2 ? -sum : sum;
}

DOCC_MATH double sin(double x) { angle a = angle_of(x); return sin_of(a.quarters, a.rest); }
DOCC_MATH double cos(double x) { angle a = angle_of(x); return sin_of(a.quarters + 1, a.rest); }
DOCC_MATH double tan(double x) {
  angle a = angle_of(x);
  return sin_of(a.quarters, a.rest) / sin_of(a.quarters + 1, a.rest);
}

DOCC_MATH double atan(double x) {
  if (abs(x) < 1e-9) return x;
  double t = abs(x) > 1 ? 1 / abs(x) : abs(x), sum = 0;
  for (int halving = 0; halving < 2; halving++) t /= 1 + __builtin_sqrt(1 + t * t);
  _Pragma("unroll") for (int n = 23; n > 0; n -= 2) sum = 1.0 / n - sum * (t * t);
  return with_sign(abs(x) > 1 ? pi / 2 - 4 * t * sum : 4 * t * sum, x);
}

DOCC_MATH double atan2(double y, double x) {
  if (x != x || y != y) return nan;
  double acute = y == 0 ? 0 : abs(x) == abs(y) ? pi / 4 : atan(abs(y / x));
  return with_sign(with_sign(1, x) < 0 ? pi - acute : acute, y);
}

DOCC_MATH double asin(double x) { return atan2(x, __builtin_sqrt((1 - x) * (1 + x))); }
DOCC_MATH double acos(double x) { return atan2(__builtin_sqrt((1 - x) * (1 + x)), x); }

/* Error and gamma functions */

DOCC_MATH double gaussian(double x) { return exp(-x * x, __builtin_fma(-x, x, x * x)) / root_pi; }

DOCC_MATH double erf_near_zero(double x) { /* |x| < 1.5 */
  double sum = 1;
  DOCC_LOOP for (int n = 55; n > 1; n -= 2) sum = 1 + sum * (2 * x * x) / n;
  return 2 * gaussian(x) * sum * x;
}

DOCC_MATH double erfc(double x) {
  if (abs(x) < 1.5) return 1 - erf_near_zero(x);
  double a = abs(x) > 28 ? 28 : abs(x), fraction = a;
  DOCC_LOOP for (int n = 110; n > 0; n--) fraction = a + n * 0.5 / fraction;
  return x < 0 ? 2 - gaussian(a) / fraction : gaussian(a) / fraction;
}

DOCC_MATH double erf(double x) { return abs(x) < 1.5 ? erf_near_zero(x) : with_sign(1 - erfc(abs(x)), x); }

DOCC_MATH double lgamma(double x) {
  if (abs(x) == infinity || (x <= 0 && x == __builtin_rint(x))) return infinity;
  if (x == 1 || x == 2) return 0;
  /* Stirling's series holds for large z, to which Gamma(z + 1) = z Gamma(z) leads. */
  double z = x < 0 ? 1 - x : x, product = 1;
  DOCC_LOOP for (; z < 10; z += 1) product *= z;
  double w = 1 / (z * z);
  double series = 1.0 / 1260 - w * (1.0 / 1680 - w * (1.0 / 1188 - w * (691.0 / 360360 - w / 156)));
  series = (1.0 / 12 - w * (1.0 / 360 - w * series)) / z;
  double result = (z - 0.5) * (log(z) - 1) + 0.4189385332046727 + series - log(product);
  return x < 0 ? log(pi) - log(abs(sin(pi * (x - __builtin_rint(x))))) - result : result;
}

/* Exact functions */

DOCC_MATH double hypot(double x, double y) {
  if (abs(x) == infinity || abs(y) == infinity) return infinity;
  double sum = abs(x) + abs(y), scale = sum > 0x1p500 ? 0x1p-600 : sum < 0x1p-500 ? 0x1p600 : 1;
  x *= scale, y *= scale;
  return __builtin_sqrt(__builtin_fma(x, x, y * y)) / scale;
}

DOCC_MATH double fmod(double x, double y) {
  if (!(abs(x) < infinity && abs(y) > 0)) return nan;
  if (abs(x) < abs(y)) return x;
  parts a = parts_of(x), b = parts_of(y);
  uint64_t rest = a.digits % b.digits;
  DOCC_LOOP for (int left = a.exponent - b.exponent; left > 0; left -= 11)
    rest = (rest << (left < 11 ? left : 11)) % b.digits;
  return with_sign(scaled((double)rest, b.exponent), x);
}

template <class Bits, class T> DOCC_MATH T nextafter(T x, T y) {
  if (x != x || y != y || x == y) return x == y ? y : x + y;
  Bits raw = __builtin_bit_cast(Bits, x), sign = (Bits)1 << (8 * sizeof(T) - 1);
  raw = x == 0 ? (y < 0 ? sign : 0) + 1 : (x < y) == (x > 0) ? raw + 1 : raw - 1;
  return __builtin_bit_cast(T, raw);
}

} /* namespace docc_libm */

/* docc_math.h asks for the builtins. Clang has them, but as rough instructions or not at all. */
#define __builtin_nextafter docc_libm::nextafter<uint64_t>
#define __builtin_nextafterf docc_libm::nextafter<uint32_t>
#define __builtin_exp docc_libm::exp
#define __builtin_exp2 docc_libm::exp2
#define __builtin_exp2f docc_libm::exp2
#define __builtin_expm1 docc_libm::expm1
#define __builtin_expm1f docc_libm::expm1
#define __builtin_log docc_libm::log
#define __builtin_log2 docc_libm::log2
#define __builtin_log2f docc_libm::log2
#define __builtin_log10 docc_libm::log10
#define __builtin_log10f docc_libm::log10
#define __builtin_log1p docc_libm::log1p
#define __builtin_log1pf docc_libm::log1p
#define __builtin_sin docc_libm::sin
#define __builtin_sinf docc_libm::sin
#define __builtin_cos docc_libm::cos
#define __builtin_cosf docc_libm::cos
#define __builtin_tan docc_libm::tan
#define __builtin_tanf docc_libm::tan
#define __builtin_sinh docc_libm::sinh
#define __builtin_sinhf docc_libm::sinh
#define __builtin_cosh docc_libm::cosh
#define __builtin_coshf docc_libm::cosh
#define __builtin_tanh docc_libm::tanh
#define __builtin_asin docc_libm::asin
#define __builtin_asinf docc_libm::asin
#define __builtin_acos docc_libm::acos
#define __builtin_acosf docc_libm::acos
#define __builtin_atan docc_libm::atan
#define __builtin_atanf docc_libm::atan
#define __builtin_asinh docc_libm::asinh
#define __builtin_asinhf docc_libm::asinh
#define __builtin_acosh docc_libm::acosh
#define __builtin_acoshf docc_libm::acosh
#define __builtin_atanh docc_libm::atanh
#define __builtin_atanhf docc_libm::atanh
#define __builtin_erf docc_libm::erf
#define __builtin_erfc docc_libm::erfc
#define __builtin_erfcf docc_libm::erfc
#define __builtin_lgamma docc_libm::lgamma
#define __builtin_lgammaf docc_libm::lgamma
#define __builtin_fmod docc_libm::fmod
#define __builtin_fmodf docc_libm::fmod
#define __builtin_pow docc_libm::pow
#define __builtin_powf docc_libm::pow
#define __builtin_hypot docc_libm::hypot
#define __builtin_hypotf docc_libm::hypot
#define __builtin_atan2 docc_libm::atan2
#define __builtin_atan2f docc_libm::atan2

#endif
