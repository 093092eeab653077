// Sums a small float32 tensor over RANKS processes, in place and in rank order. If a value takes two BYTES on the
// link, every rank's part is first rounded to bfloat16, including this rank's own.
//
// Each rank writes its tensor into every other rank's mailbox, and polls its own. The lowest bit of every word says
// which round it belongs to, so no fence or flag is needed, and words may arrive in any order. The displaced bits
// travel in a word of their own, so none is lost. Each block counts its own rounds, because small tensors leave
// some blocks out. Rounds alternate between two message buffers, because a rank can be one round ahead of another, but
// not two.
#include <common.cuh>

constexpr int THREADS = 128, QUADS = 2, FLOATS = 4 * QUADS;

// Returns a float's bits rounded to bfloat16, in the high half. As in torch, a tie goes to even and a NaN stays one.
DEVICE u32 round_to_bfloat16(u32 bits) {
  return (bits & 0x7fffffffu) > 0x7f800000u ? 0x7fc00000u : (bits + 0x7fffu + (bits >> 16 & 1)) & 0xffff0000u;
}

template <int BYTES>
struct Message {
  static constexpr int WORDS = FLOATS * BYTES / 4, VECTORS = WORDS / 4;
  uint4 words[VECTORS][THREADS];
  u32 low_bits[THREADS];

  static DEVICE void pack(const u32 (&floats)[FLOATS], u32 (&part)[WORDS]) {
    UNROLLED for (int i = 0; i < WORDS; ++i)
      if constexpr (BYTES == 4) part[i] = floats[i];
      else part[i] = round_to_bfloat16(floats[2 * i]) >> 16 | round_to_bfloat16(floats[2 * i + 1]);
  }
  static DEVICE float unpack(const u32 (&part)[WORDS], int i) {
    if constexpr (BYTES == 4) return __uint_as_float(part[i]);
    else return __uint_as_float(i % 2 ? part[i / 2] & 0xffff0000u : part[i / 2] << 16);
  }

  DEVICE void write(const u32 (&part)[WORDS], u32 mark) {
    u32 marked[WORDS], low = mark;
    UNROLLED for (int i = 0; i < WORDS; ++i) marked[i] = part[i] & ~1u | mark, low |= (part[i] & 1) << i + 1;
    UNROLLED for (int v = 0; v < VECTORS; ++v)
      post(&words[v][threadIdx.x], uint4{marked[4 * v], marked[4 * v + 1], marked[4 * v + 2], marked[4 * v + 3]});
    post(&low_bits[threadIdx.x], low);
  }

  // Returns whether all of this thread's words have arrived.
  DEVICE bool read(u32 (&part)[WORDS], u32 mark) const {
    UNROLLED for (int v = 0; v < VECTORS; ++v) {
      const uint4 got = peek(&words[v][threadIdx.x]);
      part[4 * v] = got.x, part[4 * v + 1] = got.y, part[4 * v + 2] = got.z, part[4 * v + 3] = got.w;
    }
    const u32 low = peek(&low_bits[threadIdx.x]);
    u32 stale = low ^ mark;
    UNROLLED for (int i = 0; i < WORDS; ++i) stale |= part[i] ^ mark, part[i] = part[i] & ~1u | low >> i + 1 & 1;
    return !(stale & 1);
  }

  // Returns false at the deadline, or when another thread has timed out.
  DEVICE bool await(u32 (&part)[WORDS], u32 mark, int milliseconds, const u32* failed) const {
    if (read(part, mark)) return true;
    // Polling one word leaves the link free for the message itself.
    for (const long long deadline = nanoseconds() + 1000000ll * milliseconds;;) {
      const bool late = nanoseconds() > deadline;
      const u32 given_up = peek(failed), low = peek(&low_bits[threadIdx.x]);
      if ((low & 1) == mark && read(part, mark)) return true;
      if (late || given_up) return false;
    }
  }
};

// A mailbox is [blocks, 2, other ranks] messages. The mailboxes, each block's entry of `rounds`, and `failed` start as
// zeros. A rank that times out halts if `fatal`. Otherwise it sets `failed`, and its later sums do nothing.
template <int RANKS, int BYTES>
DEVICE void all_reduce(uint4* tensor, Message<BYTES>* const* mailboxes, u32* rounds, u32* failed, int vectors, int rank,
                       int milliseconds, int fatal) {
  let_next_kernel_start();
  constexpr int WORDS = Message<BYTES>::WORDS;
  Message<BYTES>* boxes[RANKS];
  UNROLLED for (int r = 0; r < RANKS; ++r) boxes[r] = mailboxes[r];
  const Message<BYTES>* const own_box = mailboxes[rank];
  await_earlier_kernels();
  const u32 round = rounds[blockIdx.x], mark = ~round >> 1 & 1, given_up = peek(failed);
  const auto message = [&](int from, int to) { return (blockIdx.x * 2 + round % 2) * (RANKS - 1) + from - (from > to); };
  const auto index = [](int v) { return int((blockIdx.x * QUADS + v) * THREADS + threadIdx.x); };
  u32 floats[FLOATS], own[WORDS];
  UNROLLED for (int v = 0; v < QUADS; ++v) {
    const uint4 got = index(v) < vectors ? tensor[index(v)] : uint4{};
    floats[4 * v] = got.x, floats[4 * v + 1] = got.y, floats[4 * v + 2] = got.z, floats[4 * v + 3] = got.w;
  }
  Message<BYTES>::pack(floats, own);
  UNROLLED for (int r = 0; r < RANKS; ++r)
    if (r != rank && !given_up) boxes[r][message(rank, r)].write(own, mark);
  __syncthreads();
  if (given_up) return;
  if (threadIdx.x == 0) rounds[blockIdx.x] = round + 1;

  float total[FLOATS];
  UNROLLED for (int r = 0; r < RANKS; ++r) {
    u32 part[WORDS];
    UNROLLED for (int i = 0; i < WORDS; ++i) part[i] = own[i];
    if (r != rank && !own_box[message(r, rank)].await(part, mark, milliseconds, failed)) {
      if (!atomicOr(failed, 1u) && fatal) halt("another rank did not send its part of a sum in time");
      return;
    }
    UNROLLED for (int i = 0; i < FLOATS; ++i) {
      const float value = Message<BYTES>::unpack(part, i);
      total[i] = r ? total[i] + value : value;
    }
  }
  UNROLLED for (int v = 0; v < QUADS; ++v)
    if (index(v) < vectors) at<float4>(tensor, index(v)) = {total[4 * v], total[4 * v + 1], total[4 * v + 2], total[4 * v + 3]};
}
