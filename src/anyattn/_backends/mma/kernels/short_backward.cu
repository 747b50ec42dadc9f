// The whole backward pass over short sequences, in one launch: see short.cuh. X' is the transpose of X.
//
// A warp first has 16 queries, for S = Q K', dP = dO V' and dQ = dS K. It sees whole rows, so delta is the sum of P dP,
// which needs no output and leaves no remainder to centre. P and dS then go through shared memory, and the warp has 16
// keys, for dV = P' dO and dK = dS' Q.
#include "rebuild.cuh"
#include "short.cuh"
#include "store.cuh"

struct ShortBackward {
  Strided q, k, v, d_out;
  Layout layout;
  const float *shift, *log_sum, *d_lse;  // `d_lse` may be null
  const Element* out;                    // null, unless it was taken over more keys than these
  float* delta;
  Target<DIM> dq, dk;
  Target<VALUE_DIM> dv;
  Scores scores;
};

struct Shared {
  Tile<ROWS, DIM> q[2], k[2];
  Tile<ROWS, VALUE_DIM> v[2], d_out[2];
  Plane<ROWS, BLOCK> p, ds;
};

constexpr int N = BLOCK / 2;

// As `Learning`, where only the bias has a gradient and all items share it: each element is summed over the
// block's items, and sent once.
class BiasSums {
  float sums[N] = {};

 public:
  static constexpr int order(int k) { return k; }

  DEVICE void add(const Scores& scores, const Place<false>& at, int i, float product, float d_score) {
    for_gradients(scores.given, at[i], product,
                  [&](int, int, bool, GradientOffset, float slope) { sums[i] += learned_term(d_score, slope); });
  }

  DEVICE void finish(const Scores& scores, const Place<false>& at) const {
    UNROLL for (int i = 0; i < N; i++)
      for_gradients(scores.given, at[i], 0, [&](int, int target, bool in_any_order, GradientOffset offset, float) {
        Run run = {nullptr, false, offset, sums[i]};
        run.aim(scores, target, in_any_order);
        run.send();
      });
  }
};

DEVICE int own_query(int half) { return team_row() + quad() + 8 * half; }

// Those of the thread's two queries, with the gradient of the LSE in place of delta.
DEVICE QueryTerms<2> saved_terms(const ShortBackward& call, const Item& item) {
  QueryTerms<2> terms = {};
  UNROLL for (int half = 0; half < 2; half++) {
    const Offset at = call.layout.q.head_major(item.sequence.batch, min(own_query(half), call.layout.q.size - 1), item.head);
    terms.shift[half] = call.shift[at];
    terms.log_sum[half] = call.log_sum[at];
    terms.delta[half] = call.d_lse ? call.d_lse[at] : 0;
  }
  return terms;
}

// This thread's part of O.dO.
DEVICE float output_term(const ShortBackward& call, const Item& item, int half) {
  const int batch = item.sequence.batch, query = min(own_query(half), call.layout.q.size - 1);
  const Element* out = call.out + call.layout.q.token_major(batch, query, item.head) * VALUE_DIM;
  const Element* d_out = call.d_out.at(batch, query, item.head);
  float sum = 0;
  NO_UNROLL for (int column = thread_column(); column < VALUE_DIM; column += 8) {
    const float2 a = Elements<2>::at(out + column).two(0), b = Elements<2>::at(d_out + column).two(0);
    sum += a.x * b.x + a.y * b.y;
  }
  return sum;
}

