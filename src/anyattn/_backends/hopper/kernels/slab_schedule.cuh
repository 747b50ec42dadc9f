// Shares the tasks of all slabs among persistent blocks.
//
// As in schedule.cuh, a block draws a ticket from a global counter to get its next task. Tickets are ordered by slab,
// and in each slab the scores come first, then dK and dV, then dQ. Slabs alternate between two buffers, so the scores
// of one overlap the last products of the one before. A task waits only for tasks with earlier tickets, which have
// already been taken, so there is no deadlock however few blocks fit the GPU.
#pragma once
#include "slab.cuh"

// The visible halves of blocks that a task sums over, for each slot of the queue.
using HalfLists = Ring<int[MASKED ? MOST_HALVES : 1], Queue<Task>::SLOTS>;

// One warp of each block walks through every slab. Each lane looks after one tile of queries.
class SlabWalk {
  const Layout& layout;
  const Slabs& slabs;
  Queue<Task>& queue;
  HalfLists& lists;
  Sequence& sequence;  // this lane's, in shared memory
  unsigned number = 0, passed = 0, ticket;
  unsigned scores = 0, other_scores = 0;        // SCORE tasks so far in this buffer, and in the other
  unsigned products = 0, earlier_products = 0;  // other tasks before this slab, and before the previous one
  int buffer = 0, first_head, run, panel, tile;

 public:
  DEVICE SlabWalk(const Layout& layout, const Slabs& slabs, Queue<Task>& queue, HalfLists& lists, Sequence& own)
      : layout(layout), slabs(slabs), queue(queue), lists(lists), sequence(own) {}

  DEVICE void walk() {
    draw();
    NO_UNROLL for (first_head = 0; first_head < layout.kv.heads; first_head += slabs.kv_heads) {
      NO_UNROLL for (run = 0; run * slabs.tiles < layout.slots(CELL); run++) {
        const int slot = run * slabs.tiles + lane();
        sequence = layout.sequence(layout.owner_of_slot(min(slot, layout.slots(CELL) - 1), CELL));
        tile = slot - layout.first_slot(sequence.number, CELL);
        if (lane() >= slabs.tiles || tile < 0 || tile >= ceil_div(sequence.band.rows, CELL)) tile = -1;
        for (panel = 0; find_panel(); panel += slabs.width) deal_slab();
      }
    }
    queue.put(number, Task{}, 0, [](Task&) {});
  }

 private:
  DEVICE void draw() {
    queue.await_request(number);
    ticket = uniform(lane() == 0 ? atomicAdd(slabs.counters + Slabs::TICKETS, 1) : 0);
  }

  DEVICE Range blocks_seen(int tile) const {
    return tile < 0 ? Range{} : sequence.band.blocks_seen(tile * CELL, CELL, CELL);
  }

  // Moves `panel` on to one that has a visible cell. Where every tile's visible blocks fit the width, one has them all.
  DEVICE bool find_panel() {
    const Range seen = blocks_seen(tile);
    if (panel == 0 && __all_sync(WARP, size(MASKED ? without_hidden_ends(seen) : seen) <= slabs.width)) {
      panel = ALL_PANELS;
      return __any_sync(WARP, tile >= 0);
    }
    const int next = __reduce_min_sync(WARP, seen.stop > panel ? max(seen.start, panel) : ALL_PANELS);
    panel = next;
    return next < ALL_PANELS;
  }
  static constexpr int ALL_PANELS = 1 << 30;

  DEVICE Range in_panel(Range blocks) const {
    if (panel == ALL_PANELS) return blocks;
    return {max(blocks.start, panel), min(blocks.stop, panel + slabs.width)};
  }

  // The blocks of keys that no earlier tile of this run sees.
  DEVICE Range first_seen() const {
    const Range seen = blocks_seen(tile);
    return in_panel({max(seen.start, blocks_seen(lane() > 0 ? tile - 1 : -1).stop), seen.stop});
  }

  static DEVICE int size(Range range) { return max(0, range.stop - range.start); }

  // A lane has as many tasks for each head, so this serves only a mask that all heads share.
  DEVICE Range without_hidden_ends(Range blocks) const {
    if (slabs.mask.heads > 1) return blocks;
    const Cells::Part map = slabs.mask.of(layout, sequence, 0, 1);
    const auto is_hidden = [&](int block) { return !(map.under(tile * CELL, CELL, block * CELL, CELL) & SOME_SHOWN); };
    while (blocks.start < blocks.stop && is_hidden(blocks.start)) blocks.start++;
    while (blocks.start < blocks.stop && is_hidden(blocks.stop - 1)) blocks.stop--;
    return blocks;
  }

  // Run by the whole warp. A cell is stored, and summed over, if the mask shows any of it to any head of its group.
  DEVICE void leave_out_hidden_cells(Task& task) const {
    const bool of_keys = task.kind == Kind::DK || task.kind == Kind::DV, is_score = task.kind == Kind::SCORE;
    const int kv_head = of_keys ? task.head : task.head / layout.group;
    const Cells::Part map = slabs.mask.of(layout, task.sequence, kv_head * layout.group, layout.group);
    const int own = task.tile * CELL, start = task.start, stop = task.stop;
    __syncwarp();  // lane 0 is about to change the task
    int count = 0;
    NO_UNROLL for (int first = start; first < stop; first += 32) {
      const int n = first + lane(), other = (is_score ? n : n / 2) * CELL;
      const unsigned flags = n < stop ? map.under(of_keys ? other : own, CELL, of_keys ? own : other, CELL) : 0;
      const unsigned shown = __ballot_sync(WARP, flags & SOME_SHOWN);
      const bool whole = __all_sync(WARP, flags != (SOME_SHOWN | SOME_HIDDEN));
      if (flags & SOME_SHOWN) lists[number][count + __popc(shown & (1u << lane()) - 1)] = n;
      count += __popc(shown);
      if (is_score && lane() == 0) {
        task.start = start + (shown == 2);
        task.stop = task.start + count;
        task.part = whole;
      }
    }
    if (lane() == 0) task.halves = count;
  }

