/* What glibc 2.12 lacks. `make wheel` puts this ahead of each file; no other build needs it. */
#pragma once

/* The kernel's own numbers. One that is too old for them refuses the advice, which is harmless. */
#define MADV_HUGEPAGE 14
#define MADV_NOHUGEPAGE 15

/* A new glibc serves callers of the old memcpy with SSE2 alone, but fits memmove to the processor.
 * Unlike a macro, this keeps small copies inline, and covers the calls that the compiler adds. It
 * holds for one file of assembly, so the link must not split the code between several. */
__asm__(".symver memcpy, memmove@GLIBC_2.2.5");
