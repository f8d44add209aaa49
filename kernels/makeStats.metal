// Each bucket row's mean magnitude: an exact sum, rounded once.
//
// Inputs
//   rows   uint16 [bucket_size * in, n]
// Sizes
//   n  buckets in a row
//   bucket_size
// Outputs
//   stats  uint16 [bucket_size * in, 4]: the mean, four times
// Grid: a SIMD group a row, in groups of 256 threads. The count of rows is a multiple of 8.
#include "common.h"

const uint mask = ef_mean_mask(bucket_size);
const uint lane = thread_index_in_simdgroup;
const uint row = threadgroup_position_in_grid.x * EF_SIMDS + simdgroup_index_in_threadgroup;

ulong sum = 0;
for (uint column = lane; column < n; column += EF_LANES) {
  sum += ef_units(uint(rows[row * n + column]) & mask);
}
// simd_sum takes no 64-bit type. A lane's sum is below 2^49, so neither part overflows.
const uint upper = simd_sum(uint(sum >> 24));
const uint lower = simd_sum(uint(sum) & 0xFFFFFFu);
if (lane == 0u) {
  const uint mean = ef_round_units((ulong(upper) << 24) + ulong(lower), n);
  ef_store_stats(stats, row, mean, mean, mean);
}
