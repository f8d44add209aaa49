// Adds up bucketMul's parts, in a fixed order.
//
// Inputs
//   partial    float32 [T, parts, out]
//   counts     int32 [T, members, parts]
// Sizes
//   members, parts, vectors
//   outputs  of all the members
// Outputs
//   y          float32 [T, out]
//   rows_read  int32 [members, T]
// Grid: groups of 256 threads; x runs along the outputs, 32 to a group, and y along the vectors.
// The SIMD groups share out the parts.
#include "common.h"

threadgroup float sums[EF_THREADS];

const uint lane = thread_index_in_simdgroup;
const uint simd_id = simdgroup_index_in_threadgroup;
const uint output = threadgroup_position_in_grid.x * EF_LANES + lane;
const uint token = threadgroup_position_in_grid.y;

float sum = 0.0f;
for (uint part = simd_id; part < parts && output < outputs; part += EF_SIMDS) {
  sum += partial[(token * parts + part) * outputs + output];
}
sums[simd_id * EF_LANES + lane] = sum;
threadgroup_barrier(mem_flags::mem_threadgroup);

if (simd_id == 0u && output < outputs) {
  for (uint s = 1u; s < EF_SIMDS; s++) {
    sum += sums[s * EF_LANES + lane];
  }
  y[token * outputs + output] = sum;
}
if (simd_id < members && threadgroup_position_in_grid.x == 0u) {
  int count = 0;
  for (uint part = lane; part < parts; part += EF_LANES) {
    count += counts[(token * members + simd_id) * parts + part];
  }
  count = simd_sum(count);
  if (lane == 0u) {
    rows_read[simd_id * vectors + token] = count;
  }
}
