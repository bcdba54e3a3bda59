// Expands compressed chunks in place, one for each thread block. src/backend/codec.rs describes the
// layout. `make kernels` compiles this to expand.ptx, which the runtime embeds.

constexpr unsigned THREADS = 512;
constexpr unsigned ELEMENTS = 16384;
constexpr unsigned GROUP = 256;
constexpr unsigned MOST_EXCEPTIONS = 112;
constexpr unsigned CODES_AT = ELEMENTS;
constexpr unsigned HIGHEST_AT = CODES_AT + ELEMENTS / 2;
constexpr unsigned EXCEPTIONS_AT = HIGHEST_AT + ELEMENTS / GROUP;
// The code of an element whose exponent is zero, or is among the exceptions.
constexpr unsigned FAR = 15;
// A thread expands eight elements in each round.
constexpr unsigned ROUNDS = ELEMENTS / 8 / THREADS;

// Two elements, from the two low bytes of `lows` and the low byte of `codes`.
__device__ unsigned two_elements(unsigned lows, unsigned codes, unsigned highest) {
    const unsigned spread = __byte_perm(lows, 0, 0x1100) & 0x807f807f;
    const unsigned first = codes & 15, second = codes >> 4 & 15;
    return spread | (first == FAR ? 0 : highest - first) << 7 |
           (second == FAR ? 0 : highest - second) << 23;
}

extern "C" __global__ void __launch_bounds__(THREADS) expand(unsigned char* chunks) {
    unsigned char* const chunk = chunks + blockIdx.x * (ELEMENTS * 2ull);
    uint2 lows[ROUNDS];
    unsigned codes[ROUNDS], highest[ROUNDS];
#pragma unroll
    for (unsigned round = 0; round < ROUNDS; round++) {
        const unsigned eight = round * THREADS + threadIdx.x;
        lows[round] = reinterpret_cast<uint2*>(chunk)[eight];
        codes[round] = reinterpret_cast<unsigned*>(chunk + CODES_AT)[eight];
        highest[round] = chunk[HIGHEST_AT + eight * 8 / GROUP];
    }
    const unsigned* const exceptions = reinterpret_cast<unsigned*>(chunk + EXCEPTIONS_AT);
    const unsigned exception = threadIdx.x < MOST_EXCEPTIONS ? exceptions[threadIdx.x] : 0;
    // The chunk is expanded in place, so all reads have to come before any write.
    __syncthreads();

#pragma unroll
    for (unsigned round = 0; round < ROUNDS; round++) {
        const uint2 low = lows[round];
        const unsigned code = codes[round], top = highest[round];
        reinterpret_cast<uint4*>(chunk)[round * THREADS + threadIdx.x] = {
            two_elements(low.x, code, top), two_elements(low.x >> 16, code >> 8, top),
            two_elements(low.y, code >> 16, top), two_elements(low.y >> 16, code >> 24, top)};
    }
    // An exception amends an element that another thread has written.
    __syncthreads();

    if (exception != 0) {
        reinterpret_cast<unsigned short*>(chunk)[exception % ELEMENTS] |= exception >> 16;
    }
}
