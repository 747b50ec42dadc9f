// How warps wait for each other: barriers, ring buffers and the queue of work.
//
// In the kernels, `number` counts the items that a block has taken from its queue, and `use` counts the fills of a ring
// buffer. Both run on from one tile to the next, and give the slot and the barrier's phase.
#pragma once
#include "sm90.cuh"

// With WATCHDOG, a wait that would hang the card faults instead. It writes to a null pointer, because a trap
// instruction would cost every warp its extra registers.
template <class Condition>
DEVICE void spin_until(Condition holds) {
#if WATCHDOG
  for (const long long start = clock64(); !holds();)
    if (clock64() - start > 4000000000) *(volatile int*)nullptr = 0;
#else
  while (!holds()) {}
#endif
}

// A counter in global memory synchronises blocks. A thread that sees a count also sees what was written before it. The
// proxy fences extend that to reads and writes by TMA.
DEVICE void count(unsigned* counter) {
  asm volatile("fence.proxy.async.global; red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

DEVICE void await_count(const unsigned* counter, unsigned least) {
  spin_until([&] { return int(load_acquire(counter) - least) >= 0; });
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

struct Barrier {
  unsigned long long state;

  DEVICE unsigned address() const { return shared_address(this); }

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  DEVICE void arrive_in_block(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(cluster_address(this, rank)) : "memory");
  }

  // Arrives once for the whole warp, after all its lanes have got here.
  DEVICE void arrive_as_warp() {
    __syncwarp();
    if (lane() == 0) arrive();
  }

  // Arrives once this thread's copies by cp.async have landed.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Arrives, and holds the phase open until copies have brought that many bytes.
  DEVICE Barrier& expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
    return *this;
  }

  // Waits for a phase to end. Phases count from 0, and a wait for phase -1 returns at once.
  DEVICE void await(unsigned phase) {
    spin_until([&] {
      unsigned ended;
      asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                   : "=r"(ended) : "r"(address()), "r"(phase & 1) : "memory");
      return ended;
    });
  }
};

// A ring of buffers that a loader fills and warpgroups drain. Both sides number the uses from 0.
template <class Buffer, int DEPTH>
struct Ring {
  Buffer buffers[DEPTH];
  DEVICE Buffer& operator[](unsigned use) { return buffers[use % DEPTH]; }
};

// The "full" and "empty" barriers of a ring. They are stored separately because its buffers are aligned to 1024 bytes.
template <int DEPTH>
struct Gate {
  Barrier full[DEPTH], empty[DEPTH];

  DEVICE void init(int releases, int fillers = 1) {
    for (int stage = 0; stage < DEPTH; stage++) {
      full[stage].init(fillers);
      empty[stage].init(releases);
    }
  }

  DEVICE Barrier& await_empty(unsigned use) {
    empty[use % DEPTH].await(use / DEPTH - 1);
    return full[use % DEPTH];
  }

  DEVICE void await_full(unsigned use) { full[use % DEPTH].await(use / DEPTH); }

  // Call this after the products that read the buffer. They finish for a whole warpgroup at once, so one thread
  // arrives.
  DEVICE void release(unsigned use) {
    if (threadIdx.x % 128 == 0) empty[use % DEPTH].arrive();
  }

  // Where threads read the buffer themselves, each of them releases it. On an H100 that costs no measurable time.
  DEVICE void release_own(unsigned use) { empty[use % DEPTH].arrive(); }
};

// Hands items of work from the scheduler, in block 0 of a cluster, to the other warps of all its blocks.
// The scheduler claims an item only once the loader asks, so that no block sits on work that another could start.
template <class Item, int BLOCKS = 1>
struct Queue {
  static constexpr int SLOTS = 4;
  alignas(16) Item items[SLOTS];
  Barrier full[SLOTS], empty[SLOTS], asked;

  DEVICE void init(int releases) {
    for (int slot = 0; slot < SLOTS; slot++) {
      full[slot].init(blockIdx.x % BLOCKS == 0 ? 32 : 1);
      empty[slot].init(releases * BLOCKS);
    }
    asked.init(1);
  }

  DEVICE void ask() { asked.arrive(); }
  DEVICE void await_request(unsigned number) { asked.await(number - 1); }

  DEVICE Item& reserve(unsigned number) {
    empty[number % SLOTS].await(number / SLOTS - 1);
    return items[number % SLOTS];
  }

  // The whole warp calls this, and lane `owner` holds the item. All lanes may then complete it in its slot.
  template <class Complete>
  DEVICE void put(unsigned number, const Item& item, int owner, Complete complete) {
    Item& reserved = reserve(number);
    if (lane() == owner) reserved = item;
    __syncwarp();
    complete(reserved);
    send(number);
  }

  // Called by the whole warp, since any lane may have written to the reserved item.
  DEVICE void send(unsigned number) {
    const int slot = number % SLOTS;
    if constexpr (BLOCKS > 1) {
      static_assert(sizeof(Item) % 16 == 0);
      publish_shared();
      __syncwarp();
      for (int rank = 1; rank < BLOCKS && lane() == 0; rank++)
        asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%2], %3;"
                     "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %3, [%2];"
                     ::"r"(cluster_address(items + slot, rank)), "r"(shared_address(items + slot)),
                     "r"(cluster_address(full + slot, rank)), "n"(sizeof(Item)) : "memory");
    }
    full[slot].arrive();
    __syncwarp();
  }

  DEVICE const Item& get(unsigned number) {
    full[number % SLOTS].await(number / SLOTS);
    return items[number % SLOTS];
  }

  // Called by each thread that reads the item.
  DEVICE void release(unsigned number) {
    if constexpr (BLOCKS > 1) empty[number % SLOTS].arrive_in_block(0);
    else empty[number % SLOTS].arrive();
  }

  // Copies the item into registers and releases its slot.
  DEVICE Item take(unsigned number) {
    const Item item = get(number);
    release(number);
    return item;
  }
};

// Warpgroups take turns to issue their products, so that one's exponentials overlap another's products.
template <int GROUPS, bool ENABLED>
struct Turns {
  int group;

  DEVICE Turns(int group) : group(group) {
    if (group == GROUPS - 1) pass();
  }

  // The last warpgroup has passed once more than the first has taken. This leaves the barrier balanced.
  DEVICE ~Turns() {
    if (group == 0) take();
  }

  DEVICE void take() const {
    if (ENABLED) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
  }

  DEVICE void pass() const {
    if (ENABLED) asm volatile("bar.arrive %0, 256;" ::"r"(1 + (group + 1) % GROUPS) : "memory");
  }
};
