// The order in which tiles start: by sequence, then by section, then from the longest tile to the shortest.
// A section is as many heads as can have their streamed operands in the L2 cache together.
#pragma once
#include "ptx.cuh"

struct Order {
  int sharers;        // how many heads stream the same operands
  int cached_tokens;  // how many streamed tokens fit the cache

  // A head counts as streaming at least so many tokens, since its tile's own rows and results pass through the cache too.
  static constexpr int LEAST = 768;

  // For tile `index` among `units` heads with `tiles` tiles each: its head, and its tile's place, longest first.
  DEVICE int2 place(int index, int units, int tiles, int streamed, int workers) const {
    const int section = min(ceil_div(units, sharers), max(1, cached_tokens / max(streamed, LEAST))) * sharers;
    // The last section must be large enough for its short tiles to even out the blocks.
    const int last = min(units, max(section, ceil_div(3 * workers, tiles)));
    const int from_end = units - 1 - index / tiles;
    const int stop = from_end < last ? units : units - last - (from_end - last) / section * section;
    const int start = max(0, stop - (from_end < last ? last : section));
    index -= start * tiles;
    return {start + index % (stop - start), index / (stop - start)};
  }
};
