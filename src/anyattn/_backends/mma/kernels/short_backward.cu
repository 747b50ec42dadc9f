// The whole backward pass over short sequences, in one launch: see short.cuh. X' is the transpose of X.
//
// A warp first has 16 queries, for S = Q K', dP = dO V' and dQ = dS K. It sees whole rows, so delta is the sum of P dP,
// which needs no output and leaves no remainder to centre. P and dS then go through shared memory, and the warps share
// dV = P' dO and dK = dS' Q. A block that STREAMS sums those two in registers.
#include "rebuild.cuh"
#include "short.cuh"
#include "store.cuh"

struct ShortBackward {
  Strided q, k, v, d_out;
  Layout layout;
  Saved saved;
  const Element* out;  // null, unless it was taken over more keys than these
  Target<DIM> dq;
  KeyGradients to;
  Scores scores;
};

struct Shared {
  Tile<ROWS, DIM> q[2];
  Tile<ROWS, VALUE_DIM> d_out[2];
  Tile<BLOCK, DIM> k[KEY_STAGES];
  Tile<BLOCK, VALUE_DIM> v[KEY_STAGES];
  Plane<ROWS, BLOCK> p, ds;
};

static_assert(!(STREAMS && SHARED_BIAS));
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

// Those of the thread's two queries, with the gradient of the LSE in place of delta.
DEVICE QueryTerms<2> saved_terms(const ShortBackward& call, const Item& item) {
  QueryTerms<2> terms = {};
  UNROLL for (int half = 0; half < 2; half++) {
    const Offset at = call.layout.q.head_major(item.sequence.batch, min(item.query(half), call.layout.q.size - 1), item.head);
    terms.shift[half] = call.saved.shift[at];
    terms.log_sum[half] = call.saved.log_sum[at];
    terms.delta[half] = call.saved.lse_gradient(at);
  }
  return terms;
}

// This thread's part of O.dO.
DEVICE float output_term(const ShortBackward& call, const Item& item, int half) {
  const int batch = item.sequence.batch, query = min(item.query(half), call.layout.q.size - 1);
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
    const Offset row = call.layout.q.head_major(item.sequence.batch, item.query(half), item.head);
    if (lane_in_quad() == 0 && item.query(half) < call.layout.q.size) call.saved.differentiate_sink(row, item.head, terms.delta[half]);
  }
}

// A warp's part of dK or dV. SLICERS warps take turns at the columns, 16 each, and the groups of them at the keys.
template <int WIDTH>
class KeySums {
  static constexpr int DOWN = 16 * WARPS / SLICERS, ACROSS = 16 * SLICERS, KEY_STEPS = ceil_div(BLOCK, DOWN);
  float sums[KEY_STEPS][8 * ceil_div(WIDTH, ACROSS)] = {};

  static DEVICE int key(int m) { return (SLICERS < WARPS ? team() / SLICERS * 16 : 0) + DOWN * m; }
  static DEVICE int column() { return team() % SLICERS * 16; }

 public:
  // Adds the product of weights' and `rows`.
  DEVICE void add(Plane<ROWS, BLOCK>& weights, Tile<ROWS, WIDTH>& rows) {
    if (ACROSS - 16 >= WIDTH && column() >= WIDTH) return;
    UNROLL for (int k = 0; k < ROWS; k += 16) {
      Fragment left[KEY_STEPS];
      UNROLL for (int m = 0; m < KEY_STEPS; m++) left[m] = load_left<true>(weights, 0, min(key(m), BLOCK - 16), k, 0);
      UNROLL for (int n = 0; n < ceil_div(WIDTH, ACROSS); n++) {
        if (ACROSS * (n + 1) - 16 >= WIDTH && column() + ACROSS * n >= WIDTH) continue;
        const Fragment right = load_right<true>(rows.planes[0], 0, column(), k, ACROSS * n);
        UNROLL for (int m = 0; m < KEY_STEPS; m++) multiply<true, true>(sums[m] + 8 * n, left[m], right);
      }
    }
  }

  // Stores the sums times a factor, and clears them.
  DEVICE void flush(const ShortBackward& call, const Target<WIDTH>& whole, const Target<WIDTH, float>& part, float factor,
                    const Item& item) {
    const Tokens keys = item.sequence.keys(item.head * parts(call.layout) + item.row / ROWS);
    UNROLL for (int m = 0; m < KEY_STEPS; m++) {
      if (STREAMS) call.to.store<SLICERS>(whole, part, sums[m], factor, call.layout.kv, keys, key(m), column());
      else whole.template store<SLICERS>(sums[m], {factor, factor}, call.layout.kv, keys, key(m), column());
      UNROLL for (float& x : sums[m]) x = 0;
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, OCCUPANCY) short_backward(const __grid_constant__ ShortBackward call) {
  Shared& shared = shared_memory<Shared, SHARED_ROOM>();
  const Layout& layout = call.layout;
  const Scores& scores = call.scores;
  const Item first(layout);
  BiasSums bias_sums;
  QueryTerms<2> terms = saved_terms(call, first), next_terms;
  const auto start = [&](const Item& item, int stage) {
    start_copy(shared.q[stage], call.q, item.queries(), item.row);
    start_copy(shared.d_out[stage], call.d_out, item.queries(), item.row);
    next_terms = saved_terms(call, item);
  };
  KeySums<DIM> dk;
  KeySums<VALUE_DIM> dv;
  const auto flush_dv = [&](const Item& item) { dv.flush(call, call.to.dv, call.to.dv_parts, scores.gain() / P_SCALE, item); };
  const auto flush_dk = [&](const Item& item) { dk.flush(call, call.to.dk, call.to.dk_parts, scores.slope_factor, item); };

  for_each_item(call, shared, start, [&](const Item& item, int stage) {
    // P and dS
    Products s, dp;
    inner<false>(s, Resident<DIM, false>(shared.q[stage]), shared.k[stage % KEY_STAGES]);
    inner<false>(dp, Resident<VALUE_DIM, false>(shared.d_out[stage]), shared.v[stage % KEY_STAGES]);
    item.hide(s[0], scores);
    find_delta(terms, call, item, s[0], dp[0]);
    const auto query = [](int i) { return half_of(i); };
    if (SHARED_BIAS) differentiate_at_once(s[0], dp[0], scores, item.place(), terms, query, bias_sums);
    else differentiate_at_once(s[0], dp[0], scores, item.place(), terms, query);
    Packed p, ds;
    round_weights(p, s);
    round_weights(ds, dp);
    write_weights(shared.p, p);
    write_weights(shared.ds, ds);

    // The gradients
    Sums<DIM> dq = {};
    accumulate(dq, ds, shared.k[stage % KEY_STAGES]);
    call.dq.store(dq[0], {scores.slope_factor, scores.slope_factor}, layout.q, item.queries(), item.place().row);
    __syncthreads();
    dv.add(shared.p, shared.d_out[stage]);
    if (!STREAMS) flush_dv(item);
    dk.add(shared.ds, shared.q[stage]);
    if (!STREAMS) flush_dk(item);
    terms = next_terms;
  });
  if (STREAMS) flush_dv(first), flush_dk(first);
  if (SHARED_BIAS) bias_sums.finish(scores, first.place());
}
