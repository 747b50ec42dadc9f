// Joins the shares of shares.cuh. A warp takes 128 columns of one head of one query.
#include "results.cuh"
#include "shares.cuh"

struct Merge {
  Layout layout;
  Shares shares;
  Results results;
};

constexpr int WARPS = 4, SLICES = ceil_div(VALUE_DIM, 128);
constexpr int RUN = 16;  // loads that a lane has under way

extern "C" __global__ void __launch_bounds__(32 * WARPS) merge(const __grid_constant__ Merge call) {
  const Layout& layout = call.layout;
  const unsigned warp = blockIdx.x * WARPS + threadIdx.x / 32, row = warp / SLICES, place = row / layout.q.heads;
  const int head = row % layout.q.heads, batch = place / layout.q.size, token = place % layout.q.size;
  if (batch >= layout.batches()) return;
  const Sequence sequence = layout.sequence(layout.owner_of_query(batch, token));
  if (unsigned(token - sequence.q_start) >= sequence.band.rows) return;
  const int first = call.shares.parts[row].x, count = call.shares.parts[row].y;
  if (count < 2 || first < 0 || count > call.shares.room - first) return;

  // A share's weight in the row's sum, relative to the largest shift.
  const float2* statistics = call.shares.statistics + first;
  float shift = -INFINITY, sum = 0;
  for (int n = lane(); n < count; n += 32)
    if (statistics[n].y != -INFINITY) shift = fmaxf(shift, statistics[n].x);
  UNROLL for (int distance = 1; distance < 32; distance *= 2) shift = fmaxf(shift, __shfl_xor_sync(WARP, shift, distance));
  const auto weight = [&](int n) {
    return statistics[n].y == -INFINITY ? 0 : __expf(statistics[n].x - shift + statistics[n].y);
  };
  for (int n = lane(); n < count; n += 32) sum += weight(n);
  sum = warp_sum(sum);

  // Lanes pass the weights round, so that no load waits for another. A negative one marks a share without an output.
  const int column = warp % SLICES * 128 + 4 * lane();
  const float* outputs = call.shares.outputs + (Offset)first * VALUE_DIM + column;
  const float inverse = sum == 0 ? 0 : __fdividef(1, sum);
  const auto factor = [&](int n) { return n < count && statistics[n].y != -INFINITY ? weight(n) * inverse : -1; };
  float4 out = {};
  NO_UNROLL for (int start = 0; start < count; start += RUN) {
    const float own = factor(start + lane() % RUN);
    float w[RUN];
    float4 x[RUN];
    UNROLL for (int n = 0; n < RUN; n++) {
      w[n] = __shfl_sync(WARP, own, n);
      x[n] = w[n] < 0 || column >= VALUE_DIM ? float4{} : *reinterpret_cast<const float4*>(outputs + (start + n) * VALUE_DIM);
    }
    UNROLL for (int n = 0; n < RUN; n++)
      out = {fmaf(w[n], x[n].x, out.x), fmaf(w[n], x[n].y, out.y), fmaf(w[n], x[n].z, out.z), fmaf(w[n], x[n].w, out.w)};
  }
  if (column >= VALUE_DIM) return;
  Element* to = call.results.out.data + (Offset)row * VALUE_DIM + column;
  if (FLOAT32) *reinterpret_cast<float4*>(to) = out;
  else *reinterpret_cast<uint2*>(to) = {pack(out.x, out.y), pack(out.z, out.w)};
  if (column == 0) call.results.write(layout.q.head_major(batch, token, head), {sum == 0 ? 0 : shift, __logf(sum)});
}
