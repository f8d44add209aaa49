// Writes down which rows each vector of a batch reads, for batchMul.
//
// Inputs
//   x          float32 [T, in]
//   reached    uint32 [T, shares, 4096], from scoreRows
//   means      uint16 [E, ranks * in]: only the first expert's are read
// Sizes
//   inputs, ranks, shares
//   wanted  rows to read
// Outputs
//   masks      uint16 [T, in]: bit r is set if the row of rank r is read
//   rows_read  int32 [T]
// Grid: a group of 256 threads a vector.
#include "common.h"
#include "histogram.h"
#include "score.h"

threadgroup uint totals[EF_SIMDS];

const uint t = thread_index_in_threadgroup;
const uint lane = thread_index_in_simdgroup;
const uint token = threadgroup_position_in_grid.x;
const uint cutoff = ef_cutoff(reached + token * shares * EF_BINS, shares, wanted, lane);

uint count = 0u;
for (uint i = t; i < inputs; i += EF_THREADS) {
  const float value = x[token * inputs + i];
  uint mask = 0u;
  for (uint r = 0u; r < ranks; r++) {
    const uint chosen = ef_score_bin(means[r * inputs + i], value) >= cutoff ? 1u : 0u;
    mask |= chosen << r;
    count += chosen;
  }
  masks[token * inputs + i] = ushort(mask);
}
count = ef_group_prefix(count, totals, lane, simdgroup_index_in_threadgroup, EF_SIMDS).total;
if (t == 0u) {
  rows_read[token] = int(count);
}
