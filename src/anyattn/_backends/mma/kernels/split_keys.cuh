// For RAW tiles of wide heads, with more than one strip. Were Q held, there would be a team for each strip, and each team
// would widen the same bytes. So here the block is one team and Q lies in shared memory. For S, its members share the
// keys instead of the head dim, 16 each, and then pass their scores round.
#pragma once
#include "raw.cuh"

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

// Of this warp's keys, in the first columns of `s`.
template <bool TRANSPOSED>
DEVICE void inner(Products& s, const SharedQueries& rows, RawTile<BLOCK, DIM>& tile) {
  float own[STRIPS][8] = {};
  UNROLL for (int k = 0; k < DIM / 16; k++) {
    const Operand right = tile.right<false>(16 * member(), 0, 0, 16 * k);
    UNROLL for (int strip = 0; strip < STRIPS; strip++) multiply<false>(own[strip], nullptr, rows.operand(strip, k), right);
  }
  UNROLL for (int strip = 0; strip < STRIPS; strip++)
    UNROLL for (int i = 0; i < 8; i++) s[strip][i] = own[strip][i] * (rows.factor(strip, half_of(i)) * TOP);
}

// As `Exchange`.
struct Gathering {
  float4 parts[STRIPS][BLOCK / 8][32];

  DEVICE void put(const Products& s) {
    UNROLL for (int strip = 0; strip < STRIPS; strip++)
      UNROLL for (int i = 0; i < 2; i++) {
        const float* x = s[strip] + 4 * i;
        parts[strip][2 * member() + i][lane()] = {x[0], x[1], x[2], x[3]};
      }
  }

  DEVICE void complete(Products& s) {
    UNROLL for (int strip = 0; strip < STRIPS; strip++)
      UNROLL for (int i = 0; i < BLOCK / 8; i++) {
        const float4 part = parts[strip][i][lane()];
        float* x = s[strip] + 4 * i;
        x[0] = part.x, x[1] = part.y, x[2] = part.z, x[3] = part.w;
      }
  }
};
