// The two kinds of product in every kernel. A block keeps ROWS rows and streams tiles of BLOCK tokens.
//
//   inner        scores[rows, tokens] = resident[rows, dim] streamed[tokens, dim]'
//   accumulate   sums[rows, dim] += weights[rows, tokens] streamed[tokens, dim]
//
// A team has STRIPS strips of 16 rows.
#pragma once
#include "tiles.cuh"

constexpr int ROWS = 16 * STRIPS * WARPS / TEAM;

DEVICE int team_row() { return 16 * STRIPS * team(); }

using Products = float[STRIPS][BLOCK / 2];
using Packed = Pair[STRIPS][BLOCK / 4];

// Weights as `accumulate` takes them.
#if CONVERTED
using Rounded = Products;
#else
using Rounded = Packed;
#endif

DEVICE void round_weights(Packed& to, const Products& from) {
  UNROLL for (int strip = 0; strip < STRIPS; strip++)
    UNROLL for (int i = 0; i < BLOCK / 2; i += 2)
      to[strip][i / 2] = RAW ? pack_halves(from[strip][i], from[strip][i + 1]) : pack(from[strip][i], from[strip][i + 1]);
}

DEVICE void round_weights(Products& to, const Products& from) {
  UNROLL for (int strip = 0; strip < STRIPS; strip++)
    UNROLL for (int i = 0; i < BLOCK / 2; i++) to[strip][i] = from[strip][i];
}

// For a product that sums over the rows of all warps.
DEVICE void write_weights(Plane<ROWS, BLOCK>& to, const Packed& from) {
  UNROLL for (int strip = 0; strip < STRIPS; strip++)
    UNROLL for (int i = 0; i < BLOCK / 2; i += 2)
      to.at<Pair>(team_row() + quad(), thread_column(), 16 * strip + 8 * half_of(i), column_of(i)) = from[strip][i / 2];
}

template <int WIDTH>
using Sums = float[STRIPS][8 * steps_of(WIDTH)];

// The block's own rows of an operand, in shared memory or in registers.
template <int WIDTH, bool IN_REGISTERS>
class Resident {
  Tile<ROWS, WIDTH>& tile;

 public:
  using Room = Tile<ROWS, WIDTH>;

  DEVICE explicit Resident(Room& filled) : tile(filled) {}

  // With the arguments of `Copy::start`. `await_tiles` must follow.
  template <class Source>
  DEVICE Resident(Room& room, Source source, int count) : tile(room) {
    Copy<ROWS, WIDTH> copy;
    copy.start(tile, source, count);
    copy.land(tile);
  }

  DEVICE Operand operand(int strip, int k) const { return tile.left(team_row(), 16 * member(), 16 * strip, 16 * TEAM * k); }
  DEVICE float factor(int strip, int half) const { return tile.left_factor(team_row() + 16 * strip + 8 * half + quad()); }
};

struct Nothing {};

template <int WIDTH>
class Resident<WIDTH, true> {
  Left<steps_of(WIDTH)> strips[STRIPS];

 public:
  using Room = Nothing;

  template <class Source>
  DEVICE Resident(Room&, Source source, int count) {
    UNROLL for (int strip = 0; strip < STRIPS; strip++) {
      Elements<2> found[4 * steps_of(WIDTH)];
      UNROLL for (int half = 0; half < 2; half++) {
        const int row = team_row() + 16 * strip + 8 * half + quad();
        const Element* from = source(row, 0) + 16 * member() + (RAW ? 2 : 1) * thread_column();
        UNROLL for (int j = 0; j < 2 * steps_of(WIDTH); j++) {
          const int across = j / 2 * 16 * TEAM + j % 2 * (RAW ? 2 : 8);
          found[2 * j + half] = row < count && 16 * member() + across < WIDTH ? Elements<2>::at(from + across) : Elements<2>{};
        }
      }
      if (CONVERTED || RAW) strips[strip].convert([&](int i) { return found[i].two(0); });
      else strips[strip].take([&](int i) { return found[i].words[0]; });
    }
  }

  DEVICE Operand operand(int strip, int k) const { return strips[strip].steps[k]; }
  DEVICE float factor(int strip, int half) const { return strips[strip].factor[half]; }
};

template <bool BY_ROWS, class Streamed>
DEVICE Operand streamed_square(Streamed& tile, int token_step, int column_step) {
  return tile.template right<BY_ROWS>(0, 16 * member(), 16 * token_step, 16 * TEAM * column_step);
}

