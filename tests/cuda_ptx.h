// Models of PTX instructions, from NVIDIA's "Parallel Thread Execution ISA" and not from Chervil's tables.
// This is part of cuda_launcher.cpp. Each model has the name of its opcode, and cuda_ptx.py gives it the operands.

extern "C" {
bool ptx_is_faulty[MAX_OPCODES];
long long ptx_executed[MAX_OPCODES], ptx_ldmatrix_conflicts, ptx_copy_conflicts;
}

#define UNROLL _Pragma("GCC unroll 4")
#define MODEL(name) extern "C" void ptx_##name(PtxOperand* x, int opcode, const void* caller)
#define WARP_MODEL(name, ...) MODEL(name) { converge(__VA_ARGS__, x, opcode, __builtin_return_address(0), caller); }

// Shuffles

static void butterfly(PtxOperand* const* lanes, int) {
  for (unsigned lane = 0; lane < WARP; lane++) lanes[lane][0].r = lanes[lane ^ lanes[lane][2].r % WARP][1].r;
}

#define SHUFFLE(T) \
  T __shfl_xor_sync(unsigned mask, T value, int distance) { \
    require(mask == ~0u, PARTIAL_MASK); \
    PtxOperand x[3] = {{}, {.r = __builtin_bit_cast(unsigned, value)}, {.r = (unsigned)distance}}; \
    converge(butterfly, x, 0, __builtin_return_address(0)); \
    return __builtin_bit_cast(T, x[0].r); \
  }
SHUFFLE(float) SHUFFLE(int) SHUFFLE(unsigned)

void __syncwarp(unsigned mask) {
  require(mask == ~0u, PARTIAL_MASK);
  converge([](PtxOperand* const*, int) {}, nullptr, 0, __builtin_return_address(0));
}

// Element types. A register holds PACKED elements, the first in its lowest bits.

struct f16 {
  enum { PACKED = 2 };
  static float element(unsigned bits, int n) { return __builtin_bit_cast(_Float16, (unsigned short)(bits >> 16 * n)); }
  static unsigned nearest(float x) { return x != x ? 0x7FFF : __builtin_bit_cast(unsigned short, (_Float16)x); }
};
struct bf16 {
  enum { PACKED = 2 };
  static float element(unsigned bits, int n) { return __uint_as_float(bits >> 16 * n << 16); }
  static unsigned nearest(float x) { return x != x ? 0x7FFF : (__float_as_uint(x) + 0x7FFF + (__float_as_uint(x) >> 16 & 1)) >> 16; }
};
struct tf32 {
  enum { PACKED = 1 };
  static float element(unsigned bits, int) { return __uint_as_float(bits & ~0x1FFFu); }
};
struct s8 {
  enum { PACKED = 4 };
  static int element(unsigned bits, int n) { return (signed char)(bits >> 8 * n); }
};
struct u8 {
  enum { PACKED = 4 };
  static int element(unsigned bits, int n) { return (unsigned char)(bits >> 8 * n); }
};

// Tensor cores truncate their sums. A double holds each product exactly, and their sum to 29 more bits than the result.
struct f32 {
  typedef double Sum;
  static Sum read(PtxOperand x) { return x.f; }
  static unsigned bits(Sum x) {
    float nearest = x;
    return __float_as_uint(nearest) - ((__builtin_fabs(nearest) > __builtin_fabs(x)) & (__builtin_fabs(x) < 0x1p128));
  }
};
struct s32 {
  typedef unsigned Sum;
  static Sum read(PtxOperand x) { return x.r; }
  static unsigned bits(Sum x) { return x; }
};

// mma: "Matrix Fragments for mma.m8n8k16", ".m16n8k8", ".m16n8k16 with floating point type" and ".m16n8k32".
// In all of them a group of four lanes holds a row of A, a column of B and a row of C, and for M = 16 also row + 8.