  DEVICE void deal_slab() {
    constexpr int KEY_TASKS = KeyParts::COUNT + ValueParts::COUNT;
    const int blocks = size(in_panel(blocks_seen(tile)));
    const Range shown = MASKED ? without_hidden_ends(in_panel(blocks_seen(tile))) : Range{};
    const auto scored = [&] { return MASKED ? shown : in_panel(blocks_seen(tile)); };
    scores += deal<true, false>(ceil_div(size(scored()), SCORE_CELLS) * layout.group, [&](Task& task, int head, int index) {
      const Range seen = scored();
      describe(task, Kind::SCORE, head * layout.group + index % layout.group, tile);
      task.start = seen.start + index / layout.group * SCORE_CELLS;
      task.stop = min(task.start + SCORE_CELLS, seen.stop);
    });
    unsigned dealt = deal<false, false>(size(first_seen()) * KEY_TASKS, [&](Task& task, int head, int index) {
      describe_key_task(task, head, first_seen().start + index / KEY_TASKS, index % KEY_TASKS);
    });
    dealt += deal<false, true>(blocks ? layout.group * KeyParts::COUNT : 0, [&](Task& task, int head, int index) {
      describe_query_task(task, head * layout.group + index / KeyParts::COUNT, index % KeyParts::COUNT);
    });
    earlier_products = products;
    products += dealt;
    buffer ^= 1;
    const unsigned own = scores;
    scores = other_scores;
    other_scores = own;
  }

  // Each lane has `count` tasks for each KV head. Queues those whose tickets this block draws; returns how many exist.
  template <bool SCORES, bool LAST_FIRST, class Describe>
  DEVICE unsigned deal(int count, Describe describe) {
    const int stop = running_sum(count), each = __shfl_sync(WARP, stop, 31);
    const unsigned total = each * min(slabs.kv_heads, layout.kv.heads - first_head);
    for (; ticket - passed < total; number++, draw()) {
      const int head = (ticket - passed) / each, place = (ticket - passed) % each;
      const int index = (LAST_FIRST ? each - 1 - place : place) - (stop - count);
      Task& task = queue.reserve(number);
      const bool owns = index >= 0 && index < count;
      if (owns) describe(task, head, index);
      if (MASKED) {
        __syncwarp();
        leave_out_hidden_cells(task);
        __syncwarp();
      }
      if (owns) {
        await_count(slabs.counters + Slabs::PRODUCTS_DONE, SCORES ? earlier_products : products);
        if (!SCORES) await_count(slabs.counters + buffer, scores);
      }
      __syncwarp();
      queue.send(number);
    }
    passed += total;
    return total;
  }

  // `head` is a query head of the slab.
  DEVICE void describe(Task& task, Kind kind, int head, int own_tile) const {
    task.sequence = sequence;
    task.kind = kind;
    task.head = first_head * layout.group + head;
    task.tile = own_tile;
    task.cell = ((buffer * slabs.kv_heads * layout.group + head) * slabs.tiles + lane() - tile) * slabs.width;
    task.counter = kind == Kind::SCORE ? buffer : Slabs::PRODUCTS_DONE;
  }

  DEVICE void describe_query_task(Task& task, int head, int part) const {
    describe(task, Kind::DQ, head, tile);
    const Range all = sequence.band.blocks_seen(tile * CELL, CELL, CELL / 2), here = in_panel(blocks_seen(tile));
    task.start = max(all.start, 2 * here.start);
    task.stop = min(all.stop, 2 * here.stop);
    task.part = part;
    float4* carry = slabs.query_carry + (Offset)((head * slabs.tiles + lane()) * KeyParts::COUNT + part) * KeyParts::CARRIED;
    task.carried_in = all.start < task.start ? carry : nullptr;
    task.carried_out = all.stop > task.stop ? carry : nullptr;
  }

  // Runs of tiles alternate between two banks of the carry buffer. A run may read one sequence's partial sums while it
  // writes another's, and they must not collide.
  DEVICE void describe_key_task(Task& task, int head, int block, int index) const {
    const bool is_dk = index < KeyParts::COUNT;
    describe(task, is_dk ? Kind::DK : Kind::DV, head * layout.group, block);
    task.head = first_head + head;
    task.part = is_dk ? index : index - KeyParts::COUNT;
    const Range all = sequence.band.transposed().blocks_seen(block * CELL, CELL, CELL / 2);
    task.start = max(all.start, 2 * (tile - lane()));
    task.stop = min(all.stop, 2 * (tile - lane() + slabs.tiles));
    constexpr int DK_SIZE = KeyParts::COUNT * KeyParts::CARRIED, SIZE = DK_SIZE + ValueParts::COUNT * ValueParts::CARRIED;
    const auto carry = [&](int run) {
      const Offset at = (Offset)(run % slabs.banks * slabs.kv_heads + head) * slabs.ring + block % slabs.ring;
      return slabs.key_carry + at * SIZE + (is_dk ? task.part * KeyParts::CARRIED : DK_SIZE + task.part * ValueParts::CARRIED);
    };
    task.carried_in = all.start < task.start ? carry(run + 1) : nullptr;
    task.carried_out = all.stop > task.stop ? carry(run) : nullptr;
  }
};
