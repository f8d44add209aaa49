// Some of the outputs of FP16 or Q8 matrices as dense weights, for MLX's own matmul.
//
// A group takes one input and 1024 outputs, which it puts in order in threadgroup memory.
//
// Inputs
//   buckets   uint32 [E, ranks * in, words]
//   ranges    uint32 [E, ranks * in]: min and step; not read for FP16
//   outliers  uint32 [E, ranks * in, pairs]: residual and output; not read when pairs is 0
// Sizes
//   inputs, outputs, ranks
//   pairs  outlier pairs stored for a row
//   first  the first output to decode: a multiple of 64
//   width  how many to decode
// Outputs
//   dense     float32 [E, in, width]
// Grid: groups of 256 threads; x runs along the outputs, y along the inputs, z along the experts.
// Template: BUCKET_SIZE.
#include "common.h"
#include "tile.h"
#include "product.h"

constexpr uint bucket_size = uint(BUCKET_SIZE);
constexpr bool is_q8 = BUCKET_SIZE == EF_Q8_SIZE;
constexpr uint across = EF_TILE / bucket_size;  // buckets in the tile
threadgroup float weights[EF_TILE];

const uint t = thread_index_in_threadgroup;
const uint start = threadgroup_position_in_grid.x * EF_TILE;
const uint input = threadgroup_position_in_grid.y, expert = threadgroup_position_in_grid.z;
const uint count = min(width - start, EF_TILE);
const uint words = (outputs + 31u) / 32u;
const ulong first_row = ulong(expert) * ranks * inputs + input;

for (uint at = t; at < EF_TILE; at += EF_THREADS) {
  weights[at] = 0.0f;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// A thread keeps to one bucket, and the threads of a bucket share out its ranks.
const uint own = t % across * bucket_size;
for (uint r = t / across; r < ranks && own < count; r += EF_THREADS / across) {
  const ulong row = first_row + r * inputs;
  const uint output = first + start + own;
  const uint stored = uint(buckets[row * words + output / 32u]) >> (output % 32u);
  const uint range = is_q8 ? uint(ranges[row]) : 0u;
  weights[own + stored % bucket_size] = ef_weight<BUCKET_SIZE>(stored, range);
}
threadgroup_barrier(mem_flags::mem_threadgroup);

if (is_q8) {
  // A thread a pair. A residual joins its weight, which no other pair of a sound file names.
  if (t < ranks * pairs) {
    const uint pair = outliers[(first_row + t / pairs * inputs) * pairs + t % pairs];
    const uint output = pair >> 16;
    if (output >= first + start && output < first + start + count && (pair & EF_MAGNITUDE) != 0u) {
      weights[output - first - start] += ef_widen(pair);
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}
for (uint at = t; at < count; at += EF_THREADS) {
  dense[(ulong(expert) * inputs + input) * width + start + at] = weights[at];
}
