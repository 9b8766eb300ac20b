/* Prints the float32 multiply-adds that all threads can do, in FLOP/s: the best of several tries. */
#include <omp.h>
#include <stdio.h>

typedef float vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
enum { CHAINS = 12, STEPS = 20000000 };
volatile vector opaque;

int main(void) {
  double best = 0;
  for (int try = 0; try < 10; try++) {
    double started = omp_get_wtime();
#pragma omp parallel
    {
      vector x = opaque, sums[CHAINS];
      for (int n = 0; n < CHAINS; n++) sums[n] = opaque;
      for (int step = 0; step < STEPS; step++)
#pragma GCC unroll 12
        for (int n = 0; n < CHAINS; n++) sums[n] = sums[n] * x + x;
      for (int n = 0; n < CHAINS; n++) opaque = sums[n];
    }
    double flops = 2.0 * sizeof(vector) / sizeof(float) * CHAINS * STEPS * omp_get_max_threads();
    double rate = flops / (omp_get_wtime() - started);
    best = rate > best ? rate : best;
  }
  printf("%f\n", best);
}
