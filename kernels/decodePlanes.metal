// Some of the outputs of Planes matrices as dense weights, still rotated, for MLX's own matmul.
//
// Inputs
//   planes  uint8 [E, ranks, in, 16 * n]
//   scales  uint8 [E, in, n]
// Sizes
//   inputs, ranks
//   n      buckets in a row
//   first  the first output to decode: a multiple of 64
//   width  how many to decode: likewise
// Outputs
//   dense   float32 [E, in, width]
// Grid: a thread per byte of a row, so that neighbours write 16 bytes apart. x runs along the
// inputs and their bytes, y along the experts.
#include "common.h"
#include "planes.h"

const uint input = thread_position_in_grid.x / (width / 4u);
const uint own = thread_position_in_grid.x % (width / 4u) * 4u;
const ulong expert = thread_position_in_grid.y;
if (input >= inputs) {
  return;
}
const uint row_bytes = n * (EF_BUCKET / 4u);
uint words[EF_RANKS], codes[4];
EF_UNROLL
for (uint r = 0u; r < EF_RANKS; r++) {
  const ulong row = (expert * ranks + min(r, ranks - 1u)) * inputs + input;
  const uint fields = planes[row * row_bytes + (first + own) / 4u];
  words[r] = r < ranks ? fields : 0u;
}
ef_join_ranks(words, codes);

// A code counts 128ths of the scale from 128, and stands for the middle of what it leaves open.
const float level = ef_scale(scales[(expert * inputs + input) * n + (first + own) / EF_BUCKET]) *
                    (1.0f / 128.0f);
const float middle = 0.5f * float(256u >> (2u * ranks)) - 128.0f;
EF_UNROLL
for (uint k = 0u; k < 4u; k++) {
  dense[(expert * inputs + input) * width + own + k] = (float(codes[k]) + middle) * level;
}
