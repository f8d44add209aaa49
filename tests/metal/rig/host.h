// What a compiled kernel and the host program know of each other.

enum RigOperation { RIG_SUM, RIG_MIN, RIG_MAX, RIG_PREFIX, RIG_XOR };

struct RigThread {
  unsigned group[3];
  unsigned index;
  unsigned group_size;
};

extern "C" {
void rig_barrier(int line);
// For RIG_XOR, `value` has the lane mask above its 32 bits.
long rig_simd(RigOperation operation, long value, int line);
// Poisons a threadgroup array when the first thread of a group reaches its declaration.
void rig_share(void* memory, unsigned long bytes);
void rig_kernel(void** buffers, const RigThread* position);
}
