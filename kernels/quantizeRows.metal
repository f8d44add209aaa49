// The fused encoder's Q8 pass: rowRanges and extract in one, so that a row's second reading comes
// from the cache.
//
// Inputs
//   rows      uint16 [8 * in, n]
//   means     uint16 [8 * in, 4]
// Sizes
//   n      buckets in a row
//   pairs  outlier pairs stored for a row
//   used   how many of them hold an outlier
// Outputs
//   buckets   uint8 [8 * in, n]
//   stats     uint16 [8 * in, 4]: min, step, mean, mean
//   outliers  uint16 [8 * in, 2 * pairs]
// Grid: a SIMD group a row, in groups of 256 threads. The count of rows is a multiple of 8.
#include "common.h"
#include "q8.h"

const uint lane = thread_index_in_simdgroup;
const uint row = threadgroup_position_in_grid.x * EF_SIMDS + simdgroup_index_in_threadgroup;

const EfRange range = ef_row_range(rows + row * n, n, used, lane);
ef_extract_row(
    rows + row * n, n, range, true, pairs, lane, buckets + row * n, outliers + row * 2u * pairs);
if (lane == 0u) {
  ef_store_stats(stats, row, range.low, range.width, means[row * 4u]);
}
