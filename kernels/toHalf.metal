// Rounds weights to fp16, ties to even.
//
// Inputs
//   words    uint16: the weights' bits, two words each for fp32
// Sizes
//   count   of weights
//   source  the weights' type, as common.h numbers it
// Outputs
//   halves   uint16 [count]
//   peaks    uint32 [groups * 8]: the largest magnitude that each SIMD group saw
// Grid: a group of 256 threads for every 2048 weights.
#include "common.h"

constexpr uint own = 8u;  // weights that a thread loads at once
const uint group = threadgroup_position_in_grid.x;
const uint first = group * own * EF_THREADS + thread_index_in_threadgroup;

uint loaded[own];
ef_load_halves<int(own)>(words, source, first, EF_THREADS, count - 1u, loaded);
uint peak = 0u;
EF_UNROLL
for (uint k = 0u; k < own; k++) {
  peak = max(peak, loaded[k] & EF_MAGNITUDE);
  if (first + k * EF_THREADS < count) {
    halves[first + k * EF_THREADS] = ushort(loaded[k]);
  }
}
peak = simd_max(peak);
if (thread_index_in_simdgroup == 0u) {
  peaks[group * EF_SIMDS + simdgroup_index_in_threadgroup] = peak;
}
