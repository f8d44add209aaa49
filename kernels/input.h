// A matmul's input, with the RMS norm that may come before it.

#define EF_AT_ONCE 4u  // values that a thread loads before it uses the first

template <typename Vector, typename Gains>
METAL_FUNC float ef_input(Vector x, Gains gains, uint normed, float inverse, uint input) {
  return normed != 0u ? float(x[input]) * inverse * gains[input] : float(x[input]);
}

// One over a vector's root mean square. Every thread of the group calls this. It holds one barrier,
// and `squares`, a word for each SIMD group, may be reused only after another.
template <typename Vector>
METAL_FUNC float ef_inverse_rms(
    Vector x, uint inputs, float epsilon, threadgroup float* squares, uint lane, uint simd_id) {
  float sum = 0.0f;
  for (uint first = simd_id * EF_LANES + lane; first < inputs; first += EF_AT_ONCE * EF_THREADS) {
    EF_UNROLL
    for (uint k = 0u; k < EF_AT_ONCE; k++) {
      const uint input = first + k * EF_THREADS;
      const float value = float(x[min(input, inputs - 1u)]);
      sum = input < inputs ? fma(value, value, sum) : sum;
    }
  }
  EF_UNROLL
  for (uint stride = 1u; stride < EF_LANES; stride *= 2u) {
    sum += simd_shuffle_xor(sum, ushort(stride));
  }
  if (lane == 0u) {
    squares[simd_id] = sum;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float total = 0.0f;
  EF_UNROLL
  for (uint s = 0u; s < EF_SIMDS; s++) {
    total += squares[s];
  }
  return 1.0f / sqrt(fma(total, 1.0f / float(inputs), epsilon));
}
