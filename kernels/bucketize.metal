// Transposes dealt buckets to bucket rows: all of rank 0, then all of rank 1, and on.
//
// Inputs
//   dealt  uint16 [in, n, bucket_size]
// Sizes
//   count  of buckets: in * n
//   bucket_size
// Outputs
//   rows   uint16 [bucket_size * in, n]
// Grid: a thread a bucket.

const uint bucket = thread_position_in_grid.x;
if (bucket >= count) {
  return;
}
for (uint r = 0u; r < bucket_size; r++) {
  rows[r * count + bucket] = dealt[bucket * bucket_size + r];
}
