// A matmul's threadgroup takes one tile of outputs. Every SIMD group has sums for the whole tile.

#define EF_SUMS 32     // per lane: a 32-bit word of an FP16 or Q8 row, or 64 bits of a Planes row
#define EF_TILE 1024u  // EF_SUMS * EF_LANES

// Add up the eight SIMD groups' sums, in a fixed order. SIMD group s adds the totals of each lane's
// sums 4 s to 4 s + 3 to its `results`. `exchange` holds STEP words for each thread.
template <uint STEP>
METAL_FUNC void ef_add_across(
    thread const float* sums, thread float* results, threadgroup uint* exchange, uint lane,
    uint simd_id) {
  constexpr uint own = uint(EF_SUMS) / EF_SIMDS;
  EF_UNROLL
  for (uint first = 0u; first < uint(EF_SUMS); first += STEP) {
    EF_UNROLL
    for (uint k = 0u; k < STEP; k++) {
      exchange[(k * EF_SIMDS + simd_id) * EF_LANES + lane] = as_type<uint>(sums[first + k]);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (simd_id == first / own) {
      EF_UNROLL
      for (uint at = 0u; at < STEP * EF_SIMDS; at++) {
        results[first % own + at / EF_SIMDS] += as_type<float>(exchange[at * EF_LANES + lane]);
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}