// Over this warp's columns of the head. `Exchange` completes it.
template <bool TRANSPOSED, int WIDTH, bool IN_REGISTERS, class Streamed>
DEVICE void inner(Products& s, const Resident<WIDTH, IN_REGISTERS>& rows, Streamed& tile) {
  Products small = {};
  UNROLL for (auto& strip : s)
    UNROLL for (float& x : strip) x = 0;
  UNROLL for (int k = 0; k < steps_of(WIDTH); k++) {
    Operand left[STRIPS];
    UNROLL for (int strip = 0; strip < STRIPS; strip++) left[strip] = rows.operand(strip, k);
    UNROLL for (int n = 0; n < BLOCK / 16; n++) {
      const Operand right = streamed_square<false>(tile, n, k);
      UNROLL for (int strip = 0; strip < STRIPS; strip++)
        multiply<false, TRANSPOSED>(s[strip] + 8 * n, small[strip] + 8 * n, left[strip], right);
    }
  }
  UNROLL for (int strip = 0; strip < STRIPS && (CONVERTED || RAW); strip++)
    UNROLL for (int i = 0; i < BLOCK / 2; i++) {
      const float sum = PARTS > 1 ? s[strip][i] + small[strip][i] : s[strip][i];
      const float factor = rows.factor(strip, half_of(i)), size = tile.size(thread_column() + column_of(i));
      s[strip][i] = RAW ? __fmul_rn(sum, factor * size) : __fmul_rn(sum * factor, size);
    }
}

template <int N, class Streamed>
DEVICE void accumulate(float (&sums)[STRIPS][N], const Packed& weights, Streamed& tile) {
  UNROLL for (int k = 0; k < BLOCK / 16; k++) {
    Operand left[STRIPS];
    UNROLL for (int strip = 0; strip < STRIPS; strip++) left[strip].part[0] = as_left(weights[strip] + 4 * k);
    UNROLL for (int n = 0; n < N / 8; n++) {
      const Operand right = streamed_square<true>(tile, k, n);
      UNROLL for (int strip = 0; strip < STRIPS; strip++) multiply<true>(sums[strip] + 8 * n, nullptr, left[strip], right);
    }
  }
}

// The weights take the sizes of the tile's rows, and are then converted as one operand. Its product is summed apart.
template <int WIDTH>
DEVICE void accumulate(Sums<WIDTH>& sums, const Products& weights, Tile<BLOCK, WIDTH>& tile) {
  Left<BLOCK / 16> left[STRIPS];
  UNROLL for (int strip = 0; strip < STRIPS; strip++) {
    const auto sized = [&](int i) { return weights[strip][i] * tile.size(thread_column() + column_of(i)); };
    left[strip].convert([&](int i) { return float2{sized(2 * i), sized(2 * i + 1)}; });
  }
  UNROLL for (int n = 0; n < steps_of(WIDTH); n++) {
    float own[STRIPS][8] = {};
    UNROLL for (int k = 0; k < BLOCK / 16; k++) {
      const Operand right = streamed_square<true>(tile, k, n);
      UNROLL for (int strip = 0; strip < STRIPS; strip++) multiply<true>(own[strip], own[strip], left[strip].steps[k], right);
    }
    UNROLL for (int strip = 0; strip < STRIPS; strip++)
      UNROLL for (int i = 0; i < 8; i++) sums[strip][8 * n + i] += own[strip][i] * left[strip].factor[half_of(i)];
  }
}

// Sums the inner products of a team's members, with a barrier between `put` and `complete`. All members get the same bits.
struct Exchange {
  static constexpr int QUADS = STRIPS * BLOCK / 8;
  float4 parts[TEAM > 1 ? WARPS * QUADS * 32 : 1];

  DEVICE void put(const Products& s) {
    UNROLL for (int i = 0; i < QUADS && TEAM > 1; i++) {
      const float* x = s[i / (BLOCK / 8)] + i % (BLOCK / 8) * 4;
      at(member(), i) = {x[0], x[1], x[2], x[3]};
    }
  }

  DEVICE void complete(Products& s) {
    UNROLL for (int i = 0; i < QUADS && TEAM > 1; i++) {
      float* x = s[i / (BLOCK / 8)] + i % (BLOCK / 8) * 4;
      const auto other = [&](int distance) { return at(member() ^ distance, i); };
      const auto plus = [](float4 a, float4 b) { return float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; };
      float4 total = plus({x[0], x[1], x[2], x[3]}, other(1));
      if (TEAM > 2) total = plus(total, plus(other(2), other(3)));
      x[0] = total.x, x[1] = total.y, x[2] = total.z, x[3] = total.w;
    }
  }

 private:
  static_assert(TEAM == 1 || TEAM == 2 || TEAM == 4);
  DEVICE float4& at(int member, int i) { return parts[((TEAM * team() + member) * QUADS + i) * 32 + lane()]; }
};
