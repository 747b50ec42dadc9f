// Runs before the backward kernels. It finds the keys' centres, computes the statistics of each query, clears
// scratch memory, and writes zero gradients for the tokens that no tile covers.
#include "centres.cuh"
#include "statistics.cuh"
#include "store.cuh"

struct Prepare {
  Layout layout;
  Statistics statistics;
  Centres centres;
  const Element* out;
  const float* log_sum;
  const float* d_lse;  // may be null
  Strided d_out, k;
  Target<DIM> dq, dk;
  Target<VALUE_DIM> dv;
  uint4* zeroed;
  Offset zeroed_size;
};

constexpr int THREADS = 256, LANES = 8;  // that many lanes share a row

DEVICE void find_centres(const Prepare& call, int thread, int threads) {
  const Layout& layout = call.layout;
  NO_UNROLL for (Offset i = thread; i < (Offset)layout.count * layout.kv.heads * Centres::PAIRS; i += threads) {
    const int column = i % Centres::PAIRS * 2, head = i / Centres::PAIRS % layout.kv.heads;
    const Tokens keys = layout.keys(layout.sequence(i / Centres::PAIRS / layout.kv.heads), head);
    const Element* first = call.k.at(keys.batch, keys.start, head) + column;
    call.centres.data[i] = column < DIM && keys.length ? Centres::estimate(first, call.k.token_stride, keys.length) : 0;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) prepare(const __grid_constant__ Prepare call) {
  const Layout& layout = call.layout;
  const int thread = blockIdx.x * THREADS + threadIdx.x, threads = gridDim.x * THREADS;
  if (call.centres.data) find_centres(call, thread, threads);

  // The statistics
  const Offset rows = (Offset)layout.batches() * layout.q.size * layout.q.heads;
  for (Offset first = thread / 32 * (32 / LANES); first < rows; first += threads / LANES) {
    const Offset row = min(first + lane() / LANES, rows - 1), place = row / layout.q.heads;
    const int head = row - place * layout.q.heads, batch = place / layout.q.size;
    const int token = place - (Offset)batch * layout.q.size;
    const Element *out = call.out + row * VALUE_DIM, *d_out = call.d_out.at(batch, token, head);
    const Offset at = layout.q.head_major(batch, token, head);
    const bool sees_nothing = call.log_sum[at] == -INFINITY;
    const float log_sum = sees_nothing ? 0 : call.log_sum[at], lse = call.statistics.shift[at] + log_sum;
    float delta = 0;
    UNROLL for (int i = 0; i < VALUE_DIM / 8; i += LANES) {
      const int run = i + lane() % LANES;
      if (run < VALUE_DIM / 8) delta = dot(eight_at(out + 8 * run), eight_at(d_out + 8 * run), delta);
    }
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) delta += __shfl_xor_sync(WARP, delta, distance);
    if (lane() % LANES == 0) {
      call.statistics.log_sum[at] = log_sum;
      call.statistics.offset[at] = lse * LOG2E - P_SCALE_LOG2;
      call.statistics.delta[at] = sees_nothing ? 0 : delta - (call.d_lse ? call.d_lse[at] : 0);
    }
  }

  // Zeros
  for (Offset i = thread; i < call.zeroed_size; i += threads) call.zeroed[i] = {};
  layout.for_idle_tokens<false>(thread / 32, threads / 32,
                                [&](int batch, int token, bool) { call.dq.clear(layout.q, batch, token); });
  layout.for_idle_tokens<true>(thread / 32, threads / 32, [&](int batch, int token, bool) {
    call.dk.clear(layout.kv, batch, token);
    call.dv.clear(layout.kv, batch, token);
  });
}
