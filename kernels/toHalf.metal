// Rounds weights to fp16, ties to even.
//
// Inputs
//   words    uint16: the weights' bits, two words each for fp32
//   sizes    count of weights, source type
// Outputs
//   halves   uint16 [count]
//   peaks    uint32 [groups * 8]: the largest magnitude that each SIMD group saw
// Grid: a group of 256 threads for every 2048 weights.
#include "common.h"

const uint count = sizes[0];
const uint group = threadgroup_position_in_grid.x;
const uint first = group * 8u * EF_THREADS + thread_index_in_threadgroup;

uint loaded[8];
ef_load_halves<8>(words, sizes[1], first, EF_THREADS, count - 1u, loaded);
uint peak = 0u;
EF_UNROLL
for (uint k = 0u; k < 8u; k++) {
  peak = max(peak, loaded[k] & EF_MAGNITUDE);
  if (first + k * EF_THREADS < count) {
    halves[first + k * EF_THREADS] = ushort(loaded[k]);
  }
}
peak = simd_max(peak);
if (thread_index_in_simdgroup == 0u) {
  peaks[group * EF_SIMDS + simdgroup_index_in_threadgroup] = peak;
}
