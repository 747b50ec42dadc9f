// An output of 64 rows and up to 512 columns, of which two warpgroups hold a half each. A third computes P for 64 keys at
// a time and hands it to both. `step` counts those blocks, from one tile to the next.
//
// A block of K or V takes a slot. In `latent` attention v is the first columns of k, and then one slot serves as both.
#pragma once
#include "softmax.cuh"
#include "tiles.cuh"

constexpr int HALF = round_up(VALUE_DIM, 128) / 2;
constexpr int PARTS = HALF == 256 ? 2 : 1;  // see forward_wide.cu
constexpr int PART = HALF / PARTS;          // columns. The warpgroups take turns at them

using Slot = Tile<64, (DIM > 2 * HALF ? DIM : 2 * HALF)>;
static_assert(STAGES % 2 == 0, "a wait cannot skip a phase, so K and V must keep to their own slots");

struct HalfOutput {
  float parts[PARTS][PART / 2];
  float factor[2];  // after the last block, it normalises the rows

  DEVICE HalfOutput() {
    for (auto& part : parts) clear(part);
  }

  static DEVICE int column(int group, int part) { return (2 * part + group) * PART; }
};

// With GATHERED, `copy_run` fills the slots.
template <bool GATHERED>
struct Halves {
  // Only two wide slots fit, so each is filled and freed in a piece for each part. S = Q K' then starts on the first piece,
  // and that is refilled while P V reads the second. Gathered rows arrive faster whole.
  static constexpr int PIECES = GATHERED ? 1 : PARTS, PIECE = 2 * PART;

  Tile<64, DIM> q;
  Ring<Slot, STAGES> slots;
  uint4 weights[4][128];  // P, in the layout of the registers
  float earlier[64];      // rescales what was summed before this block
  float final[64];        // normalises the output; only set with a tile's last block
  Gate<STAGES> gates[PIECES];
  Gate<1> q_gate, weights_gate;

  DEVICE void init(int fillers, int q_fillers) {
    for (auto& gate : gates) gate.init(2, fillers);
    q_gate.init(1, q_fillers);
    weights_gate.init(256, 128);
  }

  // `rows` is as `SliceRows`.
  template <int WIDTH, class Rows>
  DEVICE void fill(unsigned use, const Rows& rows) {
    rows.copy(piece<0, WIDTH>(use), gates[0].await_empty(use));
    if constexpr (PIECES > 1) rows.copy(piece<1, WIDTH>(use), gates[1].await_empty(use), PIECE);
  }

  // Computes P for the blocks of tile `number`. weigh(s) turns the next block's S into P, as `OnlineSoftmax::advance` does.
  // After the last, finish() sets `softmax.factor` to normalise the output.
  template <class Weigh, class Finish>
  DEVICE void score(unsigned number, unsigned& step, int blocks, bool latent, const OnlineSoftmax& softmax, Weigh weigh, Finish finish) {
    const int thread = threadIdx.x % 128;
    q_gate.await_full(number);
    NO_UNROLL for (int left = blocks - 1; left >= 0; left--, step++) {
      const unsigned use = latent ? step : 2 * step;
      float s[32];
      start_scores<0>(s, use);
      if constexpr (PIECES > 1) start_scores<1>(s, use);
      await_products<0>(s);
      if (!latent && thread < 2 * PIECES) gates[thread / 2].release_own(use);  // in place of the two that read V
      if (left == 0) q_gate.release(number);

      const bool grew = weigh(s) && left < blocks - 1;
      Pair p[16];
      pack(p, s);
      Barrier& full = weights_gate.await_empty(step);
      UNROLL for (int k = 0; k < 4; k++) weights[k][thread] = {p[4 * k], p[4 * k + 1], p[4 * k + 2], p[4 * k + 3]};
      UNROLL for (int half = 0; half < 2; half++)
        if (lane_in_quad() == 0) earlier[thread_row() + 8 * half] = grew ? softmax.factor[half] : 1;
      if (left == 0) {
        finish();
        UNROLL for (int half = 0; half < 2; half++)
          if (lane_in_quad() == 0) final[thread_row() + 8 * half] = softmax.factor[half];
      }
      full.arrive();
    }
  }

  // Adds P V to half number `group`, for the blocks of a tile.
  DEVICE void accumulate(HalfOutput& out, int group, unsigned& step, int blocks, bool latent) {
    NO_UNROLL for (int left = blocks - 1; left >= 0; left--, step++) {
      const unsigned use = latent ? step : 2 * step + 1;
      for (auto& gate : gates)
        if (!latent) await_tile<GATHERED>(gate, use);
      Pair p[16];
      float factor[2];
      weights_gate.await_full(step);
      UNROLL for (int k = 0; k < 4; k++) {
        const uint4 x = weights[k][threadIdx.x % 128];
        p[4 * k] = x.x, p[4 * k + 1] = x.y, p[4 * k + 2] = x.z, p[4 * k + 3] = x.w;
      }
      UNROLL for (int half = 0; half < 2; half++) {
        factor[half] = earlier[thread_row() + 8 * half];
        if (left == 0) out.factor[half] = final[thread_row() + 8 * half];
      }
      weights_gate.release_own(step);

      if (__any_sync(WARP, factor[0] != 1 || factor[1] != 1))
        for (auto& part : out.parts) scale_rows(part, factor);
      for (auto& part : out.parts) pin(part);
      UNROLL for (int n = 0; n < PARTS; n++) start_product(out.parts[n], p, slots[use].by_rows(out.column(group, n) / 64), true);
      if constexpr (PIECES > 1) {
        await_products<1>();
        gates[0].release(use);
      }
      await_products<0>();
      for (auto& part : out.parts) pin(part);
      gates[PIECES - 1].release(use);
    }
  }

 private:
  // The last piece has the rest of a block of this width.
  static constexpr int columns(int piece, int width) { return piece + 1 < PIECES ? PIECE : width - piece * PIECE; }

  template <int N, int WIDTH>
  DEVICE auto& piece(unsigned use) { return reinterpret_cast<Tile<64, columns(N, WIDTH)>&>(slots[use].panels[N * PIECE / 64]); }

  template <int N>
  DEVICE void start_scores(float (&s)[32], unsigned use) {
    await_tile<GATHERED>(gates[N], use);
    start_product<ceil_div(columns(N, DIM), 16)>(s, q.by_columns(0, N * PIECE / 64), piece<N, DIM>(use).by_columns(), N > 0);
  }
};
