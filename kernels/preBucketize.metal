// Deals each sorted row into its buckets, and writes the position bits. A value's rank is the
// count of values of its bucket that come before it.
//
// Inputs
//   values   uint16 [in, out], sorted
//   indices  uint16 [in, out]
// Sizes
//   outputs, bucket_size
// Outputs
//   dealt    uint16 [in, n, bucket_size]
// Grid: a group of 32 threads a row, which deals 32 values at a time.
#include "common.h"

threadgroup uchar filled[EF_MAX_OUTPUTS / uint(EF_Q8_SIZE)];  // for each bucket
threadgroup uint hand[EF_LANES];

const uint n = outputs / bucket_size;
const uint t = thread_index_in_threadgroup;
const uint row = threadgroup_position_in_grid.x * outputs;

for (uint b = t; b < n; b += EF_LANES) {
  filled[b] = uchar(0);
}
for (uint start = 0u; start < outputs; start += EF_LANES) {
  const uint count = min(outputs - start, EF_LANES);
  const uint at = row + start + min(t, count - 1u);
  const uint output = indices[at];
  const uint bucket = output / bucket_size;
  hand[t] = bucket;
  threadgroup_barrier(mem_flags::mem_threadgroup);

  uint place = filled[bucket];
  bool last = true;
  for (uint other = 0u; other < count; other++) {
    const bool same = hand[other] == bucket;
    place += same && other < t ? 1u : 0u;
    last = last && !(same && other > t);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  if (t < count) {
    const uint value = uint(values[at]) & ~(bucket_size - 1u);
    dealt[row + bucket * bucket_size + place] = ushort(value | output % bucket_size);
    if (last) {
      filled[bucket] = uchar(place + 1u);
    }
  }
}
