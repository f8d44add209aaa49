// Sums the rotated rows of the columns that chooseColumns listed. No other row is loaded.
//
// A group takes 1024 outputs of one matrix and one part of the list. Its SIMD groups take turns at
// the list. Each reads 256 adjacent bytes of a row, 64 bits per lane, into 32 sums per lane.
// Columns come in order of depth, so there is a loop for each depth and no branch inside it.
//
// Inputs
//   experts                    uint32 [T or more]
//   list                       uint64 [T, members, in], from chooseColumns
//   ends                       uint32 [T, members, 4], likewise
//   planes0, planes1, planes2  uint64 [E, ranks, in, 2 * n]
//   scales0, scales1, scales2  uint8 [E, in, n]
// Sizes
//   inputs, ranks, expert_count, members, parts
//   outputs0, outputs1, outputs2  0 for a matrix that is not there
//   one                           the bits of 1.0f: see columns.h
// Outputs
//   partial                    float32 [T, parts, the members' buckets * 64]
// Grid: groups of 256 threads; x runs along the vectors, y along the outputs, z along the parts.
#include "common.h"
#include "tile.h"
#include "members.h"
#include "planes.h"
#include "columns.h"

constexpr uint own_outputs = EF_TILE / EF_THREADS;
constexpr uint tile_buckets = EF_TILE / EF_BUCKET;
threadgroup uint exchange[own_outputs * EF_THREADS];

const uint lane = thread_index_in_simdgroup;
const uint simd_id = simdgroup_index_in_threadgroup;
const uint token = threadgroup_position_in_grid.x;
const uint part = threadgroup_position_in_grid.z;
const uint n0 = ef_buckets(outputs0), n1 = ef_buckets(outputs1), n2 = ef_buckets(outputs2);
const EfMember member = ef_member(
    threadgroup_position_in_grid.y, (n0 + tile_buckets - 1u) / tile_buckets,
    (n1 + tile_buckets - 1u) / tile_buckets);
const uint words = 2u * ef_pick(member.index, n0, n1, n2);
const uint word = (threadgroup_position_in_grid.y - member.before) * EF_LANES + lane;

// Lanes past a row's end repeat its last word, and their sums are dropped.
const uint read = min(word, words - 1u), rank_words = inputs * words;
const ulong expert = min(uint(experts[token]), expert_count - 1u);
const auto planes =
    ef_pick(member.index, planes0, planes1, planes2) + (expert * ranks * rank_words + read);
const auto scales =
    ef_pick(member.index, scales0, scales1, scales2) + (expert * rank_words + read) / 2u;
const auto columns = list + (token * members + member.index) * inputs;
const auto end = ends + (token * members + member.index) * EF_RANKS;

float sums[EF_SUMS];
EF_UNROLL
for (int k = 0; k < EF_SUMS; k++) {
  sums[k] = 0.0f;
}
const uint step = parts * EF_SIMDS, last = inputs - 1u;
EfCursor cursor;
cursor.at = part * EF_SIMDS + simd_id;
cursor.entry = as_type<uint2>(ulong(columns[min(cursor.at, last)]));
ef_add_columns<1u>(sums, cursor, columns, step, end[0], last, planes, rank_words, scales, one);
ef_add_columns<2u>(sums, cursor, columns, step, end[1], last, planes, rank_words, scales, one);
ef_add_columns<3u>(sums, cursor, columns, step, end[2], last, planes, rank_words, scales, one);
ef_add_columns<4u>(sums, cursor, columns, step, end[3], last, planes, rank_words, scales, one);

float results[own_outputs];
EF_UNROLL
for (uint k = 0u; k < own_outputs; k++) {
  results[k] = 0.0f;
}
ef_add_across<own_outputs>(sums, results, exchange, lane, simd_id);
if (word < words) {
  const uint before = ef_pick(member.index, 0u, n0, n0 + n1);
  const uint first = ((token * parts + part) * (n0 + n1 + n2) + before) * EF_BUCKET;
  EF_UNROLL
  for (uint k = 0u; k < own_outputs; k++) {
    partial[first + word * uint(EF_SUMS) + simd_id * own_outputs + k] = 2.0f * results[k];
  }
}
