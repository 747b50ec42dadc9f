// The m64 x N x k16 instruction and its eight-bit kin, spelled out for each N. Kernels use them through mma.cuh.
#pragma once
#include "ptx.cuh"

template <int N>
struct Wgmma;

#define SUM "+f"
#define EIGHT_SUMS(i) \
  SUM(d[i]), SUM(d[i + 1]), SUM(d[i + 2]), SUM(d[i + 3]), SUM(d[i + 4]), SUM(d[i + 5]), SUM(d[i + 6]), SUM(d[i + 7])
#define NAMES_8 "%0,%1,%2,%3"
#define NAMES_16 NAMES_8 ",%4,%5,%6,%7"
#define NAMES_32 NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_48 NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NAMES_64 NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_80 NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define NAMES_96 NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_112 NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define NAMES_128 NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_144 NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define NAMES_160 NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define NAMES_176 NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define NAMES_192 NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define NAMES_208 NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define NAMES_224 NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define NAMES_240 NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define NAMES_256 NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define SUMS_8 SUM(d[0]), SUM(d[1]), SUM(d[2]), SUM(d[3])
#define SUMS_16 EIGHT_SUMS(0)
#define SUMS_32 SUMS_16, EIGHT_SUMS(8)
#define SUMS_48 SUMS_32, EIGHT_SUMS(16)
#define SUMS_64 SUMS_48, EIGHT_SUMS(24)
#define SUMS_80 SUMS_64, EIGHT_SUMS(32)
#define SUMS_96 SUMS_80, EIGHT_SUMS(40)
#define SUMS_112 SUMS_96, EIGHT_SUMS(48)
#define SUMS_128 SUMS_112, EIGHT_SUMS(56)
#define SUMS_144 SUMS_128, EIGHT_SUMS(64)
#define SUMS_160 SUMS_144, EIGHT_SUMS(72)
#define SUMS_176 SUMS_160, EIGHT_SUMS(80)
#define SUMS_192 SUMS_176, EIGHT_SUMS(88)
#define SUMS_208 SUMS_192, EIGHT_SUMS(96)
#define SUMS_224 SUMS_208, EIGHT_SUMS(104)
#define SUMS_240 SUMS_224, EIGHT_SUMS(112)
#define SUMS_256 SUMS_240, EIGHT_SUMS(120)

#define WGMMA(N) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." ELEMENT "." ELEMENT " {" NAMES_##N "}, "

// i0 to i8 number the inputs. Descriptors are built inside the block: hoisted out of a loop, they would spill.
#define DEFINE_WGMMA(N, i0, i1, i2, i3, i4, i5, i6, i7, i8)                                                   \
  template <>                                                                                                 \
  struct Wgmma<N> {                                                                                           \
    template <class A, class B>                                                                               \
    static DEVICE void issue(float (&d)[N / 2], A a, B b, int k, int add) {                                   \
      asm volatile("{.reg .b32 x, y; .reg .b64 a, b; .reg .pred p; setp.ne.b32 p, %" #i0 ", 0;"               \
                   "add.u32 x, %" #i1 ", %" #i2 "; mov.b64 a, {x, %" #i3 "};"                                 \
                   "add.u32 y, %" #i4 ", %" #i5 "; mov.b64 b, {y, %" #i6 "};"                                 \
                   WGMMA(N) "a, b, p, 1, 1, %" #i7 ", %" #i8 ";}"                                             \
                   : SUMS_##N                                                                                 \
                   : "r"(add), "r"(a.base), "r"(A::low(k)), "n"(A::HIGH), "r"(b.base), "r"(B::low(k)),        \
                     "n"(B::HIGH), "n"(A::TRANSPOSED), "n"(B::TRANSPOSED));                                   \
    }                                                                                                         \
    template <class B>                                                                                        \
    static DEVICE void issue_from_registers(float (&d)[N / 2], const Pair* a, B b, int k, int add) {          \
      asm volatile("{.reg .b32 y; .reg .b64 b; .reg .pred p; setp.ne.b32 p, %" #i0 ", 0;"                     \
                   "add.u32 y, %" #i5 ", %" #i6 "; mov.b64 b, {y, %" #i7 "};"                                 \
                   WGMMA(N) "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, b, p, 1, 1, %" #i8 ";}"                \
                   : SUMS_##N                                                                                 \
                   : "r"(add), "r"(a[4 * k]), "r"(a[4 * k + 1]), "r"(a[4 * k + 2]), "r"(a[4 * k + 3]),        \
                     "r"(b.base), "r"(B::low(k)), "n"(B::HIGH), "n"(B::TRANSPOSED));                          \
    }                                                                                                         \
  };

