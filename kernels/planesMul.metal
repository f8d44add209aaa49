// Sums the rotated rows that a matvec reads. No other row is loaded.
//
// A group takes one tile of one matrix's outputs, one part of its columns, and VECTORS vectors: 1,
// 4 or 8. A weight is loaded and unpacked once for all of them. Each vector's terms are added in
// the same order whatever VECTORS is, so its result does not depend on the others. Only a launch
// with VECTORS = 1 may choose rows, or have more than one expert.
//
// Inputs
//   x                    float32 or float16 [T / fan, in]
//   gains                float32 [in], of an RMS norm before the matmul
//   experts              uint32 [T or more]
//   tables               uint32 [members, E, 24]: see packed.h
//   data0, data1, data2  uint32 [lines, 32], likewise
// Sizes
//   inputs, expert_count, vectors, parts
//   outputs0, outputs1, outputs2  0 for a matrix that is not there
//   fan                           how many vectors in a row have the same x
//   normed, epsilon               whether there is a norm, and the bits of its epsilon
//   one                           the bits of 1.0f: see columns.h
// Outputs
//   partial              float32 [T, parts, the members' buckets * 64]
//   rows_read            int32 [members, T]
// Grid: groups of 256 threads; x runs along the vectors, y along the tiles, z along the parts.
#include "common.h"
#include "histogram.h"
#include "score.h"
#include "tile.h"
#include "members.h"
#include "planes.h"
#include "packed.h"
#include "input.h"
#include "choice.h"
#include "columns.h"

constexpr uint together = uint(VECTORS);
constexpr uint own = together == 1u ? 32u : 64u / together;  // outputs of a lane
constexpr uint tile_buckets = own * EF_LANES / EF_BUCKET;
constexpr uint step = uint(EF_SUMS) / EF_SIMDS;
threadgroup uint exchange[step * EF_THREADS];
threadgroup atomic_uint slots[EF_SLOTS];
threadgroup float squares[together * EF_SIMDS];
threadgroup uint totals[EF_SIMDS];
threadgroup uint found[2];

const uint lane = thread_index_in_simdgroup;
const uint simd_id = simdgroup_index_in_threadgroup;
const uint token = threadgroup_position_in_grid.x * together;
const uint part = threadgroup_position_in_grid.z;
const uint n0 = ef_buckets(outputs0), n1 = ef_buckets(outputs1), n2 = ef_buckets(outputs2);
const EfMember member = ef_member(
    threadgroup_position_in_grid.y, (n0 + tile_buckets - 1u) / tile_buckets,
    (n1 + tile_buckets - 1u) / tile_buckets);
const uint n = ef_pick(member.index, n0, n1, n2);
const uint tile = threadgroup_position_in_grid.y - member.before;
const uint expert = min(uint(experts[token]), expert_count - 1u);
const auto table = tables + (member.index * expert_count + expert) * EF_TABLE;
const auto words =
    ef_pick(member.index, data0, data1, data2) + ulong(table[EF_FIRST_LINE]) * EF_LINE;

// Vectors past the last repeat it, and their sums are dropped.
uint starts[together];
float inverses[together];
EF_UNROLL
for (uint v = 0u; v < together; v++) {
  starts[v] = min(token + v, vectors - 1u) / fan * inputs;
  inverses[v] = 1.0f;
  if (normed != 0u) {
    inverses[v] = ef_inverse_rms(
        x + starts[v], inputs, as_type<float>(epsilon), squares + v * EF_SIMDS, lane, simd_id);
  }
}

const bool choosing = together == 1u && table[EF_WANTED] != 0u;
uint cutoff = 0u, bits_read = table[EF_LOADED];
if (choosing) {
  const EfCutoff chosen = ef_find_cutoff(
      table, words, inputs, x + starts[0], gains, normed, inverses[0], slots, totals, found, lane,
      simd_id);
  cutoff = chosen.bin;
  bits_read = chosen.bits;
}
if (tile == 0u && part == 0u && simd_id == 0u && lane < together && token + lane < vectors) {
  rows_read[member.index * vectors + token + lane] = int(bits_read / table[EF_ROW_BITS]);
}

// Lanes past a row's end repeat its last weights, and their sums are dropped.
const uint output = (tile * EF_LANES + lane) * own, read = min(output, n * EF_BUCKET - own);
EfShare share;
share.row_words = n * (EF_BUCKET / EF_FIELDS);
share.word = read / EF_FIELDS;
share.skip = read % EF_FIELDS * 2u;
share.scale_at = table[EF_SCALES] + read / EF_BUCKET / 4u;
share.scale_words = ef_scale_words(n);
share.scale_shift = read / EF_BUCKET % 4u * 8u;
EF_UNROLL
for (uint k = 0u; k < EF_DEPTHS; k++) {
  share.starts[k] = table[EF_STARTS + k] + (share.word >> (k % 2u));
}

float sums[together * own];
EF_UNROLL
for (uint k = 0u; k < together * own; k++) {
  sums[k] = 0.0f;
}
// The columns are dealt out in equal runs of at most 32, so that each part has some of every depth.
const uint stored = table[EF_DEEPER], simds = parts * EF_SIMDS;
const uint turns = max((stored + simds * EF_LANES - 1u) / (simds * EF_LANES), 1u);
const uint run = (stored + turns * simds - 1u) / (turns * simds);
for (uint first = (simd_id * parts + part) * run; first < stored; first += simds * run) {
  const uint column = min(first + lane, stored - 1u), input = words[column];
  float values[together];
  EF_UNROLL
  for (uint v = 0u; v < together; v++) {
    values[v] = ef_input(x + starts[v], gains, normed, inverses[v], input);
  }
  uint depth = lane < run ? ef_stored_depth(table, first + lane) : 0u;
  if (choosing) {
    const float norm = as_type<float>(uint(words[inputs + column]));
    depth = ef_read_depth(ef_bin(norm * values[0]), cutoff, depth);
  }
  ef_add_columns<8u, together, own>(sums, words, share, first, depth, values, lane, one);
  ef_add_columns<7u, together, own>(sums, words, share, first, depth, values, lane, one);
  ef_add_columns<6u, together, own>(sums, words, share, first, depth, values, lane, one);
  ef_add_columns<5u, together, own>(sums, words, share, first, depth, values, lane, one);
  ef_add_columns<4u, together, own>(sums, words, share, first, depth, values, lane, one);
  ef_add_columns<3u, together, own>(sums, words, share, first, depth, values, lane, one);
  ef_add_columns<2u, together, own>(sums, words, share, first, depth, values, lane, one);
  ef_add_columns<1u, together, own>(sums, words, share, first, depth, values, lane, one);
}

const uint before = ef_pick(member.index, 0u, n0, n0 + n1);
EF_UNROLL
for (uint some = 0u; some < together * own; some += uint(EF_SUMS)) {
  float results[step];
  EF_UNROLL
  for (uint k = 0u; k < step; k++) {
    results[k] = 0.0f;
  }
  ef_add_across<step>(sums + some, results, exchange, lane, simd_id);
  const uint sum = some + simd_id * step, whose = token + sum / own;
  if (output == read && whose < vectors) {
    const uint at = ((whose * parts + part) * (n0 + n1 + n2) + before) * EF_BUCKET;
    EF_UNROLL
    for (uint k = 0u; k < step; k++) {
      partial[at + output + sum % own + k] = results[k];
    }
  }
}