template <int M, int K, typename A, typename B, typename C> static void mma(PtxOperand* const* lanes, int opcode) {
  enum { N = 8, P = A::PACKED, HALVES = M / 8, AS = M * K / WARP / P, BS = K * N / WARP / P, CS = M * N / WARP };
  typedef typename C::Sum Sum;
  decltype(A::element(0, 0)) a[M][K], b[K][N];
  Sum c[M][N];
  for (int lane = 0; lane < WARP; lane++) {
    const int group = lane >> 2, place = lane % 4;  // groupID and threadID_in_group
    const PtxOperand* x = lanes[lane] + CS;
    UNROLL for (int r = 0; r < AS; r++)
      UNROLL for (int n = 0; n < P; n++) a[group + r % HALVES * 8][(place + r / HALVES * 4) * P + n] = A::element(x[r].r, n);
    UNROLL for (int r = 0; r < BS; r++)
      UNROLL for (int n = 0; n < P; n++) b[(place + r * 4) * P + n][group] = B::element(x[AS + r].r, n);
    UNROLL for (int r = 0; r < CS; r++) c[group + r / 2 * 8][place * 2 + r % 2] = C::read(x[AS + BS + r]);
  }
  if (ptx_is_faulty[opcode]) {
    auto first = b[0][0];
    b[0][0] = b[1][0], b[1][0] = first;
  }
  for (int k = 0; k < K; k++)
    for (int m = 0; m < M; m++)
      for (int n = 0; n < N; n++) c[m][n] += (Sum)a[m][k] * (Sum)b[k][n];
  unsigned d[M * N];
  for (int n = 0; n < M * N; n++) d[n] = C::bits(c[n / N][n % N]);
  for (int lane = 0; lane < WARP; lane++)
    UNROLL for (int r = 0; r < CS; r++) lanes[lane][r].r = d[((lane >> 2) + r / 2 * 8) * N + lane % 4 * 2 + r % 2];
  ptx_executed[opcode]++;
}

#define MMA(M, K, A, B, C) WARP_MODEL(mma_sync_aligned_m##M##n8k##K##_row_col_##C##_##A##_##B##_##C, mma<M, K, A, B, C>)
#define INTEGER_MMA(M, K) MMA(M, K, s8, s8, s32) MMA(M, K, s8, u8, s32) MMA(M, K, u8, s8, s32) MMA(M, K, u8, u8, s32)
MMA(16, 8, f16, f16, f32) MMA(16, 16, f16, f16, f32) MMA(16, 16, bf16, bf16, f32) MMA(16, 8, tf32, tf32, f32)
INTEGER_MMA(8, 16) INTEGER_MMA(16, 32)

// Bank conflicts

// How many more passes than one these accesses of `bytes` each take, over 32 banks of 4 bytes. Equal ones share a pass.
static int conflicts(const unsigned* addresses, int count, unsigned bytes) {
  unsigned char passes[WARP] = {};
  int most = 1;
  for (int n = 0; n < count; n++) {
    unsigned char& bank = passes[addresses[n] % 128 >> __builtin_ctz(bytes)];
    bool is_repeat = false;
    for (int earlier = 0; bank && earlier < n; earlier++) is_repeat |= addresses[earlier] == addresses[n];
    if (!is_repeat && ++bank > most) most = bank;
  }
  return most - 1;
}

// ldmatrix: lanes 8i to 8i + 7 give the rows of matrix i, and each group of four lanes gets a row of it in register i.

template <int COUNT, bool TRANSPOSED> static void ldmatrix(PtxOperand* const* lanes, int opcode) {
  for (int i = 0; i < COUNT; i++) {
    unsigned addresses[8];
    unsigned short matrix[8][8];
    for (int row = 0; row < 8; row++) {
      addresses[row] = lanes[8 * i + row][COUNT].r;
      memcpy(matrix[row ^ (ptx_is_faulty[opcode] && row < 2)], shared_pointer(addresses[row], 16), 16);
    }
    ptx_ldmatrix_conflicts += conflicts(addresses, 8, 16);
    for (int lane = 0; lane < WARP; lane++) {
      const int row = lane / 4, column = lane % 4 * 2;
      lanes[lane][i].r = TRANSPOSED ? matrix[column][row] | (unsigned)matrix[column + 1][row] << 16
                                    : matrix[row][column] | (unsigned)matrix[row][column + 1] << 16;
    }
  }
  // "For .target sm_75 or below, all threads must contain valid addresses."
  for (int lane = 8 * COUNT; lane < WARP; lane++) shared_pointer(lanes[lane][COUNT].r, 16);
  ptx_executed[opcode]++;
}

