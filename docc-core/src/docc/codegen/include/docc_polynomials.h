/* float32 exp, log, tanh and erf without branches or tables, each within 2 ulp.

   The coefficients are weighted minimax fits on the stated ranges. Part of docc_math.h. */

#define DOCC_FMA docc_fma_float32

/* exp(x) = p * 2^n, with p near 1. */
DOCC_INLINE float docc_exp_reduced(float x, int32_t *n) {
  const float shifter = 0x1.8p23f; /* Adding it rounds to an integer, held in the low bits. */
  float shifted = DOCC_FMA(x, 1.44269504f, shifter), whole = shifted - shifter;
  *n = (int32_t)(docc_bits(shifted) - docc_bits(shifter));
  float r = DOCC_FMA(whole, -1.42860677e-6f, DOCC_FMA(whole, -0.693145752f, x));
  float p = DOCC_FMA(0.0013813897f, r, 0.008368722f); /* |r| <= log(2) / 2 */
  p = DOCC_FMA(DOCC_FMA(DOCC_FMA(p, r, 0.041668396f), r, 0.16666521f), r, 0.49999994f);
  return DOCC_FMA(DOCC_FMA(p, r, 1.0f), r, 1.0f);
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

DOCC_INLINE float docc_one_plus_exp_float32(float x) {
  float low = x < -20.0f ? -20.0f : x;
  int32_t n;
  float p = docc_exp_reduced(low > 89.0f ? 89.0f : low, &n);
  return DOCC_FMA(p + p, docc_power_of_two(n - 1), 1.0f); /* 2^n itself may overflow too soon. */
}
#define docc_one_plus_exp_float64(x) (1.0 + docc_exp_float64(x))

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

#undef DOCC_FMA
