// Finds a Planes product's cutoff, and lists the columns by depth: the count of their ranks that
// reach it. Those of depth 1 come first, then 2, 3 and 4, and last those that are not read.
//
// Inputs
//   x                       float32 [T, in]
//   experts                 uint32 [T or more]
//   norms0, norms1, norms2  float32 [E, in]
// Sizes
//   inputs, ranks, expert_count, members, vectors
//   outputs0, outputs1, outputs2  0 for a matrix that is not there
//   wanted                        rows to read
// Outputs
//   list                    uint64 [T, members, in]: where a column's rows start, and its x
//   ends                    uint32 [T, members, 4]: where each depth ends in the list
//   rows_read               int32 [members, T]
// Grid: a group of 256 threads per product; x runs along the vectors, y along the matrices.
#include "common.h"
#include "histogram.h"
#include "score.h"
#include "members.h"
#include "planes.h"
#include "choice.h"

constexpr uint kinds = EF_RANKS + 1u;  // the list's five stretches
threadgroup atomic_uint slots[EF_THREADS];
threadgroup uint reached[EF_THREADS];
threadgroup uint totals[kinds * EF_SIMDS];

const uint t = thread_index_in_threadgroup;
const uint lane = thread_index_in_simdgroup;
const uint simd_id = simdgroup_index_in_threadgroup;
const uint token = threadgroup_position_in_grid.x, member = threadgroup_position_in_grid.y;
const uint expert = min(uint(experts[token]), expert_count - 1u);
const auto own_x = x + token * inputs;
const auto norms = ef_pick(member, norms0, norms1, norms2) + expert * inputs;

uint cutoff = 0u;
if (wanted < ranks * inputs) {
  ef_count_columns(
      own_x, norms, inputs, 0, EF_COARSE_SHIFT, slots, reached, totals, lane, simd_id);
  // Every SIMD group searches for itself, in strides of 32 slots and then of one.
  uint coarse = ef_passing(reached, EF_LANES * (lane + 1u), EF_COARSE_SHIFT, ranks, wanted);
  coarse *= EF_LANES;
  coarse += ef_passing(reached, coarse + lane + 1u, EF_COARSE_SHIFT, ranks, wanted);
  // Rounding the offsets down lost less than a slot, so the cutoff is under 32 bins above this.
  cutoff = coarse << EF_COARSE_SHIFT;
  const int origin = int(cutoff) - int(EF_TOP_OFFSET);
  ef_count_columns(own_x, norms, inputs, origin, 0u, slots, reached, totals, lane, simd_id);
  cutoff = max(cutoff + ef_passing(reached, EF_TOP_OFFSET + lane + 1u, 0u, ranks, wanted), 1u);
}

// First how many columns this thread has of each kind, and then where the next one goes.
uint places[kinds] = {0u, 0u, 0u, 0u, 0u};
float values[EF_AT_ONCE];
uint bins[EF_AT_ONCE];
for (uint first = t; first < inputs; first += EF_AT_ONCE * EF_THREADS) {
  ef_load_bins(own_x, norms, first, inputs, values, bins);
  EF_UNROLL
  for (uint k = 0u; k < EF_AT_ONCE; k++) {
    const uint depth = first + k * EF_THREADS < inputs ? ef_depth(bins[k], cutoff, ranks) : kinds;
    EF_UNROLL
    for (uint kind = 0u; kind < kinds; kind++) {
      places[kind] += depth == (kind + 1u) % kinds ? 1u : 0u;
    }
  }
}
const uint product = token * members + member;
uint listed = 0u, rows = 0u;
EF_UNROLL
for (uint kind = 0u; kind < kinds; kind++) {
  const EfPrefix prefix =
      ef_group_prefix(places[kind], totals + kind * EF_SIMDS, lane, simd_id, EF_SIMDS);
  places[kind] = listed + prefix.before;
  listed += prefix.total;
  rows += (kind + 1u) % kinds * prefix.total;
  if (t == 0u && kind < EF_RANKS) {
    ends[product * EF_RANKS + kind] = listed;
  }
}
if (t == 0u) {
  rows_read[member * vectors + token] = int(rows);
}

const uint words = 2u * ef_buckets(ef_pick(member, outputs0, outputs1, outputs2));
for (uint first = t; first < inputs; first += EF_AT_ONCE * EF_THREADS) {
  ef_load_bins(own_x, norms, first, inputs, values, bins);
  EF_UNROLL
  for (uint k = 0u; k < EF_AT_ONCE; k++) {
    const uint input = first + k * EF_THREADS, depth = ef_depth(bins[k], cutoff, ranks);
    uint place = 0u;
    EF_UNROLL
    for (uint kind = 0u; kind < kinds; kind++) {
      const bool own = depth == (kind + 1u) % kinds;
      place = own ? places[kind] : place;
      places[kind] += own ? 1u : 0u;
    }
    if (input < inputs) {
      list[product * inputs + place] = ulong(as_type<uint>(values[k])) << 32 | input * words;
    }
  }
}
