// Deals each sorted row into its buckets, and writes the position bits. A value's rank is the
// count of values of its bucket that come before it.
//
// Inputs
//   values   uint16 [in, out], sorted
//   indices  uint16 [in, out]
//   sizes    out, bucket size
// Outputs
//   dealt    uint16 [in, n, size]
// Grid: a group of 32 threads a row, which deals 32 values at a time.
#include "common.h"

threadgroup uchar filled[8192];  // for each bucket; a matrix has at most 65,536 outputs
threadgroup uint hand[EF_LANES];

const uint outputs = sizes[0], size = sizes[1];
const uint n = outputs / size;
const uint t = thread_index_in_threadgroup;
const uint row = threadgroup_position_in_grid.x * outputs;

for (uint b = t; b < n; b += EF_LANES) {
  filled[b] = uchar(0);
}
for (uint start = 0u; start < outputs; start += EF_LANES) {
  const uint count = min(outputs - start, EF_LANES);
  const uint at = row + start + min(t, count - 1u);
  const uint output = indices[at];
  const uint bucket = output / size;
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
    dealt[row + bucket * size + place] = ushort((uint(values[at]) & ~(size - 1u)) | output % size);
    if (last) {
      filled[bucket] = uchar(place + 1u);
    }
  }
}
