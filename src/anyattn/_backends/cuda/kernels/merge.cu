// Joins the shares of shares.cuh. One or more thread blocks take a query, and a warp 128 columns of a head at a time.
#include "results.cuh"
#include "shares.cuh"

struct Merge {
  Layout layout;
  Shares shares;
  Results results;
};

constexpr int WARPS = 4, SLICES = ceil_div(VALUE_DIM, 128);
constexpr int RUN = 16;  // loads that a lane has under way

// Joins `count` parts, from the first on, into these columns of a row. It returns the row's statistics.
DEVICE float2 join(const Merge& call, int first, int count, Offset row, int column) {
  // A share's weight in the row's sum, relative to the largest shift.
  const float2* statistics = call.shares.statistics + first;
  float shift = -INFINITY, sum = 0;
  for (int n = lane(); n < count; n += 32)
    if (statistics[n].y != -INFINITY) shift = fmaxf(shift, statistics[n].x);
  shift = warp_max(shift);
  const auto weight = [&](int n) {
    return statistics[n].y == -INFINITY ? 0 : __expf(statistics[n].x - shift + statistics[n].y);
  };
  for (int n = lane(); n < count; n += 32) sum += weight(n);
  sum = warp_sum(sum);

  // Lanes pass the weights round, so that no load waits for another. A negative one marks a share without an output.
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
  if (column < VALUE_DIM) {
    Element* to = call.results.out.data + row * VALUE_DIM + column;
    if (FLOAT32) *reinterpret_cast<float4*>(to) = out;
    else *reinterpret_cast<uint2*>(to) = {pack(out.x, out.y), pack(out.z, out.w)};
  }
  return {sum == 0 ? 0 : shift, __logf(sum)};
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) merge(const __grid_constant__ Merge call) {
  const Layout& layout = call.layout;
  const int heads = layout.q.heads, blocks = gridDim.x / (layout.batches() * layout.q.size);  // for each query
  const int place = blockIdx.x / blocks, batch = place / layout.q.size, token = place % layout.q.size;
  const Sequence sequence = layout.sequence(layout.owner_of_query(batch, token));
  if (unsigned(token - sequence.q_start) >= sequence.band.rows) return;
  const Offset row = (Offset)place * heads;
  const int first = call.shares.parts[row].x, count = call.shares.parts[row].y;  // those of the other heads follow
  if (count < 2 || first < 0 || (Offset)heads * count > call.shares.room - first) return;
  NO_UNROLL for (int n = blockIdx.x % blocks * WARPS + threadIdx.x / 32; n < heads * SLICES; n += blocks * WARPS) {
    const int head = n / SLICES, column = n % SLICES * 128 + 4 * lane();
    const float2 statistics = join(call, first + head * count, count, row + head, column);
    if (column == 0) call.results.write(layout.q.head_major(batch, token, head), statistics);
  }
}
