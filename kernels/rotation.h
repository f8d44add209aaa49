// The inverse rotation of one bucket, and SiLU.

#define EF_IN_FLIGHT 4u  // parts that a lane loads before it adds the first

// The Hadamard sums `lane` and `lane + 32` of a bucket whose parts lie `width` apart.
template <typename Parts>
METAL_FUNC void ef_turn_bucket(
    Parts bucket, uint parts, uint width, uint lane, thread float* turned) {
  float low = 0.0f, high = 0.0f;
  for (uint part = 0u; part < parts; part += EF_IN_FLIGHT) {
    EF_UNROLL
    for (uint k = 0u; k < EF_IN_FLIGHT; k++) {
      const uint at = min(part + k, parts - 1u) * width + lane;
      const float a = bucket[at], b = bucket[at + EF_LANES];
      low += part + k < parts ? a : 0.0f;
      high += part + k < parts ? b : 0.0f;
    }
  }
  EF_UNROLL
  for (uint stride = 1u; stride < EF_LANES; stride *= 2u) {
    const float side = (lane & stride) != 0u ? -1.0f : 1.0f;
    low = fma(side, low, simd_shuffle_xor(low, ushort(stride)));
    high = fma(side, high, simd_shuffle_xor(high, ushort(stride)));
  }
  turned[0] = low + high;
  turned[1] = low - high;
}

// The bound keeps the divisor finite.
METAL_FUNC float ef_silu(float value) {
  return value / (1.0f + exp(fmin(-value, 80.0f)));
}
