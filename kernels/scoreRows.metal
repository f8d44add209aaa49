// Histograms of the rows' scores. The inputs of a vector are shared out among several groups, and
// each writes a running count, so that bucketMul finds the cutoff in a few probes.
//
// Inputs
//   x        float32 [T, in]
//   experts  uint32 [T or more]
//   means    uint16 [E, ranks * in]
// Sizes
//   inputs, expert_count, shares
//   rows  ranks * in
// Outputs
//   reached  uint32 [T, shares, 4096]: how many of a share's rows lie in this bin or a higher one
// Grid: groups of 256 threads; x runs along the vectors, y along the shares.
#include "common.h"
#include "histogram.h"
#include "score.h"

threadgroup atomic_uint bins[EF_BINS];
threadgroup uint totals[EF_SIMDS];

const uint t = thread_index_in_threadgroup;
const uint token = threadgroup_position_in_grid.x, share = threadgroup_position_in_grid.y;
const ulong first_row = ulong(min(uint(experts[token]), expert_count - 1u)) * rows;

ef_clear_bins(bins, t);
for (uint i = share * EF_THREADS + t; i < inputs; i += shares * EF_THREADS) {
  const float value = x[token * inputs + i];
  for (uint row = i; row < rows; row += inputs) {
    const uint bin = ef_score_bin(means[first_row + row], value);
    atomic_fetch_add_explicit(&bins[bin], 1u, memory_order_relaxed);
  }
}
const EfPrefix prefix =
    ef_count_below(bins, totals, thread_index_in_simdgroup, simdgroup_index_in_threadgroup);
uint count = prefix.total - prefix.before;
for (uint bin = t * EF_OWN_BINS; bin < (t + 1u) * EF_OWN_BINS; bin++) {
  reached[(token * shares + share) * EF_BINS + bin] = count;
  count -= ef_bin_count(bins, bin);
}
