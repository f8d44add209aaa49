// Multiplies vectors by the bucket rows whose scores reach the cutoff. No other row is loaded.
//
// A group takes 1024 outputs of one matrix and one part of the rows. Parts interleave in runs of 32
// rows, so each gets as many of the first ranks, which are chosen most. The group scores 256 rows
// and lists the chosen ones; then its SIMD groups take turns at the list, each reading 128 adjacent
// bytes of a row, a word per lane, into 32 sums per lane.
//
// Outliers land on any output, so they meet in threadgroup memory. They are added as integers,
// scaled to the batch's largest: unlike floats, these give the same sum in any order.
//
// Inputs
//   x                                float32 [T, in]
//   experts                          uint32 [T or more]
//   reached                          uint32 [T, members, shares, 4096], from scoreRows
//   buckets0, buckets1, buckets2     uint32 [E, ranks * in, words]: rows padded to whole words
//   means0, means1, means2           uint16 [E, ranks * in]
//   ranges0, ranges1, ranges2        uint32 [E, ranks * in]: min and step; not read for FP16
//   outliers0, outliers1, outliers2  uint32 [E, ranks * in, pairs]: residual and output
// Sizes
//   inputs, outputs0, outputs1, outputs2, expert_count, members, parts
//   pairs0, pairs1, pairs2  outlier pairs stored for a row; with 0, `outliers` is not read
//   rows                    ranks * in
//   shares                  0 takes every row, and `reached` is not read
//   wanted                  rows to read
// Outputs
//   partial                          float32 [T, parts, outputs0 + outputs1 + outputs2]
//   counts                           int32 [T, members, parts]: the rows read
// Grid: groups of 256 threads; x runs along the vectors, y along the outputs, z along the parts.
// Template: BUCKET_SIZE.
#include "common.h"
#include "histogram.h"
#include "score.h"
#include "members.h"
#include "tile.h"
#include "product.h"

constexpr bool is_q8 = BUCKET_SIZE == EF_Q8_SIZE;
constexpr uint own_outputs = EF_TILE / EF_THREADS;
// The list holds a row, its x and its range for each thread. At the end the sums pass through it.
threadgroup uint listed[3u * EF_THREADS];
threadgroup atomic_int fixed[is_q8 ? EF_TILE : 1u];
threadgroup uint totals[EF_SIMDS];
threadgroup uint peaks[EF_SIMDS];
threadgroup uint found_cutoff[1];

const uint t = thread_index_in_threadgroup;
const uint lane = thread_index_in_simdgroup;
const uint simd_id = simdgroup_index_in_threadgroup;
const uint token = threadgroup_position_in_grid.x;
const EfMember member = ef_member(
    threadgroup_position_in_grid.y, (outputs0 + EF_TILE - 1u) / EF_TILE,
    (outputs1 + EF_TILE - 1u) / EF_TILE);
const uint tile = threadgroup_position_in_grid.y - member.before;
const uint product = token * members + member.index;
const uint outputs = ef_pick(member.index, outputs0, outputs1, outputs2);
const uint pairs = ef_pick(member.index, pairs0, pairs1, pairs2);
const auto buckets = ef_pick(member.index, buckets0, buckets1, buckets2);
const auto means = ef_pick(member.index, means0, means1, means2);
const auto ranges = ef_pick(member.index, ranges0, ranges1, ranges2);
const auto outliers = ef_pick(member.index, outliers0, outliers1, outliers2);
const uint part = threadgroup_position_in_grid.z;
const ulong first_row = ulong(min(uint(experts[token]), expert_count - 1u)) * rows;
const uint words = (outputs + 31u) / 32u;
// Lanes past a row's end repeat its last word, and their sums are dropped.
const auto column = buckets + (first_row * words + min(tile * EF_LANES + lane, words - 1u));
// This thread writes four neighbouring outputs of the tile, from `own` on.
const uint own = lane * uint(EF_SUMS) + simd_id * own_outputs;

