// What the two coders share: a SIMD group tries a scale in each lane, and keeps the best.

// The first lane with the least loss. Losses are not negative, so their bits order them, with a NaN
// last.
METAL_FUNC uint ef_best_lane(float loss, uint lane) {
  const uint bits = as_type<uint>(loss);
  const uint least = simd_min(bits);
  return simd_min(bits == least ? lane : EF_LANES);
}

METAL_FUNC float ef_inverse(float value) {
  return fmax(value, -value) > 1e-30f ? 1.0f / value : 0.0f;
}

// A NaN gives `least`, so the result can always be converted to an integer.
METAL_FUNC float ef_whole(float value, float least, float most) {
  return fmin(fmax(floor(value), least), most);
}
