// From the products S and dP of a backward kernel to P and dS.
#pragma once
#include "band.cuh"
#include "rebuild.cuh"
#include "tiles.cuh"

// As `Copy`, for the statistics of some queries from `first` on.
template <int QUERIES>
class TermsCopy {
  static constexpr int EACH = ceil_div(4 * QUERIES, THREADS);
  float held[EACH];

 public:
  DEVICE void start(const Statistics& from, const SideLayout& side, const Tokens& queries, int first) {
    UNROLL for (int i = 0; i < EACH; i++) {
      const int n = threadIdx.x + THREADS * i, kind = n / QUERIES, query = first + n % QUERIES;
      const float* array = kind == 0 ? from.shift : kind == 1 ? from.log_sum : kind == 2 ? from.offset : from.delta;
      held[i] = query < queries.length ? array[side.head_major(queries.batch, queries.start + query, queries.head)] : 0;
    }
  }

  DEVICE void land(QueryTerms<QUERIES>& terms) const {
    UNROLL for (int i = 0; i < EACH; i++)
      if (threadIdx.x + THREADS * i < 4 * QUERIES) reinterpret_cast<float*>(&terms)[threadIdx.x + THREADS * i] = held[i];
  }
};

// Turns a strip's products into P, and its dP into dS. Its first query is number `first` of the terms.
template <bool TRANSPOSED, int N, int QUERIES>
DEVICE void differentiate(float (&s)[N], float (&dp)[N], const Scores& scores, const Place<TRANSPOSED>& at, bool on_edge,
                          bool whole, const QueryTerms<QUERIES>& terms, int first) {
  constexpr bool AT_ONCE = DROPOUT || GRADIENTS > 0 || LONG_SCORE || CURVED || FLOAT32;  // see rebuild.cuh
  const auto query = [&](int i) { return first + (TRANSPOSED ? thread_column() + column_of(i) : quad() + 8 * half_of(i)); };
  if (!AT_ONCE) scores.change(s, at);
  if (on_edge) {
    const Band band = TRANSPOSED ? at.sequence.band.transposed() : at.sequence.band;
    hide(s, band, at.column, [&](int half) { return at.row + quad() + 8 * half; });
  }
  scores.mask(s, at, whole);
  if (AT_ONCE) return differentiate_at_once(s, dp, scores, at, terms, query);
  if (terms.any_huge()) {
    UNROLL for (int i = 0; i < N; i++) s[i] = terms.exact_exponent(s[i], query(i), scores);
  } else {
    UNROLL for (int i = 0; i < N; i++) s[i] = fmaf(s[i], scores.unit_log2, -terms.offset[query(i)]);
  }
  UNROLL for (int i = 0; i < N; i++) {
    s[i] = fast_exp2(s[i]);
    dp[i] = score_gradient(s[i], dp[i], terms.delta[query(i)]);
  }
}
