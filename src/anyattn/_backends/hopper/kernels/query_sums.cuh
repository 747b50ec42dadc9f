// The float32 accumulator of dQ in global memory. Each block of keys adds its share to it.
#pragma once
#include "sequences.cuh"

// The sums have the layout of a warpgroup's accumulator of dQ', so that a share is one contiguous copy:
// [head][panel of 64 columns][slot of 8 queries][thread].
struct QuerySums {
  static constexpr int SLOT = 8, PANELS = ceil_div(DIM, 64);
  // Three panels leave no room for a centred copy of K: see centres.cuh. So each warpgroup also sums its part of each row
  // of dS, and finish.cu takes that remainder times the centre off dQ.
  static constexpr bool REMAINDERS = PANELS > 2;
  float4* sums;  // and then any remainders: [head][warpgroup][slot][query]
  // [head][warpgroup][slot]: how many shares have been written. The first is stored, and the rest wait for it and add.
  unsigned* turns;
  int in_order;  // whether each share also waits for the one before it; if not, only the first is counted

  DEVICE float4* at(const Layout& layout, int head, int panel, int slot) const {
    return sums + (((Offset)head * PANELS + panel) * layout.slots(SLOT) + slot) * 128;
  }

  DEVICE float* remainders(const Layout& layout, int head, int group, int slot) const {
    return &at(layout, layout.q.heads, 0, 0)->x + (((Offset)head * 2 + group) * layout.slots(SLOT) + slot) * SLOT;
  }

  DEVICE unsigned* turn(const Layout& layout, int head, int group, int slot) const {
    return turns + ((Offset)head * 2 + group) * layout.slots(SLOT) + slot;
  }
};
