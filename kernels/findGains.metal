// Each output's gain: the largest scale byte, from 1 up, whose value is at most the inverse of the
// row's mean magnitude. A row of zeros gets 0. The finite check happens on the way.
//
// Inputs
//   words  uint16 [out, in]: the weights' bits, two words each for fp32
// Sizes
//   outputs, inputs
//   source  the weights' type, as common.h numbers it
// Outputs
//   gains  uint8 [out]
//   peaks  uint32 [out]: each row's largest magnitude
// Grid: a SIMD group per row, in groups of 256 threads.
#include "common.h"

constexpr uint in_flight = 8u;  // weights that a lane loads before it adds the first
constexpr uint piece = 24u;     // bits of a sum that 32 lanes can add in 32 bits, with room

const uint lane = thread_index_in_simdgroup;
const uint row = threadgroup_position_in_grid.x * EF_SIMDS + simdgroup_index_in_threadgroup;
if (row >= outputs) {
  return;
}

ulong own = 0;
uint peak = 0u;
for (uint i = lane; i < inputs; i += in_flight * EF_LANES) {
  uint halves[in_flight];
  ef_load_halves<int(in_flight)>(
      words, source, row * inputs + i, EF_LANES, (row + 1u) * inputs - 1u, halves);
  EF_UNROLL
  for (uint k = 0u; k < in_flight; k++) {
    const uint magnitude = i + k * EF_LANES < inputs ? halves[k] & EF_MAGNITUDE : 0u;
    peak = max(peak, magnitude);
    own += ef_units(magnitude);
  }
}
// simd_sum takes no 64-bit type. A lane's sum is below 2^53, so it goes in three pieces.
ulong sum = 0;
EF_UNROLL
for (uint shift = 0u; shift < 3u * piece; shift += piece) {
  sum += ulong(simd_sum(uint(own >> shift) & ((1u << piece) - 1u))) << shift;
}
peak = simd_max(peak);

// (8 + m) * 2^(e - 19) * sum <= in * 2^24, in whole numbers below 2^62, one bit at a time.
uint gain = 0u;
for (uint bit = 128u; bit != 0u; bit >>= 1) {
  const uint trial = gain | bit;
  gain = (8u + (trial & 7u)) * sum <= ulong(inputs) << (24u + 19u - (trial >> 3)) ? trial : gain;
}
if (lane == 0u) {
  gains[row] = uchar(sum == 0 ? 0u : max(gain, 1u));
  peaks[row] = peak;
}
