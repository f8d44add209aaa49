// The rule of effort/formats/selection.py. Needs histogram.h.

#define EF_BIN_SHIFT 18     // keeps a score's exponent and five bits: 32 bins to an octave
#define EF_FIRST_BIN 1504u  // where 2^-80 falls, far above any denormal

// A finite half's magnitude, without half arithmetic, which may flush a denormal.
METAL_FUNC float ef_magnitude(uint bits) {
  const uint magnitude = bits & EF_MAGNITUDE;
  const float unit = as_type<float>((EF_FLOAT_BIAS - 24u) << 23);
  return magnitude < EF_SMALLEST_NORMAL ? float(magnitude) * unit
                                        : as_type<float>((magnitude << 13) + (EF_REBIAS << 23));
}

METAL_FUNC uint ef_bin(float score) {
  const uint bin = (as_type<uint>(score) & EF_FLOAT_MAGNITUDE) >> EF_BIN_SHIFT;
  return min(max(bin, EF_FIRST_BIN) - EF_FIRST_BIN, EF_BINS - 1u);
}

// The bin of an FP16 or Q8 row.
METAL_FUNC uint ef_score_bin(uint mean, float x) {
  return ef_bin(ef_magnitude(mean) * x);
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
    const uint stride = max(EF_BINS >> (5u * (pass + 1u)), 1u);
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
