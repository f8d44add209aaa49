// bucketMul's result for a batch of vectors and one matrix. Finding a weight's output costs far
// more than multiplying by it, so here 64 vectors share that work.
//
// A group takes 64 vectors and 128 outputs. Six inputs at a time, it decodes the weights into
// threadgroup memory, each with the bit of its rank. A thread then keeps 8 x 4 sums in registers,
// and takes a weight for a vector when that bit is in the vector's mask.
//
// Inputs
//   x         float32 [T, in]
//   masks     uint16 [T, in], from markRows
//   buckets   uint32 [E, ranks * in, words]: only the first expert's are read, here and below
//   ranges    uint32 [E, ranks * in]: min and step; not read for FP16
//   outliers  uint32 [E, ranks * in, pairs]: residual and output; not read when pairs is 0
// Sizes
//   inputs, outputs, ranks, vectors
//   pairs  outlier pairs stored for a row
// Outputs
//   y         float32 [T, out]
// Grid: groups of 256 threads; x runs along the vectors, y along the outputs.
// Template: BUCKET_SIZE.
#include "common.h"
#include "tile.h"
#include "product.h"

constexpr uint bucket_size = uint(BUCKET_SIZE);
constexpr bool is_q8 = BUCKET_SIZE == EF_Q8_SIZE;
constexpr uint depth = 6u;  // inputs at a time: the most that stay under 8 KB
constexpr uint own_vectors = EF_BLOCK_VECTORS / EF_SIMDS;
constexpr uint own_outputs = EF_BLOCK_OUTPUTS / EF_LANES;
constexpr uint across = EF_BLOCK_OUTPUTS / bucket_size;  // buckets in the block
threadgroup float weights[depth * EF_BLOCK_OUTPUTS];
threadgroup ushort rank_bits[depth * EF_BLOCK_OUTPUTS];
threadgroup float values[EF_BLOCK_VECTORS * depth];
threadgroup ushort chosen[EF_BLOCK_VECTORS * depth];

const uint words = (outputs + 31u) / 32u;
const uint t = thread_index_in_threadgroup;
const uint lane = thread_index_in_simdgroup;
const uint first_vector = threadgroup_position_in_grid.x * EF_BLOCK_VECTORS;
const uint own_vector = simdgroup_index_in_threadgroup * own_vectors;
const uint block = threadgroup_position_in_grid.y;

float sums[own_vectors * own_outputs];
EF_UNROLL
for (uint j = 0u; j < own_vectors * own_outputs; j++) {
  sums[j] = 0.0f;
}

for (uint start = 0u; start < inputs; start += depth) {
  const uint count = min(inputs - start, depth);
  for (uint at = t; at < EF_BLOCK_VECTORS * depth; at += EF_THREADS) {
    const uint token = min(first_vector + at / depth, vectors - 1u);
    const uint from = token * inputs + start + min(at % depth, count - 1u);
    values[at] = x[from];
    chosen[at] = masks[from];
  }
  if (t < count * across) {  // a thread a bucket
    const uint first = (block * across + t % across) * bucket_size;
    for (uint p = 0u; p < bucket_size; p++) {
      weights[t * bucket_size + p] = 0.0f;
      rank_bits[t * bucket_size + p] = ushort(0);
    }
    for (uint r = 0u; r < ranks && first < outputs; r++) {
      const uint row = r * inputs + start + t / across;
      const uint stored = uint(buckets[row * words + first / 32u]) >> (first % 32u);
      const uint at = t * bucket_size + stored % bucket_size;
      weights[at] = ef_weight<BUCKET_SIZE>(stored, is_q8 ? uint(ranges[row]) : 0u);
      rank_bits[at] = ushort(1u << r);
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  if (is_q8) {
    // A thread a row. A residual joins its weight, which no other row of a sound file holds.
    if (t < count * ranks) {
      const uint row = t / count * inputs + start + t % count;
      for (uint p = 0u; p < pairs; p++) {
        const uint pair = outliers[row * pairs + p];
        if ((pair >> 16) / EF_BLOCK_OUTPUTS == block && (pair & EF_MAGNITUDE) != 0u) {
          weights[t % count * EF_BLOCK_OUTPUTS + (pair >> 16) % EF_BLOCK_OUTPUTS] += ef_widen(pair);
        }
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  for (uint k = 0u; k < count && first_vector + own_vector < vectors; k++) {
    float weight[own_outputs];
    EF_UNROLL
    for (uint j = 0u; j < own_outputs; j++) {
      weight[j] = weights[k * EF_BLOCK_OUTPUTS + j * EF_LANES + lane];
    }
    EF_UNROLL
    for (uint j = 0u; j < own_vectors * own_outputs; j++) {
      const uint at = (own_vector + j / own_outputs) * depth + k;
      const uint bit = rank_bits[k * EF_BLOCK_OUTPUTS + j % own_outputs * EF_LANES + lane];
      const float value = values[at];
      const float taken = (uint(chosen[at]) & bit) != 0u ? value : 0.0f;
      sums[j] = fma(taken, weight[j % own_outputs], sums[j]);
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

EF_UNROLL
for (uint j = 0u; j < own_vectors * own_outputs; j++) {
  const uint token = first_vector + own_vector + j / own_outputs;
  const uint output = block * EF_BLOCK_OUTPUTS + j % own_outputs * EF_LANES + lane;
  if (token < vectors && output < outputs) {
    y[token * outputs + output] = sums[j];
  }
}
