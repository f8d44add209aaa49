// One pass of a stable radix sort of every row, by falling magnitude. A magnitude has 15 bits, so
// three launches of five bits sort rows of any length, with no padding and ties in order.
//
// Inputs
//   values          uint16 [in, out]
//   indices         uint16 [in, out]
// Sizes
//   outputs
//   shift  the lowest bit of this pass's digit
// Outputs
//   sorted_values   uint16 [in, out]
//   sorted_indices  uint16 [in, out]
// Grid: a group of 64 threads a row. Each thread takes one run of the row.
#include "common.h"

constexpr uint threads = 64u;
constexpr uint digits = 32u;
threadgroup uint places[digits * threads];  // by digit, then by thread: the order of the output
threadgroup uint totals[threads / EF_LANES];

const uint t = thread_index_in_threadgroup;
const uint row = threadgroup_position_in_grid.x * outputs;
const uint run = (outputs + threads - 1u) / threads;
const uint begin = row + min(t * run, outputs), end = row + min((t + 1u) * run, outputs);

for (uint digit = 0u; digit < digits; digit++) {
  places[digit * threads + t] = 0u;
}
for (uint at = begin; at < end; at++) {
  places[((~uint(values[at]) >> shift) % digits) * threads + t] += 1u;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

uint own = 0u;
for (uint k = t * digits; k < (t + 1u) * digits; k++) {
  own += places[k];
}
const EfPrefix prefix = ef_group_prefix(
    own, totals, thread_index_in_simdgroup, simdgroup_index_in_threadgroup, threads / EF_LANES);
uint place = prefix.before;
for (uint k = t * digits; k < (t + 1u) * digits; k++) {
  const uint count = places[k];
  places[k] = place;
  place += count;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (uint at = begin; at < end; at++) {
  const uint slot = ((~uint(values[at]) >> shift) % digits) * threads + t;
  const uint to = row + places[slot];
  places[slot] += 1u;
  sorted_values[to] = values[at];
  sorted_indices[to] = indices[at];
}
