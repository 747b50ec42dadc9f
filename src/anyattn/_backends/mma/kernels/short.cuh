// Sequences whose keys all fit one tile of BLOCK, each a whole batch row.
//
// Memory bounds such a call. So a thread block keeps to one head, and takes tiles of ROWS queries one after another, each
// of which is on its way while the one before is used. A mask skips nothing.
//
// If the queries fit one tile too, a block goes from one batch row to the next. If not, it STREAMS the queries of one
// batch row past its keys, and takes turns at them with the blocks of the row's other parts.
#pragma once
#include "band.cuh"
#include "products.cuh"
#include "scores.cuh"

static_assert(DIRECT && STRIPS == 1);

constexpr int KEY_STAGES = STREAMS ? 1 : 2;

DEVICE int parts(const Layout& layout) { return STREAMS ? gridDim.x / (layout.q.heads * layout.count) : 1; }

// A tile of queries, in one head of one batch row.
struct Item {
  Sequence sequence;
  int head, row;

  // The block's first.
  DEVICE explicit Item(const Layout& layout) : head(blockIdx.x % layout.q.heads) {
    const int batch = blockIdx.x / layout.q.heads / parts(layout);
    sequence = {layout.band(layout.q.size, layout.kv.size), 0, 0, batch, batch, 0, 0, layout.kv.size - layout.q.size};
    row = blockIdx.x / layout.q.heads % parts(layout) * ROWS;
  }

  DEVICE Item next(const Layout& layout) const {
    Item item = *this;
    if (STREAMS) item.row += parts(layout) * ROWS;
    else item.sequence.number = item.sequence.batch += gridDim.x / layout.q.heads;
    return item;
  }

  DEVICE bool exists(const Layout& layout) const { return STREAMS ? row < layout.q.size : sequence.batch < layout.count; }
  DEVICE Tokens queries() const { return sequence.queries(head); }
  DEVICE Tokens keys(const Layout& layout) const { return sequence.keys(STREAMS ? head / layout.group : head); }
  DEVICE Place<false> place() const { return {sequence, head, row + team_row(), 0}; }
  DEVICE int query(int half) const { return row + team_row() + quad() + 8 * half; }

  // Sets to -inf what the band or the mask hides, and the rows past the last query.
  DEVICE void hide(float (&s)[BLOCK / 2], const Scores& scores) const {
    ::hide(s, sequence.band, 0, [&](int half) { return query(half); });
    scores.mask(s, place(), false);
  }
};

template <int COUNT, int WIDTH>
DEVICE void start_copy(Tile<COUNT, WIDTH>& tile, const Strided& from, const Tokens& tokens, int row = 0) {
  Copy<COUNT, WIDTH>().start(tile, rows_of(from, tokens, row), tokens.length - row);
}

// Calls start_queries(item, stage) and later use(item, stage) for each item of the block, which has at least one.
// The keys, of which `shared` has KEY_STAGES, are in their place by then.
template <class Call, class Shared, class Start, class Use>
DEVICE void for_each_item(const Call& call, Shared& shared, Start start_queries, Use use) {
  const auto start = [&](const Item& item, int stage, bool with_keys) {
    start_queries(item, stage);
    if (!with_keys) return;
    start_copy(shared.k[stage], call.k, item.keys(call.layout));
    start_copy(shared.v[stage], call.v, item.keys(call.layout));
  };
  Item item(call.layout);
  start(item, 0, true);
  NO_UNROLL for (int stage = 0; item.exists(call.layout); stage = 1 - stage) {
    const Item next = item.next(call.layout);
    await_tiles();
    if (next.exists(call.layout)) start(next, 1 - stage, !STREAMS);
    use(item, stage);
    item = next;
  }
}
