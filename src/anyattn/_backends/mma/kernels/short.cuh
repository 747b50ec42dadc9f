// Many short sequences, each a whole batch row that fits one tile of ROWS queries and as many keys.
//
// Memory bounds such a call. So a thread block keeps to one head and takes batch rows one after another, each of which
// is on its way while the one before is used. A mask skips nothing.
#pragma once
#include "band.cuh"
#include "products.cuh"
#include "scores.cuh"

static_assert(DIRECT && ROWS == BLOCK && STRIPS == 1);

// One head of one batch row.
struct Item {
  Sequence sequence;
  int head;

  DEVICE Item(const Layout& layout, int batch) : head(blockIdx.x % layout.q.heads) {
    sequence = {layout.band(layout.q.size, layout.kv.size), 0, 0, batch, batch, 0, 0, layout.kv.size - layout.q.size};
  }

  DEVICE Tokens queries() const { return sequence.queries(head); }
  DEVICE Tokens keys() const { return sequence.keys(head); }
  DEVICE Place<false> place() const { return {sequence, head, team_row(), 0}; }

  // Sets to -inf what the band or the mask hides, and the rows past the last query.
  DEVICE void hide(float (&s)[BLOCK / 2], const Scores& scores) const {
    ::hide(s, sequence.band, 0, [](int half) { return team_row() + quad() + 8 * half; });
    scores.mask(s, place(), false);
  }
};

template <int WIDTH>
DEVICE void start_copy(Tile<ROWS, WIDTH>& tile, const Strided& from, const Tokens& tokens) {
  Copy<ROWS, WIDTH>().start(tile, rows_of(from, tokens, 0), tokens.length);
}

// Calls start(item, stage) and later use(item, stage) for each item of the block, which has at least one.
template <class Start, class Use>
DEVICE void for_each_item(const Layout& layout, Start start, Use use) {
  const int step = gridDim.x / layout.q.heads;
  int batch = blockIdx.x / layout.q.heads, stage = 0;
  start(Item(layout, batch), 0);
  NO_UNROLL do {
    await_tiles();
    if (batch + step < layout.count) start(Item(layout, batch + step), 1 - stage);
    use(Item(layout, batch), stage);
    batch += step, stage = 1 - stage;
  } while (batch < layout.count);
}
