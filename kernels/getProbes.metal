// Samples the matrix along its diagonal.
//
// Inputs
//   words    uint16 [out, in]: the weights' bits, two words each for fp32
// Sizes
//   outputs, inputs
//   source    the weights' type, as common.h numbers it
//   count     of probes
//   in_a_row  probes taken from one row
// Outputs
//   probes   uint16 [count]
// Grid: a thread a probe.
#include "common.h"

const uint j = thread_position_in_grid.x;
if (j >= count) {
  return;
}
const uint diagonal = j / in_a_row;
const uint at = (diagonal % outputs) * inputs + (diagonal + j % in_a_row) % inputs;
uint probe[1];
ef_load_halves<1>(words, source, at, 0u, at, probe);
probes[j] = ushort(probe[0]);
