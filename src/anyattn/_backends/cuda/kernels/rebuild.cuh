// Recomputes the probabilities in the backward pass, from the statistics that the forward pass saved.
#pragma once
#include "learning.cuh"
#include "softmax.cuh"
#include "statistics.cuh"

// The statistics of a block of queries, in shared memory. They are zeros past the sequence.
template <int QUERIES>
struct alignas(16) QueryTerms {
  float shift[QUERIES], log_sum[QUERIES], offset[QUERIES], delta[QUERIES];

  DEVICE bool any_huge() const {
    static_assert(QUERIES <= 128);
    const float4 x = reinterpret_cast<const float4*>(offset)[min(lane(), QUERIES / 4 - 1)];
    return __any_sync(WARP, fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))) > HUGE_SCORE);
  }

  // The log of a probability, accurate however large the scores are: the row's largest score is rounded here exactly as
  // it was when the forward pass saved it as the shift, so the two cancel.
  DEVICE float exact_log(float x, int query, const Scores& scores) const {
    return at_most_zero(__fmul_rn(x, scores.unit) - shift[query] - log_sum[query]);
  }

  // The same as log2 of the scaled probability.
  DEVICE float exact_exponent(float x, int query, const Scores& scores) const {
    return fmaf(exact_log(x, query, scores), LOG2E, P_SCALE_LOG2);
  }
};

// An element of dS.
DEVICE float score_gradient(float weight, float dp, float delta = 0) {
  return weight * (FLOAT16 ? fmaf(dp, 1 / P_SCALE, delta * (-1 / P_SCALE)) : dp - delta);
}

// A scaled probability, and the weight that turns its dP - delta into the gradient of q.k, apart from a constant
// factor. exponent(score) is log2 of the former. A hidden product is -inf.
template <class Exponent>
DEVICE float2 rebuild_from_product(float product, const Scores& scores, const Variables<int>& at, Exponent exponent) {
  const float p = fast_exp2(exponent(score_of(scores.given, at, product)));
  const float weight = p * slope_of(scores.given, at, product);
  return product == -INFINITY ? float2{0, 0} : float2{p, weight};
}

// Recomputes the probabilities p from products x, and leaves the weights in x. exponent(score, i) is as above.
// hide() may set some of x to -inf, and says whether it has. It comes last, so that whole tiles pay nothing for it.
template <int N, class At, class Exponent, class Hide>
DEVICE void rebuild_curved(Pair (&p)[N], float (&x)[2 * N], const Scores& scores, const At& at, Exponent exponent, Hide hide) {
  UNROLL for (int i = 0; i < 2 * N; i += 2) {
    float own[2];
    UNROLL for (int j = i; j < i + 2; j++) {
      own[j - i] = fast_exp2(exponent(score_of(scores.given, at[j], x[j]), j));
      x[j] = own[j - i] * slope_of(scores.given, at[j], x[j]);
    }
    p[i / 2] = pack(own[0], own[1]);
  }
  if (!hide()) return;
  UNROLL for (int i = 0; i < 2 * N; i++) {
    if (x[i] != -INFINITY) continue;
    x[i] = 0;
    p[i / 2] &= i % 2 ? 0x0000ffff : 0xffff0000;
  }
}

// Recomputes the probabilities p from scores x, given their log2 as exponent(i), and leaves them in x too.
template <int N, class Exponent>
DEVICE void rebuild(Pair (&p)[N], float (&x)[2 * N], Exponent exponent) {
  UNROLL for (int i = 0; i < 2 * N; i += 2) {
    const float first = fast_exp2(exponent(i)), second = fast_exp2(exponent(i + 1));
    p[i / 2] = pack(first, second);
    x[i] = first;
    x[i + 1] = second;
  }
}

// For dropout, long expressions and the gradients of other tensors, with a product and its dP at the same time.
// It turns the products s into P as dV takes it, and dp into dS. Element i belongs to query(i) of `terms`.
template <int N, bool TRANSPOSED, int QUERIES, class Query, class Learner>
DEVICE void differentiate_at_once(float (&s)[N], float (&dp)[N], const Scores& scores, const Place<TRANSPOSED>& at,
                                  const QueryTerms<QUERIES>& terms, Query query, Learner& learning) {
  const auto order = [](int k) { return Learner::order(k); };
  transform<LONG_SCORE>(s, dp, order, [&](float product, float d_kept, int i) {
    const auto exponent = [&](float score) { return terms.exact_exponent(score, query(i), scores); };
    const float2 found = rebuild_from_product(product, scores, at[i], exponent);
    const bool kept = !DROPOUT || scores.dropout.keeps(at[i]);
    const float d_weight = kept ? d_kept * scores.gain() : 0, delta = terms.delta[query(i)];
    learning.add(scores, at, i, product, score_gradient(found.x, d_weight, delta));
    return float2{kept ? found.x : 0, score_gradient(found.y, d_weight, delta)};
  });
}

// The same, and it sends the gradients of other tensors at once.
template <int N, bool TRANSPOSED, int QUERIES, class Query>
DEVICE void differentiate_at_once(float (&s)[N], float (&dp)[N], const Scores& scores, const Place<TRANSPOSED>& at,
                                  const QueryTerms<QUERIES>& terms, Query query) {
  Learning<TRANSPOSED, N> learning;
  differentiate_at_once(s, dp, scores, at, terms, query, learning);
  learning.finish(scores, at);
}
