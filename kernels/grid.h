// One output's group of weights under one trial. effort/reference/groups.py is the definition.

#define EF_MOST_COLUMNS 256u
#define EF_MOST_GROUP 128u
#define EF_TRIALS 32u
#define EF_AT_ONCE 16u  // columns whose targets are in registers

// The places in a grid's numbers: the ends of its levels and of its multiples, 16 uneven levels,
// and then two shares for each trial.
#define EF_LOWEST_AT 0u
#define EF_HIGHEST_AT 1u
#define EF_LEAST_AT 2u
#define EF_MOST_AT 3u
#define EF_LEVELS_AT 4u
#define EF_TRIALS_AT 20u

struct EfStored {
  float value;
  uint word;
};

// Rounded on bit patterns: a scale is often a subnormal half, which a GPU may flush.
METAL_FUNC EfStored ef_as_16_bits(float value, uint is_bf16) {
  const uint bits = as_type<uint>(value);
  EfStored stored;
  if (is_bf16 != 0u) {
    const uint size = bits & EF_FLOAT_MAGNITUDE;
    stored.word = (((size + 0x7FFFu + ((size >> 16) & 1u)) >> 16) & EF_MAGNITUDE) |
                  ((bits >> 16) & EF_SIGN);
    stored.value = as_type<float>(stored.word << 16);
    return stored;
  }
  stored.word = ef_round_float(bits);
  const uint size = stored.word & EF_MAGNITUDE;
  const uint wide = size == EF_INFINITY ? 0xFFu << 23 : (size << 13) + (EF_REBIAS << 23);
  const float subnormal = float(size) * (1.0f / 16777216.0f);
  const float widened = size < EF_SMALLEST_NORMAL ? subnormal : as_type<float>(wide);
  stored.value = stored.word > EF_MAGNITUDE ? -widened : widened;
  return stored;
}

METAL_FUNC EfStored ef_as_multiple(float value, float unit, float least, float most) {
  const float count = ef_whole(value * ef_inverse(unit) + 0.5f, least, most);
  EfStored stored;
  stored.value = count * unit;
  stored.word = uint(int(count) & 0xFFFF);
  return stored;
}

// The scale's and the bias's rows of fields, each with its low byte first.
METAL_FUNC void ef_store_words(device uint8_t* rows, uint outputs, uint scale, uint bias) {
  const uint both = scale | (bias << 16);
  EF_UNROLL
  for (uint k = 0u; k < 4u; k++) {
    rows[k * outputs] = uchar((both >> (8u * k)) & 0xFFu);
  }
}

// Where a trial puts level 0 and the highest level.
template <typename Numbers>
METAL_FUNC void ef_trial_ends(
    Numbers numbers, uint trial, threadgroup const float* aims, uint group, uint has_bias,
    uint has_multiples, thread float* ends) {
  float low = aims[0], high = low;
  for (uint j = 1u; j < group; j++) {
    low = fmin(low, aims[j]);
    high = fmax(high, aims[j]);
  }
  if (has_bias == 0u) {
    high = high > -low ? high : low;
    low = 0.0f;
  } else if (has_multiples != 0u) {
    low = fmin(low, 0.0f);
  }
  ends[0] = low + numbers[EF_TRIALS_AT + 2u * trial] * (high - low);
  ends[1] = low + numbers[EF_TRIALS_AT + 2u * trial + 1u] * (high - low);
}

// Code a group from its last column, and give the loss. `feedback[i * pitch + j]` is what column i
// passes to column j, and a pitch of 0 means that nothing is passed. Each miss that is loaded serves
// EF_AT_ONCE sums, and all the lanes read the same neighbouring words of `feedback`.
template <typename Numbers, typename Feedback, typename Costs>
METAL_FUNC float ef_try_group(
    Numbers numbers, uint is_uneven, float scale, float bias, threadgroup const float* aims,
    uint group, Feedback feedback, uint pitch, Costs costs, thread float* misses,
    thread uchar* codes) {
  const float inverse = ef_inverse(scale);
  const float lowest = numbers[EF_LOWEST_AT], highest = numbers[EF_HIGHEST_AT];
  float loss = 0.0f;
  for (uint top = group; top > 0u; top -= EF_AT_ONCE) {
    const uint base = top - EF_AT_ONCE;
    float targets[EF_AT_ONCE];
    EF_UNROLL
    for (uint k = 0u; k < EF_AT_ONCE; k++) {
      targets[k] = aims[base + k];
    }
    for (uint i = top; i < group && pitch != 0u; i++) {
      const float miss = misses[i];
      EF_UNROLL
      for (uint k = 0u; k < EF_AT_ONCE; k++) {
        targets[k] = fma(feedback[i * pitch + base + k], miss, targets[k]);
      }
    }
    EF_UNROLL
    for (uint done = 0u; done < EF_AT_ONCE; done++) {
      const uint own = EF_AT_ONCE - 1u - done, j = base + own;
      const float place = (targets[own] - bias) * inverse;
      float nearest = ef_whole(place + 0.5f, lowest, highest);
      uint code = uint(int(nearest) & 0xFF);
      if (is_uneven != 0u) {
        code = 0u;
        EF_UNROLL
        for (uint leap = 8u; leap > 0u; leap /= 2u) {
          const uint above = EF_LEVELS_AT + code + leap;
          code += place + place > numbers[above - 1u] + numbers[above] ? leap : 0u;
        }
        nearest = numbers[EF_LEVELS_AT + code];
      }
      const float value = fma(nearest, scale, bias);
      const float left = targets[own] - value, miss = aims[j] - value;
      loss = fma(costs[j] * left, left, loss);
      misses[j] = miss;
      codes[j] = uchar(code);
      if (pitch != 0u) {
        EF_UNROLL
        for (uint k = 0u; k < EF_AT_ONCE; k++) {
          if (k < own) {
            targets[k] = fma(feedback[j * pitch + base + k], miss, targets[k]);
          }
        }
      }
    }
  }
  return loss;
}