if (simd_id == 0u) {
  const uint lowest = ef_cutoff(reached + product * shares * EF_BINS, shares, wanted, lane);
  if (lane == 0u) {
    found_cutoff[0] = lowest;
  }
}
float sums[EF_SUMS];
EF_UNROLL
for (int k = 0; k < EF_SUMS; k++) {
  sums[k] = 0.0f;
}
float results[own_outputs];
EF_UNROLL
for (uint k = 0u; k < own_outputs; k++) {
  results[k] = 0.0f;
  if (is_q8) {
    atomic_store_explicit(&fixed[own + k], 0, memory_order_relaxed);
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);
const uint cutoff = found_cutoff[0];

uint rows_read = 0u;
for (uint run = part; run * EF_LANES < rows; run += EF_SIMDS * parts) {
  const uint candidate = (run + simd_id * parts) * EF_LANES + lane;
  const uint row = min(candidate, rows - 1u);
  const float value = x[token * inputs + row % inputs];
  const bool chosen = candidate < rows && ef_score_bin(means[first_row + row], value) >= cutoff;
  uint peak = 0u;
  if (is_q8) {
    for (uint p = 0u; chosen && p < pairs; p++) {
      const float term = value * ef_widen(outliers[(first_row + row) * pairs + p]);
      peak = max(peak, as_type<uint>(term) & EF_FLOAT_MAGNITUDE);
    }
    peak = simd_max(peak);
    if (lane == 0u) {
      peaks[simd_id] = peak;
    }
  }
  const EfPrefix slot = ef_group_prefix(chosen ? 1u : 0u, totals, lane, simd_id, EF_SIMDS);
  rows_read += slot.total;

  for (uint s = 0u; is_q8 && s < EF_SIMDS; s++) {
    peak = max(peak, peaks[s]);
  }
  // The exponent of one fixed-point unit, held where both it and its inverse are normal floats.
  const uint unit = max(peak >> 23, EF_TERM_BITS) + 1u - EF_TERM_BITS;
  const float from_fixed = as_type<float>(unit << 23);
  const float to_fixed = as_type<float>((2u * EF_FLOAT_BIAS - unit) << 23);

  if (chosen) {
    listed[3u * slot.before] = row;
    listed[3u * slot.before + 1u] = as_type<uint>(value);
    if (is_q8) {
      listed[3u * slot.before + 2u] = ranges[first_row + row];
      for (uint p = 0u; p < pairs; p++) {
        const uint pair = outliers[(first_row + row) * pairs + p];
        // An output that a damaged file makes up is in no tile, or in a slot that is dropped.
        if ((pair >> 16) / EF_TILE == tile) {
          const float most = float(1u << EF_TERM_BITS);
          const int whole = int(fmin(fmax(rint(value * ef_widen(pair) * to_fixed), -most), most));
          atomic_fetch_add_explicit(&fixed[(pair >> 16) % EF_TILE], whole, memory_order_relaxed);
        }
      }
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  for (uint next = simd_id; next < slot.total; next += EF_IN_FLIGHT * EF_SIMDS) {
    uint loaded[EF_IN_FLIGHT];
    EF_UNROLL
    for (uint k = 0u; k < EF_IN_FLIGHT; k++) {
      loaded[k] = column[listed[3u * min(next + k * EF_SIMDS, slot.total - 1u)] * words];
    }
    EF_UNROLL
    for (uint k = 0u; k < EF_IN_FLIGHT; k++) {
      const uint entry = next + k * EF_SIMDS;
      if (entry < slot.total) {
        const uint range = is_q8 ? uint(listed[3u * entry + 2u]) : 0u;
        ef_add_word<BUCKET_SIZE>(sums, loaded[k], as_type<float>(listed[3u * entry + 1u]), range);
      }
    }
  }
  if (is_q8) {
    EF_UNROLL
    for (uint k = 0u; k < own_outputs; k++) {
      const int whole = atomic_exchange_explicit(&fixed[own + k], 0, memory_order_relaxed);
      results[k] = fma(float(whole), from_fixed, results[k]);
    }
  }
  // The next batch writes the list only after the barrier in ef_group_prefix.
}

threadgroup_barrier(mem_flags::mem_threadgroup);
ef_add_across<2u>(sums, results, listed, lane, simd_id);
const uint first = (token * parts + part) * (outputs0 + outputs1 + outputs2) +
                   ef_pick(member.index, 0u, outputs0, outputs0 + outputs1);
EF_UNROLL
for (uint k = 0u; k < own_outputs; k++) {
  if (tile * EF_TILE + own + k < outputs) {
    partial[first + tile * EF_TILE + own + k] = results[k];
  }
}
if (tile == 0u && t == 0u) {
  counts[product * parts + part] = int(rows_read);
}
