// Four exact order statistics of each Q8 slice. A magnitude has 12 bits, so a histogram sorts them.
//
// Inputs
//   rows         uint16 [8 * in, n]
//   places       uint32 [4]: where each percentile lies in a slice's rising order
// Sizes
//   count  weights in a slice: in * n
// Outputs
//   percentiles  uint16 [8, 4]
// Grid: a group of 256 threads a slice.
#include "common.h"
#include "histogram.h"

threadgroup atomic_uint bins[EF_BINS];
threadgroup uint totals[EF_SIMDS];

const uint t = thread_index_in_threadgroup;
const uint slice = threadgroup_position_in_grid.x;

ef_clear_bins(bins, t);
for (uint at = t; at < count; at += EF_THREADS) {
  const uint bin = (uint(rows[slice * count + at]) & EF_Q8_MAGNITUDE) >> 3;
  atomic_fetch_add_explicit(&bins[bin], 1u, memory_order_relaxed);
}
uint below =
    ef_count_below(bins, totals, thread_index_in_simdgroup, simdgroup_index_in_threadgroup).before;
for (uint bin = t * EF_OWN_BINS; bin < (t + 1u) * EF_OWN_BINS; bin++) {
  const uint through = below + ef_bin_count(bins, bin);
  for (uint k = 0u; k < 4u; k++) {
    if (below <= places[k] && places[k] < through) {
      percentiles[slice * 4u + k] = ushort(bin << 3);
    }
  }
  below = through;
}
