// A GPU on one CPU thread: each CUDA thread is a coroutine that runs until it has to wait for another.
#pragma once
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include <vector>

namespace machine {

constexpr int SHARED_BYTES = 227 << 10, STACK_BYTES = 128 << 10, RESIDENT_BLOCKS = 4;

struct Meeting {
  int arrived = 0;
  unsigned round = 0;
};

struct Warp {
  Meeting meeting;
  uint64_t values[2][32];
};

// A matrix product that has been issued. A left operand in registers has no descriptor.
struct Product {
  float* sums;
  int columns, adds, a_transposed, b_transposed;
  uint64_t a, b;
  uint32_t registers[4];
  unsigned group;
  enum { HALVES, INT8, E4M3 } operands;
};

// A copy of 16 bytes to shared memory that has been issued.
struct Run {
  char *to, bytes[16];
};

struct Block;

struct Thread {
  Block* block;
  unsigned x;
  jmp_buf state;
  bool started = false, ended = false;
  std::vector<Product> products;
  unsigned groups = 0;
  std::vector<Run> runs;
};

struct Block {
  unsigned x;
  char* shared;
  Block* cluster;  // its first block
  std::vector<Thread> threads;
  Warp warps[32];
  Meeting all, named[16], warpgroups[8], in_cluster;
};

inline Thread* self;
inline unsigned grid, cluster_size;
inline uint64_t events;  // counts whatever could let a waiting thread go on
inline jmp_buf scheduler;
inline const char* fault;
inline void (*body)();

inline void yield() {
  if (!_setjmp(self->state)) _longjmp(scheduler, 1);
}

[[noreturn]] inline void fail(const char* what) {
  fault = what;
  _longjmp(scheduler, 1);
}

// The last to arrive runs `last`. Without `waits`, a thread only counts as arrived.
template <class Last>
void meet(Meeting& meeting, int count, bool waits, Last last) {
  const unsigned round = meeting.round;
  events++;
  if (++meeting.arrived == count) {
    last();
    meeting.arrived = 0;
    meeting.round++;
  }
  while (waits && meeting.round == round) yield();
}

inline void meet(Meeting& meeting, int count, bool waits = true) { meet(meeting, count, waits, [] {}); }

// Every lane's value.
template <class T>
const uint64_t* exchange(T own) {
  Warp& warp = self->block->warps[self->x / 32];
  uint64_t* values = warp.values[warp.meeting.round % 2];
  values[self->x % 32] = 0;
  memcpy(values + self->x % 32, &own, sizeof own);
  meet(warp.meeting, 32);
  return values;
}

inline void start() {
  body();
  self->ended = true;
  events++;
  _longjmp(scheduler, 1);
}

inline void resume(Thread& thread, char* stack) {
  self = &thread;
  if (_setjmp(scheduler)) return;
  if (thread.started) _longjmp(thread.state, 1);
  thread.started = true;
  static ucontext_t fresh;
  getcontext(&fresh);
  fresh.uc_stack = {stack, 0, STACK_BYTES};
  makecontext(&fresh, start, 0);
  setcontext(&fresh);
}

// Each warp runs as far as it can, so a missing wait shows as a wrong result. Returns what went wrong, or null.
inline const char* run(unsigned blocks, unsigned threads, unsigned cluster, void (*kernel)()) {
  const size_t bytes = size_t(RESIDENT_BLOCKS) * (threads * STACK_BYTES + SHARED_BYTES);
  char* memory = (char*)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char* stacks = memory + RESIDENT_BLOCKS * SHARED_BYTES;
  grid = blocks, cluster_size = cluster, body = kernel, fault = nullptr;
  for (unsigned first = 0; first < blocks && !fault; first += RESIDENT_BLOCKS) {
    std::vector<Block> resident(blocks - first < RESIDENT_BLOCKS ? blocks - first : RESIDENT_BLOCKS);
    for (unsigned n = 0; n < resident.size(); n++) {
      Block& block = resident[n];
      block.x = first + n, block.shared = memory + n * SHARED_BYTES, block.cluster = &resident[n / cluster * cluster];
      memset(block.shared, 0xff, SHARED_BYTES);
      for (unsigned x = 0; x < threads; x++) block.threads.push_back({&block, x});
    }
    for (bool running = true; running && !fault;) {
      const uint64_t before = events;
      running = false;
      for (unsigned warp = 0; warp < resident.size() * threads / 32; warp++) {
        for (uint64_t seen = events - 1; seen != events && !fault;) {
          seen = events;
          for (unsigned n = 32 * warp; n < 32 * warp + 32 && !fault; n++) {
            Thread& thread = resident[n / threads].threads[n % threads];
            if (!thread.ended) resume(thread, stacks + size_t(n) * STACK_BYTES);
            running |= !thread.ended;
          }
        }
      }
      if (running && events == before && !fault) fault = "deadlock";
    }
  }
  munmap(memory, bytes);
  return fault;
}

}  // namespace machine
