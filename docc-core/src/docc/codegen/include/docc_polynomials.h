/* float32 exp, log, tanh and erf without branches or tables, each within 2 ulp, and the two
   functions that activations are made of.

   The coefficients are weighted minimax fits on the stated ranges. Part of docc_math.h. */

#define DOCC_FMA docc_fma_float32

/* exp(x) / 2^n, for the integer n that brings it nearest to 1. */
DOCC_INLINE float docc_exp_of_rest(float x, float n) {
  float r = DOCC_FMA(n, -1.42860677e-6f, DOCC_FMA(n, -0.693145752f, x));
  float p = DOCC_FMA(0.0013813897f, r, 0.008368722f); /* |r| <= log(2) / 2 */
  p = DOCC_FMA(DOCC_FMA(DOCC_FMA(p, r, 0.041668396f), r, 0.16666521f), r, 0.49999994f);
  return DOCC_FMA(DOCC_FMA(p, r, 1.0f), r, 1.0f);
}

/* exp(x) = p * 2^n, with p near 1. */
DOCC_INLINE float docc_exp_reduced(float x, int32_t *n) {
  const float shifter = 0x1.8p23f; /* Adding it rounds to an integer, held in the low bits. */
  float shifted = DOCC_FMA(x, 1.44269504f, shifter);
  *n = (int32_t)(docc_bits(shifted) - docc_bits(shifter));
  return docc_exp_of_rest(x, shifted - shifter);
}

DOCC_INLINE float docc_power_of_two(int32_t n) { return docc_from_bits((uint32_t)(n + 127) << 23); }

/* For |x| < 87, and NaN. */
DOCC_INLINE float docc_exp_moderate(float x) {
  int32_t n;
  float p = docc_exp_reduced(x, &n);
  return p * docc_power_of_two(n);
}

DOCC_INLINE float docc_exp_float32(float x) {
  /* Masked scores come here as -inf. They must not underflow, which costs some CPUs 100 cycles. */
  bool vanishes = x < -104.0f;
  int32_t n;
  float p = docc_exp_reduced(vanishes ? 0.0f : x > 89.0f ? 89.0f : x, &n);
  /* Two factors reach both the subnormal numbers and infinity. */
  float result = p * docc_power_of_two(n >> 1) * docc_power_of_two(n - (n >> 1));
  return vanishes ? 0.0f : result;
}

/* Adding this rounds to an integer n, and a shift by 23 then turns the sum's bits into 2^n. */
#define DOCC_BIASED (0x1.8p23f + 127.0f)

/* exp for x <= 0, and NaN. It gives zero for what would be subnormal: the bits of 2^-127 are zero. */
DOCC_INLINE float docc_exp_to_one_float32(float x) {
  float clamped = x < -88.0f ? -88.0f : x, shifted = DOCC_FMA(clamped, 1.44269504f, DOCC_BIASED);
  return docc_exp_of_rest(clamped, shifted - DOCC_BIASED) * docc_from_bits(docc_bits(shifted) << 23);
}
#define docc_exp_to_one_float64 docc_exp_float64

/* a / (1 + exp(-x)), within 4 ulp. With exp(-r) as a ratio of polynomials, one division serves both
   quotients, and the chain of dependent instructions, which sets the speed, is short. */
DOCC_INLINE float docc_times_sigmoid_float32(float a, float x) {
  /* The upper limit is a multiple of log(2), so that d is 1/2 there and the result is exactly a. */
  float low = x > 19.408121f ? 19.408121f : x, clamped = low < -89.5f ? -89.5f : low;
  /* exp(-x) = 2^n * exp(-r). `half` is 2^(n - 1), which is infinite at the lower limit. */
  float shifted = DOCC_FMA(clamped, -1.44269504f, DOCC_BIASED - 1), n = shifted - (DOCC_BIASED - 1);
  float half = docc_from_bits(docc_bits(shifted) << 23);
  float r = DOCC_FMA(n, 1.42860677e-6f, DOCC_FMA(n, 0.693145752f, clamped)), s = r * r;
  /* exp(-r) = (d - r / 2) / d for |r| <= log(2) / 2. As d is below 1, a * d cannot overflow. */
  float d = DOCC_FMA(DOCC_FMA(-0.0006914962f, s, 0.041666545f), s, DOCC_FMA(r, 0.25f, 0.5f));
  return a * d / DOCC_FMA(d + d - r, half, d);
}
#define docc_times_sigmoid_float64(a, x) ((a) / (1.0 + docc_exp_float64(-(x))))

