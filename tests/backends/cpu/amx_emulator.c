/* Runs AMX instructions on a processor that lacks them, from the SIGILL that each one raises.
 * Whatever the hardware would refuse ends the process. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <xmmintrin.h>

#define REQUIRE(condition) if (!(condition)) fputs("AMX: " #condition "\n", stderr), abort()

static __thread struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t bytes[16];
    uint8_t rows[16];
} configuration;
static __thread union { float sums[16]; uint16_t halves[32]; } tiles[8][16];
static struct sigaction previous;

static void configure(const void *source) {
    memset(&configuration, 0, sizeof configuration);
    memset(tiles, 0, sizeof tiles);
    if (!source || !*(const uint8_t *)source) return;
    memcpy(&configuration, source, sizeof configuration);
    REQUIRE(configuration.palette == 1 && !configuration.start_row);
    for (int at = 0; at < 14; at++) REQUIRE(!configuration.reserved[at]);
    for (int tile = 0; tile < 16; tile++) {
        REQUIRE(configuration.bytes[tile] <= (tile < 8 ? 64 : 0));
        REQUIRE(configuration.rows[tile] <= (tile < 8 ? 16 : 0));
        REQUIRE(!configuration.bytes[tile] == !configuration.rows[tile]);
    }
}

static float widened(uint16_t half) {
    union { uint32_t bits; float number; } word = {(uint32_t)half << 16};
    return word.number;
}

/* The even and the odd products are summed apart, with denormals flushed. */
static void multiply(int sums, int left, int right) {
    const uint8_t *rows = configuration.rows;
    const uint16_t *bytes = configuration.bytes;
    REQUIRE(sums != left && sums != right && left != right);
    REQUIRE(rows[sums] == rows[left] && bytes[sums] == bytes[right]);
    REQUIRE(bytes[left] == 4 * rows[right]);
    _mm_setcsr(0x9FC0);
    for (int row = 0; row < rows[sums]; row++) {
        float parts[32] = {0};
        for (int step = 0; step < rows[right]; step++)
            for (int at = 0; at < 32; at++)
                parts[at] += widened(tiles[left][row].halves[2 * step + at % 2]) *
                             widened(tiles[right][step].halves[at]);
        for (int at = 0; at < bytes[sums] / 4; at++)
            tiles[sums][row].sums[at] += parts[2 * at] + parts[2 * at + 1];
    }
}

static void emulate(int number, siginfo_t *info, void *context) {
    static const int names[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI,
        REG_RDI, REG_R8, REG_R9, REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const uint8_t *code = (const uint8_t *)registers[REG_RIP], *next = code + 5;
    REQUIRE(code[0] == 0xC4 && (code[1] & 0x1F) == 2); /* A VEX prefix, of the map 0F38. */
    int operation = (code[2] & 3) << 8 | code[3], third = ~code[2] >> 3 & 15;
    int mode = code[4] >> 6, tile = code[4] >> 3 & 7, base = code[4] & 7;
    char *address = NULL;
    intptr_t stride = 0;
    if (mode != 3) {
        if (base == 4) {
            int index = (*next >> 3 & 7) | (code[1] & 0x40 ? 0 : 8);
            stride = index == 4 ? 0 : registers[names[index]] << (*next >> 6);
            base = *next++ & 7;
        }
        REQUIRE(mode || base != 5);
        address = (char *)registers[names[base | (code[1] & 0x20 ? 0 : 8)]];
        if (mode == 1) address += *(const int8_t *)next++;
        if (mode == 2) address += *(const int32_t *)next, next += 4;
    }
    int rows = configuration.rows[tile], bytes = configuration.bytes[tile];
    switch (operation) {
    case 0x049: /* ldtilecfg, or tilerelease */
        configure(address + stride);
        break;
    case 0x149: /* sttilecfg */
        memcpy(address + stride, &configuration, sizeof configuration);
        break;
    case 0x349: /* tilezero */
        REQUIRE(rows);
        memset(tiles[tile], 0, sizeof tiles[tile]);
        break;
    case 0x14B: /* tileloaddt1 */
    case 0x34B: /* tileloadd */
        REQUIRE(rows);
        for (int row = 0; row < rows; row++) memcpy(&tiles[tile][row], address + row * stride, bytes);
        break;
    case 0x24B: /* tilestored */
        REQUIRE(rows);
        for (int row = 0; row < rows; row++) memcpy(address + row * stride, &tiles[tile][row], bytes);
        break;
    default: /* tdpbf16ps */
        REQUIRE(operation == 0x25C && rows);
        multiply(tile, base, third);
    }
    registers[REG_RIP] = (greg_t)next;
}

void start(void) {
    struct sigaction action = {.sa_sigaction = emulate, .sa_flags = SA_SIGINFO};
    sigaction(SIGILL, &action, &previous);
}

void stop(void) { sigaction(SIGILL, &previous, NULL); }
