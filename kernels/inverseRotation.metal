// The inverse rotation that ends planesMul's matmul. It adds up the parts in a fixed order, rotates
// each bucket, and applies the outputs' factors. Then it does what a decoder does next, if asked:
// adds a bias, joins two matrices by SwiGLU, and adds the residual.
//
// Inputs
//   partial              float32 [T, parts, the members' buckets * 64]
//   experts              uint32 [T or more]
//   tables               uint32 [members, E, 24]: see packed.h
//   data0, data1, data2  uint32 [lines, 32], likewise
//   bias                 float32 [outputs0 + outputs1 + outputs2]
//   residual             float32, as y
// Sizes
//   expert_count, parts
//   outputs0, outputs1, outputs2  0 for a matrix that is not there
//   biased, gated, added          whether to do each of the three
// Outputs
//   y                    Result [T, outputs0 + outputs1 + outputs2], or if gated [T, outputs0]
// Grid: a group of 32 threads per bucket of y; x runs along the buckets, y along the vectors.
#include "common.h"
#include "members.h"
#include "planes.h"
#include "packed.h"
#include "rotation.h"

const uint lane = thread_index_in_simdgroup;
const uint bucket = threadgroup_position_in_grid.x, token = threadgroup_position_in_grid.y;
const uint n0 = ef_buckets(outputs0), n1 = ef_buckets(outputs1), n2 = ef_buckets(outputs2);
const uint width = (n0 + n1 + n2) * EF_BUCKET;
const uint expert = min(uint(experts[token]), expert_count - 1u);
const EfMember member = ef_member(bucket, n0, n1);
const uint outputs = ef_pick(member.index, outputs0, outputs1, outputs2);
const uint before = ef_pick(member.index, 0u, outputs0, outputs0 + outputs1);

// A lane has the outputs `lane` and `lane + 32` of the bucket. A gate's is followed by its twin.
const uint output = (bucket - member.before) * EF_BUCKET + lane;
float results[2] = {0.0f, 0.0f};
for (uint twin = 0u; twin <= gated; twin++) {
  const uint index = member.index + twin;
  const auto table = tables + (index * expert_count + expert) * EF_TABLE;
  const auto factors = ef_pick(index, data0, data1, data2) +
                       (ulong(table[EF_FIRST_LINE]) * EF_LINE + table[EF_FACTORS]);
  const uint first = token * parts * width + (bucket + twin * n0) * EF_BUCKET;
  float turned[2];
  ef_turn_bucket(partial + first, parts, width, lane, turned);
  EF_UNROLL
  for (uint k = 0u; k < 2u; k++) {
    const uint at = min(output + k * EF_LANES, outputs - 1u);
    const float shift = biased != 0u ? bias[before + twin * outputs0 + at] : 0.0f;
    const float value = fma(turned[k], as_type<float>(uint(factors[at])), shift);
    results[k] = twin == 0u ? value : ef_silu(results[k]) * value;
  }
}

const uint start = token * (gated != 0u ? outputs0 : outputs0 + outputs1 + outputs2) + before;
EF_UNROLL
for (uint k = 0u; k < 2u; k++) {
  const uint at = output + k * EF_LANES;
  if (at < outputs) {
    y[start + at] = Result(added != 0u ? residual[start + at] + results[k] : results[k]);
  }
}
