// How chooseColumns finds the cutoff. Needs score.h and planes.h.
//
// A table with all 4096 bins would take 16 KB. So the columns are counted twice, into one slot per
// thread: 16 bins to a slot, which brackets the cutoff, and then bin by bin around that bracket.

#define EF_COARSE_SHIFT 4u
#define EF_TOP_OFFSET 170u  // rank 0's
#define EF_AT_ONCE 8u       // columns that a thread loads before it uses the first

// How many bins a rank's score lies above its column's: factors of 40, 16, 4 and 1.
METAL_FUNC uint ef_rank_offset(uint rank_index) {
  return rank_index == 0u ? EF_TOP_OFFSET : 64u * (EF_RANKS - 1u - rank_index);
}

// The x and the bins of the columns `first`, `first + 256` and on. Past the last, the bin is 0.
template <typename Vector, typename Norms>
METAL_FUNC void ef_load_bins(
    Vector x, Norms norms, uint first, uint inputs, thread float* values, thread uint* bins) {
  EF_UNROLL
  for (uint k = 0u; k < EF_AT_ONCE; k++) {
    const uint input = first + k * EF_THREADS, at = min(input, inputs - 1u);
    values[k] = x[at];
    const uint bin = ef_bin(norms[at] * values[k]);
    bins[k] = input < inputs ? bin : 0u;
  }
}

// How many of a column's ranks reach the cutoff. A cutoff of 0 takes them all.
METAL_FUNC uint ef_depth(uint bin, uint cutoff, uint ranks) {
  uint depth = 0u;
  EF_UNROLL
  for (uint r = 0u; r < EF_RANKS; r++) {
    depth += (bin != 0u ? bin + ef_rank_offset(r) : 0u) >= cutoff ? 1u : 0u;
  }
  return min(depth, ranks);
}

// Leave in reached[s] how many columns lie in slot s or above. A column's slot is its bin, less
// `origin` and shifted down. Every thread of the group calls this.
template <typename Vector, typename Norms>
METAL_FUNC void ef_count_columns(
    Vector x, Norms norms, uint inputs, int origin, uint shift, threadgroup atomic_uint* slots,
    threadgroup uint* reached, threadgroup uint* totals, uint lane, uint simd_id) {
  const uint t = simd_id * EF_LANES + lane;
  atomic_store_explicit(slots + t, 0u, memory_order_relaxed);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  uint on_top = 0u;  // counted apart, or the threads would queue for one slot
  for (uint first = t; first < inputs; first += EF_AT_ONCE * EF_THREADS) {
    float values[EF_AT_ONCE];
    uint bins[EF_AT_ONCE];
    ef_load_bins(x, norms, first, inputs, values, bins);
    EF_UNROLL
    for (uint k = 0u; k < EF_AT_ONCE; k++) {
      if (bins[k] != 0u && int(bins[k]) >= origin) {
        const uint slot = uint(int(bins[k]) - origin) >> shift;
        if (slot < EF_THREADS) {
          atomic_fetch_add_explicit(slots + slot, 1u, memory_order_relaxed);
        } else {
          on_top++;
        }
      }
    }
  }
  on_top = simd_sum(on_top);
  if (lane == 0u) {
    atomic_fetch_add_explicit(slots + (EF_THREADS - 1u), on_top, memory_order_relaxed);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const EfPrefix below = ef_group_prefix(ef_bin_count(slots, t), totals, lane, simd_id, EF_SIMDS);
  reached[t] = below.total - below.before;
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

// Each lane tries `slot` as the cutoff, with the ranks' offsets rounded down to whole slots. The
// result is how many of the lanes let `wanted` rows through.
METAL_FUNC uint ef_passing(
    threadgroup uint* reached, uint slot, uint shift, uint ranks, uint wanted) {
  uint rows = 0u;
  for (uint r = 0u; r < ranks; r++) {
    const uint offset = ef_rank_offset(r) >> shift, from = max(slot, offset) - offset;
    rows += from < EF_THREADS ? reached[min(from, EF_THREADS - 1u)] : 0u;
  }
  return simd_sum(rows >= wanted ? 1u : 0u);
}