// Completes the terms from the products s, of which hidden ones are -inf.
DEVICE void find_delta(QueryTerms<2>& terms, const ShortBackward& call, const Item& item, float (&s)[N], float (&dp)[N]) {
  const Place<false> at = item.place();
  bool sees_nothing[2];
  UNROLL for (int half = 0; half < 2; half++) {
    sees_nothing[half] = terms.log_sum[half] == -INFINITY;
    if (sees_nothing[half]) terms.log_sum[half] = 0;
  }
  float sums[2] = {};
  transform<LONG_SCORE>(s, dp, [](int k) { return k; }, [&](float product, float d_kept, int i) {
    const auto exponent = [&](float score) { return terms.exact_exponent(score, half_of(i), call.scores); };
    const float p = rebuild_from_product(product, call.scores, at[i], exponent).x;
    if (!DROPOUT || call.scores.dropout.keeps(at[i])) sums[half_of(i)] += p * d_kept;
    return float2{product, d_kept};
  });
  UNROLL for (int half = 0; half < 2; half++) {
    const float sum = quad_sum(call.out ? output_term(call, item, half) : sums[half] * (call.scores.gain() / P_SCALE));
    terms.delta[half] = sees_nothing[half] ? 0 : sum - terms.delta[half];
    if (lane_in_quad() == 0 && own_query(half) < call.layout.q.size)
      call.delta[call.layout.q.head_major(item.sequence.batch, own_query(half), item.head)] = terms.delta[half];
  }
}

// Stores the warp's 16 keys of the product of weights' and `rows`, times a factor.
template <int WIDTH>
DEVICE void store_by_keys(const Target<WIDTH>& to, Plane<ROWS, BLOCK>& weights, Tile<ROWS, WIDTH>& rows, float factor,
                          const SideLayout& side, const Tokens& keys) {
  float sums[8 * steps_of(WIDTH)] = {};
  UNROLL for (int k = 0; k < ROWS; k += 16) {
    const Fragment left = load_left<true>(weights, 0, team_row(), k, 0);
    UNROLL for (int n = 0; n < steps_of(WIDTH); n++)
      multiply<true, true>(sums + 8 * n, left, load_right<true>(rows.planes[0], 0, 0, k, 16 * n));
  }
  to.store(sums, {factor, factor}, side, keys, team_row());
}

extern "C" __global__ void __launch_bounds__(THREADS, OCCUPANCY) short_backward(const __grid_constant__ ShortBackward call) {
  Shared& shared = shared_memory<Shared, SHARED_ROOM>();
  const Layout& layout = call.layout;
  const Scores& scores = call.scores;
  BiasSums bias_sums;
  QueryTerms<2> terms_of[2];  // the item in use, and the next
  const auto start = [&](const Item& item, int stage) {
    start_copy(shared.q[stage], call.q, item.queries());
    start_copy(shared.k[stage], call.k, item.keys());
    start_copy(shared.v[stage], call.v, item.keys());
    start_copy(shared.d_out[stage], call.d_out, item.queries());
    terms_of[1] = saved_terms(call, item);
  };
  terms_of[0] = saved_terms(call, Item(layout, blockIdx.x / layout.q.heads));
  for_each_item(layout, start, [&](const Item& item, int stage) {
    // P and dS
    Products s, dp;
    inner<false>(s, Resident<DIM, false>(shared.q[stage]), shared.k[stage]);
    inner<false>(dp, Resident<VALUE_DIM, false>(shared.d_out[stage]), shared.v[stage]);
    item.hide(s[0], scores);
    find_delta(terms_of[0], call, item, s[0], dp[0]);
    const auto query = [](int i) { return half_of(i); };
    if (SHARED_BIAS) differentiate_at_once(s[0], dp[0], scores, item.place(), terms_of[0], query, bias_sums);
    else differentiate_at_once(s[0], dp[0], scores, item.place(), terms_of[0], query);
    Packed p, ds;
    round_weights(p, s);
    round_weights(ds, dp);
    write_weights(shared.p, p);
    write_weights(shared.ds, ds);

    // The gradients
    Sums<DIM> dq = {};
    accumulate(dq, ds, shared.k[stage]);
    call.dq.store(dq[0], {scores.slope_factor, scores.slope_factor}, layout.q, item.queries(), team_row());
    __syncthreads();
    store_by_keys(call.dv, shared.p, shared.d_out[stage], scores.gain() / P_SCALE, layout.kv, item.keys());
    store_by_keys(call.dk, shared.ds, shared.q[stage], scores.slope_factor, layout.kv, item.keys());
    terms_of[0] = terms_of[1];
  });
  if (SHARED_BIAS) bias_sums.finish(scores, Item(layout, 0).place());
}
