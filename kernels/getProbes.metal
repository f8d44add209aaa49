// Samples the matrix along its diagonal.
//
// Inputs
//   words    uint16 [out, in]: the weights' bits, two words each for fp32
//   sizes    out, in, source type, count of probes, probes in a row
// Outputs
//   probes   uint16 [count]
// Grid: a thread a probe.
#include "common.h"

const uint outputs = sizes[0], inputs = sizes[1], count = sizes[3], in_a_row = sizes[4];
const uint j = thread_position_in_grid.x;
if (j >= count) {
  return;
}
const uint diagonal = j / in_a_row;
const uint at = (diagonal % outputs) * inputs + (diagonal + j % in_a_row) % inputs;
uint probe[1];
ef_load_halves<1>(words, sizes[2], at, 0u, at, probe);
probes[j] = ushort(probe[0]);
