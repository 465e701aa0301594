/* Kernels see the whole language without asking; this only lets their #include succeed. */
#pragma once
#include <hs_cpu/language.hpp>
