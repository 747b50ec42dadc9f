// Blocks of a float8 cache. TMA takes one for a tile of half as many 16-bit columns, and WIDENERS threads then widen it.
#pragma once
#include "float8.cuh"
#include "tiles.cuh"

// With two warps for K and two for V, each of the four schedulers has one. But those make a block of 512 threads, in which
// ptxas allows no product with a wider output than this.
constexpr int WIDENERS = VALUE_DIM <= 128 ? 64 : 32;

// Each thread takes its own rows, which the swizzle spreads over the banks.
template <int ROWS, int COLUMNS>
DEVICE void widen(Tile<ROWS, COLUMNS>& to, const Tile<ROWS, COLUMNS / 2>& from) {
  NO_UNROLL for (int row = threadIdx.x % WIDENERS; row < ROWS; row += WIDENERS) {
    const auto place = [](int run) { return 8 * (run % 8 ^ lane() % 8); };
    const auto read = [&](int run) { return *reinterpret_cast<const uint4*>(&from.panels[run / 8][row][place(run)]); };
    uint4 next = read(0);
    UNROLL for (int run = 0; run < COLUMNS / 8; run += 2) {
      const Float8s x[2] = {{next.x, next.y}, {next.z, next.w}};
      if (run + 2 < COLUMNS / 8) next = read(run / 2 + 1);
      UNROLL for (int i = 0; i < 2; i++)
        *reinterpret_cast<uint4*>(&to.panels[run / 8][row][place(run + i)]) = {x[i].pair(0), x[i].pair(1), x[i].pair(2), x[i].pair(3)};
    }
  }
}

// Run by those threads, for all the blocks of all tiles.
template <class Wide, class Stored, int DEPTH, class Queue>
DEVICE void widen_blocks(Ring<Wide, DEPTH>& ring, Gate<DEPTH>& gate, Stored& stored, Gate<DEPTH>& stored_gate, Queue& queue) {
  for (unsigned number = 0, use = 0;; number++) {
    const unsigned stop = use + queue.get(number).blocks;
    if (use == stop) return;
    queue.release(number);
    NO_UNROLL for (; use != stop; use++) {
      Barrier& full = gate.await_empty(use);
      stored_gate.await_full(use);
      widen(ring[use], stored[use]);
      stored_gate.release_own(use);
      publish_shared();
      full.arrive();
    }
  }
}
