// The cutoff of a rotated matvec. Needs score.h, planes.h and packed.h.
//
// Every threadgroup finds it for itself, so that no launch goes to choosing and no core waits for
// another. A table of all 4096 bins would take 16 KB, so the rows are counted into a window of
// them. The first window holds any usual cutoff; otherwise it moves, and they are counted again.

#define EF_OWN_SLOTS 3u
#define EF_SLOTS (EF_OWN_SLOTS * EF_THREADS)
#define EF_FIRST_WINDOW 1984u  // the bin of 2^-18. The window ends at 2^6
#define EF_TOP_OFFSET 170u     // rank 0's

// How many bins a rank's score lies above its column's: factors of 40, 16, 4 and 1.
METAL_FUNC uint ef_rank_offset(uint rank_index) {
  return rank_index == 0u ? EF_TOP_OFFSET : 64u * (EF_RANKS - 1u - rank_index);
}

// How many of a column's bits are in ranks that reach the cutoff.
METAL_FUNC uint ef_read_depth(uint bin, uint cutoff, uint depth) {
  uint reaching = 0u;
  EF_UNROLL
  for (uint r = 0u; r < EF_RANKS; r++) {
    reaching += bin != 0u && bin + ef_rank_offset(r) >= cutoff ? 2u : 0u;
  }
  return min(reaching, depth);
}

// Count a column's bits, each in the slot of its rank's bin. The last slot takes all above it.
METAL_FUNC void ef_count_column(threadgroup atomic_uint* slots, uint origin, uint bin, uint depth) {
  EF_UNROLL
  for (uint r = 0u; r < EF_RANKS; r++) {
    const uint scored = bin + ef_rank_offset(r);
    if (bin != 0u && depth > 2u * r && scored >= origin) {
      const uint slot = min(scored - origin, EF_SLOTS - 1u);
      atomic_fetch_add_explicit(slots + slot, min(depth - 2u * r, 2u), memory_order_relaxed);
    }
  }
}

struct EfCutoff {
  uint bin;
  uint bits;  // that reach it
};

// The highest bin above 0 that lets the wanted bits through. Every thread of the group calls this.
// `found` has two words, and `totals` one for each SIMD group.
template <typename Table, typename Words, typename Vector, typename Gains>
METAL_FUNC EfCutoff ef_find_cutoff(
    Table table, Words words, uint inputs, Vector x, Gains gains, uint normed, float inverse,
    threadgroup atomic_uint* slots, threadgroup uint* totals, threadgroup uint* found, uint lane,
    uint simd_id) {
  const uint t = simd_id * EF_LANES + lane, wanted = table[EF_WANTED], stored = table[EF_DEEPER];
  threadgroup atomic_uint* own = slots + t * EF_OWN_SLOTS;
  uint origin = EF_FIRST_WINDOW;
  while (true) {
    EF_UNROLL
    for (uint k = 0u; k < EF_OWN_SLOTS; k++) {
      atomic_store_explicit(own + k, 0u, memory_order_relaxed);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint first = t; first < stored; first += EF_AT_ONCE * EF_THREADS) {
      uint bins[EF_AT_ONCE];
      EF_UNROLL
      for (uint k = 0u; k < EF_AT_ONCE; k++) {
        const uint column = min(first + k * EF_THREADS, stored - 1u);
        const float value = ef_input(x, gains, normed, inverse, uint(words[column]));
        bins[k] = ef_bin(as_type<float>(uint(words[inputs + column])) * value);
      }
      EF_UNROLL
      for (uint k = 0u; k < EF_AT_ONCE; k++) {
        ef_count_column(slots, origin, bins[k], ef_stored_depth(table, first + k * EF_THREADS));
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    uint counts[EF_OWN_SLOTS], sum = 0u;
    EF_UNROLL
    for (uint k = 0u; k < EF_OWN_SLOTS; k++) {
      counts[k] = atomic_load_explicit(own + k, memory_order_relaxed);
      sum += counts[k];
    }
    const EfPrefix below = ef_group_prefix(sum, totals, lane, simd_id, EF_SIMDS);
    uint reached = below.total - below.before;
    EF_UNROLL
    for (uint k = 0u; k < EF_OWN_SLOTS; k++) {
      if (reached >= wanted && reached - counts[k] < wanted) {
        found[0] = t * EF_OWN_SLOTS + k;
        found[1] = reached;
      }
      reached -= counts[k];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    // A window that moves shares a slot with the last one, so it never moves back.
    const bool enough = below.total >= wanted;
    const uint slot = enough ? found[0] : 0u;
    if (slot == EF_SLOTS - 1u) {
      origin += slot;
    } else if (!enough && origin > 1u) {
      origin = max(origin, EF_SLOTS) - (EF_SLOTS - 1u);
    } else {
      EfCutoff cutoff;
      cutoff.bin = origin + slot;
      cutoff.bits = enough ? found[1] : below.total;
      return cutoff;
    }
  }
}
