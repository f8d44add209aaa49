// Histograms of the rows' scores. The inputs of a vector are shared out among several groups, and
// each writes a running count, so that bucketMul finds the cutoff in a few probes.
//
// Inputs
//   x                       float32 [T, in]
//   experts                 uint32 [T or more]
//   means0, means1, means2  uint16 [E, ranks * in]
// Sizes
//   inputs, expert_count, members, shares
//   rows  ranks * in
// Outputs
//   reached                 uint32 [T, members, shares, 4096]: a share's rows in this bin or above
// Grid: groups of 256 threads; x runs along the vectors, y along the shares, z along the members.
#include "common.h"
#include "members.h"
#include "histogram.h"
#include "score.h"

threadgroup atomic_uint bins[EF_BINS];
threadgroup uint totals[EF_SIMDS];

const uint t = thread_index_in_threadgroup;
const uint token = threadgroup_position_in_grid.x, share = threadgroup_position_in_grid.y;
const uint member = threadgroup_position_in_grid.z;
const auto means = ef_pick(member, means0, means1, means2);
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
  reached[((token * members + member) * shares + share) * EF_BINS + bin] = count;
  count -= ef_bin_count(bins, bin);
}
