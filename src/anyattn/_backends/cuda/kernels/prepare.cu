// Runs before the backward kernels. It finds the keys' centres, computes each query's statistics and its sink's gradient,
// clears scratch memory, and writes zero gradients for the tokens that no tile covers.
#include "centres.cuh"
#include "statistics.cuh"
#include "store.cuh"

struct Prepare {
  Layout layout;
  Statistics statistics;
  Centres centres;
  const Element* out;
  Saved saved;
  Strided d_out, k;
  Target<DIM> dq, dk;
  Target<VALUE_DIM> dv;
  uint4* zeroed;
  Offset zeroed_size;
};

constexpr int THREADS = 128, LANES = 8;

DEVICE void find_centres(const Prepare& call, int thread, int threads) {
  const Layout& layout = call.layout;
  NO_UNROLL for (Offset i = thread; i < (Offset)layout.count * layout.kv.heads * Centres::PAIRS; i += threads) {
    const int column = i % Centres::PAIRS * 2, head = i / Centres::PAIRS % layout.kv.heads;
    const Tokens keys = layout.keys(layout.sequence(i / Centres::PAIRS / layout.kv.heads), head);
    const Element* first = call.k.at(keys.batch, keys.start, head) + column;
    call.centres.data[i] = column < DIM && keys.length ? Centres::estimate(first, call.k.token_stride, keys.length) : 0;
  }
}

// The dot product of each lane's own two rows. LANES lanes read a row together, and take their rows in turn.
DEVICE float row_products(const Element* own_left, const Element* own_right) {
  constexpr int AT_ONCE = VALUE_DIM * sizeof(Element) <= 256 ? 4 : 1;
  float own = 0;
  NO_UNROLL for (int first = 0; first < LANES; first += AT_ONCE) {
    float sums[AT_ONCE] = {};
    UNROLL for (int n = 0; n < AT_ONCE; n++) {
      const auto row = [&](const Element* x) { return (const Element*)__shfl_sync(WARP, (Offset)x, lane() / LANES * LANES + first + n); };
      const Element *left = row(own_left), *right = row(own_right);
      UNROLL for (int i = 0; i < VALUE_DIM / 8; i += LANES) {
        const int run = i + lane() % LANES;
        if (run < VALUE_DIM / 8) sums[n] = dot(eight_at(left + 8 * run), eight_at(right + 8 * run), sums[n]);
      }
    }
    UNROLL for (int n = 0; n < AT_ONCE; n++) {
      UNROLL for (int distance = 1; distance < LANES; distance *= 2) sums[n] += __shfl_xor_sync(WARP, sums[n], distance);
      if (lane() % LANES == first + n) own = sums[n];
    }
  }
  return own;
}

// A warp takes 32 tokens of one head, whose statistics are neighbours.
DEVICE void find_statistics(const Prepare& call, int warp, int warps) {
  const SideLayout& side = call.layout.q;
  const Offset tokens = (Offset)call.layout.batches() * side.size;
  NO_UNROLL for (Offset run = warp; run < (tokens + 31) / 32 * side.heads; run += warps) {
    const Offset place = min(run / side.heads * 32 + lane(), tokens - 1);
    const int head = run % side.heads, batch = place / side.size, token = place % side.size;
    const Offset at = side.head_major(batch, token, head);
    const bool sees_nothing = call.saved.log_sum[at] == -INFINITY;
    const float log_sum = sees_nothing ? 0 : call.saved.log_sum[at], lse = call.saved.shift[at] + log_sum;
    const float product = row_products(call.out + (place * side.heads + head) * VALUE_DIM, call.d_out.at(batch, token, head));
    const float delta = sees_nothing ? 0 : product - call.saved.lse_gradient(at);
    call.saved.differentiate_sink(at, head, delta);
    call.statistics.log_sum[at] = log_sum;
    call.statistics.offset[at] = lse * LOG2E - P_SCALE_LOG2;
    call.statistics.delta[at] = delta;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) prepare(const __grid_constant__ Prepare call) {
  const Layout& layout = call.layout;
  const int thread = blockIdx.x * THREADS + threadIdx.x, threads = gridDim.x * THREADS;
  if (call.centres.data) find_centres(call, thread, threads);
  find_statistics(call, thread / 32, threads / 32);

  // Zeros
  for (Offset i = thread; i < call.zeroed_size; i += threads) call.zeroed[i] = {};
  layout.for_idle_tokens<false>(thread / 32, threads / 32,
                                [&](int batch, int token, bool) { call.dq.clear(layout.q, batch, token); });
  layout.for_idle_tokens<true>(thread / 32, threads / 32, [&](int batch, int token, bool) {
    call.dk.clear(layout.kv, batch, token);
    call.dv.clear(layout.kv, batch, token);
  });
}
