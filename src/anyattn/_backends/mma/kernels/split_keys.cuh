// For RAW tiles of wide heads, with more than one strip. Were Q held, there would be a team for each strip, and each team
// would widen the same bytes. So here the block is one team and Q lies in shared memory. For S and the softmax, its
// members share the keys instead of the head dim, 16 each, and then pass their weights round.
#pragma once
#include "raw.cuh"
#include "softmax.cuh"

static_assert(WARPS == TEAM && BLOCK == 16 * TEAM && STRIPS <= TEAM);

// As `Resident`, in the form that raw.cuh describes.
class SharedQueries {
  static constexpr int STEPS = DIM / 16;

 public:
  struct Room {
    struct alignas(16) { Operand operand; } steps[STRIPS][STEPS][32];
    float factors[STRIPS][2][32];
  };

  // A warp converts a strip. `await_tiles` must follow.
  template <class Source>
  DEVICE SharedQueries(Room& room, Source source, int count) : room(room) {
    if (member() >= STRIPS) return;
    const int row = 16 * member() + quad();
    const Element* from[2] = {source(row, 0) + 2 * thread_column(), source(row, 8) + 2 * thread_column()};
    Left<STEPS> strip;
    strip.convert([&](int i) { return row + i % 2 * 8 < count ? Elements<2>::at(from[i % 2] + i / 4 * 16 + (i & 2)).two(0) : float2{}; });
    UNROLL for (int k = 0; k < STEPS; k++) room.steps[member()][k][lane()].operand = strip.steps[k];
    UNROLL for (int half = 0; half < 2; half++) room.factors[member()][half][lane()] = strip.factor[half];
  }

  DEVICE Operand operand(int strip, int k) const { return room.steps[strip][k][lane()].operand; }
  DEVICE float factor(int strip, int half) const { return room.factors[strip][half][lane()]; }

 private:
  Room& room;
};

using OwnProducts = float[STRIPS][8];

// Of this warp's keys.
template <bool TRANSPOSED>
DEVICE void inner(OwnProducts& s, const SharedQueries& rows, RawTile<BLOCK, DIM>& tile) {
  OwnProducts sums = {};
  UNROLL for (int k = 0; k < DIM / 16; k++) {
    const Operand right = tile.right<false>(16 * member(), 0, 0, 16 * k);
    UNROLL for (int strip = 0; strip < STRIPS; strip++) multiply<false>(sums[strip], nullptr, rows.operand(strip, k), right);
  }
  UNROLL for (int strip = 0; strip < STRIPS; strip++)
    UNROLL for (int i = 0; i < 8; i++) s[strip][i] = sums[strip][i] * (rows.factor(strip, half_of(i)) * TOP);
}

// What the members pass round. There must be a barrier between `put` and `top`; the other functions have their own.
class Gathering {
  uint4 weights[STRIPS][TEAM][32];
  float2 rows[STRIPS][TEAM][32];

  template <class Join>
  DEVICE float2 joined(int strip, Join join) const {
    float2 x = rows[strip][0][lane()];
    UNROLL for (int n = 1; n < TEAM; n++) x = {join(x.x, rows[strip][n][lane()].x), join(x.y, rows[strip][n][lane()].y)};
    return x;
  }

 public:
  DEVICE void put(const OwnProducts& s) {
    UNROLL for (int strip = 0; strip < STRIPS; strip++) rows[strip][member()][lane()] = tops_of(s[strip]);
  }

  DEVICE float2 top(int strip) const { return joined(strip, [](float a, float b) { return fmaxf(a, b); }); }

  DEVICE void gather(Packed& all, const OwnProducts& own) {
    UNROLL for (int strip = 0; strip < STRIPS; strip++) {
      const auto pair = [&](int i) { return pack_halves(own[strip][2 * i], own[strip][2 * i + 1]); };
      weights[strip][member()][lane()] = {pair(0), pair(1), pair(2), pair(3)};
    }
    __syncthreads();
    UNROLL for (int strip = 0; strip < STRIPS; strip++)
      UNROLL for (int n = 0; n < TEAM; n++) {
        const uint4 part = weights[strip][n][lane()];
        Pair* x = all[strip] + 4 * n;
        x[0] = part.x, x[1] = part.y, x[2] = part.z, x[3] = part.w;
      }
  }

  // After the last block.
  DEVICE void add_sums(OnlineSoftmax (&softmax)[STRIPS]) {
    UNROLL for (int strip = 0; strip < STRIPS; strip++)
      rows[strip][member()][lane()] = {softmax[strip].row_sum[0], softmax[strip].row_sum[1]};
    __syncthreads();
    UNROLL for (int strip = 0; strip < STRIPS; strip++) {
      const float2 sum = joined(strip, [](float a, float b) { return a + b; });
      softmax[strip].row_sum[0] = sum.x, softmax[strip].row_sum[1] = sum.y;
    }
  }
};
