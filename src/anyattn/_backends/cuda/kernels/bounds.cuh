// Interval arithmetic on integers and bools. It decides a mask for a whole cell of scores in one evaluation.
#pragma once
#include "operations.cuh"

struct Bounds {
  Offset low, high;  // inclusive. A bool is 0 or 1

  DEVICE Bounds(Offset only) : low(only), high(only) {}
  DEVICE Bounds(Offset low, Offset high) : low(low), high(high) {}

  template <class T>
  static DEVICE Bounds of_any() {
    const Offset most = (1ull << (8 * sizeof(T) - 1)) - 1;
    return sizeof(T) == 1 ? Bounds(0, 1) : Bounds(-most - 1, most);
  }

  DEVICE bool is_known() const { return low == high; }
  DEVICE bool fits(int bits) const { return -(1ll << bits) <= low && high <= 1ll << bits; }
  DEVICE Bounds within(Bounds other) const { return {max(low, other.low), min(high, other.high)}; }
};

// A result that may have overflowed can be anything.
DEVICE Bounds bounds_neg(Bounds a) { return a.fits(61) ? Bounds(-a.high, -a.low) : Bounds::of_any<Offset>(); }

DEVICE Bounds bounds_add(Bounds a, Bounds b) {
  return a.fits(61) && b.fits(61) ? Bounds(a.low + b.low, a.high + b.high) : Bounds::of_any<Offset>();
}

DEVICE Bounds bounds_sub(Bounds a, Bounds b) { return bounds_add(a, bounds_neg(b)); }

DEVICE Bounds bounds_mul(Bounds a, Bounds b) {
  if (!(a.fits(31) && b.fits(31)) && !(a.fits(20) && b.fits(42))) return Bounds::of_any<Offset>();
  const Offset w = a.low * b.low, x = a.low * b.high, y = a.high * b.low, z = a.high * b.high;
  return {min(min(w, x), min(y, z)), max(max(w, x), max(y, z))};
}

DEVICE Bounds bounds_abs(Bounds a) {
  return a.fits(61) ? Bounds(max(0ll, max(a.low, -a.high)), max(-a.low, a.high)) : Bounds::of_any<Offset>();
}

DEVICE Bounds bounds_minimum(Bounds a, Bounds b) { return {min(a.low, b.low), min(a.high, b.high)}; }
DEVICE Bounds bounds_maximum(Bounds a, Bounds b) { return {max(a.low, b.low), max(a.high, b.high)}; }
DEVICE Bounds bounds_and(Bounds a, Bounds b) { return bounds_minimum(a, b); }
DEVICE Bounds bounds_or(Bounds a, Bounds b) { return bounds_maximum(a, b); }
DEVICE Bounds bounds_not(Bounds a) { return {!a.high, !a.low}; }
DEVICE Bounds bounds_lt(Bounds a, Bounds b) { return {a.high < b.low, a.low < b.high}; }
DEVICE Bounds bounds_le(Bounds a, Bounds b) { return {a.high <= b.low, a.low <= b.high}; }
DEVICE Bounds bounds_eq(Bounds a, Bounds b) { return bounds_and(bounds_le(a, b), bounds_le(b, a)); }
DEVICE Bounds bounds_ne(Bounds a, Bounds b) { return bounds_not(bounds_eq(a, b)); }

DEVICE Bounds bounds_where(Bounds condition, Bounds a, Bounds b) {
  return condition.low ? a : !condition.high ? b : Bounds(min(a.low, b.low), max(a.high, b.high));
}

DEVICE Bounds bounds_quotient(Bounds n, Bounds multiplier, Bounds shift) {
  n = n.within(Bounds::of_any<int>());
  return {quotient(n.low, multiplier.low, shift.low), quotient(n.high, multiplier.low, shift.low)};
}

DEVICE Bounds bounds_bounded(Bounds index, Bounds size) {
  if (index.is_known()) return bounded(index.low, size.low);
  return index.low >= 0 ? bounds_minimum(index, size.low - 1) : Bounds(0, size.low - 1);
}
