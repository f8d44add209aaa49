// Q8's bytes, stats and outlier pairs, from ranges of either scheme.
//
// Inputs
//   rows      uint16 [8 * in, n]
//   means     uint16 [8 * in, 4]
//   ranges    uint16 [8 * in, 2]: min, step
//   columns   int32 [8 * in, pairs]: -1 where a pair is unused
// Sizes
//   n        buckets in a row
//   pairs    outlier pairs stored for a row
//   nearest  1 for the nearest level, 0 for the one below
// Outputs
//   buckets   uint8 [8 * in, n]
//   stats     uint16 [8 * in, 4]: min, step, mean, mean
//   outliers  uint16 [8 * in, 2 * pairs]
// Grid: a SIMD group a row, in groups of 256 threads. The count of rows is a multiple of 8.
#include "common.h"
#include "q8.h"

const uint lane = thread_index_in_simdgroup;
const uint row = threadgroup_position_in_grid.x * EF_SIMDS + simdgroup_index_in_threadgroup;

EfRange range;
range.low = ranges[row * 2u];
range.width = ranges[row * 2u + 1u];
range.column = lane < pairs ? int(columns[row * pairs + lane]) : -1;
ef_extract_row(
    rows + row * n, n, range, nearest != 0u, pairs, lane,
    buckets + row * n, outliers + row * 2u * pairs);
if (lane == 0u) {
  ef_store_stats(stats, row, range.low, range.width, means[row * 4u]);
}
