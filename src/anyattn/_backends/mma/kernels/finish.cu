// Scales and rounds the float32 sums of dQ. A warp takes 16 queries of one head.
#include "query_sums.cuh"
#include "store.cuh"

struct Finish {
  Layout layout;
  QuerySums sums;
  Target<DIM> dq;
  float scale;
};

extern "C" __global__ void __launch_bounds__(128) finish(const __grid_constant__ Finish call) {
  const Layout& layout = call.layout;
  const unsigned warp = blockIdx.x * 4 + threadIdx.x / 32;
  const int head = warp % layout.q.heads, slot = warp / layout.q.heads;
  if (slot >= layout.slots(QuerySums::SLOT)) return;
  const Sequence sequence = layout.sequence(layout.owner_of_slot(slot, QuerySums::SLOT));
  const int first = (slot - layout.first_slot(sequence.number, QuerySums::SLOT)) * QuerySums::SLOT;
  if (first < 0 || first >= sequence.band.rows) return;

  float sums[QuerySums::ELEMENTS];
  UNROLL for (int i = 0; i < QuerySums::ELEMENTS; i++) sums[i] = call.sums.at(layout, head, slot)[32 * i];
  call.dq.store(sums, {call.scale, call.scale}, layout.q, sequence.queries(head), first);
}
