// Transposes the matrix through a tile, and puts each value's output index beside it.
//
// Inputs
//   halves   uint16 [out, in]
// Sizes
//   outputs, inputs
// Outputs
//   values   uint16 [in, out]
//   indices  uint16 [in, out]
// Grid: a group of 256 threads a tile of 32 x 32; x runs along the inputs, y along the outputs.
#include "common.h"

constexpr uint pitch = EF_LANES + 2u;
threadgroup ushort tile[EF_LANES * pitch];

const uint lane = thread_index_in_simdgroup;
const uint first_input = threadgroup_position_in_grid.x * EF_LANES;
const uint first_output = threadgroup_position_in_grid.y * EF_LANES;

for (uint line = simdgroup_index_in_threadgroup; line < EF_LANES; line += EF_SIMDS) {
  if (first_output + line < outputs && first_input + lane < inputs) {
    tile[line * pitch + lane] = halves[(first_output + line) * inputs + first_input + lane];
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);
for (uint line = simdgroup_index_in_threadgroup; line < EF_LANES; line += EF_SIMDS) {
  if (first_input + line < inputs && first_output + lane < outputs) {
    const uint at = (first_input + line) * outputs + first_output + lane;
    values[at] = tile[lane * pitch + line];
    indices[at] = ushort(first_output + lane);
  }
}
