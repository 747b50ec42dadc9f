// The forward pass over short sequences: see short.cuh.
#include "results.cuh"
#include "short.cuh"
#include "softmax.cuh"

struct ShortForward {
  Strided q, k, v;
  Layout layout;
  Results results;
  Scores scores;
};

struct Shared {
  Tile<ROWS, DIM> q[2];
  Tile<BLOCK, DIM> k[KEY_STAGES];
  Tile<BLOCK, VALUE_DIM> v[KEY_STAGES];
};

extern "C" __global__ void __launch_bounds__(THREADS, OCCUPANCY) short_forward(const __grid_constant__ ShortForward call) {
  Shared& shared = shared_memory<Shared, SHARED_ROOM>();
  const Layout& layout = call.layout;
  const auto start = [&](const Item& item, int stage) { start_copy(shared.q[stage], call.q, item.queries(), item.row); };
  for_each_item(call, shared, start, [&](const Item& item, int stage) {
    Products s;
    OnlineSoftmax softmax;
    inner<false>(s, Resident<DIM, false>(shared.q[stage]), shared.k[stage % KEY_STAGES]);
    call.scores.change(s[0], item.place());
    item.hide(s[0], call.scores);
    softmax.advance(s[0], call.scores);
    call.scores.drop(s[0], item.place());

    Packed p;
    Sums<VALUE_DIM> out = {};
    round_weights(p, s);
    accumulate(out, p, shared.v[stage % KEY_STAGES]);
    call.results.finish(softmax, call.scores, layout.q, item.place());
    call.results.out.store(out[0], softmax.factor, layout.q, item.queries(), item.place().row);
  });
}
