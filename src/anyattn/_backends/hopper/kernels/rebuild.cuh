// Recomputes the probabilities in the backward pass, from the statistics that the forward pass saved.
#pragma once
#include "sequences.cuh"
#include "softmax.cuh"

// Small probabilities would lose bits in float16, so there they are multiplied by P_SCALE.
constexpr int P_SCALE_LOG2 = FLOAT16 ? 14 : 0;
constexpr float P_SCALE = 1 << P_SCALE_LOG2;

// Four terms for each query, laid out [batch, heads, rows]. prepare.cu writes the last two.
struct Statistics {
  float *shift, *log_sum;
  float* offset;  // log2 of the softmax's denominator, less P_SCALE_LOG2
  float* delta;   // O.dO less the gradient of the LSE
};

// The same for a block of queries, in shared memory. They are zeros past the sequence.
template <int QUERIES>
struct alignas(16) QueryTerms {
  float shift[QUERIES], log_sum[QUERIES], offset[QUERIES], delta[QUERIES];

  // Run by a whole warp. Each lane arrives at the barrier once its copies have landed.
  DEVICE void load(const Statistics& from, const SideLayout& side, Barrier& barrier, const Tokens& queries, int row) {
    const Offset first = side.head_major(queries.batch, queries.start, queries.head);
    NO_UNROLL for (int i = lane(); i < QUERIES; i += 32) {
      const Offset at = first + min(row + i, queries.length - 1);
      const auto copy = [&](float* to, const float* array) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                     ::"r"(shared_address(to + i)), "l"(array + at), "r"(row + i < queries.length ? 4 : 0) : "memory");
      };
      copy(shift, from.shift);
      copy(log_sum, from.log_sum);
      copy(offset, from.offset);
      copy(delta, from.delta);
    }
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address()) : "memory");
  }

  DEVICE bool any_huge() const {
    static_assert(QUERIES <= 128);
    const float4 x = reinterpret_cast<const float4*>(offset)[min(lane(), QUERIES / 4 - 1)];
    return __any_sync(WARP, fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))) > HUGE_SCORE);
  }

  // The log of a probability, accurate however large the scores are: the row's largest score is rounded here exactly as
  // it was when the forward pass saved it as the shift, so the two cancel.
  DEVICE float exact_log(float x, int query, const Scores& scores) const {
    float log = __fmul_rn(x, scores.scale) - shift[query] - log_sum[query];
    asm("min.NaN.f32 %0, %0, 0f00000000;" : "+f"(log));
    return log;
  }

  // The same as log2 of the scaled probability.
  DEVICE float exact_exponent(float x, int query, const Scores& scores) const {
    return fmaf(exact_log(x, query, scores), LOG2E, P_SCALE_LOG2);
  }
};

// Recomputes the probabilities p from x, given their log2 as exponent(i). Leaves in x the weights that turn dP - delta
// into the gradient of q.k, apart from a constant factor. Without SOFTCAP they are the probabilities.
template <int N, class Exponent>
DEVICE void rebuild(Pair (&p)[N], float (&x)[2 * N], Exponent exponent) {
  UNROLL for (int i = 0; i < 2 * N; i += 2) {
    const float first = fast_exp2(exponent(i)), second = fast_exp2(exponent(i + 1));
    p[i / 2] = pack(first, second);
    // 1 - x * x is the derivative of tanh. Saturation makes it 0 for a hidden score, where x is -inf.
    x[i] = SOFTCAP ? first * __saturatef(1 - x[i] * x[i]) : first;
    x[i + 1] = SOFTCAP ? second * __saturatef(1 - x[i + 1] * x[i + 1]) : second;
  }
}

// An element of dS.
DEVICE float score_gradient(float weight, float dp, float delta = 0) {
  return weight * (FLOAT16 ? fmaf(dp, 1 / P_SCALE, delta * (-1 / P_SCALE)) : dp - delta);
}
