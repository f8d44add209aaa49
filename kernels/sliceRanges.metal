// Each Q8 row's min and step from its slice's percentiles, and the columns of its outliers: those
// above the 98th percentile, then those below the 1st.
//
// Inputs
//   rows         uint16 [8 * in, n]
//   percentiles  uint16 [8, 4]: the 1st, 5th, 95th and 98th
// Sizes
//   inputs
//   n      buckets in a row
//   pairs  outlier pairs stored for a row
//   most   how many of them may hold an outlier
// Outputs
//   ranges       uint16 [8 * in, 2]: min, step
//   columns      int32 [8 * in, pairs]: -1 where a pair is unused
// Grid: a thread a row.
#include "common.h"

const uint row = thread_position_in_grid.x;
if (row >= 8u * inputs) {
  return;
}
const uint at = row / inputs * 4u;
const uint p1 = percentiles[at], p5 = percentiles[at + 1u];
const uint p95 = percentiles[at + 2u], p98 = percentiles[at + 3u];
ranges[row * 2u] = ushort(p5);
ranges[row * 2u + 1u] = ushort(ef_round_units(ef_units(p95) - ef_units(p5), 16u));

uint found = 0u;
for (uint pass = 0u; pass < 2u; pass++) {
  for (uint column = 0u; column < n && found < most; column++) {
    const uint magnitude = uint(rows[row * n + column]) & EF_Q8_MAGNITUDE;
    if (pass == 0u ? magnitude > p98 : magnitude < p1) {
      columns[row * pairs + found] = int(column);
      found++;
    }
  }
}
for (; found < pairs; found++) {
  columns[row * pairs + found] = -1;
}
