// Asynchronous matrix products of one warpgroup.
#pragma once
#include "fragment.cuh"
#include "wgmma.cuh"

// The wgmma descriptor of a matrix in shared memory. A step is 16 elements along the summed dimension. The address
// moves by STEP bytes a step within a run of four steps, and by JUMP bytes from one such run to the next.
template <bool SUMS_ROWS, bool SWIZZLED, int LEADING, int STRIDE, int STEP, int JUMP = 4 * STEP>
struct Operand {
  static constexpr int TRANSPOSED = SUMS_ROWS, HIGH = STRIDE / 16 | SWIZZLED << 30;
  static constexpr unsigned low(int k) { return (k / 4 * JUMP + k % 4 * STEP) / 16 + (LEADING / 16 << 16); }
  unsigned base;
  DEVICE Operand(const void* start) : base((shared_address(start) & 0x3ffff) / 16) {}
};

// Keeps the compiler from moving work on these registers across the start of a product or a wait for one.
template <int N>
DEVICE void pin(float (&x)[N]) {
  UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(x[i])::"memory");
}

template <class Word, int N>
DEVICE void pin(Word (&x)[N]) {
  UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(x[i])::"memory");
}

// Like `pin`, but for ptxas, which never sees an empty asm. It emits a harmless instruction that depends on all of x.
template <int N>
DEVICE void settle(const Pair (&x)[N]) {
  Pair all = ~0u;
  UNROLL for (int i = 0; i < N; i++) all &= x[i];
  if (all == ~0u) asm volatile("nanosleep.u32 0;" ::: "memory");
}

// Starts d = a b, or d += a b, over STEPS steps.
template <int STEPS, int N, class A, class B>
DEVICE void start_product(float (&d)[N], A a, B b, bool add) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int k = 0; k < STEPS; k++) Wgmma<2 * N>::issue(d, a, b, k, add || k > 0);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int N, int PAIRS, class B>
DEVICE void start_product(float (&d)[N], Pair (&a)[PAIRS], B b, bool add) {
  pin(a);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int k = 0; k < PAIRS / 4; k++) Wgmma<2 * N>::issue_from_registers(d, a, b, k, add || k > 0);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// These two start d = a b in eight bits, where a step is 32 elements.
template <int STEPS, int N, class A, class B>
DEVICE void start_int8_product(int (&d)[N], A a, B b) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int k = 0; k < STEPS; k++) issue_int8(d, a, b, k);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int N, int WORDS, class B>
DEVICE void start_e4m3_product(float (&d)[N], unsigned (&a)[WORDS], B b) {
  pin(a);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int k = 0; k < WORDS / 4; k++) issue_e4m3(d, a, b, k);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until only the latest RUNNING products are unfinished; the named accumulators may then be read.
template <int RUNNING, class... Accumulators>
DEVICE void await_products(Accumulators&... finished) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory");
  (pin(finished), ...);
}

// Ends a kernel in which several roles have products. If each left on its own, NVRTC 12.1 would serialise them.
DEVICE void end_together() { __syncwarp(); }

template <int N>
DEVICE void clear(float (&d)[N]) {
  UNROLL for (int i = 0; i < N; i++) d[i] = 0;
  pin(d);
}

// Frees the registers of an accumulator that the next product overwrites: ptxas would keep its values until then.
template <int N>
DEVICE void forget(float (&d)[N]) {
  UNROLL for (int i = 0; i < N; i++) asm volatile("" : "=f"(d[i]));
}
