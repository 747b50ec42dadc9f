// An output of 64 rows and up to 512 columns, of which two warpgroups hold a half each. A third computes P for 64 keys at
// a time and hands it to both. `step` counts those blocks, from one tile to the next.
#pragma once
#include "softmax.cuh"
#include "tiles.cuh"

constexpr int HALF = round_up(VALUE_DIM, 128) / 2;
constexpr int PARTS = HALF == 256 ? 2 : 1;  // see forward_wide.cu

// A block of K or V. In latent attention v is the first columns of k, and then one slot serves as both.
using Slot = Tile<64, (DIM > 2 * HALF ? DIM : 2 * HALF)>;
static_assert(STAGES % 2 == 0, "a wait cannot skip a phase, so K and V must keep to their own slots");

struct Weights {
  BlockTile<64, 64> p;
  float earlier[64];  // rescales what was summed before this block
  float final[64];    // normalises the output; only set with a tile's last block
  Gate<1> gate;

  DEVICE void init() { gate.init(256, 128); }

  // finish() must set `softmax.factor` to normalise the output.
  template <class Finish>
  DEVICE void hand_over(unsigned step, const float (&s)[32], const OnlineSoftmax& softmax, bool grew, bool is_last, Finish finish) {
    Pair packed[16];
    pack(packed, s);
    Barrier& full = gate.await_empty(step);
    p.write(packed);
    UNROLL for (int half = 0; half < 2; half++)
      if (lane_in_quad() == 0) earlier[thread_row() + 8 * half] = grew ? softmax.factor[half] : 1;
    if (is_last) {
      finish();
      UNROLL for (int half = 0; half < 2; half++)
        if (lane_in_quad() == 0) final[thread_row() + 8 * half] = softmax.factor[half];
    }
    publish_shared();
    full.arrive();
  }
};

struct HalfOutput {
  float parts[PARTS][HALF / PARTS / 2];  // of 128 columns, if there are two
  float factor[2];                       // after the last block, it normalises the rows

  DEVICE HalfOutput() {
    for (auto& part : parts) clear(part);
  }

  // Adds P V for half number `group`, and releases the slot of V.
  DEVICE void add(Weights& weights, unsigned step, bool is_last, Ring<Slot, STAGES>& slots, Gate<STAGES>& gate, unsigned use, int group) {
    weights.gate.await_full(step);
    UNROLL for (int half = 0; half < 2; half++) factor[half] = weights.earlier[thread_row() + 8 * half];
    if (__any_sync(WARP, factor[0] != 1 || factor[1] != 1))
      for (auto& part : parts) scale_rows(part, factor);
    for (auto& part : parts) pin(part);
    UNROLL for (int n = 0; n < PARTS; n++)
      start_product<4>(parts[n], weights.p.by_columns(), slots[use].by_rows(group * HALF / 64 + 2 * n), true);
    await_products<0>();
    for (auto& part : parts) pin(part);
    gate.release(use);
    UNROLL for (int half = 0; half < 2 && is_last; half++) factor[half] = weights.final[thread_row() + 8 * half];
    weights.gate.release_own(step);
  }
};
