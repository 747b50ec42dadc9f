// Scalar and warp-level instructions that older cards lack.
#pragma once
#include "ptx.cuh"

// True in one lane of the warp.
DEVICE bool elected() {
  unsigned chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

// Makes the writes to shared memory that this thread has made or waited for visible to the tensor cores and TMA.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void add_to(float* sums, float4 x) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w));
}

DEVICE unsigned load_acquire(const unsigned* from) {
  unsigned x;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(x) : "l"(from) : "memory");
  return x;
}

// Warpgroups that only move data hand their registers to those that compute.
template <int COUNT>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Barriers 0 to 7 have other uses.
DEVICE void sync_warpgroup() { asm volatile("bar.sync %0, 128;" ::"r"(8 + threadIdx.x / 128) : "memory"); }

DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The address that `pointer` has in block `rank` of this cluster.
DEVICE unsigned cluster_address(const void* pointer, int rank) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}
