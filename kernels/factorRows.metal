// Up to 64 rows of an LDL factor, by Gaussian elimination: a diagonal block, and all to its right.
//
// A thread keeps one column in registers. The first 64 threads of every group take the diagonal
// block, and publish each pivot's row, which by symmetry holds the multipliers. So no group waits
// for another, and no inverse is formed. Only the upper triangle of the block is used.
//
// Inputs
//   rows   float32 [count, width]: a symmetric matrix's, from its diagonal, less the earlier rows' part
//   added  float32 [count]: to the diagonal
// Sizes
//   count, width
// Outputs
//   factor  float32 [count, width]: 1 on the diagonal, and 0 below it
//   pivots  float32 [count]
// Grid: a group of 256 threads for each 192 columns past the first 64, and at least one.
#include "common.h"

constexpr uint side = 64u;
// Steps use its halves in turn, so each needs only one barrier. A half is indexed from the pivot.
threadgroup float published[2u * side];

const uint index = thread_index_in_threadgroup;
const uint number = threadgroup_position_in_grid.x;
const uint column = index < side ? index : number * (EF_THREADS - side) + index;
const bool writes = column < width && (index >= side || number == 0u);

float values[side];
EF_UNROLL
for (uint k = 0u; k < side; k++) {
  values[k] = k < count && column < width ? rows[k * width + column] : 0.0f;
}

// Each step moves the column up by one, so that no register is indexed by a variable.
for (uint row = 0u; row < count; row++) {
  threadgroup float* multipliers = published + row % 2u * side;
  const float value = column < row ? 0.0f : values[0] + (column == row ? added[row] : 0.0f);
  if (index < side) {
    multipliers[(index + side - row) % side] = value;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const float share = column == row ? 1.0f : value / multipliers[0];
  if (writes) {
    factor[row * width + column] = share;
  }
  if (writes && column == row) {
    pivots[row] = value;
  }
  EF_UNROLL
  for (uint k = 1u; k < side; k++) {
    values[k - 1u] = fma(-multipliers[k], share, values[k]);
  }
}
