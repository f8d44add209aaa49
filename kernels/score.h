// The rule of effort/selection.py. Needs histogram.h.

#define EF_BIN_SHIFT 18
#define EF_FIRST_BIN 1504u

// The bin of a row's score. The mean is widened without half arithmetic, which may flush it.
METAL_FUNC uint ef_score_bin(uint mean, float x) {
  const uint magnitude = mean & EF_MAGNITUDE;
  const float wide = magnitude < 0x400u ? float(magnitude) * as_type<float>(103u << 23)
                                        : as_type<float>((magnitude << 13) + (112u << 23));
  const uint bin = (as_type<uint>(wide * x) & 0x7FFFFFFFu) >> EF_BIN_SHIFT;
  return min(max(bin, EF_FIRST_BIN) - EF_FIRST_BIN, EF_BINS - 1u);
}

// The highest bin above 0 that lets `wanted` rows through, from the `shares` tables that scoreRows
// wrote for one vector. One SIMD group probes 32 bins at a time: three rounds cover all 4096.
template <typename Tables>
METAL_FUNC uint ef_cutoff(Tables reached, uint shares, uint wanted, uint lane) {
  if (shares == 0u) {
    return 0u;  // every row
  }
  uint cutoff = 0u;
  for (uint pass = 0u; pass < 3u; pass++) {
    const uint stride = max(128u >> (5u * pass), 1u);
    const uint bin = cutoff + (lane + 1u) * stride;
    uint count = 0u;
    if (bin < EF_BINS) {
      for (uint share = 0u; share < shares; share++) {
        count += reached[share * EF_BINS + bin];
      }
    }
    cutoff += stride * simd_sum(count >= wanted ? 1u : 0u);
  }
  return max(cutoff, 1u);
}
