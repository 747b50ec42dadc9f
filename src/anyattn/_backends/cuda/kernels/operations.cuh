// The steps of an expression that C++'s own operators do not match.
//
// None may compile to a subroutine call, as the usual float and 64-bit divisions do: around a call, ptxas makes every
// matrix product wait for the one before.
#pragma once
#include "ptx.cuh"

// Where a score lies: see `VARIABLES` in _score/values.py.
template <class T>
struct Variables {
  T batch, head, row, column, sequence, q_start, kv_start, diagonal;
};

enum class Half : unsigned short {};
enum class BrainHalf : unsigned short {};

template <class T>
DEVICE T element(const T* at) { return __ldg(at); }
DEVICE float element(const Half* at) { return widen(__ldg(reinterpret_cast<const unsigned short*>(at))); }
DEVICE float element(const BrainHalf* at) { return __uint_as_float(__ldg(reinterpret_cast<const unsigned short*>(at)) << 16); }

// A finite bias must stay finite.
DEVICE float element(const double* at) {
  const double x = __ldg(at);
  return fabs(x) > LARGEST && fabs(x) < INFINITY ? copysignf(LARGEST, x) : float(x);
}

template <class T>
DEVICE T absolute(T x) { return x < 0 ? -x : x; }
DEVICE float absolute(float x) { return fabsf(x); }

DEVICE int bounded(int index, int size) { return min(unsigned(index < 0 ? index + size : index), unsigned(size - 1)); }

DEVICE Offset bounded(Offset index, Offset size) {
  return min((unsigned long long)(index < 0 ? index + size : index), (unsigned long long)(size - 1));
}

// n divided by a positive number, rounded down.
DEVICE int quotient(int n, int multiplier, int shift) {
  const int sign = n >> 31;
  return int((unsigned long long)unsigned(n ^ sign) * unsigned(multiplier) >> shift) ^ sign;
}

DEVICE int truncated(int a, int b) { return a / b; }

DEVICE Offset truncated(Offset a, Offset b) {
  unsigned long long rest = absolute(a), found = 0;
  const unsigned long long by = absolute(b);
  if ((rest | by) >> 32 == 0) found = unsigned(rest) / unsigned(by);
  else NO_UNROLL for (int bit = __clzll(by) - __clzll(rest); bit >= 0; bit--) {
    if (rest >> bit < by) continue;
    rest -= by << bit;
    found |= 1ull << bit;
  }
  return (a < 0) != (b < 0) ? -found : found;
}

template <class T>
DEVICE T floor_divide(T a, T b) {
  const T found = truncated(a, b);
  return found - (found * b != a && (a < 0) != (b < 0));
}

template <class T>
DEVICE T floor_remainder(T a, T b) { return a - floor_divide(a, b) * b; }

DEVICE float fast_exp(float x) { return fast_exp2(x * LOG2E); }
DEVICE float fast_log(float x) { return __logf(x); }
DEVICE float fast_log2(float x) { return __log2f(x); }
DEVICE float fast_div(float a, float b) { return a * fast_reciprocal(b); }
DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp(-x)); }

// The hardware's sine is accurate only within one turn.
DEVICE float within_a_turn(float x) {
  const float turns = rintf(x * 0.15915494f);
  return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, x));
}

DEVICE float fast_sin(float x) { return __sinf(within_a_turn(x)); }
DEVICE float fast_cos(float x) { return __cosf(within_a_turn(x)); }

// One step of Newton's method gives the correctly rounded result, unless it is near the ends of float's range.
DEVICE float exact_div(float a, float b) {
  const float inverse = fast_reciprocal(b), rough = __fmul_rn(a, inverse), fine = fmaf(fmaf(-b, rough, a), inverse, rough);
  return fabsf(fine) < INFINITY ? fine : rough;
}

DEVICE float exact_sqrt(float x) {
  const float rough = fast_sqrt(x), fine = fmaf(fmaf(-rough, rough, x), fast_reciprocal(2 * rough), rough);
  return fabsf(fine) < INFINITY ? fine : rough;
}

DEVICE float power(float a, float b) {
  const float size = b == 0 || fabsf(a) == 1 ? 1 : exp2f(b * log2f(fabsf(a)));
  return a >= 0 || floorf(b / 2) * 2 == b ? size : floorf(b) == b ? -size : INFINITY - INFINITY;
}