#define LDMATRIX(COUNT) \
  WARP_MODEL(ldmatrix_sync_aligned_m8n8_x##COUNT##_shared_b16, ldmatrix<COUNT, false>) \
  WARP_MODEL(ldmatrix_sync_aligned_m8n8_x##COUNT##_trans_shared_b16, ldmatrix<COUNT, true>)
LDMATRIX(1) LDMATRIX(2) LDMATRIX(4)

// cp.async: a copy lands at the wait that covers it, which is as late as it may. Until then its destination is NaN.

enum { MAX_COPIES = 500 };
struct Copy { char *destination, data[16]; unsigned bytes, group; };
static struct { unsigned count, committed; Copy pending[MAX_COPIES]; } copies[MAX_THREADS];

// What the running warp has issued since its threads last met. Their nth copies count as one instruction.
static struct { unsigned address, bytes; const void* caller; } issued[MAX_COPIES][WARP];
static unsigned issued_counts[WARP], most_issued;

static void count_copy_conflicts() {
  if (!most_issued) return;
  for (unsigned n = 0; n < most_issued; n++)
    for (unsigned lane = 0; lane < WARP;) {
      if (n >= issued_counts[lane]) { lane++; continue; }
      const auto first = issued[n][lane];
      unsigned addresses[WARP], count = 0;
      for (unsigned end = (lane | (128 / first.bytes - 1)) + 1; lane < end; lane++)  // a pass serves 128 bytes of lanes
        if (n < issued_counts[lane] && issued[n][lane].caller == first.caller) addresses[count++] = issued[n][lane].address;
      ptx_copy_conflicts += conflicts(addresses, count, first.bytes);
    }
  memset(issued_counts, most_issued = 0, sizeof issued_counts);
}

MODEL(cp_async_ca_shared_global) {
  const unsigned bytes = x[2].r, source_bytes = x[3].r, lane = threadIdx.x % WARP;
  auto& queue = copies[threadIdx.x];
  Copy copy = {shared_pointer(x[0].r, bytes), {}, bytes, queue.committed};
  require(!(x[1].l & (bytes - 1)), MISALIGNED);
  require(source_bytes <= bytes, BAD_SOURCE_SIZE);
  require(queue.count < MAX_COPIES, TOO_MANY_COPIES);
  for (Copy* other = queue.pending; other < queue.pending + queue.count; other++)
    require(other->destination + other->bytes <= copy.destination || copy.destination + bytes <= other->destination, OVERLAPPING_COPIES);
  memcpy(copy.data, (const void*)x[1].l, source_bytes);
  copy.data[1] ^= ptx_is_faulty[opcode];
  memset(copy.destination, 0xFF, bytes);
  queue.pending[queue.count++] = copy;
  if (unsigned& n = issued_counts[lane]; n < MAX_COPIES) {
    issued[n++][lane] = {x[0].r, bytes, caller};
    if (n > most_issued) most_issued = n;
  }
  ptx_executed[opcode]++;
}
MODEL(cp_async_cg_shared_global) { ptx_cp_async_ca_shared_global(x, opcode, caller); }

MODEL(cp_async_commit_group) { copies[threadIdx.x].committed++; }

static void wait_for_all_but(unsigned groups) {
  auto& queue = copies[threadIdx.x];
  Copy* copy = queue.pending;
  for (; queue.count && queue.committed - copy->group > groups; copy++, queue.count--) memcpy(copy->destination, copy->data, copy->bytes);
  memmove(queue.pending, copy, queue.count * sizeof(Copy));
}
MODEL(cp_async_wait_group) { wait_for_all_but(x[0].r); }
MODEL(cp_async_wait_all) { copies[threadIdx.x].committed++, wait_for_all_but(0); }

// Instructions of one thread. A faulty one flips a bit of its result.

#define SCALAR(name, ...) MODEL(name) { x[0].r = (__VA_ARGS__) ^ ptx_is_faulty[opcode] << 14, ptx_executed[opcode]++; }

SCALAR(cvt_f32_f16, __float_as_uint(f16::element(x[1].h, 0)))
SCALAR(cvt_rn_f16_f32, f16::nearest(x[1].f))
SCALAR(cvt_rn_bf16_f32, bf16::nearest(x[1].f))
SCALAR(cvt_rn_f16x2_f32, f16::nearest(x[1].f) << 16 | f16::nearest(x[2].f))
SCALAR(cvt_rn_bf16x2_f32, bf16::nearest(x[1].f) << 16 | bf16::nearest(x[2].f))
// As ptxas expands it, so a NaN whose payload is all in the low bits becomes infinite.
SCALAR(cvt_rna_tf32_f32, (x[1].r + (__builtin_isfinite(x[1].f) ? 0x1000 : 0)) & ~0x1FFFu)

// The hardware may be off by 2 ulp, so the last bit is dropped.
static unsigned approximate_exp2(float x) {
  float power = exp2f(x);
  return power < 0x1p-126f ? 0 : __float_as_uint(power) & ~1u;
}
SCALAR(ex2_approx_ftz_f32, approximate_exp2(x[1].f))

template <typename A, typename B> static unsigned dot(unsigned a, unsigned b, unsigned sum) {
  for (int n = 0; n < 4; n++) sum += A::element(a, n) * B::element(b, n);
  return sum;
}
#define DP4A(A, B) SCALAR(dp4a_##A##32_##B##32, dot<A##8, B##8>(x[1].r, x[2].r, x[3].r))
DP4A(s, s) DP4A(s, u) DP4A(u, s) DP4A(u, u)
