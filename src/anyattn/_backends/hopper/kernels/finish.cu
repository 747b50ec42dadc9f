// Ends a fused backward pass. It scales, transposes and rounds the float32 sums of dQ. A warp takes 8 queries of one head.
#include "centres.cuh"
#include "query_sums.cuh"

struct Finish {
  Layout layout;
  Centres centres;
  QuerySums sums;
  Target<DIM> dq;
  float scale;
};

extern "C" __global__ void __launch_bounds__(256) finish(const __grid_constant__ Finish call) {
  const Layout& layout = call.layout;
  const unsigned warp = blockIdx.x * 8 + threadIdx.x / 32;
  const int head = warp % layout.q.heads, slot = warp / layout.q.heads;
  if (slot >= layout.slots(QuerySums::SLOT)) return;
  const Sequence sequence = layout.sequence(layout.owner_of_slot(slot, QuerySums::SLOT));
  const int first = (slot - layout.first_slot(sequence.number, QuerySums::SLOT)) * QuerySums::SLOT;
  if (first < 0 || first >= sequence.band.rows) return;

  float4 sums[ceil_div(DIM, 16)];
  UNROLL for (int i = 0; i < ceil_div(DIM, 16); i++)
    sums[i] = call.sums.at(layout, head, i / 4, slot)[i % 4 * 32 + lane()];
  if (QuerySums::REMAINDERS && call.centres.data) {
    const auto of = [&](int group) { return reinterpret_cast<float2*>(call.sums.remainders(layout, head, group, slot))[lane_in_quad()]; };
    const float2 remainder = {of(0).x + of(1).x, of(0).y + of(1).y};
    const Pair* pairs = call.centres.of(layout, sequence.number, head / layout.group) + quad() / 2;
    const auto centre = [&](int run) { return quad() % 2 ? unpack(pairs[4 * run]).y : unpack(pairs[4 * run]).x; };
    UNROLL for (int i = 0; i < ceil_div(DIM, 16); i++) {
      const float low = centre(2 * i), high = centre(2 * i + 1);
      sums[i] = {sums[i].x - low * remainder.x, sums[i].y - low * remainder.y, sums[i].z - high * remainder.x, sums[i].w - high * remainder.y};
    }
  }
  const int row = first + lane() / 4;
  Element* to = call.dq.data + layout.q.token_major(sequence.batch, sequence.q_start + row, head) * DIM;
  store_slot<DIM>(to, row < sequence.band.rows ? DIM : 0, sums, call.scale);
}
