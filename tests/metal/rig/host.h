// What a compiled kernel and the host program know of each other.

enum RigOperation { RIG_SUM, RIG_MIN, RIG_MAX, RIG_PREFIX, RIG_XOR, RIG_PICK };

struct RigThread {
  unsigned group[3];
  unsigned index;
  unsigned group_size;
};

extern "C" {
void rig_barrier(int line);
// For RIG_XOR and RIG_PICK, `value` has the lane mask or the lane above its 32 bits.
long rig_simd(RigOperation operation, long value, int line);
// Poisons a threadgroup array when the first thread of a group reaches its declaration.
void rig_share(void* memory, unsigned long bytes);
void rig_kernel(void** buffers, const RigThread* position);
}