/* (1 + erf(x / sqrt(2))) / 2, within 1.3e-7, as it would be from an erf within 2 ulp. */
DOCC_INLINE float docc_normal_cdf_float32(float x) {
  /* The tail beyond t has the area r * r / 2, and r is much closer to a polynomial than the area
     is. The terms are summed in fours, or the chain of dependent steps would set the speed. */
  float t = __builtin_fabsf(x), s = t * t, q = s * s, step = x < 0.0f ? 0.0f : 1.0f;
  float low = DOCC_FMA(DOCC_FMA(-0.010870575f, t, -0.034695417f), s, DOCC_FMA(0.07957139f, t, 0.3989425f));
  float middle = DOCC_FMA(DOCC_FMA(-0.0002590068f, t, 0.00016243263f), s, DOCC_FMA(0.00046963268f, t, 0.0033035064f));
  float high = DOCC_FMA(DOCC_FMA(-3.4630126e-08f, t, 1.054831e-06f), s, DOCC_FMA(-1.3232757e-05f, t, 8.455405e-05f));
  float fitted = DOCC_FMA(-t, DOCC_FMA(DOCC_FMA(high, q, middle), q, low), 1.0f);
  float r = t > 5.6f ? 0.0f : fitted;
  return DOCC_FMA(r * (0.5f - step), r, step);
}
#define docc_normal_cdf_float64(x) (0.5 * (1.0 + docc_erf_float64((x) * 0.70710678118654752)))

DOCC_INLINE float docc_log_float32(float x) {
  bool subnormal = x < 0x1p-126f;
  uint32_t bits = docc_bits(subnormal ? x * 0x1p23f : x);
  int32_t n = (int32_t)(bits - docc_bits(2.0f / 3.0f)) >> 23;
  float f = docc_from_bits(bits - ((uint32_t)n << 23)) - 1.0f; /* |f| <= 1 / 3 */
  float p = DOCC_FMA(DOCC_FMA(DOCC_FMA(-0.12948905f, f, 0.14004765f), f, -0.12167168f), f, 0.1400116f);
  p = DOCC_FMA(DOCC_FMA(DOCC_FMA(p, f, -0.16682304f), f, 0.20010747f), f, -0.24999717f);
  p = DOCC_FMA(DOCC_FMA(p, f, 0.3333321f), f, -0.5f);
  float exponent = (float)(subnormal ? n - 23 : n);
  float result = DOCC_FMA(exponent, 0.693147182f, DOCC_FMA(p * f, f, f));
  float special = x == 0.0f ? -DOCC_INFINITY : x < 0.0f ? DOCC_NAN : x;
  return x > 0.0f && x < DOCC_INFINITY ? result : special;
}

DOCC_INLINE float docc_tanh_float32(float x) {
  float size = __builtin_fabsf(x), s = size * size;
  float p = DOCC_FMA(DOCC_FMA(-0.0057170447f, s, 0.020650586f), s, -0.053743497f); /* size < 0.625 */
  p = DOCC_FMA(DOCC_FMA(p, s, 0.13331491f), s, -0.33333284f);
  float near = DOCC_FMA(p * s, size, size);
  float far = 1.0f - 2.0f / (docc_exp_moderate(2.0f * (size > 10.0f ? 10.0f : size)) + 1.0f);
  return __builtin_copysignf(size < 0.625f ? near : far, x);
}

DOCC_INLINE float docc_erf_float32(float x) {
  float size = __builtin_fabsf(x), s = size * size, t = size > 4.0f ? 4.0f : size;
  float p = DOCC_FMA(DOCC_FMA(7.889123e-05f, s, -0.0008020842f), s, 0.0051895357f); /* size < 1 */
  p = DOCC_FMA(DOCC_FMA(DOCC_FMA(p, s, -0.026854444f), s, 0.112836f), s, -0.37612626f);
  float near = DOCC_FMA(DOCC_FMA(p, s, 0.12837917f), size, size);
  /* q is log2(erfc(t)) for t from 1 to 4, past which erf rounds to 1. */
  float q = DOCC_FMA(DOCC_FMA(DOCC_FMA(0.0002677268f, t, -0.0042409576f), t, 0.031458426f), t, -0.14865151f);
  q = DOCC_FMA(DOCC_FMA(DOCC_FMA(q, t, -0.920765f), t, -1.6259751f), t, -0.0005103083f);
  float far = 1.0f - docc_exp_moderate(q * 0.693147182f);
  return __builtin_copysignf(size < 1.0f ? near : far, x);
}

#undef DOCC_BIASED
#undef DOCC_FMA
