// The fused encoder: reads each weight once and writes it once, to its bucket row. The rounding to
// fp16, the finite check and the rows' means happen on the way.
//
// A group owns the input columns that make 256 bucket rows, and walks down them 32 buckets
// at a time. Threads rank buckets in registers, with neighbours reading neighbouring columns. The
// tile turns that around, so that a SIMD group writes 32 neighbours of one bucket row. Since no
// other group has a part of these rows, thread t can keep row t's sum in a register.
//
// Inputs
//   words    uint16 [out, in]: the weights' bits, two words each for fp32
// Sizes
//   outputs, inputs
//   source  the weights' type, as common.h numbers it
// Outputs
//   rows     uint16 [BUCKET_SIZE * in, n]
//   stats    uint16 [BUCKET_SIZE * in, 4]: each row's mean, four times
//   peaks    uint32 [groups * 8]: the largest magnitude that each SIMD group saw
// Grid: a group of 256 threads for every 256 / BUCKET_SIZE columns.
// Template: BUCKET_SIZE.
#include "common.h"
#include "network.h"

constexpr uint bucket_size = uint(BUCKET_SIZE);
constexpr uint columns = EF_THREADS / bucket_size;
constexpr uint pitch = EF_LANES + 2u;  // an odd count of words: a column spreads over all banks
threadgroup ushort tile[EF_THREADS * pitch];

const uint n = outputs / bucket_size;
const uint t = thread_index_in_threadgroup;
const uint lane = thread_index_in_simdgroup;
const uint simd_id = simdgroup_index_in_threadgroup;
const uint group = threadgroup_position_in_grid.x;
const uint input = group * columns + t % columns;

ulong sum = 0;
uint peak = 0u;
for (uint start = 0u; start < n; start += EF_LANES) {
  const uint count = min(n - start, EF_LANES);
  for (uint b = t / columns; b < count && input < inputs; b += bucket_size) {
    uint keys[EF_FP16_SIZE];
    const uint first = (start + b) * bucket_size * inputs + input;
    ef_load_halves<BUCKET_SIZE>(words, source, first, inputs, outputs * inputs - 1u, keys);
    // A key orders by magnitude, then by rising position, and carries the sign along.
    EF_UNROLL
    for (uint p = 0u; p < bucket_size; p++) {
      keys[p] = ((keys[p] & EF_MAGNITUDE) << 5) | ((p ^ 15u) << 1) | (keys[p] >> 15);
    }
    if (BUCKET_SIZE == EF_FP16_SIZE) {
      ef_sort16(keys);
    } else {
      ef_sort8(keys);
    }
    peak = max(peak, keys[0] >> 5);
    EF_UNROLL
    for (uint r = 0u; r < bucket_size; r++) {
      const uint position = ((keys[r] >> 1) & 15u) ^ 15u;
      const uint magnitude = (keys[r] >> 5) & ~(bucket_size - 1u);
      const uint bits = ((keys[r] & 1u) << 15) | magnitude | position;
      tile[(r * columns + t % columns) * pitch + b] = ushort(bits);
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  for (uint line = simd_id; line < EF_THREADS; line += EF_SIMDS) {
    const uint i = group * columns + line % columns;
    if (lane < count && i < inputs) {
      rows[(line / columns * inputs + i) * n + start + lane] = tile[line * pitch + lane];
    }
  }
  for (uint b = 0u; b < count && input < inputs; b++) {
    sum += ef_units(uint(tile[t * pitch + b]) & ef_mean_mask(bucket_size));
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

peak = simd_max(peak);
if (lane == 0u) {
  peaks[group * EF_SIMDS + simd_id] = peak;
}
if (input < inputs) {
  const uint mean = ef_round_units(sum, n);
  ef_store_stats(stats, t / columns * inputs + input, mean, mean, mean);
}
