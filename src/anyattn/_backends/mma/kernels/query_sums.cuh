// The float32 accumulator of dQ in global memory, to which each tile of keys adds its share.
#pragma once
#include "sequences.cuh"

// The sums have the layout of a warp's accumulator, so that an addition covers 128 contiguous bytes:
// [head][slot of 16 queries][element of the accumulator][lane].
struct QuerySums {
  static constexpr int SLOT = 16, ELEMENTS = round_up(DIM, 16) / 2;
  float* sums;

  // This lane's first.
  DEVICE float* at(const Layout& layout, int head, int slot) const {
    return sums + ((Offset)head * layout.slots(SLOT) + slot) * (32 * ELEMENTS) + lane();
  }
};
