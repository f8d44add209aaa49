// Transposes dealt buckets to bucket rows: all of rank 0, then all of rank 1, and on.
//
// Inputs
//   dealt  uint16 [in, n, size]
//   sizes  in * n, bucket size
// Outputs
//   rows   uint16 [size * in, n]
// Grid: a thread a bucket.

const uint count = sizes[0], size = sizes[1];
const uint bucket = thread_position_in_grid.x;
if (bucket >= count) {
  return;
}
for (uint r = 0u; r < size; r++) {
  rows[r * count + bucket] = dealt[bucket * size + r];
}
