// Rotates, scales and codes every bucket, and splits the codes into ranks.
//
// A group takes 32 columns and 8 buckets of each. A thread keeps one bucket in registers, and
// neighbours read neighbouring columns. The tile turns that around, so that a SIMD group writes 128
// adjacent bytes of one row.
//
// This is the one kernel whose floats decide stored bytes. It stays clear of what GPUs do their own
// way: nothing is divided, no value is below 2^-60, and every product that feeds a sum is exact, so
// fusing the two changes nothing.
//
// Inputs
//   words     uint16 [out, in]: the weights' bits, two words each for fp32
//   gains     uint8 [out], from findGains
//   inverses  float32 [256]: 128 over each scale byte's value, and 0 for byte 0
// Sizes
//   outputs, inputs, ranks
//   source  the weights' type, as common.h numbers it
// Outputs
//   planes    uint32 [ranks * in, 4 * n]
//   scales    uint8 [in, n]
// Grid: groups of 256 threads; x runs along the inputs, y along the buckets.
#include "common.h"
#include "histogram.h"
#include "score.h"
#include "planes.h"

constexpr uint bucket_words = EF_BUCKET / EF_FIELDS;
constexpr uint pitch = EF_LANES + 1u;  // an odd count of words: a column spreads over all banks
threadgroup uint tile[EF_LANES * pitch];

const uint n = ef_buckets(outputs);
const uint lane = thread_index_in_simdgroup;
const uint simd_id = simdgroup_index_in_threadgroup;
const uint first_input = threadgroup_position_in_grid.x * EF_LANES;
const uint first_bucket = threadgroup_position_in_grid.y * EF_SIMDS;
// Threads past an edge repeat the last bucket or column, and write nothing.
const uint input = min(first_input + lane, inputs - 1u);
const uint bucket = min(first_bucket + simd_id, n - 1u);

float v[EF_BUCKET];
EF_UNROLL
for (uint start = 0u; start < EF_BUCKET; start += EF_FIELDS) {
  uint halves[EF_FIELDS];
  const uint first = min(bucket * EF_BUCKET + start, outputs - 1u) * inputs + input;
  ef_load_halves<int(EF_FIELDS)>(words, source, first, inputs, outputs * inputs - 1u, halves);
  EF_UNROLL
  for (uint j = 0u; j < EF_FIELDS; j++) {
    const uint k = start + j, output = bucket * EF_BUCKET + k;
    const uint gain = gains[min(output, outputs - 1u)];
    // The headroom and the rotation's 8 are powers of two, so they can be divided out first.
    const float factor = output < outputs ? ef_scale(gain) * (1.0f / (EF_HEADROOM * 8.0f)) : 0.0f;
    const float magnitude = ef_magnitude(halves[j]) * factor;
    const uint sign_bit = ((halves[j] >> 15) ^ uint(EF_FLIPS >> k)) & 1u;
    v[k] = sign_bit != 0u ? -magnitude : magnitude;
  }
}
EF_UNROLL
for (uint stride = 1u; stride < EF_BUCKET; stride *= 2u) {
  EF_UNROLL
  for (uint k = 0u; k < EF_BUCKET; k++) {
    if ((k & stride) == 0u) {
      const float a = v[k], b = v[k | stride];
      v[k] = a + b;
      v[k | stride] = a - b;
    }
  }
}

uint peak = 0u;
EF_UNROLL
for (uint k = 0u; k < EF_BUCKET; k++) {
  peak = max(peak, as_type<uint>(v[k]) & EF_FLOAT_MAGNITUDE);
}
// Rounding the peak's bits up gives the smallest byte that covers it.
const uint above = max(peak, EF_SCALE_BIAS + 1u) - EF_SCALE_BIAS;
const uint scale = peak == 0u ? 0u : min(((above - 1u) >> EF_SCALE_SHIFT) + 1u, 255u);
if (first_input + lane < inputs && first_bucket + simd_id < n) {
  scales[input * n + bucket] = uchar(scale);
}

const float inverse = inverses[scale];
uint fields[EF_RANKS * bucket_words];
EF_UNROLL
for (uint w = 0u; w < bucket_words; w++) {
  uint codes[4] = {0u, 0u, 0u, 0u};
  EF_UNROLL
  for (uint j = 0u; j < EF_FIELDS; j++) {
    const float level = fmin(fmax(floor(v[w * EF_FIELDS + j] * inverse), -128.0f), 127.0f);
    codes[j % 4u] |= uint(int(level) + 128) << (j / 4u * 8u);
  }
  // The steps of ef_join_ranks, backwards: each is its own inverse, with the words exchanged.
  uint upper[2], lower[2];
  ef_zip<4u>(codes[2], codes[0], lower[0], upper[0]);
  ef_zip<4u>(codes[3], codes[1], lower[1], upper[1]);
  ef_zip<2u>(upper[1], upper[0], fields[bucket_words + w], fields[w]);
  ef_zip<2u>(lower[1], lower[0], fields[3u * bucket_words + w], fields[2u * bucket_words + w]);
}

EF_UNROLL
for (uint r = 0u; r < EF_RANKS; r++) {
  EF_UNROLL
  for (uint w = 0u; w < bucket_words; w++) {
    tile[lane * pitch + simd_id * bucket_words + w] = fields[r * bucket_words + w];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const uint word = first_bucket * bucket_words + lane;
  for (uint line = simd_id; line < EF_LANES && r < ranks; line += EF_SIMDS) {
    if (first_input + line < inputs && word < n * bucket_words) {
      const uint row = r * inputs + first_input + line;
      planes[row * n * bucket_words + word] = tile[line * pitch + lane];
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}
