// A histogram of 4096 bins in threadgroup memory, for groups of 256 threads.

#define EF_BINS 4096u
#define EF_OWN_BINS 16u  // thread t owns the bins from 16 t on

METAL_FUNC void ef_clear_bins(threadgroup atomic_uint* bins, uint t) {
  for (uint bin = t; bin < EF_BINS; bin += EF_THREADS) {
    atomic_store_explicit(bins + bin, 0u, memory_order_relaxed);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

METAL_FUNC uint ef_bin_count(threadgroup atomic_uint* bins, uint bin) {
  return atomic_load_explicit(bins + bin, memory_order_relaxed);
}

// Wait for the counting to end. Then: the count in the bins below this thread's, and in all.
METAL_FUNC EfPrefix ef_count_below(
    threadgroup atomic_uint* bins, threadgroup uint* totals, uint lane, uint simd_id) {
  threadgroup_barrier(mem_flags::mem_threadgroup);
  uint own = 0u;
  for (uint k = 0u; k < EF_OWN_BINS; k++) {
    own += ef_bin_count(bins, (simd_id * EF_LANES + lane) * EF_OWN_BINS + k);
  }
  return ef_group_prefix(own, totals, lane, simd_id, EF_SIMDS);
}
