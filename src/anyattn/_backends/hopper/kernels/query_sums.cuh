// The float32 accumulator of dQ in global memory. Each block of keys adds its share to it.
#pragma once
#include "store.cuh"

// The sums have the layout of a warpgroup's accumulator of dQ', so that a share is one contiguous copy:
// [head][panel of 64 columns][slot of 8 queries][thread]. Each warp has 16 columns, and those past DIM are left out.
struct QuerySums {
  static constexpr int SLOT = 8, PANELS = ceil_div(DIM, 64);
  // Three panels leave no room for a centred copy of K: see centres.cuh. So each warpgroup also sums its part of each row
  // of dS, and finish.cu takes that remainder times the centre off dQ.
  static constexpr bool REMAINDERS = PANELS > 2;
  float4* sums;  // and then any remainders: [head][warpgroup][slot][query]
  // [head][warpgroup][slot]: how many shares have been written. The first is stored, and the rest wait for it and add.
  unsigned* turns;
  int in_order;  // whether each share also waits for the one before it; if not, only the first is counted

  static constexpr int THREADS = 2 * round_up(DIM, 16);  // of all panels
  static constexpr int threads(int panel) { return PANELS > 1 && panel < PANELS - 1 ? 128 : THREADS - 128 * (PANELS - 1); }

  DEVICE float4* at(const Layout& layout, int head, int panel, int slot) const {
    return sums + ((Offset)head * THREADS + 128 * panel) * layout.slots(SLOT) + (Offset)slot * threads(panel);
  }

  DEVICE float* remainders(const Layout& layout, int head, int group, int slot) const {
    return &at(layout, layout.q.heads, 0, 0)->x + (((Offset)head * 2 + group) * layout.slots(SLOT) + slot) * SLOT;
  }

  DEVICE unsigned* turn(const Layout& layout, int head, int group, int slot) const {
    return turns + ((Offset)head * 2 + group) * layout.slots(SLOT) + slot;
  }
};

// A warp scales, rounds and transposes WIDTH columns of a slot's sums. Each quad stores so many `columns` of its `row`.
template <int WIDTH>
DEVICE void store_slot(Element* row, int columns, const float4 (&sums)[ceil_div(WIDTH, 16)], float scale) {
  store_row<WIDTH>(row, columns, [&](int j) {
    const float4 x = sums[j / 2];
    Pair block = j % 2 ? pack(x.z * scale, x.w * scale) : pack(x.x * scale, x.y * scale);
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(block));
    return block;
  });
}
