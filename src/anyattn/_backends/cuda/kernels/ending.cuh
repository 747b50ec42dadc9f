// Writes what a strip has summed: as the call's results, or as parts if its keys were split into shares.
#pragma once
#include "folded.cuh"
#include "results.cuh"
#include "shares.cuh"
#include "softmax.cuh"

struct Ending {
  const Layout& layout;
  const Results& results;
  const Shares& shares;
  const Share& share;
  Strip at;
  int stop;  // the first token that is not the tile's

  // Sets `softmax.factor` to normalise the output. Of the warps that have the same rows, one `writes` their statistics.
  DEVICE void finish(OnlineSoftmax& softmax, const Scores& scores, bool writes = true) const {
    UNROLL for (int half = 0; half < 2; half++) {
      const float2 found = softmax.finish(half, scores, at[2 * half], share.index == 0 ? results.sink(at.head(half)) : nullptr);
      if (!writes || lane_in_quad() > 0 || at.token(half) >= stop) continue;
      if (share.index == 0 && shares.most > 1) shares.parts[row(half)] = {part(half), share.count};
      if (share.count > 1) shares.statistics[part(half)] = found;
      else results.write(layout.q.head_major(at.sequence.batch, token(half), at.head(half)), found);
    }
  }

  // Stores an accumulator, times a factor for each row, from this column on. SPREAD is as in `store_row`.
  template <int SPREAD = 1, int N>
  DEVICE void store(const float (&d)[N], const float (&factor)[2], int column) const {
    UNROLL for (int half = 0; half < 2; half++) {
      const int columns = at.token(half) < stop ? VALUE_DIM - column : 0;
      const auto store_to = [&](auto* data, Offset row) {
        store_half<SPREAD>(data + row * VALUE_DIM + column, columns, d, half, factor[half]);
      };
      if (share.count > 1) store_to(shares.outputs, part(half));
      else store_to(results.out.data, row(half));
    }
  }

 private:
  DEVICE int token(int half) const { return at.sequence.q_start + at.token(half); }
  DEVICE Offset row(int half) const { return layout.q.token_major(at.sequence.batch, token(half), at.head(half)); }

  DEVICE int part(int half) const {
    return share.first_part + (at.token(half) * layout.q.heads + at.head(half)) * share.count + share.index;
  }
};
