// Each Q8 row's own min and step, and the columns of its largest magnitudes.
//
// Inputs
//   rows     uint16 [8 * in, n]
// Sizes
//   n      buckets in a row
//   pairs  outlier pairs stored for a row
//   used   how many of them hold an outlier
// Outputs
//   ranges   uint16 [8 * in, 2]: min, step
//   columns  int32 [8 * in, pairs]: -1 where a pair is unused
// Grid: a SIMD group a row, in groups of 256 threads. The count of rows is a multiple of 8.
#include "common.h"
#include "q8.h"

const uint lane = thread_index_in_simdgroup;
const uint row = threadgroup_position_in_grid.x * EF_SIMDS + simdgroup_index_in_threadgroup;

const EfRange range = ef_row_range(rows + row * n, n, used, lane);
if (lane < pairs) {
  columns[row * pairs + lane] = range.column;
}
if (lane == 0u) {
  ranges[row * 2u] = ushort(range.low);
  ranges[row * 2u + 1u] = ushort(range.width);
}
