// Shares the tiles of a call among persistent blocks.
//
// A block gets its next tile by adding 1 to a global counter. The number that it draws is a ticket. Tickets are in the
// order of order.cuh.
#pragma once
#include "order.cuh"
#include "pipeline.cuh"
#include "walk.cuh"

struct Schedule {
  unsigned* tickets;  // zero before the kernel and after it
  int heads;          // the range of Work::head
  int query_heads;    // for each value of Work::head
  Order order;
  Lists lists;

  DEVICE int draw() const { return uniform(lane() == 0 ? atomicAdd(tickets, 1) : 0); }

  // For a block whose ticket is so far past the last. The block that draws the final one resets the counter.
  template <int BLOCKS>
  DEVICE void close(Queue<Work, BLOCKS>& queue, unsigned number, int excess) const {
    if (lane() == 0 && excess == gridDim.x / BLOCKS - 1) *tickets = 0;
    queue.put(number, Work{}, 0, [](Work&) {});
  }

  // Run by one warp. A tile is ROWS queries that stream blocks of BLOCK keys, or with BY_KEYS the converse.
  template <bool BY_KEYS, int ROWS, int BLOCK, int BLOCKS>
  DEVICE void run(const Layout& layout, Queue<Work, BLOCKS>& queue) const {
    run<BY_KEYS, ROWS, BLOCK>(layout, queue, ROWS, [](Work& work) {
      // Streamed queries start at a multiple of BLOCK, so that all tiles add to the same slots of dQ. Streamed keys
      // can start anywhere, but under a mask they keep to its cells.
      const Range seen = (BY_KEYS ? work.sequence.band.transposed() : work.sequence.band).seen(work.row, ROWS);
      work.column = BY_KEYS || MASKED ? seen.start / BLOCK * BLOCK : seen.start;
      work.blocks = ceil_div(seen.stop - work.column, BLOCK);
    });
  }

  // The same for tiles of `height` tokens, to which fit(work) gives their blocks.
  template <bool BY_KEYS, int ROWS, int BLOCK, int BLOCKS, class Fit>
  DEVICE void run(const Layout& layout, Queue<Work, BLOCKS>& queue, int height, Fit fit) const {
    // Sequences of one length form a single run, so that sections can span them.
    const int runs = layout.plain ? 1 : layout.count, units = layout.plain ? layout.count * heads : heads;
    const int workers = gridDim.x / BLOCKS;
    int first_run = 0, first_ticket = 0;
    for (unsigned number = 0;; number++) {
      queue.await_request(number);
      const int ticket = draw();
      for (;; first_run += 32) {
        if (first_run >= runs) return close(queue, number, ticket - first_ticket);
        Work work = {layout.sequence(min(first_run + lane(), runs - 1))};
        const Band band = BY_KEYS ? work.sequence.band.transposed() : work.sequence.band;
        const int tiles = first_run + lane() < runs ? ceil_div(band.rows, height) : 0;
        const int stop = first_ticket + running_sum(tiles * units);
        const int owner = __ffs(__ballot_sync(WARP, ticket < stop)) - 1;
        if (owner < 0) {
          first_ticket = __shfl_sync(WARP, stop, 31);
          continue;
        }
        if (lane() == owner) {
          const int2 found = order.place(ticket - (stop - tiles * units), units, tiles, band.columns, workers);
          if (layout.plain) work.sequence.batch = work.sequence.number = found.x / heads;
          work.head = found.x % heads;
          work.row = (BY_KEYS ? found.y : tiles - 1 - found.y) * height;
          fit(work);
        }
        queue.put(number, work, owner, [&](Work& queued) {
          const int slot = blockIdx.x / BLOCKS * queue.SLOTS + number % queue.SLOTS;
          if (MASKED) lists.write<BY_KEYS, ROWS, BLOCK>(layout, queued, slot, queued.head * query_heads, query_heads);
          if (MASKED && BLOCKS > 1) {  // the other block reads the list too
            __threadfence();
            __syncwarp();
          }
        });
        break;
      }
    }
  }
};
