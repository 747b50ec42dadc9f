// The online softmax: from scores to probabilities.
#pragma once
#include "scores.cuh"

// Usually one fused multiply-add scales a score and subtracts the row's scaled maximum. Above this size, in log2 units,
// that leaves too much rounding error, and a slower path subtracts the maximum first. In float32 it always does.
constexpr float HUGE_SCORE = FLOAT32 ? 0 : 2048;

// The largest of a thread's scores in each of its two rows.
template <int N>
DEVICE float2 tops_of(const float (&s)[N]) {
  float top[4] = {s[0], s[1], s[2], s[3]};
  UNROLL for (int i = 4; i < N; i++) top[i % 4] = fmaxf(top[i % 4], s[i]);
  return {fmaxf(top[0], top[1]), fmaxf(top[2], top[3])};
}

// The state of a thread's two rows. Until `finish`, a sum covers only this thread's columns.
struct OnlineSoftmax {
  float row_max[2] = {-LARGEST, -LARGEST}, row_sum[2] = {0, 0}, offset[2] = {0, 0};
  float factor[2];
  bool huge = true;

  // Turns scores into weights. If it returns true, all that was summed before must be multiplied by `factor`.
  template <int N>
  DEVICE bool advance(float (&s)[N], const Scores& scores) { return advance(s, scores, tops_of(s)); }

  // Warps that share the columns of a row keep one maximum if each passes the `top` of them all.
  template <int N>
  DEVICE bool advance(float (&s)[N], const Scores& scores, float2 top) {
    const float tops[2] = {top.x, top.y};
    const bool grew = __any_sync(WARP, fmaxf(tops[0] - row_max[0], tops[1] - row_max[1]) > scores.slack);
    if (grew) {
      UNROLL for (int half = 0; half < 2; half++) {
        const float new_max = fmaxf(row_max[half], quad_max(tops[half]));
        factor[half] = fast_exp2((row_max[half] - new_max) * scores.unit_log2);
        row_max[half] = new_max;
        row_sum[half] *= factor[half];
        offset[half] = is_huge(half, scores) ? 0 : new_max * scores.unit_log2;
      }
      huge = __any_sync(WARP, is_huge(0, scores) || is_huge(1, scores));
    }
    if (huge) {
      const float base[2] = {is_huge(0, scores) ? row_max[0] : 0, is_huge(1, scores) ? row_max[1] : 0};
      UNROLL for (int i = 0; i < N; i++) s[i] -= base[half_of(i)];
    }
    UNROLL for (int i = 0; i < N; i++) s[i] = fast_exp2(fmaf(s[i], scores.unit_log2, -offset[half_of(i)]));
    UNROLL for (int i = 0; i < N; i++) row_sum[half_of(i)] += s[i];
    return grew;
  }

  // Sets `factor` to what normalises the output, and returns a row's statistics: its shift and the log of its sum.
  DEVICE float2 finish(int half, const Scores& scores, const Variables<int>& at, const float* sink) {
    float shift = __fmul_rn(row_max[half], scores.unit), sum = quad_sum(row_sum[half]), kept = 1;
    if (sink && *sink != -INFINITY) {
      const float top = fmaxf(shift, *sink);
      kept = __expf(shift - top);
      sum = sum * kept + __expf(*sink - top);
      shift = top;
    }
    factor[half] = sum == 0 ? 0 : __fdividef(kept * scores.gain(at), sum);
    return {sum == 0 ? 0 : shift, __logf(sum)};
  }

 private:
  DEVICE bool is_huge(int half, const Scores& scores) const {
    return fabsf(row_max[half] * scores.unit_log2) > HUGE_SCORE;
  }
};
