// Adds up the parts of a rotated product in a fixed order, turns each bucket back, and applies the
// outputs' factors.
//
// Inputs
//   partial                       float32 [T, parts, the members' buckets * 64]
//   experts                       uint32 [T or more]
//   factors0, factors1, factors2  float32 [E, n * 64]: a sign, over 8 and over the output's gain
// Sizes
//   expert_count, parts
//   outputs0, outputs1, outputs2  0 for a matrix that is not there
// Outputs
//   y                             float32 [T, outputs0 + outputs1 + outputs2]
// Grid: a group of 32 threads per bucket; x runs along the buckets, y along the vectors.
#include "common.h"
#include "members.h"
#include "planes.h"

constexpr uint in_flight = 4u;  // parts that a lane loads before it adds the first

const uint lane = thread_index_in_simdgroup;
const uint bucket = threadgroup_position_in_grid.x, token = threadgroup_position_in_grid.y;
const uint n0 = ef_buckets(outputs0), n1 = ef_buckets(outputs1), n2 = ef_buckets(outputs2);
const uint width = (n0 + n1 + n2) * EF_BUCKET;
const auto own = partial + (token * parts * width + bucket * EF_BUCKET + lane);

// A lane has the outputs `lane` and `lane + 32` of the bucket.
float low = 0.0f, high = 0.0f;
for (uint part = 0u; part < parts; part += in_flight) {
  EF_UNROLL
  for (uint k = 0u; k < in_flight; k++) {
    const uint at = min(part + k, parts - 1u) * width;
    const float a = own[at], b = own[at + EF_LANES];
    low += part + k < parts ? a : 0.0f;
    high += part + k < parts ? b : 0.0f;
  }
}
EF_UNROLL
for (uint stride = 1u; stride < EF_LANES; stride *= 2u) {
  const float side = (lane & stride) != 0u ? -1.0f : 1.0f;
  low = fma(side, low, simd_shuffle_xor(low, ushort(stride)));
  high = fma(side, high, simd_shuffle_xor(high, ushort(stride)));
}

const EfMember member = ef_member(bucket, n0, n1);
const uint outputs = ef_pick(member.index, outputs0, outputs1, outputs2);
const uint expert = min(uint(experts[token]), expert_count - 1u);
const auto factors = ef_pick(member.index, factors0, factors1, factors2) +
                     ulong(expert) * ef_buckets(outputs) * EF_BUCKET;
const uint before = ef_pick(member.index, 0u, outputs0, outputs0 + outputs1);
const uint first = token * (outputs0 + outputs1 + outputs2) + before;
const uint output = (bucket - member.before) * EF_BUCKET + lane;
if (output < outputs) {
  y[first + output] = (low + high) * factors[output];
}
if (output + EF_LANES < outputs) {
  y[first + output + EF_LANES] = (low - high) * factors[output + EF_LANES];
}