DEFINE_WGMMA(8, 4, 5, 6, 7, 8, 9, 10, 11, 12)
DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14, 15, 16)
DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23, 24)
DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30, 31, 32)
DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39, 40)
DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46, 47, 48)
DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55, 56)
DEFINE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62, 63, 64)
DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71, 72)
DEFINE_WGMMA(144, 72, 73, 74, 75, 76, 77, 78, 79, 80)
DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86, 87, 88)
DEFINE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94, 95, 96)
DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102, 103, 104)
DEFINE_WGMMA(208, 104, 105, 106, 107, 108, 109, 110, 111, 112)
DEFINE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118, 119, 120)
DEFINE_WGMMA(240, 120, 121, 122, 123, 124, 125, 126, 127, 128)
DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134, 135, 136)

// Step 0 overwrites the sums.
#define DEFINE_E4M3(N, i0, i1, i2, i3, i4, i5, i6, i7)                                                        \
  template <class B>                                                                                          \
  DEVICE void issue_e4m3(float (&d)[N / 2], const unsigned* a, B b, int k) {                                  \
    asm volatile("{.reg .b32 y; .reg .b64 b; .reg .pred p; setp.ne.b32 p, %" #i0 ", 0;"                       \
                 "add.u32 y, %" #i5 ", %" #i6 "; mov.b64 b, {y, %" #i7 "};"                                   \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" NAMES_##N "}, "                 \
                 "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, b, p, 1, 1;}"                                     \
                 : SUMS_##N                                                                                   \
                 : "r"(k), "r"(a[4 * k]), "r"(a[4 * k + 1]), "r"(a[4 * k + 2]), "r"(a[4 * k + 3]),            \
                   "r"(b.base), "r"(B::low(k)), "n"(B::HIGH));                                                \
  }

#define DEFINE_INT8(N, i0, i1, i2, i3, i4, i5, i6)                                                            \
  template <class A, class B>                                                                                 \
  DEVICE void issue_int8(int (&d)[N / 2], A a, B b, int k) {                                                  \
    asm volatile("{.reg .b32 x, y; .reg .b64 a, b; .reg .pred p; setp.ne.b32 p, %" #i0 ", 0;"                 \
                 "add.u32 x, %" #i1 ", %" #i2 "; mov.b64 a, {x, %" #i3 "};"                                   \
                 "add.u32 y, %" #i4 ", %" #i5 "; mov.b64 b, {y, %" #i6 "};"                                   \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k32.s32.s8.s8 {" NAMES_##N "}, a, b, p;}"            \
                 : SUMS_##N                                                                                   \
                 : "r"(k), "r"(a.base), "r"(A::low(k)), "n"(A::HIGH), "r"(b.base), "r"(B::low(k)),            \
                   "n"(B::HIGH));                                                                             \
  }

DEFINE_E4M3(64, 32, 33, 34, 35, 36, 37, 38, 39)
DEFINE_E4M3(128, 64, 65, 66, 67, 68, 69, 70, 71)
#undef SUM
#define SUM "+r"
DEFINE_INT8(256, 128, 129, 130, 131, 132, 133, 134)
